"""The output folder of `predict`: each case's files, a record of what made them, and the tables over all cases."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from filelock import FileLock

from ..data.scans import Scan, write_scan
from ..data.tasks import Structure, label_entries
from ..errors import InputError
from ..files import Json, digest_of, file_name, read_json, staged, write_json
from ..pictures import montage, overlay
from ..tables import write_csv
from .model import Prediction
from .sources import Source

if TYPE_CHECKING:
    from ..dicom.series import Series

_RECORDS = ".nnunet-ext"
_SHARED_FILES = "dataset.json", "legend.csv", "volumes.csv", "cases.csv"
_EXTRA_FOLDERS = {"masks": "structures", "probabilities": "probabilities", "shape_map": "shape_maps"}


@dataclass(frozen=True)
class Wanted:
    """The files for each case, besides its label map."""

    masks: bool = False
    probabilities: bool = False
    shape_map: bool = False
    dicom_seg: bool = False
    preview: bool = False


class OutputFolder:
    """`job` stands for the model and the options. Nothing is written over a file that we did not make."""

    def __init__(self, path: Path, job: str, wanted: Wanted, structures: list[Structure]) -> None:
        self.path, self.job, self.wanted, self.structures = path, job, wanted, structures
        if not (path / _RECORDS).is_dir() and (taken := [name for name in _SHARED_FILES if (path / name).exists()]):
            raise InputError(
                f"{path / taken[0]} was not written by `nnunet-ext predict`. Choose another output folder."
            )

    def open(self) -> None:
        (self.path / _RECORDS).mkdir(parents=True, exist_ok=True)

    def is_finished(self, source: Source) -> bool:
        record = self._record(source)
        return bool(
            record.get("made_from") == self._made_from(source) and record["files"] == self._stamps(record["files"])
        )

    def require_free(self, source: Source) -> None:
        """A file is ours if we were about to write it, or if it is unchanged since we did."""
        ours = self._record(source).get("files", {})
        for name, stamp in self._stamps(dict(self._writers(source))).items():
            if stamp and ours.get(name, "foreign") not in (None, stamp):
                raise InputError(f"{self.path / name} was not made by this command, or was edited since. Move it away.")

    def write(self, source: Source, scan: Scan, prediction: Prediction) -> None:
        writers, earlier = dict(self._writers(source)), self._record(source).get("files", {})
        for name, stamp in self._stamps(earlier.keys() - writers.keys()).items():
            if stamp == earlier[name]:  # left from other options, it would pass for part of this result
                (self.path / name).unlink(missing_ok=True)
        self._save(source, {"status": "interrupted", "files": dict.fromkeys(writers)})
        for name, write in writers.items():
            write(self.path / name, scan, prediction)
        results: Json = {"volumes_ml": prediction.volumes_ml, "flags": prediction.flags}
        results |= {} if prediction.agreement is None else {"agreement": round(prediction.agreement, 4)}
        self._save(
            source, {"status": "done", "made_from": self._made_from(source), "files": self._stamps(writers), **results}
        )

    def note_failure(self, source: Source, cause: str) -> None:
        self._save(source, {"status": "failed", "flags": [cause], "files": self._record(source).get("files", {})})

    def write_tables(self) -> None:
        """Over every case in the folder, so that the parts of a job array add up."""
        with FileLock(self.path / _RECORDS / "lock"):
            stored = map(read_json, (self.path / _RECORDS).glob("*.json"))
            records = sorted(map(self._as_listed, stored), key=lambda record: record["name"])
            write_json(self.path / "dataset.json", label_entries(self.structures) | {"file_ending": ".nii.gz"})
            legend = ([s.value, s.name, " ".join(map(str, s.values))] for s in self.structures)
            write_csv(self.path / "legend.csv", ["value", "structure", "all_values"], legend)
            volumes = ([r["name"], name, round(ml, 3)] for r in records for name, ml in r.get("volumes_ml", {}).items())
            write_csv(self.path / "volumes.csv", ["case", "structure", "volume_ml"], volumes)
            cases = (
                [r["name"], r["origin"], r["status"], r.get("agreement"), "; ".join(r.get("flags", []))]
                for r in records
            )
            write_csv(self.path / "cases.csv", ["case", "source", "status", "agreement", "notes"], cases)

    def _as_listed(self, record: Json) -> Json:
        """Another job's case is listed without its results."""
        if record["job"] == self.job:
            return record
        return {"name": record["name"], "origin": record["origin"], "status": "from another model or options"}

    def _writers(self, source: Source) -> Iterator[tuple[str, Callable[[Path, Scan, Prediction], None]]]:
        """Each file of a case, with what writes it."""
        yield f"{source.name}.nii.gz", lambda path, scan, prediction: write_scan(path, prediction.labels)
        for extra, folder in _EXTRA_FOLDERS.items():
            for index, structure in enumerate(self.structures if getattr(self.wanted, extra) else []):
                yield f"{folder}/{source.name}/{file_name(structure.name)}.nii.gz", partial(_write_extra, extra, index)
        if self.wanted.preview:
            yield f"previews/{source.name}.png", _write_preview
        if self.wanted.dicom_seg and source.series is not None:
            yield f"dicom_seg/{source.name}.dcm", partial(_write_dicom_seg, source.series)

    def _made_from(self, source: Source) -> str:
        return digest_of([self.job, [_stamp(file) for file in source.files]])

    def _stamps(self, names: Iterable[str]) -> dict[str, list[int] | None]:
        return {name: _stamp(self.path / name) for name in names}

    def _record_file(self, source: Source) -> Path:
        return self.path / _RECORDS / f"{digest_of(source.name)}.json"

    def _record(self, source: Source) -> Json:
        return dict(read_json(file)) if (file := self._record_file(source)).is_file() else {}

    def _save(self, source: Source, content: Json) -> None:
        write_json(
            self._record_file(source), {"name": source.name, "origin": source.origin, "job": self.job, **content}
        )


def _stamp(file: Path) -> list[int] | None:
    return [(status := file.stat()).st_size, status.st_mtime_ns] if file.exists() else None


def _write_extra(extra: str, index: int, path: Path, scan: Scan, prediction: Prediction) -> None:
    array = prediction.extras[extra][index]
    write_scan(path, Scan(array.astype(np.uint8 if array.dtype == bool else np.float32), scan.grid))


def _write_preview(path: Path, scan: Scan, prediction: Prediction) -> None:
    shape = scan.grid.canonical().permute(scan.grid.shape)
    axes = [shape.index(1)] if 1 in shape else range(3)
    with staged(path) as temporary:
        montage([[overlay(scan, prediction.labels.voxels, axis) for axis in axes]]).save(temporary)


def _write_dicom_seg(series: Series, path: Path, scan: Scan, prediction: Prediction) -> None:
    from ..dicom.segmentation import write_segmentation

    write_segmentation(path, series, prediction.extras["masks"], prediction.structures, "nnunet-ext")

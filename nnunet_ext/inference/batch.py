"""Predicting a folder: the next scan is read, and the last one written, while the network runs."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path

from ..checkpoints import checkpoint_digest
from ..errors import InputError
from ..files import digest_of
from .model import Model, Options, Prediction, Prepared
from .outputs import OutputFolder, Wanted
from .progress import Progress
from .sources import Source, find_sources

Report = Callable[[Source, str], None]
"""Hears what became of a source."""


class Batch:
    """`part` (I, N) takes every Nth scan from the Ith, counting from 1."""

    def __init__(
        self, model: Model, source: Path, output: Path, options: Options, wanted: Wanted, part: tuple[int, int] = (1, 1)
    ) -> None:
        if output.resolve() == source.resolve():
            raise InputError(
                f"{output} is the input. Choose another output folder, so that no mask is taken for a scan."
            )
        self.model, masks = model, wanted.masks or wanted.dicom_seg
        self.options = replace(options, masks=masks, probabilities=wanted.probabilities, shape_map=wanted.shape_map)
        stored, tasks = model.stored, model.select_tasks(self.options)
        weights = [checkpoint_digest(stored.checkpoint_file(fold)) for fold in stored.folds]
        effort = asdict(options.effort), tasks, options.ct_offset, options.keep_strays, asdict(wanted)
        job = digest_of([stored.plans, stored.dataset_json, weights, asdict(model.rules), effort])
        self.output = OutputFolder(output, job, wanted, model.segmenter.structures_of(tasks))

        found = find_sources(source, stored.channels, output.resolve())
        self.skipped, scans = [each for each in found if each.skipped], [each for each in found if not each.skipped]
        if not scans:
            reasons = "".join(f" Skipped {each.origin}: {each.skipped}." for each in self.skipped)
            raise InputError(f"{source} holds no NIfTI, NRRD, MetaImage or DICOM scan for this model.{reasons}")
        finished = {scan.name for scan in scans[part[0] - 1 :: part[1]] if self.output.is_finished(scan)}
        self.finished = [scan for scan in scans if scan.name in finished and not scan.error]
        self.pending = [scan for scan in scans[part[0] - 1 :: part[1]] if scan.name not in finished or scan.error]

    def run(self, report: Report) -> Sequence[Source]:
        """Predict what is pending. One bad scan does not stop the others. Returns those that failed."""
        failed = []

        def fail(source: Source, error: Exception) -> None:
            cause = _describe(source, error)
            failed.append(source)
            report(source, f"failed: {cause}")
            self.output.note_failure(source, cause)

        def write(source: Source, prepared: Prepared, prediction: Prediction) -> None:
            try:
                self.output.write(source, prepared.scan, prediction)
            except Exception as error:
                fail(source, error)
            else:
                report(source, "; ".join([f"wrote {source.name}.nii.gz", *prediction.flags]))

        self.output.open()
        try:
            with (
                ThreadPoolExecutor(1) as reader,
                ThreadPoolExecutor(1) as writer,
                Progress(len(self.pending)) as progress,
            ):
                reading = [reader.submit(self._prepare, source) for source in self.pending[:1]]
                writing: Future[None] | None = None
                for index, source in enumerate(self.pending):
                    reading += [reader.submit(self._prepare, each) for each in self.pending[index + 1 : index + 2]]
                    try:
                        prepared = reading.pop(0).result()
                        progress.begin(
                            index, self.model.segmenter.tile_count(prepared.image.shape[1:], self.options.effort)
                        )
                        prediction = self.model.run(prepared, self.options, progress.advance)
                    except Exception as error:
                        fail(source, error)
                        continue
                    if writing is not None:
                        writing.result()
                    writing = writer.submit(write, source, prepared, prediction)
                    del prepared, prediction
        finally:
            self.output.write_tables()
        return failed

    def _prepare(self, source: Source) -> Prepared:
        if source.error:
            raise InputError(source.error)
        self.output.require_free(source)
        return self.model.prepare(source.read(), self.options)


def _describe(source: Source, error: Exception) -> str:
    text = str(error) if isinstance(error, InputError | OSError) else f"{type(error).__name__}: {error}"
    for file in source.files if source.series is not None else ():  # the path may hold the patient's name
        text = text.replace(str(file), "one of its files")
    return text

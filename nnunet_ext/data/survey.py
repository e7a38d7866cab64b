"""One pass over a data set's files, which yields the facts that checking, merging, splitting and planning need."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np
from nnunetv2.imageio.base_reader_writer import BaseReaderWriter
from scipy import ndimage

from ..errors import InputError
from ..files import FORMAT_VERSION, Json, digest_of, read_json, write_json
from ..parallel import map_cases
from .cropping import Crop, body_box, nonzero_box, shape_of
from .dataset import Case, RawDataset
from .geometry import Array, Orientation, canonical_orientation
from .levels import lung_shares
from .masks import Pieces, bounding_box, mask_of
from .normalization import is_hounsfield, thinned
from .readers import direction_of, read_labels, reader_for
from .tasks import MOST_LABEL_VALUES, Structure

OFF_CENTRE = 0.15
"""The `leftness` beyond which a structure is on one side."""
_WHOLE = 0.99  # of a structure that counts as one piece; drawn masks have specks


@dataclass
class CaseFacts:
    """Shapes and spacings are in canonical orientation, so they do not depend on how the case is stored."""

    error: str | None = None
    """Why the case cannot be read. The other fields are then empty."""
    shape: list[int] = field(default_factory=list)
    nonzero_shape: list[int] = field(default_factory=list)
    body_shape: list[int] = field(default_factory=list)
    """Of the box around the body. Empty if a structure leaves it, the first channel is not CT or the data is merged."""
    spacing: list[float] = field(default_factory=list)
    oriented: bool = False
    at_origin: bool = False
    intensities: list[list[float]] = field(default_factory=list)
    """For each channel: the minimum, the 0.5th and 99.5th percentiles, and the maximum."""
    hounsfield: list[bool] = field(default_factory=list)
    voxels: dict[str, int] = field(default_factory=dict)
    """For each label value that occurs, other than 0."""
    leftness: dict[str, float] = field(default_factory=dict)
    """Each label value's centre, from -1 at the patient's right edge of the image to 1 at the left."""
    solidity: dict[str, float] = field(default_factory=dict)
    """For each structure that is one piece: how much it fills of a cube as long as itself. Not for merged data."""
    lung_shares: list[float] = field(default_factory=list)
    """Of the body, in each axial slice. Only for merged data sets whose first channel is CT."""
    labelled_slices: list[int] = field(default_factory=lambda: [0, 0])
    """The start and stop of the axial slices that hold any label."""
    scan: str = ""
    """A hash of the image's voxels, equal for copies of one scan."""
    content: str = ""
    """A hash of all that preprocessing depends on."""

    def shape_after(self, crop: Crop) -> list[int]:
        return {"none": self.shape, "nonzero": self.nonzero_shape, "body": self.body_shape}[crop]


Survey = dict[str, CaseFacts]


def survey(dataset: RawDataset, cache: Path | None = None) -> Survey:
    """The facts of each case. With a `cache` file, only changed cases are read, and the raw data may be gone."""
    stored = read_json(cache) if cache is not None and cache.is_file() else {}
    known = stored["cases"] if stored.get("format_version") == FORMAT_VERSION else {}
    if known and not dataset.folder.is_dir():
        return {name: CaseFacts(**entry["facts"]) for name, entry in known.items()}
    reader = reader_for(dataset.json)

    def entry_of(case: Case) -> Json:
        files = [file.stat() for file in (*case.images, case.label) if file.is_file()]
        declared = type(reader).__name__, dataset.channels, dataset.json["labels"], list(vars(CaseFacts()))
        stamp = digest_of([*declared, *((file.st_size, file.st_mtime_ns) for file in files)])
        if (old := known.get(case.name)) and old["stamp"] == stamp and not old["facts"]["error"]:
            return dict(old)
        return {"stamp": stamp, "facts": asdict(_examine(reader, case, dataset))}

    entries = dict(zip((case.name for case in dataset.cases), map_cases(entry_of, dataset.cases, "Reading cases")))
    if cache is not None and entries != known:
        write_json(cache, {"format_version": FORMAT_VERSION, "cases": entries})
    return {name: CaseFacts(**entry["facts"]) for name, entry in entries.items()}


def _examine(reader: BaseReaderWriter, case: Case, dataset: RawDataset) -> CaseFacts:
    try:
        image, properties = reader.read_images(list(map(str, case.images)))
        labels = read_labels(reader, case.label, case.images[0], properties)
    except InputError as error:
        return CaseFacts(error=str(error))
    except (OSError, RuntimeError, ValueError) as error:  # from one of nnU-Net's readers
        return CaseFacts(error=f"{case.images[0]} or its mask cannot be read ({error}). Export them again.")
    if len(image) != (channels := len(dataset.channels)):
        return CaseFacts(error=f"{case.images[0]} has {len(image)} channels of the {channels} declared. Add the files.")
    if labels.shape[1:] != image.shape[1:]:
        return CaseFacts(error=f"{case.label} has shape {labels.shape[1:]}, its image {image.shape[1:]}. Resample it.")
    direction, grid = direction_of(properties), properties.get("grid")
    orientation = Orientation() if direction is None else canonical_orientation(direction)
    image, labels = (np.ascontiguousarray(orientation.apply(array)) for array in (image, labels[0]))
    scan, (voxels, leftness) = _hash(image), _label_statistics(labels)
    spacing = [float(f"{length:.6g}") for length in orientation.permute(properties["spacing"])]
    hounsfield = [is_hounsfield(channel) for channel in image]
    merged, (labelled,) = len(dataset.table.tasks) > 1, bounding_box(np.any(labels, axis=(1, 2)))
    upright_ct = dataset.is_ct[0] and hounsfield[0] and direction is not None
    return CaseFacts(
        shape=list(labels.shape),
        nonzero_shape=shape_of(nonzero_box(image)),
        body_shape=_body_shape(image[0], labels, dataset.table.values) if upright_ct and not merged else [],
        spacing=spacing,
        oriented=direction is not None,
        at_origin=grid is not None and not grid.affine[:3, 3].any(),
        intensities=[
            [float(c.min()), *map(float, np.percentile(thinned(c), (0.5, 99.5))), float(c.max())] for c in image
        ],
        hounsfield=hounsfield,
        voxels=voxels,
        leftness=leftness,
        solidity={} if merged else _solidity(labels, dataset.table.structures, spacing),
        lung_shares=lung_shares(image[0]) if merged and upright_ct else [],
        labelled_slices=[labelled.start, labelled.stop],
        scan=scan,
        content=digest_of(
            [scan, _hash(labels), list(map(float, properties["spacing"])), grid and grid.affine.tolist()]
        ),
    )


def _body_shape(ct: Array, labels: Array, values: list[int]) -> list[int]:
    box, outside = body_box(ct), np.ones(labels.shape[1:], bool)
    outside[box[1:]] = False
    return [] if mask_of(labels.reshape(len(labels), -1).compress(outside.ravel(), 1), values).any() else shape_of(box)


def _solidity(labels: Array, structures: list[Structure], spacing: list[float]) -> dict[str, float]:
    boxes, solidity = dict(enumerate(ndimage.find_objects(labels, MOST_LABEL_VALUES), 1)), {}
    for structure in structures:
        if own := [box for value in structure.values if (box := boxes.get(value))]:
            box = tuple(slice(min(s.start for s in sides), max(s.stop for s in sides)) for sides in zip(*own))
            pieces = Pieces(mask_of(labels[box], structure.values))
            if (size := pieces.sizes.max()) >= _WHOLE * pieces.sizes.sum():
                main = bounding_box(pieces.numbers == pieces.sizes.argmax())
                length = max(side * step for side, step in zip(shape_of(main), spacing))
                solidity[structure.name] = round(float(size * np.prod(spacing) / length**3), 4)
    return solidity


def _hash(array: Array) -> str:
    return hashlib.sha256(array.data).hexdigest()[:16]


def _label_statistics(labels: Array) -> tuple[dict[str, int], dict[str, float]]:
    foreground = np.flatnonzero(labels)
    values, width = labels.ravel()[foreground], labels.shape[2]
    counts, columns = np.bincount(values), np.bincount(values, foreground % width + 0.5)
    present = np.flatnonzero(counts)
    leftness = {str(value): round(float(2 * columns[value] / counts[value] / width - 1), 4) for value in present}
    return {str(value): int(counts[value]) for value in present}, leftness

"""The Python API: load a model once, then segment scans."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from .. import registry
from ..data.geometry import Array
from ..data.masks import mask_of
from ..data.preprocessing import CanonicalPreprocessor
from ..data.readers import ScanIO
from ..data.scans import Scan, from_itk, stack_channels, to_itk
from ..data.tasks import Structure
from ..errors import InputError
from ..files import Json
from ..kernels.hardware import choose_device
from .cleanup import load_rules
from .flags import range_flags
from .segmenter import Effort, Segmenter
from .sources import read_one
from .stored import StoredModel

Image = str | os.PathLike[str] | sitk.Image | Scan
"""A scan's file, a DICOM folder with one series, or an image in memory."""
_FAST_STEP = 0.9


@dataclass(frozen=True)
class Options:
    tasks: Sequence[str] = ()
    """By name. The default is all of them."""
    fast: bool = False
    """The first fold only, no mirroring, and fewer tiles."""
    mirroring: bool = True
    step: float | None = None
    """The distance between tiles as a share of the patch: 0.5, or 0.9 if `fast`."""
    ct_offset: float | None = None
    """What water reads in CT that is not in Hounsfield units."""
    masks: bool = False
    probabilities: bool = False
    shape_map: bool = False
    keep_strays: bool = False
    """Keep the small pieces that MoSE would remove from a one-piece organ."""

    @property
    def effort(self) -> Effort:
        step = (_FAST_STEP if self.fast else Effort.step) if self.step is None else self.step
        return Effort(self.mirroring and not self.fast, step, 1 if self.fast else None)


_DEFAULTS = Options()


@dataclass(frozen=True)
class Prepared:
    """A scan that is ready for the network."""

    scan: Scan
    image: Array
    properties: Json


@dataclass(frozen=True)
class Prediction:
    """Arrays are (z, y, x) on the scan's grid, with a first axis that follows `structures` where there is one each."""

    structures: list[Structure]
    labels: Scan
    volumes_ml: dict[str, float]
    flags: list[str]
    """What lies far outside the training data's range."""
    extras: dict[str, Array] = field(default_factory=dict)
    """`masks`, `probabilities` and `shape_map`, as the options asked."""
    agreement: float | None = None
    """Between MoSE's two predictions, from 0 to 1. The scans with the lowest are the likeliest to be wrong."""


class Model:
    """`folder` is an nnU-Net results folder or an export. It runs on the GPU if there is one."""

    def __init__(
        self, folder: str | os.PathLike[str], folds: Sequence[int | str] | None = None, device: str | None = None
    ) -> None:
        registry.require_supported_nnunet()
        self.stored, self.device = StoredModel(Path(folder), folds), choose_device(device)
        self.table, self.rules = self.stored.table, load_rules(self.stored.folder)
        self._plans = PlansManager(self.stored.plans)
        self._configuration = self._plans.get_configuration(self.stored.configuration_name)
        networks = [self.stored.network(fold).to(self.device) for fold in self.stored.folds]
        self.segmenter = Segmenter(self._configuration, self.table, networks, self.device)

    @property
    def tasks(self) -> list[str]:
        return list(self.table.tasks)

    @property
    def labels(self) -> dict[str, int]:
        """The value with which each structure is drawn."""
        return {structure.name: structure.value for structure in self.table.structures}

    def segment(self, image: Image | Sequence[Image], options: Options = _DEFAULTS) -> sitk.Image:
        """The label map of `image`, on its grid. A model with several channels takes a list."""
        return to_itk(self.predict(image, options).labels)

    def predict(self, image: Image | Sequence[Image], options: Options = _DEFAULTS) -> Prediction:
        """The label map with volumes, flags, and whatever else `options` ask for."""
        images = [image] if isinstance(image, str | os.PathLike | sitk.Image | Scan) else list(image)
        return self.run(self.prepare([_as_scan(each) for each in images], options), options)

    def prepare(self, channels: Sequence[Scan], options: Options) -> Prepared:
        """The first half of `predict`, which needs no GPU."""
        names = [f"channel {number}" for number in range(len(channels))]
        voxels, properties = ScanIO().present(stack_channels(channels, names), channels[0].grid)
        preprocessor = CanonicalPreprocessor(ct_offset=options.ct_offset)
        image, _, _ = preprocessor.run_case_npy(voxels, None, properties, self._plans, self._configuration, {})
        return Prepared(channels[0], image, properties)

    def run(self, prepared: Prepared, options: Options, on_tiles: Callable[[int], object] = int) -> Prediction:
        """The second half of `predict`."""
        wanted = {
            "masks": options.masks or self.rules,
            "probabilities": options.probabilities,
            "shape_map": options.shape_map,
        }
        tasks, extras = self.select_tasks(options), [name for name, asked in wanted.items() if asked]
        result = self.segmenter.segment(
            prepared.image, prepared.properties, tasks, options.effort, extras, on_tiles, options.keep_strays
        )
        if self.rules:
            cleaned = self.rules.apply(result.labels, result.structures)
            changed = np.nonzero(cleaned != result.labels)
            for mask, structure in zip(result.extras["masks"], result.structures):
                was, now = (mask_of(labels[changed], structure.values) for labels in (result.labels, cleaned))
                mask[changed] &= now | ~was
            result.labels, result.voxels = cleaned, [int(np.count_nonzero(mask)) for mask in result.extras["masks"]]
        grid = prepared.scan.grid
        volumes = {structure.name: count * grid.voxel_ml for structure, count in zip(result.structures, result.voxels)}
        flags = range_flags(self.stored.ours["training"], prepared.properties, volumes)
        asked_for = {name: array for name, array in result.extras.items() if getattr(options, name)}
        return Prediction(result.structures, Scan(result.labels, grid), volumes, flags, asked_for, result.agreement)

    def select_tasks(self, options: Options) -> list[int]:
        """Raises if `options` ask for what this model cannot do."""
        if options.shape_map and not self.segmenter.has_shape_map:
            raise InputError(f"{self.stored.folder} has no shape experts. Leave out the shape map.")
        return self.table.select_tasks([options.tasks] if isinstance(options.tasks, str) else options.tasks)


def _as_scan(image: Image) -> Scan:
    if isinstance(image, Scan):
        return image
    if not isinstance(image, sitk.Image):
        return read_one(Path(image))
    try:
        return from_itk(image)
    except InputError as error:
        raise InputError(f"The image cannot be used: {error}.") from None

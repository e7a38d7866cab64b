"""The preprocessor: canonical orientation, normalisation and resampling, for training and prediction alike."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor
from nnunetv2.preprocessing.resampling.default_resampling import compute_new_shape
from nnunetv2.utilities.plans_handling.plans_handler import ConfigurationManager, PlansManager

from ..errors import InputError
from ..files import OUR_KEY, Json, copy_file, new_folder, read_json, remove_unfinished
from ..parallel import map_cases
from .cropping import Box, Crop, body_box, nonzero_box, whole_box
from .dataset import Case, RawDataset
from .geometry import FIRST_AXES, Array, Orientation, canonical_orientation
from .normalization import require_hounsfield, stated_ct_offset
from .readers import direction_of, read_labels
from .resampling import OrientedShape
from .scans import MOST_VOXELS


@dataclass(frozen=True)
class Layout:
    """How a configuration wants a scan's axes."""

    oriented: bool
    """False for pictures, which have no anatomical directions."""
    first_axis: str
    crop: Crop

    def orientation(self, properties: Json) -> Orientation:
        canonical = self._canonical(properties)
        return canonical.with_first(self.axis(canonical.permute(properties["spacing"])))

    def box(self, data: Array, properties: Json, water: float) -> Box:
        """What is kept of `data` (C, z, y, x), along the axes in which it was read."""
        if self.crop != "body":
            return nonzero_box(data) if self.crop == "nonzero" else whole_box(data.shape[1:])
        canonical = self._canonical(properties)
        ct = canonical.apply(data[0])
        return canonical.inverse().move(body_box(ct, water), ct.shape)

    def axis(self, canonical_spacing: list[float]) -> int:
        """The canonical axis that comes first."""
        return int(np.argmax(canonical_spacing)) if self.first_axis == "thickest" else FIRST_AXES.index(self.first_axis)

    def _canonical(self, properties: Json) -> Orientation:
        direction = direction_of(properties) if self.oriented else np.eye(3)
        if direction is None:
            raise InputError("The image's properties lack its direction. Read it with the reader that the plans name.")
        return canonical_orientation(direction)


class CanonicalPreprocessor(DefaultPreprocessor):
    """`ct_offset` is what water reads in the CT channels. Stating it, even as 0, turns the check for units off."""

    def __init__(self, verbose: bool = False, ct_offset: float | None = None) -> None:
        super().__init__(verbose)
        self.ct_offset = ct_offset

    def run_case(
        self,
        image_files: list[str],
        seg_file: str | None,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: Json | str,
    ) -> tuple[Array, Array | None, Json]:
        reader = plans_manager.image_reader_writer_class()
        data, properties = reader.read_images(image_files)
        seg = None if seg_file is None else read_labels(reader, Path(seg_file), Path(image_files[0]), properties)
        content = read_json(Path(dataset_json)) if isinstance(dataset_json, str) else dataset_json
        try:
            return self.run_case_npy(data, seg, properties, plans_manager, configuration_manager, content)
        except InputError as error:
            raise InputError(f"{image_files[0]}: {error}") from None

    def run_case_npy(
        self,
        data: Array,
        seg: Array | None,
        properties: Json,
        plans_manager: PlansManager,
        configuration_manager: ConfigurationManager,
        dataset_json: Json,
    ) -> tuple[Array, Array | None, Json]:
        """`data` (C, z, y, x) and `seg` (1, z, y, x) on the network's grid, and `properties` with the way back."""
        configuration, ours = configuration_manager, configuration_manager.configuration[OUR_KEY]
        if len(data) != len(ours["intensities"]):
            raise InputError(f"The model takes {len(ours['intensities'])} channels, not {len(data)}. Supply each once.")
        layout = Layout(**ours["layout"])
        orientation = layout.orientation(properties)
        offset = self._stated_offset() if seg is None else 0  # training data has been through the checks
        box = layout.box(data, properties, offset or 0)
        properties["shape_before_cropping"] = data.shape[1:]
        properties["bbox_used_for_cropping"] = [[side.start, side.stop] for side in box]
        data = data[:, *box]
        shape = properties["shape_after_cropping_and_before_resampling"] = OrientedShape.of(data.shape[1:], orientation)

        data = np.array(orientation.apply(data), np.float32, order="C")
        spacing = orientation.permute(properties["spacing"])
        resampling = _target_shape(data.shape[1:], spacing, configuration), spacing, configuration.spacing
        _to_hounsfield(data, ours["intensities"], offset)
        outside = -(~data.any(0, keepdims=True)).astype(np.int8) if any(configuration.use_mask_for_norm) else [None]
        data = self._normalize(data, outside, configuration, ours["intensities"])
        data = configuration.resampling_fn_data(data, *resampling)
        if configuration.configuration["resampling_fn_probabilities"] == "resample_organ_logits":
            shape.image = data
        if seg is not None:
            seg = configuration.resampling_fn_seg(orientation.apply(seg[:, *box]), *resampling).astype(np.int16)
            labels = plans_manager.get_label_manager(dataset_json)
            classes = list(labels.foreground_regions if labels.has_regions else labels.foreground_labels)
            annotated = [[-1, *labels.all_labels]] if labels.has_ignore_label else []
            properties["class_locations"] = self._sample_foreground_locations(seg, classes + annotated)
        return data, seg, properties

    def _stated_offset(self) -> float | None:
        return stated_ct_offset() if self.ct_offset is None else self.ct_offset

    def run(
        self, dataset_name_or_id: int | str, configuration_name: str, plans_identifier: str, num_processes: int
    ) -> None:
        dataset = RawDataset.find(dataset_name_or_id)
        plans = PlansManager(read_json(dataset.preprocessed / f"{plans_identifier}.json"))
        self.ensure(dataset, plans, plans.get_configuration(configuration_name), num_processes)

    def ensure(self, dataset: RawDataset, plans: PlansManager, configuration: Any, workers: int = 4) -> None:
        """Preprocess `dataset`, unless that is done. Its folder appears whole, and concurrent callers wait for one."""
        folder = dataset.preprocessed / configuration.data_identifier
        with dataset.lock():
            if folder.is_dir():
                return
            remove_unfinished(dataset.preprocessed)
            with new_folder(folder) as unfinished:

                def save(case: Case) -> None:
                    files = list(map(str, case.images)), str(case.label)
                    self.run_case_save(str(unfinished / case.name), *files, plans, configuration, dataset.json)
                    copy_file(case.label, dataset.preprocessed / "gt_segmentations" / (case.name + dataset.file_ending))

                map_cases(save, dataset.cases, "Preprocessing", workers)


def _to_hounsfield(data: Array, intensities: dict[str, Json], offset: float | None) -> None:
    for channel, window in zip(data, intensities.values()):
        if offset is None and window.get("hounsfield"):
            require_hounsfield(channel)
        elif offset and "hounsfield" in window:
            channel -= offset


def _target_shape(shape: tuple[int, ...], spacing: list[float], configuration: ConfigurationManager) -> list[int]:
    """A 2D network sees whole slices, resized to its patch whatever their spacing."""
    if len(configuration.patch_size) == 2:
        if 1 in shape[1:]:
            raise InputError("It is a single slice in another plane than the model's. Supply the whole volume.")
        return [shape[0], *configuration.patch_size]
    target = [max(1, int(side)) for side in compute_new_shape(shape, spacing, configuration.spacing)]
    if np.prod(target, dtype=float) > MOST_VOXELS:
        raise InputError(f"A spacing of {spacing} mm makes it {target} voxels on the model's grid. Check its header.")
    return target

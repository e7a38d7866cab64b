"""What our planners share: from the survey of a data set and the user's settings to plans."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar

import numpy as np
from nnunetv2 import paths
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.experiment_planning.experiment_planners.default_experiment_planner import ExperimentPlanner
from nnunetv2.preprocessing.normalization.map_channel_name_to_normalization import get_normalization_scheme

from nnunet_ext.configuring import as_entries, chosen_settings, resolved_configuration
from nnunet_ext.data.checks import require_sound
from nnunet_ext.data.cropping import Crop
from nnunet_ext.data.dataset import RawDataset, dataset_name
from nnunet_ext.data.geometry import FIRST_AXES, Orientation
from nnunet_ext.data.preprocessing import Layout
from nnunet_ext.data.readers import reader_for
from nnunet_ext.data.survey import survey
from nnunet_ext.errors import InputError
from nnunet_ext.files import FORMAT_VERSION, OUR_KEY, Json, copy_file, digest_of, read_json, write_json
from nnunet_ext.settings import with_defaults

_PREPROCESSOR = "CanonicalPreprocessor"
_MOST_ITERATIONS, _MOST_EPOCHS = 250, 1000  # nnU-Net's own schedule


class ExtPlanner(ExperimentPlanner):
    """Takes nnU-Net's planner arguments. `suppress_transpose` has no effect, as each scan is oriented by itself.

    `dataset_json` stands in for the raw data set's, which a machine that only trains need not have.
    """

    method: ClassVar[str]
    configuration_name: ClassVar[str]

    def __init__(
        self,
        dataset_name_or_id: str | int,
        gpu_memory_target_in_gb: float | None = None,
        preprocessor_name: str = _PREPROCESSOR,
        plans_name: str | None = None,
        overwrite_target_spacing: Sequence[float] | None = None,
        suppress_transpose: bool = False,
        dataset_json: Json | None = None,
    ) -> None:
        # The stock constructor is not called: it reads a fingerprint that was taken without reorienting.
        if preprocessor_name not in (_PREPROCESSOR, "DefaultPreprocessor"):  # the planning command passes the latter
            raise InputError(f"{type(self).__name__} needs its own preprocessor. Leave out -preprocessor_name.")
        self.dataset_name = dataset_name(dataset_name_or_id)
        self.raw = RawDataset(Path(paths.nnUNet_raw.get() or "nnUNet_raw", self.dataset_name), dataset_json)
        self.table, self.plans_identifier = (
            self.raw.table,
            plans_name or type(self).__name__.replace("Planner", "Plans"),
        )
        given = {"memory_gb": gpu_memory_target_in_gb, "spacing": overwrite_target_spacing}
        self.given_settings = {key: value for key, value in given.items() if value is not None}
        with self.raw.lock():
            self.facts = survey(self.raw, self.raw.preprocessed / "ext_fingerprint.json")
        if self.raw.folder.is_dir():
            require_sound(self.raw, self.facts)
        if self.table.ignore_label not in (None, self.table.values[-1] + 1):
            raise InputError(f'{self.dataset_name}: "ignore" must be {self.table.values[-1] + 1}. Renumber it.')

    def plan_experiment(self) -> Json:
        """Write the plans. Settings and the user's own configurations are carried over from the last ones."""
        folder, name = self.raw.preprocessed, self.configuration_name
        file = folder / f"{self.plans_identifier}.json"
        old = read_json(file) if file.is_file() else {"configurations": {}}
        chosen = chosen_settings(resolved_configuration(old, name, folder)) if name in old["configurations"] else {}
        chosen |= self.given_settings
        self.plans = self.derive(chosen, name)
        self.plans["configurations"][name] |= as_entries(chosen)
        self.plans["configurations"] |= {key: own for key, own in old["configurations"].items() if key != name}
        with self.raw.lock():
            write_json(file, self.plans)
            copy_file(self.raw.folder / "dataset.json", folder / "dataset.json")
        print(f"Plans were saved to {file}")
        return self.plans

    def derive(self, chosen: Json, name: str) -> Json:
        """Plans with the one configuration `name`, for the `chosen` settings."""
        settings = with_defaults(self.method, chosen)
        fill(settings, "first_axis", self._first_axis())
        oriented = all(case.oriented for case in self.facts.values())
        layout = Layout(oriented, settings["first_axis"], self.crop(settings))
        orientations = [Orientation().with_first(layout.axis(case.spacing)) for case in self.facts.values()]
        shapes = [case.shape_after(layout.crop) for case in self.facts.values()]
        self.shapes = np.array([o.permute(shape) for o, shape in zip(orientations, shapes)])
        self.spacings = np.array([o.permute(case.spacing) for o, case in zip(orientations, self.facts.values())])

        configuration, ours = self.configure(settings)
        schemes, intensities = zip(
            *(self._normalization(channel, settings) for channel in range(len(self.raw.channels)))
        )
        # As in nnU-Net, scans that are mostly zero, such as stripped brains, are z-scored on the rest.
        masked = np.median([np.prod(case.nonzero_shape) / np.prod(case.shape) for case in self.facts.values()]) < 3 / 4
        planar = {"planar": len(configuration["patch_size"]) == 2}
        preprocessing = {
            "preprocessor_name": _PREPROCESSOR,
            "normalization_schemes": list(schemes),
            "use_mask_for_norm": [bool(masked) and scheme == "ZScoreNormalization" for scheme in schemes],
            **{f"resampling_fn_{kind}_kwargs": planar for kind in ("data", "seg", "probabilities")},
            "resampling_fn_data": "resample_image",
            "resampling_fn_seg": "resample_labels",
            "resampling_fn_probabilities": "resample_logits",
        }
        inputs = {"layout": asdict(layout), "intensities": {str(c): window for c, window in enumerate(intensities)}}
        grid = configuration["patch_size" if planar["planar"] else "spacing"]
        data = {case: facts.content for case, facts in self.facts.items()}
        identifier = digest_of([FORMAT_VERSION, preprocessing, inputs, grid, self.raw.json["labels"], data])
        ours |= {"format_version": FORMAT_VERSION, "settings": settings, **inputs, "training": self._training_ranges()}
        configuration |= {"data_identifier": f"{self.method}_{identifier}", "batch_size": settings["batch_size"]}
        return {
            "dataset_name": self.dataset_name,
            "plans_name": self.plans_identifier,
            "original_median_spacing_after_transp": np.median(self.spacings, 0).tolist(),
            "original_median_shape_after_transp": np.median(self.shapes, 0).round().astype(int).tolist(),
            "image_reader_writer": type(reader_for(self.raw.json)).__name__,
            "transpose_forward": [0, 1, 2],
            "transpose_backward": [0, 1, 2],
            "configurations": {name: preprocessing | configuration | {"batch_dice": True, OUR_KEY: ours}},
            "experiment_planner_used": type(self).__name__,
            "label_manager": self.label_manager(),
            "foreground_intensity_properties_per_channel": inputs["intensities"],
        }

    def configure(self, settings: Json) -> tuple[Json, Json]:
        """Fill in the automatic `settings`. Returns the method's stock entries of the configuration, and its own."""
        raise NotImplementedError

    def crop(self, settings: Json) -> Crop:
        raise NotImplementedError

    def label_manager(self) -> str:
        raise NotImplementedError

    def ct_window(self, chosen: list[float] | None, ranges: np.ndarray, hounsfield: bool) -> Json:
        """The properties of `CTWindow`, from each case's minimum, 0.5th and 99.5th percentiles and maximum."""
        raise NotImplementedError

    def other_scheme(self, stock: str) -> str:
        """The normalisation of a channel that is not CT, given nnU-Net's choice."""
        return stock

    def schedule(self, settings: Json, steps: int) -> int:
        """Fill in the length of training, so that it has about `steps` unless the user said otherwise. Returns it."""
        fill(settings, "iterations", min(_MOST_ITERATIONS, max(10, math.ceil(steps / 100))))
        fill(settings, "epochs", min(_MOST_EPOCHS, math.ceil(steps / settings["iterations"])))
        return int(settings["epochs"] * settings["iterations"])

    def volumes_ml(self) -> dict[str, list[float]]:
        """Of each structure, in each case that labels it."""
        volumes: dict[str, list[float]] = {structure.name: [] for structure in self.table.structures}
        for name, case in self.facts.items():
            for structure in (self.table.structures[index] for index in self.table.labelled_in(name)):
                voxels = sum(case.voxels.get(str(value), 0) for value in structure.values)
                volumes[structure.name].append(voxels * math.prod(case.spacing) / 1000)
        return volumes

    def _first_axis(self) -> str:
        """Axial, or the thick axis of anisotropic data, or each scan's own where the data set has no usual one."""
        cases = self.facts.values()
        thin = [case.shape.index(1) for case in cases if 1 in case.shape]
        thick = [int(np.argmax(c.spacing)) for c in cases if max(c.spacing) > ANISO_THRESHOLD * np.median(c.spacing)]
        axes = thin if len(thin) == len(cases) else thick
        if len(axes) <= len(cases) / 2:
            return "axial"
        usual = max(set(axes), key=axes.count)
        return FIRST_AXES[usual] if axes.count(usual) >= 0.9 * len(axes) else "thickest"

    def _normalization(self, channel: int, settings: Json) -> tuple[str, Json]:
        if not self.raw.is_ct[channel]:
            return self.other_scheme(get_normalization_scheme(self.raw.channels[channel]).__name__), {}
        hounsfield = all(case.hounsfield[channel] for case in self.facts.values())
        ranges = np.array([case.intensities[channel] for case in self.facts.values()])
        return "CTWindow", self.ct_window(settings["ct_window"], ranges, hounsfield) | {"hounsfield": hounsfield}

    def _training_ranges(self) -> Json:
        """What the training data spans, for the model card and for flagging scans far outside it."""

        def span(values: Sequence[float]) -> list[float]:
            return [float(f"{bound:.4g}") for bound in (min(values), max(values))]

        return {
            "cases": len(self.facts),
            "scan_length_mm": span((self.shapes * self.spacings)[:, 0].tolist()),
            "scan_width_mm": span((self.shapes * self.spacings)[:, 2].tolist()),
            "volumes_ml": {name: span(each) for name, each in self.volumes_ml().items() if each},
        }


def fill(settings: Json, key: str, value: object) -> None:
    """Set what the user left automatic."""
    if settings[key] is None:
        settings[key] = value

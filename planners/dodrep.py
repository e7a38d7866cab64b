"""The planners of DoDRepNet and of its rivals, which share its spacing, patch and preprocessing."""

import math

import numpy as np
from nnunetv2.configuration import ANISO_THRESHOLD
from nnunetv2.experiment_planning.experiment_planners.network_topology import get_pool_and_conv_props, pad_shape

from nnunet_ext.architectures import describe_network
from nnunet_ext.data.cropping import Crop
from nnunet_ext.data.sides import has_sided_structure
from nnunet_ext.dodrep.network import feature_map_size
from nnunet_ext.errors import InputError
from nnunet_ext.files import Json

from .base import ExtPlanner, fill

_PAPER_PATCH_VOXELS, _PAPER_BATCH, _PAPER_UNIT_HU = 64 * 192 * 192, 16, 325
_SHORTEST_FEATURE_MAP = 4  # as in nnU-Net
_PASSES = 250  # how often training sees each voxel, on average
_PASSES_UNAUGMENTED = 20  # a shorter run does not overfit, and only loses by turning and scaling
_BORROWING, _PATCHES_TO_BORROW = 0.3, 500  # a task that sees fewer needs them all to learn its structures


class DoDRepPlanner(ExtPlanner):
    """The patch grows to the paper's volume; memory beyond that goes into the batch."""

    method, configuration_name = "DoDRep", "3d_fullres"

    def configure(self, settings: Json) -> tuple[Json, Json]:
        if np.median(self.shapes.min(1)) == 1:
            raise InputError(f"{self.dataset_name} holds 2D images, and this network is 3D. Use MoSETrainer.")
        fill(settings, "spacing", self._target_spacing())
        shapes = self.shapes * self.spacings / settings["spacing"]
        median_shape = np.median(shapes, 0).round().clip(1)
        fill(settings, "patch_size", self._patch(settings, median_shape))
        patch = settings["patch_size"]
        topology = self._topology(settings, patch)
        if (multiple := np.prod(topology["strides"], 0)).prod() == 1 or (patch % multiple).any():
            fitting = ",".join(map(str, pad_shape(np.maximum(patch, 8), multiple)))
            raise InputError(f"A patch of {patch} cannot be halved at each stage. Try patch_size={fitting}.")

        patches = np.ceil(shapes.prod(1) / math.prod(patch)).sum()
        fill(
            settings,
            "batch_size",
            max(2, min(self._patches_in_memory(settings, patch), _PAPER_BATCH, int(patches // 20))),
        )
        steps = self.schedule(settings, max(2500, int(_PASSES * patches) // settings["batch_size"]))
        short = steps * settings["batch_size"] < _PASSES_UNAUGMENTED * patches
        fill(settings, "augmentation", "shifts" if short else "light")
        patches_per_task = steps * settings["batch_size"] / len(self.table.tasks)
        fill(settings, "borrowing", _BORROWING if patches_per_task >= _PATCHES_TO_BORROW else 0)
        sgd = settings["optimizer"] == "sgd"
        fill(settings, "learning_rate", 0.01 if sgd else 0.003)
        fill(settings, "lr_warmup_steps", 0 if sgd else min(250, steps // 20))
        fill(settings, "head_width", max(8, 2 * max(map(len, self.table.tasks.values()))))
        common = {
            "task_structures": list(self.table.tasks.values()),
            "input_channels": len(self.raw.channels),
            "float32": settings["precision"] == "float32",
        }
        configuration = {
            "patch_size": patch,
            "median_image_size_in_voxels": median_shape.tolist(),
            "spacing": settings["spacing"],
            "architecture": self.architecture(settings, common | topology),
        }
        return configuration, {"mirror_axes": self._mirror_axes(settings), "usual_voxels": self._usual_voxels(settings)}

    def architecture(self, settings: Json, arguments: Json) -> Json:
        return describe_network("DoDRepNet", **arguments, head_width=settings["head_width"])

    def crop(self, settings: Json) -> Crop:
        return "none" if any(self.raw.is_ct) else "nonzero"  # in CT, zero is water

    def label_manager(self) -> str:
        return self.table.sigmoid_label_manager

    def ct_window(self, chosen: list[float] | None, ranges: np.ndarray, hounsfield: bool) -> Json:
        """From whole scans and not from their labels, so that a later task finds its structure inside the window."""
        seen = float(ranges[:, 1].min()), float(ranges[:, 2].max())
        low, high = chosen or (np.clip(seen, -1000, 1500).tolist() if hounsfield else seen)
        half = max(high - low, 1e-8) / 2
        zero, unit = (min(max(0, low), high), min(half, _PAPER_UNIT_HU)) if hounsfield else (low + half, half)
        return {"low": low, "high": high, "zero": zero, "unit": unit}

    def _target_spacing(self) -> list[float]:
        self.dataset_fingerprint = {"spacings": self.spacings, "shapes_after_crop": self.shapes}
        self.overwrite_target_spacing, self.anisotropy_threshold = None, ANISO_THRESHOLD
        return [round(float(length), 6) for length in self.determine_fullres_target_spacing()]

    def _topology(self, settings: Json, patch: list[int]) -> Json:
        _, strides, kernels, _, _ = get_pool_and_conv_props(settings["spacing"], patch, _SHORTEST_FEATURE_MAP, 999)
        stages = range(min(settings["stages"], len(strides)))
        return {
            "features_per_stage": [
                min(settings["base_features"] << stage, settings["max_features"]) for stage in stages
            ],
            "kernel_sizes": [list(kernels[stage]) for stage in stages],
            "strides": [list(strides[stage]) for stage in stages],
        }

    def _patch(self, settings: Json, median_shape: np.ndarray) -> list[int]:
        """The median scan, cut back along its longest side in mm until it is within the paper's volume and memory."""
        size = np.maximum(median_shape, [1, 8, 8])
        while True:
            multiple = np.prod(self._topology(settings, size.tolist())["strides"], 0)
            patch: list[int] = pad_shape(size.astype(int), multiple).tolist()
            if math.prod(patch) <= _PAPER_PATCH_VOXELS and self._patches_in_memory(settings, patch) >= (
                settings["batch_size"] or 2
            ):
                return patch
            if size.max() <= 16:
                raise InputError("No patch fits in memory. Raise memory_gb, or lower batch_size or max_features.")
            axis = np.argmax(size * settings["spacing"] * (size > 16))
            size[axis] = max(16, size[axis] - max(1, size[axis] // 32))

    def _patches_in_memory(self, settings: Json, patch: list[int]) -> int:
        topology = self._topology(settings, patch)
        widths, element = topology["features_per_stage"], 4 if settings["precision"] == "float32" else 2
        kernel_elements = 125 * 2 * sum(width**2 for width in widths) * 1.15
        weights = 16 * 1.4 * kernel_elements  # with gradients and two moments
        kernels = (4 + element) * kernel_elements  # fused anew for each task in a batch
        activations = 1.2 * element * feature_map_size(patch, widths, topology["strides"])
        free = 0.9 * settings["memory_gb"] * 2**30 - weights
        return int(max(free // (activations + kernels), (free - kernels * len(self.table.tasks)) // activations))

    def _usual_voxels(self, settings: Json) -> dict[str, int]:
        """Each structure's median size where it occurs, as far as a patch holds it."""
        voxel_ml, patch = math.prod(settings["spacing"]) / 1000, math.prod(settings["patch_size"])
        medians = {name: np.median([ml for ml in each if ml] or [0]) for name, each in self.volumes_ml().items()}
        return {name: min(round(median / voxel_ml), patch) for name, median in medians.items()}

    def _mirror_axes(self, settings: Json) -> list[int]:
        fixed_axes = settings["first_axis"] != "thickest"
        fill(
            settings, "mirror", "sideways" if fixed_axes and not has_sided_structure(self.table, self.facts) else "none"
        )
        if not fixed_axes and settings["mirror"] in ("sideways", "unsided"):
            raise InputError("With first_axis=thickest, no axis always runs sideways. Set mirror to none or all.")
        sideways = 0 if settings["first_axis"] == "sagittal" else 2
        others = [axis for axis in range(3) if axis != sideways]
        return {"none": [], "sideways": [sideways], "unsided": others, "all": [0, 1, 2]}[settings["mirror"]]


class DoDNetPlanner(DoDRepPlanner):
    def architecture(self, settings: Json, arguments: Json) -> Json:
        return super().architecture(settings, arguments | {"experts": False})


class PartialLabelPlanner(DoDRepPlanner):
    def architecture(self, settings: Json, arguments: Json) -> Json:
        return describe_network("PartialLabelNet", **arguments)

"""MoSE's planner."""

import math
from pathlib import Path

import numpy as np

from nnunet_ext.architectures import describe_network
from nnunet_ext.data.cropping import Crop
from nnunet_ext.data.usual import FEWEST_CASES, usual_range
from nnunet_ext.errors import InputError
from nnunet_ext.files import Json
from nnunet_ext.inference.organs import OrganRules
from nnunet_ext.mose.encoder import PIXELS_PER_TOKEN, SAM_SIZES

from .base import ExtPlanner, fill

_PAPER_SLICE_SIZE, _PAPER_WINDOW, _PAPER_PASSES, _PAPER_WARMUP = 384, (-200, 400), 150, 500
_SMALLEST_SLICE, _LARGEST_BATCH = 96, 32
_LEAST_SOLIDITY, _SIZE_RANGE = 0.05, 5
_DECODER_RATE = 0.3


class MoSEPlanner(ExtPlanner):
    """Slices, resized to one square, so that the shape dictionary always sees anatomy at the same place."""

    method, configuration_name = "MoSE", "2d"

    def configure(self, settings: Json) -> tuple[Json, Json]:
        table, slices = self.table, int(self.shapes[:, 0].sum())
        if len(table.tasks) > 1:
            raise InputError(f"{self.dataset_name} is partially labelled. Use DoDRepTrainer, or complete-labels first.")
        if not table.overlapping and table.values != list(range(1, len(table.values) + 1)):
            raise InputError(
                f"{self.dataset_name} has the label values {table.values}. Renumber them 1, 2, 3 and so on."
            )
        side = PIXELS_PER_TOKEN * math.ceil(np.median(self.shapes[:, 1:].max(1)) / PIXELS_PER_TOKEN)
        fill(settings, "slice_size", min(max(side, _SMALLEST_SLICE), _PAPER_SLICE_SIZE))
        fill(settings, "top_k", math.ceil(settings["experts"] / 2))
        fill(settings, "batch_size", max(2, min(self._slices_in_memory(settings), _LARGEST_BATCH, slices // 20)))
        steps = self.schedule(settings, max(1000, _PAPER_PASSES * slices // settings["batch_size"]))
        fill(settings, "warmup_steps", min(_PAPER_WARMUP, steps // 5))
        fill(settings, "lr_warmup_steps", min(250, steps // (5 if settings["recipe"] == "paper" else 12)))
        gentle = settings["recipe"] != "paper" and settings["sam_weights"] != "random"
        fill(settings, "decoder_learning_rate", settings["learning_rate"] * (_DECODER_RATE if gentle else 1))
        settings["sam_weights"] = Path(settings["sam_weights"]).name  # plans travel with the model; paths stay here

        size = settings["slice_size"]
        network = describe_network(
            "MoSE",
            input_channels=len(self.raw.channels),
            classes=len(table.structures),
            background=not table.overlapping,
            follow_edges=settings["enlarging"] == "edges",
            float32=settings["precision"] == "float32",
            **{key: settings[key] for key in ("sam_model", "slice_size", "adapter_width", "experts", "top_k")},
        )
        configuration = {
            "patch_size": [size, size],
            "median_image_size_in_voxels": [size, size],
            "spacing": (np.median(self.shapes * self.spacings, 0)[1:] / size).round(6).tolist(),
            "architecture": network,
        }
        return configuration | self._organ_rules(settings), {"mirror_axes": [], "mean_shares": self._mean_shares()}

    def _organ_rules(self, settings: Json) -> Json:
        """The configuration's entries for what prediction does to one-piece organs."""
        sizes_mm = self._one_piece()
        blending, weight = settings["blending"], settings["intensity_weight"] if self._one_organ_in_ct() else 0
        rules = OrganRules(
            one_piece=list(sizes_mm) if settings["strays"] == "remove" else [],
            blending_mm={name: float(f"{blending * size:.3g}") for name, size in sizes_mm.items() if blending},
            intensity_weights={name: weight for name in sizes_mm if weight},
        )
        if not any(vars(rules).values()):
            return {}
        structures = [[s.name, list(s.values), s.value] for s in self.table.structures]
        arguments = {"planar": True, "structures": structures, **vars(rules)}
        return {"resampling_fn_probabilities": "resample_organ_logits", "resampling_fn_probabilities_kwargs": arguments}

    def _one_organ_in_ct(self) -> bool:
        """Only then is a histogram safe: MRI's intensities drift within a scan, and rival organs would trade pixels."""
        structures = self.table.structures
        return list(self.raw.is_ct) == [True] and sum(s.is_outermost(structures) for s in structures) == 1

    def _one_piece(self) -> dict[str, float]:
        """The single, solid organs of a steady size, each with the side in mm of a cube of its median volume.

        A lesion varies in size and may have satellites. A thin organ is often predicted with gaps.
        """
        sizes_mm, volumes, structures = {}, self.volumes_ml(), self.table.structures
        for structure in (s for s in structures if s.is_outermost(structures)):
            solidity, _ = usual_range([case.solidity.get(structure.name, 0) for case in self.facts.values()])
            small, large = usual_range(volumes[structure.name])
            if len(self.facts) >= FEWEST_CASES and solidity >= _LEAST_SOLIDITY and large <= _SIZE_RANGE * small:
                sizes_mm[structure.name] = 10 * float(np.cbrt(np.median(volumes[structure.name])))
        return sizes_mm

    def _mean_shares(self) -> dict[str, float]:
        """How much of a scan each structure fills."""
        scans_ml = (self.shapes * self.spacings).prod(1) / 1000
        return {name: float(f"{np.mean(each / scans_ml):.4g}") for name, each in self.volumes_ml().items()}

    def _slices_in_memory(self, settings: Json) -> int:
        sam, tokens = SAM_SIZES[settings["sam_model"]], (settings["slice_size"] // PIXELS_PER_TOKEN) ** 2
        element = 4 if settings["precision"] == "float32" else 2
        frozen, trained = 12 * sam.depth * sam.width**2, 4 * sam.depth * sam.width * settings["adapter_width"] + 5e6
        weights = (4 + element) * frozen + 18 * (trained + 16 * tokens * settings["experts"])
        each_slice = element * tokens * (24 * sam.depth * sam.width + 24000 * len(self.table.structures))
        return int((0.85 * settings["memory_gb"] * 2**30 - weights) // each_slice)

    def crop(self, settings: Json) -> Crop:
        """To the body, so that field of view and table do not move the shapes. Only CT says reliably what is air."""
        safe = all(case.body_shape for case in self.facts.values())
        return "body" if settings["crop"] == "body" and safe else "none"

    def label_manager(self) -> str:
        return "SigmoidLabelManager" if self.table.overlapping else "LabelManager"

    def ct_window(self, chosen: list[float] | None, ranges: np.ndarray, hounsfield: bool) -> Json:
        """The paper's window, narrowed to the training scans' range: what lies beyond it was never learned."""
        seen = float(ranges[:, 0].min()), float(ranges[:, 3].max())
        low, high = chosen or (np.clip(_PAPER_WINDOW, *seen).tolist() if hounsfield else seen)
        return {"low": low, "high": high, "zero": low, "unit": max(high - low, 1e-8)}

    def other_scheme(self, stock: str) -> str:
        return "PercentileRescale" if stock == "ZScoreNormalization" else stock

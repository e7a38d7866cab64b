"""Noticing that a scan, or what was found in it, is unlike anything in training."""

from ..files import Json

_FACTOR = 2  # beyond the training range


def range_flags(training: Json, properties: Json, volumes_ml: dict[str, float]) -> list[str]:
    """`training` holds the ranges that the planner recorded, and `properties` come from the preprocessor."""
    shape = properties["shape_after_cropping_and_before_resampling"]
    length, _, width = shape.orientation.permute([side * mm for side, mm in zip(shape, properties["spacing"])])
    measures = [
        ("scan length", length, training["scan_length_mm"], "mm"),
        ("scan width", width, training["scan_width_mm"], "mm"),
        *((name, volume, training["volumes_ml"][name], "mL") for name, volume in volumes_ml.items()),
    ]
    return [
        f"{name} is {value:.4g} {unit}, against {low:g} to {high:g} in training"
        for name, value, (low, high), unit in measures
        if not low / _FACTOR <= value <= high * _FACTOR
    ]

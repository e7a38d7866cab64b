"""Simulated differences between hospitals, for choosing settings on held-out patients of one."""

from collections.abc import Callable

import numpy as np
from scipy import ndimage

from nnunet_ext.data.geometry import Array

Shift = Callable[[Array, Array], tuple[Array, Array]]
"""Hounsfield units and labels (z, y, x) -> both, changed."""


def enhancement(factor: float) -> Shift:
    """Scales what contrast agent adds to soft tissue, taken as everything above 40 HU in a smoothed copy."""
    return lambda ct, labels: (ct + (factor - 1) * (ndimage.gaussian_filter(ct, (0, 2, 2)) - 40).clip(0), labels)


def noise(deviation_hu: float) -> Shift:
    return lambda ct, labels: (
        ct + np.random.default_rng(0).normal(0, deviation_hu, ct.shape) * (ct > ct.min()),
        labels,
    )


def field_of_view(factor: float, offset: float) -> Shift:
    """Widens the field of view by `factor`, and moves the table by the share `offset` of it."""

    def move(array: Array, order: int) -> Array:
        centre = np.array(array.shape[1:]) / 2
        start = centre * (1 - factor) + [2 * offset * centre[0], 0]
        return np.stack(
            [ndimage.affine_transform(s, [factor] * 2, start, order=order, cval=array.min()) for s in array]
        )

    return lambda ct, labels: (move(ct, 1), move(labels, 0))


SHIFTS: dict[str, Shift] = {
    "unchanged": lambda ct, labels: (ct, labels),
    "more contrast": enhancement(1.7),
    "unenhanced": enhancement(0.25),
    "low dose": noise(30),
    "wide view": field_of_view(1.25, -0.04),
    "narrow view": field_of_view(0.82, 0.05),
}

DEGRADATIONS: dict[str, Shift] = {
    "very noisy": noise(90),
    "blurred": lambda ct, labels: (ndimage.gaussian_filter(ct, (0, 5, 5)), labels),
    "saturated": enhancement(4),
    "very wide view": field_of_view(2, 0.1),
    "very narrow view": field_of_view(0.5, -0.1),
    "on the side": lambda ct, labels: (np.rot90(ct, axes=(1, 2)), np.rot90(labels, axes=(1, 2))),
}

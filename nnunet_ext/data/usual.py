"""What a data set's cases have in common, allowing for a few that are mislabelled."""

from collections.abc import Sequence

import numpy as np

from .geometry import Array

FEWEST_CASES = 5
"""From which a rule about all cases is drawn."""
_OUTLIERS = 2  # percent of the cases, at either end


def usual_range(values: Sequence[float] | Array) -> tuple[float, float]:
    """The least and the greatest of `values`, one for each case, without the outliers."""
    ordered, spare = np.sort(values), (len(values) - 1) * _OUTLIERS // 100
    return float(ordered[spare]), float(ordered[-1 - spare])

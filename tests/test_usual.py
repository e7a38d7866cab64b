import numpy as np
import pytest

from nnunet_ext.data.usual import usual_range


@pytest.mark.parametrize("cases", [1, 5, 50, 51, 100, 101, 777])
def test_the_usual_range_reaches_the_cases_at_or_beyond_the_2nd_and_98th_percentile(cases):
    values = np.random.default_rng(cases).normal(size=cases)
    expected = np.percentile(values, 2, method="lower"), np.percentile(values, 98, method="higher")
    assert usual_range(values) == expected

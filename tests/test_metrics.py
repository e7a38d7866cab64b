import numpy as np
import pytest
from medpy.metric import binary
from scipy import ndimage

from nnunet_ext.evaluation import metrics
from nnunet_ext.evaluation.metrics import score


def test_shifted_square_on_paper():
    # R B B P    Rows are 1 mm apart and columns 2 mm. Each 3 x 3 square has 8 surface pixels. Of the reference's,
    # R B B P    4 are on the prediction's surface, the left column's 3 are 2 mm from it, and the middle of the
    # R B B P    right column is 1 mm from it. The other direction mirrors this.
    reference = np.zeros((5, 6), bool)
    reference[1:4, 1:4] = True
    found = score(np.roll(reference, 1, axis=1), reference, (1, 2), tolerance_mm=1)
    assert found == pytest.approx({"dice": 2 * 6 / 18, "hd": 2, "hd95": 2, "nsd": 10 / 16})


def test_hd95_pools_both_directions():
    # Distances 0 and 0 for the shared voxel and 5 for the stray one: the percentile's rank is 0.95 * 2 = 1.9.
    reference, prediction = np.zeros((2, 4, 4, 4), bool)
    reference[0, 0, 0] = prediction[0, 0, 0] = prediction[1, 0, 2] = True
    found = score(prediction, reference, (3, 7, 2))
    assert found == pytest.approx({"dice": 2 / 3, "hd": 5, "hd95": 0.9 * 5, "nsd": 2 / 3})


@pytest.mark.parametrize(("shape", "spacing", "diagonal"), [((3, 2), (1, 2), 5), ((2, 3, 2), (1, 1, 3), 7)])
def test_empty_masks_have_stated_results(shape, spacing, diagonal):
    empty, full = np.zeros(shape, bool), np.ones(shape, bool)
    worst = {"dice": 0, "hd": diagonal, "hd95": diagonal, "nsd": 0}
    assert score(empty, full, spacing) == score(full, empty, spacing) == pytest.approx(worst)
    assert score(empty, empty, spacing) == {"dice": 1, "hd": 0, "hd95": 0, "nsd": 1}


def test_tolerance_allows_for_float32_spacing():
    reference = np.array([[True, False, False, False]])
    assert score(reference[:, ::-1], reference, (1, float(np.float32(0.1))), tolerance_mm=0.3)["nsd"] == 1


@pytest.mark.parametrize("far_cost", [0, 10**9], ids=["tree", "transform"])
@pytest.mark.parametrize("seed", range(20))
def test_random_masks_agree_with_medpy(seed, far_cost, monkeypatch):
    monkeypatch.setattr(metrics, "_VOXELS_PER_FAR_QUERY", far_cost)
    random = np.random.default_rng(seed)
    shape = random.integers(1 if seed % 5 == 0 else 8, 30, 2 + seed % 2)
    spacing = random.uniform(0.3, 5, len(shape)).tolist()
    fields = (ndimage.gaussian_filter(random.random(shape), random.uniform(0, 3)) for _ in range(2))
    prediction, reference = (field >= np.quantile(field, random.uniform(0.3, 1)) for field in fields)
    distances = getattr(binary, "__surface_distances")
    pooled = np.hstack([distances(prediction, reference, spacing), distances(reference, prediction, spacing)])
    assert score(prediction, reference, spacing, tolerance_mm=2.5) == pytest.approx(
        {
            "dice": binary.dc(prediction, reference),
            "hd": binary.hd(prediction, reference, spacing),
            "hd95": binary.hd95(prediction, reference, spacing),
            "nsd": np.mean(pooled <= 2.5),
        }
    )

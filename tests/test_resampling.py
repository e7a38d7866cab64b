import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.preprocessing.resampling.default_resampling import resample_data_or_seg_to_shape
from scipy import ndimage

from nnunet_ext.data.geometry import Orientation
from nnunet_ext.data.resampling import OrientedShape, resample_image, resample_labels, resample_logits
from nnunet_ext.inference.tiling import logit_slabs, with_mirroring


def case(seed):
    """Smooth data, a new shape, and both spacings. Odd seeds have thick slices."""
    random = np.random.default_rng(seed)
    old, new = (random.integers([1, 8, 8], [45, 70, 70]) for _ in range(2))
    data = ndimage.gaussian_filter(random.normal(size=(2, *old)), (0, 2, 2, 2)).astype(np.float32)
    spacing = [5.0, 1.0, 1.0] if seed % 2 else [1.0, 1.0, 1.0]
    return data, new.tolist(), spacing, spacing


@pytest.mark.parametrize("seed", range(8))
def test_images_match_nnunets_cubic_resampling(seed):
    data, *arguments = case(seed)
    data[:, :, 0, 0], data[:, :, -1, -1] = -9, 9  # nnU-Net clips each thick slice to its own range
    expected = resample_data_or_seg_to_shape(data, *arguments, order=3, force_separate_z=None)
    assert np.allclose(resample_image(data, *arguments, planar=False), expected, atol=2e-4)


@pytest.mark.parametrize("seed", range(8))
def test_logits_match_nnunets_linear_resampling_in_the_readers_axis_order(seed):
    (data, shape, old, new), orientation = case(seed), Orientation((2, 0, 1), (True, False, True))
    back = orientation.inverse()
    found = resample_logits(data, OrientedShape.of(back.permute(shape), orientation), old, back.permute(new), False)
    expected = resample_data_or_seg_to_shape(data, shape, old, new, order=1, force_separate_z=None)
    assert np.allclose(orientation.apply(found.numpy()), expected, atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_labels_match_nnunets(seed):
    data, *arguments = case(seed)
    labels = np.digitize(data[:1], [-0.5 * data.std(), data.std()]).astype(np.uint8) * 100
    expected = resample_data_or_seg_to_shape(labels, *arguments, is_seg=True, order=1, force_separate_z=None)
    assert (
        np.mean(resample_labels(labels, *arguments, planar=False) == expected) > 0.995
    )  # ties, and three-way meetings


@pytest.mark.parametrize("shape", [(5, 30, 9), (8, 12, 10), (23, 25, 31), (9, 7, 10)])
@pytest.mark.parametrize("step", [0.5, 1])
def test_streamed_tiles_match_nnunets_sliding_window(shape, step):
    network = torch.nn.Sequential(torch.nn.Conv3d(1, 2, 3, padding=1), torch.nn.InstanceNorm3d(2)).requires_grad_(False)
    image, patch, cpu = torch.randn(1, *shape), [8, 12, 10], torch.device("cpu")
    stock = nnUNetPredictor(step, device=cpu, allow_tqdm=False)
    stock.network, stock.allowed_mirroring_axes = network, (0, 2)
    stock.configuration_manager = type("Configuration", (), {"patch_size": patch})
    stock.label_manager = type("Labels", (), {"num_segmentation_heads": 2})
    found = torch.cat(list(logit_slabs(with_mirroring(network, (0, 2)), image, patch, step, cpu)), 1)
    error = (found - stock.predict_sliding_window_return_logits(image)).abs()
    assert error.shape == (2, *shape) and error.quantile(0.9) < 5e-3  # nnU-Net's float16 weights underflow in corners

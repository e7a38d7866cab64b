import itertools

import numpy as np
import torch
import torch.nn.functional as F

from nnunet_ext.mose.enlarging import enlarged_along_edges


def around(array, row, column):
    return array[max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2].ravel()


def mean_nearby(array):
    return np.reshape([around(array, *at).mean() for at in np.ndindex(array.shape)], array.shape)


def bilinear(array):
    return F.interpolate(torch.as_tensor(array)[None, None], scale_factor=4, mode="bilinear")[0, 0].numpy()


def test_it_is_a_ridge_regression_in_each_neighbourhood(device):
    logits, slice_, strengths = torch.randn(3, 5, 5).double(), torch.rand(20, 20).double(), [0, 0.4, 1]
    found = enlarged_along_edges(*(t.to(device) for t in (logits[None], slice_[None, None], logits.new(strengths))))
    guide = mean_nearby(slice_.numpy())
    small = guide.reshape(5, 4, 5, 4).mean((1, 3))
    for own, strength, result in zip(logits.numpy(), strengths, found[0].cpu()):
        lines = np.zeros((2, 5, 5))
        for row, column in itertools.product(range(5), repeat=2):
            x, y = around(small, row, column), around(own, row, column)
            system = np.vstack([np.c_[x, np.ones(len(x))], [(1e-3 * len(x)) ** 0.5, 0]])
            lines[:, row, column] = np.linalg.lstsq(system, [*y, 0], rcond=None)[0]
        slope, intercept = (bilinear(mean_nearby(each)) for each in lines)
        assert np.allclose(result, strength * (slope * guide + intercept) + (1 - strength) * bilinear(own))


def test_an_outline_between_two_coarse_pixels_moves_to_the_edge():
    organ = (torch.arange(48) >= 22).expand(1, 1, 48, 48)
    logits = torch.where(torch.arange(12) >= 6, 8.0, -8.0).expand(1, 1, 12, 12)  # two pixels too far
    plain, guided = (enlarged_along_edges(logits, 0.2 + 0.5 * organ, torch.tensor([s])) > 0 for s in (0.0, 1.0))
    assert (plain != organ).sum() == 2 * 48 and (guided != organ).sum() <= 48

import pytest
import torch

from nnunet_ext.trainers.averaging import TailAverage


@pytest.mark.parametrize("share, expected", [(0, 100), (0.1, 100), (0.3, (64 + 81 + 100) / 3), (1, 38.5)])
def test_the_last_step_leaves_the_mean_of_the_tail(share, expected):
    trained, frozen = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(()), requires_grad=False)
    average = TailAverage([trained, frozen], 10, share)
    for step in range(1, 11):
        trained.data.fill_(step**2), frozen.fill_(step)
        average.update(step)
        assert trained.item() == pytest.approx(expected if step == 10 else step**2)
    assert frozen.item() == 10

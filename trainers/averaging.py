"""Averaging the weights over the last steps of a run, which takes out the noise of the last batches."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class TailAverage:
    """After the last of `steps`, the trained `parameters` become their own mean over the last `share` of them."""

    def __init__(self, parameters: Iterable[nn.Parameter], steps: int, share: float) -> None:
        self.parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self.steps, self.length, self.means = steps, round(share * steps), list[Tensor]()

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        count = steps_done - (self.steps - self.length)
        if count == 1:
            self.means = [parameter.clone() for parameter in self.parameters]
        elif count > 1:
            self.means = [mean.to(now.device).lerp_(now, 1 / count) for mean, now in zip(self.means, self.parameters)]
        if steps_done == self.steps:
            for parameter, mean in zip(self.parameters, self.means):
                parameter.copy_(mean)
            self.means = []

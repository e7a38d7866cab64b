"""The optimiser and its learning rate, which changes at every step."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from nnunet_ext.files import Json


def make_optimizer(network: nn.Module, settings: Json, rate_of: Callable[[str], float]) -> torch.optim.Optimizer:
    """Each group of parameters keeps its `peak_lr`, which `rate_of` gives for a parameter's name."""
    by_rate = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            by_rate[rate_of(name)].append(parameter)
    groups = [{"params": parameters, "lr": rate, "peak_lr": rate} for rate, parameters in by_rate.items()]
    decay = settings["weight_decay"]
    if settings["optimizer"] == "sgd":
        return torch.optim.SGD(groups, momentum=settings["momentum"], nesterov=True, weight_decay=decay, fused=True)
    return torch.optim.AdamW(groups, betas=(0.9, settings["adam_beta2"]), weight_decay=decay, fused=True)


def rate_factor(step: int, settings: Json) -> float:
    """A linear rise to 1 over the warm-up, then a polynomial decay to 0 at the end."""
    warmup, total = settings["lr_warmup_steps"], settings["epochs"] * settings["iterations"]
    if step < warmup:
        return float((step + 1) / warmup)
    return float((1 - (step - warmup) / max(1, total - warmup)) ** settings["lr_power"])

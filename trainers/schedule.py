"""The optimiser and its learning rate, which changes at every step."""

from collections import defaultdict
from collections.abc import Callable

import torch
from torch import nn

from nnunet_ext.files import Json

from .muon import KernelMuon


def make_optimizer(network: nn.Module, settings: Json, rate_of: Callable[[str], float]) -> torch.optim.Optimizer:
    """Each group of parameters keeps its `peak_lr`, which `rate_of` gives for a parameter's name."""
    by_rule = defaultdict(list)
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            muon = settings["optimizer"] == "muon" and parameter.ndim == 5
            by_rule[settings["muon_learning_rate"] if muon else rate_of(name), muon].append(parameter)
    groups = [{"params": own, "lr": rate, "peak_lr": rate, "muon": muon} for (rate, muon), own in by_rule.items()]
    options = {"weight_decay": settings["weight_decay"], "fused": True}
    if settings["optimizer"] == "sgd":
        return torch.optim.SGD(groups, momentum=settings["momentum"], nesterov=True, **options)
    kind = KernelMuon if settings["optimizer"] == "muon" else torch.optim.AdamW
    return kind(groups, betas=(settings["adam_beta1"], settings["adam_beta2"]), **options)


def rate_factor(step: int, settings: Json) -> float:
    """A linear rise to 1 over the warm-up, then a polynomial decay to 0 at the end."""
    warmup, total = settings["lr_warmup_steps"], settings["epochs"] * settings["iterations"]
    if step < warmup:
        return float((step + 1) / warmup)
    return float((1 - (step - warmup) / max(1, total - warmup)) ** settings["lr_power"])

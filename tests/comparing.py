"""Comparing a tuned operation with its plain form."""

import torch


def relative_error(found, expected):
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_same_values_and_gradients(tuned, plain, inputs, tolerance=1e-4):
    """Call both without arguments, and compare their results and the gradients of `inputs` under one random loss."""
    found, expected = ([r] if torch.is_tensor(r) else list(r) for r in (tuned(), plain()))
    assert [f.shape for f in found] == [e.shape for e in expected]
    upstream = [torch.randn(e.shape, device=e.device) for e in expected]
    for results in (found, expected):
        results += torch.autograd.grad(sum((r * u).sum() for r, u in zip(results, upstream)), inputs)
    errors = [relative_error(f, e) for f, e in zip(found, expected)]
    assert all(error < tolerance for error in errors), errors

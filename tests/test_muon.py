import torch
from comparing import relative_error

from nnunet_ext.trainers.muon import KernelMuon


def test_kernels_move_as_under_torchs_muon_and_the_rest_as_under_adamw():
    kernel, bias = torch.zeros(6, 3, 3, 3, 4, requires_grad=True), torch.zeros(6, requires_grad=True)
    matrix, other_bias = torch.zeros(6, 108, requires_grad=True), torch.zeros(6, requires_grad=True)
    ours = KernelMuon([{"params": [kernel], "muon": True}, {"params": [bias]}], lr=0.02)
    references = torch.optim.Muon([matrix], lr=0.02, weight_decay=0), torch.optim.AdamW([other_bias], lr=0.02)
    for _ in range(4):
        kernel.grad, bias.grad = torch.randn_like(kernel), torch.randn_like(bias)
        matrix.grad, other_bias.grad = kernel.grad.flatten(1).clone(), bias.grad.clone()
        for optimizer in ours, *references:
            optimizer.step()
        ours.load_state_dict(ours.state_dict())
    assert relative_error(kernel.flatten(1), matrix) < 0.03  # both iterate in bfloat16
    assert torch.equal(bias, other_bias)

import copy

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_values_and_gradients, relative_error

from nnunet_ext.dodrep.convolutions import MoDEConv
from nnunet_ext.dodrep.fusing import FusedDoDRepNet, fused_weights
from nnunet_ext.dodrep.network import DoDRepNet
from nnunet_ext.dodrep.partial_label import PartialLabelNet
from nnunet_ext.kernels.convolution import convolve, prepare_kernel
from nnunet_ext.losses import SegmentationLoss

TINY = {
    "task_structures": [[0, 1], [2], [3, 1, 4]],
    "input_channels": 1,
    "features_per_stage": [8, 16, 16],
    "kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]],
    "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]],
    "float32": True,
}


def tiny(kind=DoDRepNet, **options):
    network = kind(**TINY | options)
    for name, parameter in network.named_parameters():
        if name.endswith(("gates", "mixing")):
            torch.nn.init.normal_(parameter)
    return network


def patches(count, device="cpu"):
    return torch.randn(count, 1, 8, 24, 24, device=device)


@pytest.mark.parametrize("extent", [(3, 3, 3), (1, 3, 3)])
def test_gatrep_equals_the_gated_sum_of_five_experts(extent):
    mode, x = MoDEConv(3, 4, extent, tasks=2), torch.randn(2, 3, 7, 13, 12, requires_grad=True)
    torch.nn.init.normal_(mode.gates)

    def conv(image, kernel):
        return F.conv3d(image, kernel.movedim(-1, 1), padding="same")

    def pool(reach):
        sides = [1 + reach * (side - 1) for side in extent]
        return F.avg_pool3d(x, sides, 1, [side // 2 for side in sides])

    def plain():
        experts = [conv(x, mode.conv1), conv(x, mode.conv3), conv(x, mode.conv5)]
        experts += [conv(pool(1), mode.pool3), conv(pool(2), mode.pool5)]
        gates = (torch.tensor([0.0, 1.0]) @ mode.gates.flatten(1)).view(5, 4).softmax(0)
        return sum(gate[:, None, None, None] * expert for gate, expert in zip(gates, experts))

    def fused():
        return convolve(x, prepare_kernel(mode.raw_kernel(1), x, (1, 1, 1)), (1, 1, 1))

    assert_same_values_and_gradients(fused, plain, [x, *mode.parameters()])
    raw = mode.raw_kernel(1)
    variance, mean = torch.var_mean(raw, (1, 2, 3, 4), correction=0, keepdim=True)
    assert relative_error(mode(x, 1), conv(x, (raw - mean) / variance.sqrt())) < 1e-5


def test_the_head_is_three_layers_generated_from_the_bottleneck_and_the_task():
    head, pooled, reduced = tiny().head, torch.randn(2, 16), torch.randn(2, 3, 4, 5, 8)

    def plain(sample):
        x, code = reduced[sample], torch.tensor([0.0, 0.0, 1.0])
        generated = torch.cat([head.hidden_weight, head.hidden_bias.T], 1) @ torch.cat([pooled[sample], code])
        for layer in generated.view(2, 8, 9):
            x = F.linear(x, layer[:, :8], layer[:, 8]).relu()
        last = head.output_weight[3:] @ pooled[sample] + head.output_bias[3:]
        return F.linear(x, last[:, :8], last[:, 8]).movedim(-1, 0)

    tables = [head.hidden_weight, head.hidden_bias, head.output_weight, head.output_bias]
    assert_same_values_and_gradients(
        lambda: head(pooled, reduced, 2), lambda: torch.stack([plain(0), plain(1)]), tables
    )


@torch.no_grad()
def test_a_new_head_passes_every_feature_on_and_finds_nothing():
    head, pooled = tiny().head, torch.zeros(1, 16)
    reduced = torch.cat([torch.zeros(1, 8), -0.5 * torch.eye(8)]).view(1, 1, 1, 9, 8)
    logits = head(pooled, reduced, 1).flatten()
    assert torch.allclose(logits, -4 + F.pad(-0.5 * head.output_bias[2, :8], (1, 0)), atol=1e-5)


@torch.no_grad()
def test_the_stem_sees_intensity_and_not_only_edges():
    stem = tiny().stem
    inner = stem(torch.ones(1, 1, 3, 3, 3), 0)[0, :, 1, 1, 1]
    weights = stem.weight.flatten(1)
    assert torch.allclose(inner, weights.sum(1) / weights.square().mean(1).sqrt(), atol=1e-5) and inner.abs().max() > 1


def test_the_default_topology_is_the_papers():
    with torch.device("meta"):
        network = DoDRepNet(task_structures=[[0, 1]] * 7)
    assert [block.second.shape for block in network.encode] == [(w, 5, 5, 5, w) for w in (32, 64, 128, 256, 256)]
    assert [block.first.shape[::4] for block in network.decode] == [(128, 256), (64, 128), (32, 64), (32, 32)]
    assert len(network.head.hidden_weight) + 2 * network.head.output_bias.shape[1] == 162  # table 2's controller


@pytest.mark.parametrize("kind", [DoDRepNet, PartialLabelNet])
def test_a_mixed_batch_equals_its_samples_run_alone(kind, device):
    network, images, tasks = tiny(kind).to(device), patches(4, device), [2, 0, 2, 1]
    trainable = [
        parameter for name, parameter in network.named_parameters() if "weight" in name and parameter.requires_grad
    ]
    assert_same_values_and_gradients(
        lambda: network(images, tasks),
        lambda: torch.cat([network(image[None], [task]) for image, task in zip(images, tasks)]),
        trainable,
        tolerance=5e-3,
    )


@pytest.mark.parametrize("options", [{}, {"experts": False}])
@torch.no_grad()
def test_without_a_task_every_structure_is_returned(options):
    network, image = tiny(**options).eval(), patches(1)
    first, second, third = (network(image, [task])[0] for task in range(3))
    expected = torch.stack([first[0], (first[1] + third[1]) / 2, second[0], third[0], third[2]])
    assert torch.allclose(network(image)[0], expected, atol=1e-5)


@pytest.mark.parametrize("kind", [DoDRepNet, PartialLabelNet])
def test_every_trainable_parameter_gets_a_gradient(kind, device):
    network = tiny(kind, float32=False).to(device)
    network(patches(2, device), [0, 1]).square().mean().backward()
    assert [name for name, p in network.named_parameters() if p.requires_grad and p.grad is None] == []
    assert all(p.grad.any() for name, p in network.named_parameters() if p.requires_grad and "conv.bias" not in name)


def test_an_unlabelled_structure_gives_no_gradient():
    network, loss = tiny(), SegmentationLoss([[1], [2], [3], [4], [5]])
    logits = network(patches(1), [1])
    logits.retain_grad()
    loss(logits, 3 * torch.randint(2, (1, 1, 8, 24, 24)), torch.tensor([[2, -1, -1]])).backward()
    assert logits.grad[0].flatten(1).any(1).tolist() == [True, False, False]
    assert network.head.output_weight.grad.flatten(1).any(1).tolist() == [False, False, True, False, False, False]
    assert network.encode[0].first.gates.grad.flatten(1).any(1).tolist() == [False, True, False]


def test_bfloat16_values_and_gradients_stay_close_to_float32(device):
    exact = tiny().to(device)
    fast, images = copy.deepcopy(exact), patches(2, device)
    fast.float32 = False
    outputs = [network(images, [0, 2]) for network in (fast, exact)]
    assert relative_error(*outputs) < 0.05
    for output in outputs:
        output.square().mean().backward()
    kernels = [(a.grad, b.grad) for a, b in zip(fast.parameters(), exact.parameters()) if a.ndim == 5]
    assert max(relative_error(*pair) for pair in kernels) < 0.6  # rounding flips many ReLUs of a random network


def test_fused_kernels_follow_the_weights(device):
    network, other, image = tiny().to(device), tiny().to(device), patches(1, device)

    def check():
        with torch.inference_mode():
            kept = [network.eval()(image) for _ in range(4)]
        assert relative_error(kept[-1], copy.deepcopy(network)(image)) < 1e-5
        return kept[-1]

    results = [check()]
    with torch.inference_mode():  # the next fold, as nnU-Net's predictor loads it
        network.load_state_dict(other.state_dict())
    results.append(check())
    network.train()(image, [0]).mean().backward()  # the next epoch
    torch.optim.AdamW(network.parameters(), lr=0.1, fused=True).step()
    results.append(check())
    with torch.no_grad():
        network.encode[1].first.conv5.neg_()
    results.append(check())
    assert all(relative_error(a, b) > 1e-3 for a, b in zip(results, results[1:]))


@torch.no_grad()
def test_kernels_are_fused_once_for_each_task(monkeypatch):
    network, fusions = tiny().eval(), []
    original = MoDEConv.raw_kernel
    monkeypatch.setattr(MoDEConv, "raw_kernel", lambda self, task: fusions.append((self, task)) or original(self, task))
    for _ in range(3):
        network.eval()(patches(1))
    assert len(fusions) == len(set(fusions)) == 10 * 3


@pytest.mark.parametrize("options", [{}, {"experts": False}, {"own_ranks": [2]}])
@torch.no_grad()
def test_fusing_keeps_logits(options):
    network, image = tiny(**options).eval(), patches(1)
    fused = FusedDoDRepNet(**TINY | {"task_structures": [[0], [1, 2, 3]], "experts": options.get("experts", True)})
    fused.load_state_dict(fused_weights(network, [1, 2]))
    assert torch.allclose(fused(image, [1]), network(image, [2]), atol=1e-5)
    assert not any("gates" in key or "conv5" in key for key in fused.state_dict())


def test_torch_compile_gives_the_same_values_and_gradients():
    network, images = tiny(), patches(2)
    compiled = torch.compile(network, backend="aot_eager")
    weights = [network.stem.weight, network.encode[1].first.gates]
    assert_same_values_and_gradients(lambda: compiled(images, [2, 2]), lambda: network(images, [2, 2]), weights, 5e-3)

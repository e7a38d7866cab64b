import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_values_and_gradients, relative_error

from nnunet_ext.kernels import convolution, gate
from nnunet_ext.kernels.convolution import convolve, prepare_kernel
from nnunet_ext.kernels.group_norm import group_norm_relu
from nnunet_ext.kernels.hardware import fast_dtype
from nnunet_ext.kernels.linear import prepare_linears
from nnunet_ext.kernels.upsampling import upsample

TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def spectral_even_when_small(monkeypatch):
    monkeypatch.setattr(convolution, "_LEAST_PLANE_WORK", 0)


def volume(*shape, device="cpu"):
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last_3d).requires_grad_()


def check_convolution(x, kernel, stride, dtype, tolerance):
    def tuned():
        return convolve(x.to(dtype), prepare_kernel(kernel, x.to(dtype), stride), stride).float()

    def plain():
        return F.conv3d(x, kernel.movedim(-1, 1), stride=stride, padding=[k // 2 for k in kernel.shape[1:4]])

    assert_same_values_and_gradients(tuned, plain, [x, kernel], tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_convolution_equals_torch_for_any_shape(seed, device):
    torch.manual_seed(seed)
    batch, inputs, outputs = torch.randint(1, 4, (3,)).tolist()
    size = torch.randint(1, 24, (3,)).tolist()
    extent, stride = [((5, 5, 5), 1), ((5, 5, 5), 1), ((5, 1, 5), 1), ((1, 5, 5), 1), ((3, 3, 3), 2)][seed % 5]
    kernel = torch.randn(outputs, *extent, inputs, device=device, requires_grad=True)
    check_convolution(volume(batch, inputs, *size, device=device), kernel, [stride] * 3, torch.float32, 1e-4)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 1), (2, 3, 2), (3, 1, 6), (4, 6, 2)])
def test_convolution_equals_torch_where_the_kernel_outreaches_the_input(size, frozen):
    x, kernel = volume(2, 3, *size), torch.randn(4, 5, 5, 5, 3, requires_grad=not frozen)
    assert_same_values_and_gradients(
        lambda: convolve(x, prepare_kernel(kernel, x, (1, 1, 1)), (1, 1, 1)),
        lambda: F.conv3d(x, kernel.movedim(-1, 1), padding=2),
        [x] if frozen else [x, kernel],
    )


@pytest.mark.parametrize("extent", [3, 5])
@pytest.mark.parametrize(
    "size", [(16, 24, 24), (8, 12, 12), (4, 12, 12), (2, 6, 6), (5, 7, 5), (4, 4, 4), (6, 2, 6), (2, 3, 2), (8, 48, 3)]
)
def test_fast_convolution_gradients_are_right_at_every_stage_size(size, extent, device):
    kernel = torch.randn(32, extent, extent, extent, 32, device=device, requires_grad=True)
    check_convolution(volume(2, 32, *size, device=device), kernel, [1, 1, 1], fast_dtype(device), 0.01)


@pytest.mark.parametrize("size", [(6, 8, 10), (3, 8, 10), (5, 7, 9)])
def test_upsampling_is_trilinear(size, device):
    x = volume(2, 3, 3, 4, 5, device=device)
    assert_same_values_and_gradients(lambda: upsample(x, size), lambda: F.interpolate(x, size, mode="trilinear"), [x])


def triton_group_norm(x, groups, weight, bias):
    return pytest.importorskip("nnunet_ext.kernels.triton_group_norm").FusedGroupNormReLU.apply(
        x, groups, weight, bias, 1e-5
    )


@pytest.mark.parametrize("tuned, device", [(group_norm_relu, "cpu"), (triton_group_norm, TRITON_DEVICE)])
@pytest.mark.parametrize("shape, groups", [((2, 32, 5, 9, 7), 16), ((1, 12, 3, 4, 5), 2), ((1, 256, 9, 31, 31), 2)])
def test_group_norm_equals_torch(tuned, device, shape, groups):
    x = volume(*shape, device=device)
    weight, bias = (torch.randn(shape[1], device=device, requires_grad=True) for _ in range(2))
    assert_same_values_and_gradients(
        lambda: tuned(2 * x + 1, groups, weight, bias),
        lambda: F.group_norm((2 * x + 1).contiguous(), groups, weight, bias).relu(),
        [x, weight, bias],
        tolerance=2e-3 if x.numel() > 1e6 else 1e-4,  # among millions of values, one falls on the other side of ReLU
    )


def test_bfloat16_group_norm_stays_close(device):
    x = volume(2, 32, 16, 24, 24, device=device)
    weight, bias = (torch.randn(32, device=device, requires_grad=True) for _ in range(2))
    assert_same_values_and_gradients(
        lambda: group_norm_relu((x + 1).bfloat16(), 16, weight, bias).float(),
        lambda: F.group_norm((x + 1).bfloat16().float().contiguous(), 16, weight, bias).relu(),
        [x, weight, bias],
        tolerance=0.015,
    )


def plain_gate(features, weight, bias, experts, class_weights, top_k):
    """Equations 1 and 2 of the MoSE paper."""
    codes = features @ weight.T + bias
    kept = codes * torch.zeros_like(codes).scatter(-1, codes.abs().topk(top_k).indices, 1.0)
    return torch.einsum("bpe,pe,ke->bpk", kept, experts, class_weights), kept.abs().sum((0, 1))


def triton_gate(*arguments):
    return pytest.importorskip("nnunet_ext.kernels.triton_gate").FusedGate.apply(*arguments)


def gate_inputs(pixels, width, experts, classes, device):
    shapes = [(2, pixels, width), (experts, width), (experts,), (pixels, experts), (classes, experts)]
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("tuned, device", [(gate.mix_experts, "cpu"), (triton_gate, TRITON_DEVICE)])
@pytest.mark.parametrize(
    "pixels, width, experts, top_k, classes", [(70, 64, 100, 37, 3), (16, 8, 32, 1, 1), (40, 16, 24, 24, 18)]
)
def test_gate_equals_the_equations(tuned, device, pixels, width, experts, top_k, classes, monkeypatch):
    monkeypatch.setitem(gate._CODES_PER_CHUNK, "cpu", 900)
    inputs = gate_inputs(pixels, width, experts, classes, device)
    assert_same_values_and_gradients(lambda: tuned(*inputs, top_k), lambda: plain_gate(*inputs, top_k), inputs)


@pytest.mark.parametrize("experts", [1024, 4096])
def test_bfloat16_gate_stays_close(experts, device):
    features, *rest = gate_inputs(256, 64, experts, 2, device)
    assert_same_values_and_gradients(
        lambda: gate.mix_experts(features.bfloat16(), *rest, experts // 2),
        lambda: plain_gate(features, *rest, experts // 2),
        [features, *rest],
        tolerance=0.08,  # rounding swaps about one code in 500 across the threshold
    )


def test_gate_keeps_no_codes_for_the_backward_pass(device):
    inputs = gate_inputs(512, 8, 256, 1, device)
    known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        gate.mix_experts(*inputs, 128)
    assert saved
    assert sum(t.numel() for t in saved if t.untyped_storage().data_ptr() not in known) <= 2 * 512


def test_spectral_bfloat16_error_is_under_one_percent_on_rectified_input():
    x, kernel = volume(1, 32, 32, 24, 24).detach().relu(), torch.randn(32, 5, 5, 5, 32)
    prepared = prepare_kernel(kernel, x.bfloat16(), [1, 1, 1])
    assert len(prepared) == 51  # 3 (32 + 2) / 2 planes
    found = convolve(x.bfloat16(), prepared, [1, 1, 1])
    assert relative_error(found, F.conv3d(x, kernel.movedim(-1, 1), padding=2)) < 0.01


@pytest.mark.parametrize("frozen", [False, True])
def test_prepared_linear_layers_follow_their_weights(frozen, device):
    layer, x = torch.nn.Linear(40, 24).to(device), torch.randn(3, 40, 7, device=device, requires_grad=True)
    prepare_linears(layer.requires_grad_(not frozen))

    def tuned():
        with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
            return layer(x.mT).float()

    def plain():
        return x.mT @ layer.weight.T + layer.bias

    for _ in range(2):
        assert_same_values_and_gradients(tuned, plain, [x] if frozen else [x, layer.weight, layer.bias], 0.01)
        with torch.no_grad():
            assert relative_error(tuned(), plain()) < 0.01
            layer.weight.normal_(), layer.bias.normal_()

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from comparing import assert_same_values_and_gradients, relative_error
from safetensors.torch import save_file
from segment_anything.modeling import ImageEncoderViT, MaskDecoder, PromptEncoder, Sam, TwoWayTransformer

from nnunet_ext.errors import InputError
from nnunet_ext.losses import SegmentationLoss
from nnunet_ext.mose.encoder import SAM_SIZES
from nnunet_ext.mose.loss import mose_loss
from nnunet_ext.mose.network import MoSE, MoSEOutput
from nnunet_ext.mose.weights import load_sam, locate_weights, read_weights


def tiny(**options):
    return MoSE(**{"sam_model": "tiny", "slice_size": 80, "experts": 16, "top_k": 8, "float32": True} | options)


def original_sam(name, side):
    size, grid = SAM_SIZES[name], side // 16
    channels = size.embedding_width
    encoder = ImageEncoderViT(
        side, embed_dim=size.width, depth=size.depth, num_heads=size.heads, out_chans=channels, use_rel_pos=True,
        norm_layer=partial(torch.nn.LayerNorm, eps=1e-6), window_size=size.window,
        global_attn_indexes=size.global_blocks,
    )  # fmt: skip
    decoder = MaskDecoder(transformer_dim=channels, transformer=TwoWayTransformer(2, channels, 8, 8 * channels))
    sam = Sam(encoder, PromptEncoder(channels, (grid, grid), (side, side), 16), decoder)
    for key, parameter in sam.named_parameters():
        if "pos" in key:  # these start at zero, which would hide any mistake
            torch.nn.init.normal_(parameter, std=0.3)
    return sam


def original_masks(sam, images, prompts):
    embeddings = sam.image_encoder(sam.preprocess(255 * images))
    positions = sam.prompt_encoder.get_dense_pe()
    masks = [
        sam.mask_decoder(embedding[None], positions, *sam.prompt_encoder(None, None, prompt[None]), False)[0]
        for embedding, prompt in zip(embeddings, prompts)
    ]
    return F.interpolate(torch.cat(masks), scale_factor=4, mode="bilinear")


def shape_prompts(network, images):
    return network.experts(network.encoder((images - network.mean) / network.deviation), False)[0].sigmoid()


@pytest.mark.parametrize("side", [32, 80, 96])
def test_untouched_adapters_leave_segment_anything(side, tmp_path, device):
    sam, network = original_sam("tiny", side), tiny(slice_size=side)
    torch.save(sam.state_dict(), tmp_path / "sam.pth")
    load_sam(network, tmp_path / "sam.pth")
    sam, network, images = sam.to(device), network.to(device), torch.rand(2, 3, side, side).to(device).requires_grad_()
    assert_same_values_and_gradients(
        lambda: network(images), lambda: original_masks(sam, images, shape_prompts(network, images)), [images]
    )


@pytest.fixture(scope="module")
def real_weights():
    return locate_weights("download", "vit_b")


@torch.no_grad()
def test_real_weights_equal_segment_anything_and_segment_a_disc(real_weights):
    network = MoSE(slice_size=256, experts=16, top_k=8, float32=True).eval()
    load_sam(network, real_weights)
    sam = original_sam("vit_b", 256)
    resized = {f"image_encoder.{k}": v for k, v in network.encoder.state_dict().items() if "pos" in k}
    sam.load_state_dict(read_weights(real_weights) | resized)
    rows, columns = torch.meshgrid(torch.arange(256), torch.arange(256), indexing="ij")
    disc = (rows - 100) ** 2 + (columns - 150) ** 2 < 50**2
    images = (0.2 + 0.6 * disc + 0.02 * torch.randn(256, 256)).expand(1, 3, -1, -1)
    expected = original_masks(sam, images, shape_prompts(network, images))
    assert relative_error(network(images), expected) < 1e-4
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network.encoder(sam.preprocess(255 * images))
    assert relative_error(rounded, sam.image_encoder(sam.preprocess(255 * images))) < 0.03

    # A key renamed to the wrong place would load just as well, but SAM would no longer find the disc.
    click = torch.tensor([[[150.0, 100.0]]]), torch.ones(1, 1)
    embeddings, prompts = sam.image_encoder(sam.preprocess(255 * images)), sam.prompt_encoder(click, None, None)
    mask = sam.mask_decoder(embeddings, sam.prompt_encoder.get_dense_pe(), *prompts, False)[0]
    mask = F.interpolate(mask, 256, mode="bilinear")[0, 0] > 0
    assert (mask & disc).sum() / (mask | disc).sum() > 0.9


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"epoch": 3, "model": weights, "optimizer": {"state": {0: {"step": torch.ones(1)}}}},
        lambda weights: {"state_dict": {f"module.sam.{key}": value.half().float() for key, value in weights.items()}},
    ],
)
def test_weights_load_from_nested_and_prefixed_checkpoints(wrap, tmp_path):
    sam, network = original_sam("tiny", 128), tiny()
    torch.save(wrap(sam.state_dict()), tmp_path / "tuned.pth")
    load_sam(network, locate_weights(str(tmp_path), "tiny"))
    expected = sam.image_encoder.blocks[1].mlp.lin2.weight
    assert torch.allclose(network.encoder.blocks[1].mlp.lin2.weight, expected, atol=1e-3)
    assert network.encoder.pos_embed.shape == (1, 5, 5, 64)


@pytest.mark.parametrize("name", ["vit_b", "vit_l", "vit_h"])
def test_every_size_has_the_tensors_of_segment_anythings(name):
    from segment_anything import sam_model_registry

    with torch.device("meta"):
        sam, network = sam_model_registry[name](), MoSE(sam_model=name, slice_size=1024, experts=0)
    ours = {key: value.shape for key, value in network.encoder.state_dict().items() if "adapter" not in key}
    assert ours == {key: value.shape for key, value in sam.image_encoder.state_dict().items()}
    assert network.encoder.blocks[0].attn.heads == sam.image_encoder.blocks[0].attn.num_heads


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights: weights.pop("mask_decoder.iou_token.weight"),
        lambda weights: weights.update({"image_encoder.blocks.0.attn.lora_a": torch.ones(2)}),
        lambda weights: weights.update({"image_encoder.neck.1.bias": torch.ones(2)}),
    ],
)
def test_a_mismatch_loads_nothing(damage, tmp_path):
    weights, network = original_sam("tiny", 80).state_dict(), tiny()
    before = network.encoder.patch_embed.proj.weight.clone()
    damage(weights)
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="does not fit"):
        load_sam(network, tmp_path / "model.safetensors")
    assert torch.equal(network.encoder.patch_embed.proj.weight, before)


def test_weights_that_cannot_be_had_say_how_to_supply_them(monkeypatch, tmp_path):
    def unreachable(*arguments):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *arguments: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", unreachable)
    for source in "download", str(tmp_path / "missing.pth"):
        with pytest.raises(InputError, match="sam_weights=PATH"):
            locate_weights(source, "vit_b")


@pytest.mark.parametrize(
    "options", [{}, {"experts": 0}, {"input_channels": 4, "classes": 3, "background": True, "follow_edges": True}]
)
@pytest.mark.parametrize("dense", [False, True])
def test_every_trainable_parameter_gets_a_gradient(options, dense, device):
    network = tiny(float32=False, **options).to(device)
    for name, parameter in network.named_parameters():
        if "adapter.up" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    output = network(torch.rand(2, options.get("input_channels", 1), 80, 80).to(device), everything=True, dense=dense)
    output.masks.square().mean().backward()
    trainable = {name: p.grad for name, p in network.named_parameters() if p.requires_grad}
    assert [name for name, gradient in trainable.items() if gradient is None or not gradient.any()] == []
    assert {name for name in trainable if name.startswith("encoder.") and "adapter" not in name} == set()


@torch.no_grad()
def test_each_slice_of_a_batch_gets_its_own_result():
    network, images = tiny(classes=2, follow_edges=True).eval(), torch.rand(3, 1, 80, 80)
    assert torch.allclose(network(images), torch.cat([network(image[None]) for image in images]), atol=1e-5)


@torch.no_grad()
def test_low_precision_copies_follow_the_weights(device):
    first, second = (tiny(float32=False).to(device).eval() for _ in range(2))
    images = torch.rand(1, 1, 80, 80, device=device)
    before = [first(images) for _ in range(5)]  # on a GPU, the later calls replay a graph
    assert relative_error(before[4], before[0]) < 1e-3
    first.load_state_dict(second.state_dict())
    assert relative_error(first(images), second(images)) < 1e-3 < relative_error(before[0], second(images))
    assert {parameter.dtype for parameter in first.parameters()} == {torch.float32}


def test_penalties_are_the_papers_as_means():
    logits, labels = torch.zeros(2, 1, 4, 4), torch.ones(2, 1, 4, 4)
    segmentation = SegmentationLoss([[1]], dice_weight=0.8, entropy_weight=0.2)
    output = MoSEOutput(logits, logits, torch.tensor([2.0, 6.0]))  # mean absolute codes of 1 and 3
    both = 2 * (0.8 * (1 - 2 * 16 / (16 + 32)) + 0.2 * 0.693147)
    assert mose_loss(output, labels, segmentation, 0.1, True).item() == pytest.approx(both + 0.1 * 2, abs=1e-5)
    assert mose_loss(output, labels, segmentation, 0.1, False).item() == pytest.approx(both + 0.1 * 1 / 4, abs=1e-5)


def test_torch_compile_gives_the_same_values_and_gradients():
    network, images = tiny(classes=2, follow_edges=True), torch.rand(2, 1, 80, 80)
    compiled = torch.compile(network, backend="aot_eager")
    weights = [network.experts.dictionary, network.encoder.blocks[0].mlp_adapter.up.weight]
    assert_same_values_and_gradients(
        lambda: compiled(images, everything=True), lambda: network(images, everything=True), weights, 1e-3
    )

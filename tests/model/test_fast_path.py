import numpy as np
import pytest
import tiny
import torch
from open_clip.transformer import ResidualAttentionBlock

from clipld.model.encoder import DualEncoder
from clipld.model.fast import blocks
from clipld.model.fast.images import unfuse_timm_attention
from clipld.model.fast.packing import Packing, pack_captions

CPU = torch.device("cpu")
CUDA = pytest.param(
    "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
)
CAPTIONS = ["a dog", "a dog", "a dog runs!", "", "long " * 40, "a", "cat <end_of_text> tail", "!!"]
BOTH_TOWERS = ["visual", "text"]

VARIANTS = {
    "gelu": ({}, BOTH_TOWERS),
    "quick gelu": ({"quick_gelu": True}, BOTH_TOWERS),
    "custom text": ({"custom_text": True, "text": {"proj_bias": True}}, BOTH_TOWERS),
    "layer scale": (
        {"vision": {"ls_init_value": 0.5}, "text": {"ls_init_value": 0.5}},
        BOTH_TOWERS,
    ),
    "one block": ({"vision": {"layers": 1}, "text": {"layers": 1}}, BOTH_TOWERS),
    "average pool": ({"vision": {"pool_type": "avg", "final_ln_after_pool": True}}, BOTH_TOWERS),
    "attention pool": ({"vision": {"attentional_pool": True, "attn_pooler_heads": 2}}, BOTH_TOWERS),
    "indivisible image size": (
        {"vision": {"image_size": [36, 27], "no_ln_pre": True}},
        BOTH_TOWERS,
    ),
    "patch dropout": ({"vision": {"patch_dropout": 0.5}}, BOTH_TOWERS),
    "eos pool": ({"text": {"pool_type": "eos", "eos_id": 49407}}, BOTH_TOWERS),
    "attends to padding": ({"text": {"no_causal_mask": True, "pool_type": "last"}}, BOTH_TOWERS),
    "causal, last": ({"text": {"pool_type": "last"}}, BOTH_TOWERS),
    "class token": ({"custom_text": True, "text": {"embed_cls": True}}, BOTH_TOWERS),
    "qk norm": ({"vision": {"qk_norm": True}, "text": {"qk_norm": True}}, []),
    "resnet": ({"vision": tiny.RESNET}, ["text"]),
    "timm": ({"vision": tiny.TIMM}, BOTH_TOWERS),
    "timm, SigLIP's pooling": ({"vision": tiny.TIMM_SIGLIP}, BOTH_TOWERS),
    "timm, average pool": (
        {"vision": tiny.TIMM | {"timm_pool": "avg", "patch_dropout": 0.5}},
        BOTH_TOWERS,
    ),
    "timm, registers": (
        {
            "vision": tiny.TIMM
            | {"timm_model_kwargs": {"reg_tokens": 2, "qkv_bias": False, "init_values": 0.5}}
        },
        BOTH_TOWERS,
    ),
    "timm, stochastic depth": ({"vision": tiny.TIMM | {"timm_drop_path": 0.5}}, ["text"]),
    "timm, qk norm": ({"vision": tiny.TIMM | {"timm_model_kwargs": {"qk_norm": True}}}, ["text"]),
}


def compute_features_and_gradients(model, encode):
    model.clip.train().zero_grad()
    torch.manual_seed(1)
    images = torch.randn(3, *model.image_shape)
    features = torch.cat(encode(images, model.tokenizer(CAPTIONS)))
    (features * torch.randn(features.shape).to(features.device)).sum().backward()
    gradients = {n: p.grad.clone() for n, p in model.clip.named_parameters() if p.grad is not None}
    return features.detach(), gradients


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("variant", VARIANTS)
def test_features_and_gradients_match_stock_forward(tmp_path, variant, device):
    options, fast_towers = VARIANTS[variant]
    model = tiny.load_model(tiny.write_model(tmp_path, **options))
    names = list(model.clip.state_dict())
    encoder = DualEncoder(model, torch.device(device), fast_path=True)
    assert encoder.fast_towers == fast_towers
    assert list(model.clip.state_dict()) == names

    def run_stock_forward(images, tokens):
        return model.clip(images.to(device), tokens.to(device))[:2]

    with torch.backends.cudnn.flags(enabled=False):
        features, gradients = compute_features_and_gradients(model, encoder)
        stock_features, stock_gradients = compute_features_and_gradients(model, run_stock_forward)
    torch.testing.assert_close(features, stock_features, atol=1e-5, rtol=0)
    assert gradients.keys() == stock_gradients.keys()
    for name, expected in stock_gradients.items():
        assert (gradients[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-5, name


@pytest.mark.parametrize("pooler", ["mean_pooler", "cls_pooler"])
@pytest.mark.parametrize("training", [False, True])
def test_hf_tower_input_is_trimmed_to_longest_caption(tmp_path, pooler, training):
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    text = tiny.write_hf_text_tower(tmp_path / "hf", **no_dropout) | {"hf_pooler_type": pooler}
    model = tiny.load_model(tiny.write_model(tmp_path / "model", text=text))
    encoder = DualEncoder(model, CPU, fast_path=True).train(training)
    tokens, shapes = model.tokenizer(["a photo of red", "red", "red"]), []
    model.clip.text.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    actual, expected = encoder(tokens=tokens)[0], model.clip.encode_text(tokens, normalize=True)
    assert shapes == [(3 if training else 2, 6), (3, 16)]
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)
    weights, direction = list(model.clip.text.parameters()), torch.randn(actual.shape)
    gradients = (torch.autograd.grad(output, weights, direction) for output in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["quick gelu", "attends to padding", "timm"])
def test_bf16_gradient_error_is_comparable_to_stock_forward(tmp_path, variant):
    name = tiny.write_model(tmp_path, **VARIANTS[variant][0])

    def compute_gradients(fast_path, mixed):
        model = tiny.load_model(name)
        encoder = DualEncoder(model, CPU, fast_path)
        if fast_path:
            unfuse_timm_attention(model.clip, CPU, torch.bfloat16)
            assert not any(getattr(m, "fused_attn", False) for m in model.clip.modules())
        encode = torch.autocast("cpu", torch.bfloat16, mixed)(encoder.forward)
        return compute_features_and_gradients(model, encode)[1]

    fp32_gradients = compute_gradients(False, False)
    errors = [
        tiny.compute_distance(compute_gradients(fast_path, True), fp32_gradients)
        for fast_path in (True, False)
    ]
    assert 0 < errors[0] < 2 * errors[1]


def test_bf16_features_are_close_to_fp32(model_name):
    model = tiny.load_model(model_name)
    encoder = DualEncoder(model, CPU, fast_path=True)
    inputs = torch.randn(4, 3, 32, 32), model.tokenizer(CAPTIONS)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = torch.cat(encoder(*inputs))
    assert mixed.dtype == torch.float32
    assert (mixed * torch.cat(encoder(*inputs))).sum(dim=1).min() > 0.999


@pytest.mark.parametrize("seed", range(30))
def test_packing_computes_each_distinct_prefix_once(seed):
    torch.manual_seed(seed)
    tokens, end_indices = torch.randint(3, (seed + 1, 6)), torch.randint(6, (seed + 1,))
    ids, rows, positions, packing = pack_captions(tokens.numpy(), end_indices.numpy())

    captions = [row[: end + 1] for row, end in zip(tokens.tolist(), end_indices, strict=True)]
    assert len(ids) == len({tuple(c[: n + 1]) for c in captions for n in range(len(c))})
    unpacked = packing.unpack_tokens(torch.stack([ids, positions], dim=1))
    for caption, row in zip(captions, rows, strict=True):
        assert unpacked[row, : len(caption)].tolist() == [[t, p] for p, t in enumerate(caption)]
        assert positions[packing.pooled_indices[row]] == len(caption) - 1
    assert torch.equal(packing.pack_tokens(unpacked)[:, 0], ids)


def test_packing_keeps_stored_keys():
    packing = pack_captions(np.array([[1, 2, 3], [1, 4, 0]]), np.array([2, 1])).packing
    stored = packing._replace(backward_token_count=2).to_stored()
    assert list(stored) == ["sequences", "pooled", "causal", "slots", "homes", "real", "followed"]
    assert (len(stored["slots"]), len(stored["homes"]), stored["followed"]) == (6, 4, 2)
    del stored["followed"]  # absent from older incidents
    torch.testing.assert_close(Packing.from_stored(stored), packing)


def test_mismatching_fast_path_falls_back_to_stock_forward(model_name, monkeypatch, caplog):
    forward = ResidualAttentionBlock.forward
    monkeypatch.setattr(
        ResidualAttentionBlock, "forward", lambda *args, **kwargs: forward(*args, **kwargs).tanh()
    )
    assert DualEncoder(tiny.load_model(model_name), CPU, fast_path=True).fast_towers == []
    assert "relative error" in caplog.text


def test_raising_fast_path_falls_back_to_stock_forward(model_name, monkeypatch, caplog):
    monkeypatch.setattr(blocks, "split_heads", lambda _, attn: attn.renamed_weight)
    assert DualEncoder(tiny.load_model(model_name), CPU, fast_path=True).fast_towers == []
    assert "renamed_weight" in caplog.text

"""Gradient accumulation over microbatches gives the exact gradient of the global batch."""

import math

import pytest
import tiny
import torch

from clipld.data.collation import Microbatch
from clipld.data.loader import Batch, BatchShape
from clipld.data.sampler import ClassPrompts
from clipld.losses.base import Embeddings, Targets
from clipld.losses.contrastive import build_contrastive_loss
from clipld.model.encoder import DualEncoder
from clipld.runtime.device import Hardware, seed_dropout
from clipld.runtime.distributed import Ranks
from clipld.towers.blocks import find_blocks
from clipld.towers.layout import find_layout
from clipld.training.batch_norm import BatchNormState
from clipld.training.executors.eager import EagerExecutor

SGD = {"opt": "timm/sgd", "lr": 0.05, "val_fraction": 0, "max_steps": 3}
TOWERS = {
    "vit": lambda _: {},
    "one block": lambda _: {"vision": {"layers": 1}},
    "resnet": lambda _: {"vision": tiny.RESNET},
    "timm": lambda _: {"vision": tiny.TIMM},
    "bert": lambda directory: {"text": tiny.write_hf_text_tower(directory)},
    "mt5": lambda directory: {"text": tiny.write_hf_text_tower(directory, "mt5", d_ff=8, d_kv=4)},
}


def assert_same_update(model, first, second):
    initial, first, second = (
        tiny.load_initial_weights(model),
        *(tiny.read_weights(result.model_path) for result in (first, second)),
    )
    assert tiny.compute_distance(first, second) < 1e-3 * tiny.compute_distance(first, initial)


@pytest.mark.parametrize("buffer_bytes", [0, 1 << 30])
@pytest.mark.parametrize("siglip", [False, True])
def test_four_microbatches_of_8_equal_one_of_32(
    train_model, caption_table, tmp_path, monkeypatch, siglip, buffer_bytes
):
    monkeypatch.setattr("clipld.run.loaders.CPU_BUFFER_BYTES", buffer_bytes)
    model = tiny.write_model(tmp_path / "m", **({"init_logit_bias": -5} if siglip else {}))
    flags = SGD | {"model": model, "train_data": caption_table}
    assert_same_update(
        model, train_model(**flags, batch_size=32), train_model(**flags, accum_freq=4)
    )


def test_recomputation_reuses_dropout_masks(tmp_path):
    text = tiny.write_hf_text_tower(tmp_path / "hf", hidden_dropout_prob=0.5)
    model = tiny.load_model(
        tiny.write_model(tmp_path / "m", vision={"patch_dropout": 0.5}, text=text)
    )
    hardware = Hardware(torch.device("cpu"), "fp32", 0)
    encoder, clip = DualEncoder(model, hardware.device, fast_path=True), model.clip
    images, tokens = torch.randn(12, 3, 32, 32), model.tokenizer([*tiny.COLORS] * 3)
    ids = torch.arange(24).view(12, 2)
    no_classes = ClassPrompts(tokens[:0], ids[:0, 0])
    batch = Batch(
        3, BatchShape(12, 1, 1), no_classes, [Microbatch(images, tokens, ids, [""] * 12)], tuple
    )
    loss = build_contrastive_loss(clip, min_temperature=0, ranks=Ranks())
    executor = EagerExecutor(encoder, loss, BatchNormState(encoder, Ranks()), hardware, Ranks(), 7)
    executor.run_forward_backward(batch, max_size=5, loss_scale=1.0)
    actual = {name: p.grad for name, p in clip.named_parameters() if p.grad is not None and p.ndim}

    clip.zero_grad()
    parts = []
    for index, rows in enumerate(torch.arange(12).split(5)):  # the reference retains every graph
        seed_dropout(hardware.device, 7, 3, 0, index)
        parts.append(encoder(images[rows], tokens[rows]))
    embeddings = [torch.cat(column) for column in zip(*parts, strict=True)]
    loss.compute_loss(
        Embeddings(*embeddings, embeddings[1][:0]), Targets(ids, no_classes.ids)
    ).loss.backward()
    torch.testing.assert_close(actual, {name: clip.get_parameter(name).grad for name in actual})


@pytest.mark.parametrize("tower", TOWERS)
def test_gradient_checkpointing_saves_fewer_tensors_and_keeps_update(train_model, tmp_path, tower):
    model = tiny.write_model(tmp_path / "model", **TOWERS[tower](tmp_path / "hf"))
    flags = SGD | {
        "model": model,
        "accum_freq": 2,
        "force_patch_dropout": 0.25,
        "update_bn_stats": True,
    }
    saved_tensor_counts = []

    def train_and_count(**overrides):
        saved_tensor_counts.append(0)

        def count_tensor(tensor):
            saved_tensor_counts[-1] += 1
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count_tensor, lambda tensor: tensor):
            return train_model(**flags, **overrides)

    assert_same_update(model, train_and_count(), train_and_count(grad_checkpointing=True))
    assert saved_tensor_counts[1] < saved_tensor_counts[0] / 2


@pytest.mark.parametrize("tower", TOWERS)
def test_find_blocks_returns_one_module_per_block(tmp_path, tower):
    clip = tiny.load_model(
        tiny.write_model(tmp_path / "model", **TOWERS[tower](tmp_path / "hf"))
    ).clip
    layout = find_layout(clip)
    blocks = find_blocks(layout)
    layers = [layer.name for tower in (layout.visual, layout.text) for layer in tower.layers]
    assert len(blocks) == sum(name.startswith("block.") for name in layers)
    assert all(name[-1].isdigit() for name in blocks)


def test_batch_norm_counts_each_microbatch_once(train_model, tmp_path):
    model = tiny.write_model(tmp_path / "model", vision=tiny.RESNET)
    result = train_model(
        **SGD, model=model, accum_freq=2, update_bn_stats=True, grad_checkpointing=True
    )
    assert tiny.read_weights(result.model_path)["visual.layer1.0.bn1.num_batches_tracked"] == 6


def test_dataset_smaller_than_batch_reduces_microbatch_count(train_model, capsys):
    train_model(batch_size=32, accum_freq=8, val_fraction=0)
    assert "4 steps at batch size 78" in capsys.readouterr().out


def test_extra_classes_are_trained_at_any_microbatch_size(train_model, model_name):
    flags = SGD | {"max_steps": 1, "wd": 0, "batch_size": 2, "prompt": ["a {}", "the {}"]}
    initial, tokens = (
        tiny.load_initial_weights(model_name),
        tiny.load_model(model_name).tokenizer([*tiny.COLORS]),
    )

    def count_trained_classes(result):
        change = (
            tiny.read_weights(result.model_path)["token_embedding.weight"]
            - initial["token_embedding.weight"]
        )
        return int(change[tokens[:, 1]].any(dim=1).sum())

    unsplit = train_model(**flags)
    assert count_trained_classes(unsplit) == 4
    assert count_trained_classes(train_model(**flags, max_classes=0)) <= 2
    assert_same_update(
        model_name, unsplit, train_model(**flags | {"batch_size": 1, "accum_freq": 2})
    )


def test_min_temperature_applies_to_loss_and_to_saved_scale(train_model, tmp_path):
    high_scale_model, low_scale_model = (
        tiny.write_model(tmp_path / str(scale), init_logit_scale=math.log(scale))
        for scale in (100, 40)
    )
    first, second = (
        tiny.read_weights(train_model(**SGD, model=model).model_path)
        for model in (high_scale_model, low_scale_model)
    )
    assert abs(first.pop("logit_scale") - second.pop("logit_scale")) < 0.02
    assert tiny.compute_distance(first, second) < 0.02 * tiny.compute_distance(
        first, tiny.load_initial_weights(low_scale_model)
    )
    without_offset = tiny.read_weights(
        train_model(**SGD, model=high_scale_model, min_temperature=0).model_path
    )
    assert tiny.compute_distance(first, without_offset) > 0.1 * tiny.compute_distance(
        first, tiny.load_initial_weights(low_scale_model)
    )

from itertools import permutations

import pytest
import tiny
import torch
from torch import nn

from clipld.config.schema import Fp32Config, FreezeConfig, ModelConfig, ScaleConfig
from clipld.model.forward_patches import Patch, set_forward_patch
from clipld.model.fp32 import Fp32Modules
from clipld.model.loading import create_random_model
from clipld.model.prepare import distribute_model, prepare_model
from clipld.runtime.device import Hardware
from clipld.towers.layout import find_layout

CPU = torch.device("cpu")
PATCH_ORDER = [Patch.FAST_PATH, Patch.COMPILE, Patch.CHECKPOINT, Patch.FP32]


def make_wrapper(patch):
    """Return a wrapper that appends `patch` to the list that `forward` returns."""
    return lambda forward: lambda x: [*forward(x), patch]


def prepare_on_cpu(model, scale):
    return prepare_model(
        model,
        find_layout(model.clip),
        Hardware(CPU, "amp_bf16", 0),
        model_config=ModelConfig(),
        freeze=FreezeConfig(),
        scale=scale,
        fp32=Fp32Config(),
        fast_path=True,
        backward_skip=0.0,
    )


def test_patches_apply_in_fixed_order_and_are_reversible_in_any_order():
    for additions in permutations(Patch):
        for removals in permutations(Patch):
            module, expected = nn.Identity(), list(PATCH_ORDER)
            attribute_names = set(vars(module))
            for patch in additions:
                set_forward_patch(module, patch, make_wrapper(patch))
            for patch in removals:
                assert module([]) == expected
                set_forward_patch(module, patch, None)
                expected.remove(patch)
            assert set(vars(module)) == attribute_names


def test_patch_is_idempotent_and_restores_instance_forward():
    module = nn.Identity()
    module.forward = original = lambda _: ["original"]
    for _ in range(2):
        set_forward_patch(module, Patch.FP32, make_wrapper(Patch.FP32))
    assert module([]) == ["original", Patch.FP32]
    set_forward_patch(module, Patch.FP32, None)
    assert module.forward is original


def test_shared_module_stays_fp32_until_all_names_are_removed():
    layer = nn.Linear(2, 2)
    fp32 = Fp32Modules({"a": layer, "b": layer}, CPU)
    fp32.add_modules(["a", "b", "a"])
    assert fp32.state_dict() == {"names": ["a", "b"]}
    for name, expected in (("a", torch.float32), ("b", torch.bfloat16)):
        fp32.remove_modules([name])
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(torch.ones(2)).dtype == expected


def test_removing_fp32_keeps_fast_path_and_checkpointing(model_name):
    prepared = prepare_on_cpu(tiny.load_model(model_name), ScaleConfig(grad_checkpointing=True))
    assert distribute_model(prepared, world_size=1, fsdp=True).wrapped is prepared.encoder
    name, images, calls = prepared.block_names[0], torch.randn(2, 3, 32, 32), []
    prepared.fp32.modules[name].ln_1.register_forward_hook(lambda *_: calls.append(1))

    def run_forward_backward():
        calls.clear()
        with torch.autocast("cpu", torch.bfloat16):
            (embeddings,) = prepared.wrapped(images)
        embeddings.sum().backward()
        assert len(calls) == 2  # the forward pass and its recomputation
        return embeddings

    expected = run_forward_backward()
    prepared.fp32.add_modules([name])
    assert not torch.equal(run_forward_backward(), expected)
    prepared.fp32.remove_modules([name])
    assert torch.equal(run_forward_backward(), expected)


@pytest.mark.parametrize("grad_checkpointing", [False, True])
def test_unsupported_tower_warns_only_if_blocks_are_needed(model_name, caplog, grad_checkpointing):
    model = tiny.load_model(model_name)
    model.clip.visual.adapter = nn.Linear(2, 2)
    prepare_on_cpu(model, ScaleConfig(grad_checkpointing=grad_checkpointing))
    assert ("visual tower's blocks are unknown" in caplog.text) == grad_checkpointing


def test_create_random_model_builds_architecture_without_warning(caplog):
    model = create_random_model(tiny.make_architecture())
    assert model.state_dict().keys() == tiny.build_model().state_dict().keys()
    assert not caplog.records

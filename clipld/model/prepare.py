"""Preparation of a loaded model for training: freezing, adapters, forward patches and sharding."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from clipld.config.schema import Fp32Config, FreezeConfig, ModelConfig, ScaleConfig
from clipld.model.compilation import compile_blocks
from clipld.model.encoder import DualEncoder, get_named_modules
from clipld.model.fast.images import set_backward_skip, unfuse_timm_attention
from clipld.model.forward_patches import Patch, set_forward_patch
from clipld.model.fp32 import Fp32Modules
from clipld.model.freezing import freeze_model
from clipld.model.loading import LoadedModel, get_random_init_parts
from clipld.model.lora import add_lora_adapters
from clipld.model.parallel import shard_encoder, wrap_in_ddp
from clipld.runtime.device import Hardware
from clipld.towers.blocks import find_blocks
from clipld.towers.layout import ModelLayout


@dataclass(frozen=True)
class PreparedModel:
    encoder: DualEncoder
    wrapped: nn.Module  # the module that a step calls: the encoder, or its DDP wrapper
    block_names: list[str]
    fp32: Fp32Modules


def build_encoder(
    model: LoadedModel,
    hardware: Hardware,
    fast_path: bool,
    eval_mode_modules: Sequence[nn.Module] = (),
) -> DualEncoder:
    encoder = DualEncoder(model, hardware.device, fast_path, eval_mode_modules)
    if fast_path:
        unfuse_timm_attention(model.clip, hardware.device, hardware.dtype)
    return encoder


def prepare_model(
    model: LoadedModel,
    layout: ModelLayout,
    hardware: Hardware,
    *,
    model_config: ModelConfig,
    freeze: FreezeConfig,
    scale: ScaleConfig,
    fp32: Fp32Config,
    fast_path: bool,
    backward_skip: float,
) -> PreparedModel:
    eval_mode_modules = freeze_model(model.clip, freeze, pretrained=not model_config.from_scratch)
    towers, blocks = (layout.visual, layout.text), find_blocks(layout)
    for tower in towers if scale.grad_checkpointing or scale.fsdp or scale.torchcompile else ():
        if tower.unsupported_reason:
            logging.getLogger(__name__).warning(
                f"The {tower.name} tower's blocks are unknown, so it is not checkpointed, "
                "compiled or sharded per block. Describe it with clipld.register_tower."
            )
    if freeze.lora_rank:  # a low-rank update cannot train randomly initialized layers
        random_parts = get_random_init_parts(model_config, model.architecture)
        layers = [layer for t in towers if t.name not in random_parts for layer in t.layers]
        layers = [layer for layer in layers if layer.name != "head" or "heads" not in random_parts]
        add_lora_adapters(model.clip, layers, freeze.lora_rank)
    encoder = build_encoder(model, hardware, fast_path, eval_mode_modules)
    if backward_skip:
        set_backward_skip(model.clip, backward_skip)
    if scale.torchcompile:
        compile_blocks(blocks.values(), hardware.device)
    for block in blocks.values() if scale.grad_checkpointing else ():
        set_forward_patch(
            block, Patch.CHECKPOINT, lambda f: partial(checkpoint, f, use_reentrant=False)
        )
    fp32_modules = Fp32Modules(get_named_modules(model.clip, encoder.towers), hardware.device)
    fp32_modules.add_configured_modules(fp32)
    return PreparedModel(encoder, encoder, list(blocks), fp32_modules)


def distribute_model(prepared: PreparedModel, world_size: int, fsdp: bool) -> PreparedModel:
    """Apply FSDP2 or DDP if `world_size` > 1. Create the optimizer afterwards."""
    if world_size == 1:
        return prepared
    encoder, blocks = prepared.encoder, [prepared.fp32.modules[n] for n in prepared.block_names]
    wrapped = shard_encoder(encoder, blocks, world_size) if fsdp else wrap_in_ddp(encoder)
    return replace(prepared, wrapped=wrapped)

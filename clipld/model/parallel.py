"""Data parallelism with DDP and FSDP2."""

from collections.abc import Iterable

from torch import nn

from clipld.errors import InputError
from clipld.model.encoder import DualEncoder


def get_loss_parameters(encoder: DualEncoder) -> list[nn.Parameter]:
    """Return the parameters whose gradients the loss all-reduces. DDP and FSDP ignore them."""
    return [p for p in (encoder.clip.logit_scale, encoder.clip.logit_bias) if p is not None]


def wrap_in_ddp(encoder: DualEncoder) -> nn.Module:
    for parameter in get_loss_parameters(encoder):  # DDP reads requires_grad at construction
        parameter.requires_grad_(False)
    wrapped = nn.parallel.DistributedDataParallel(
        encoder,
        forward_sync_buffers=False,  # the trainer averages the BatchNorm statistics
        # An HF tower may have an unused pooler, or drop layers at random.
        find_unused_parameters=any(hasattr(module, "config") for module in encoder.modules()),
        gradient_as_bucket_view=True,
    )
    for parameter in get_loss_parameters(encoder):
        parameter.requires_grad_(True)
    return wrapped


def shard_encoder(encoder: DualEncoder, blocks: Iterable[nn.Module], world_size: int) -> nn.Module:
    """Apply FSDP2 in fp32, so that a step equals DDP's and fp32 modules get unrounded weights."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    ignored = set(get_loss_parameters(encoder))
    for name, parameter in encoder.clip.named_parameters():
        if parameter.ndim == 0 and parameter not in ignored:
            raise InputError(f"--fsdp cannot shard the scalar {name}. Remove the flag to use DDP.")
        parameter.data = parameter.data.contiguous()
    mesh = init_device_mesh(encoder.device.type, (world_size,))
    for module in (*blocks, encoder):
        fully_shard(module, mesh=mesh, reshard_after_forward=True, ignored_params=ignored)
    return encoder

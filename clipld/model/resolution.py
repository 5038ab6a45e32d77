"""Running a ViT at a reduced input resolution, without changing the shapes of its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import timm
from open_clip.transformer import VisionTransformer
from timm.layers import resample_abs_pos_embed
from torch import Tensor

LOW_RESOLUTION_SCALE = 4 / 7  # per side, so a third of the patches: 128 pixels instead of 224


class _VitGeometry(NamedTuple):
    module: Any
    embedding_name: str  # of the position embedding parameter
    patch_size: tuple[int, int]
    grid_size: tuple[int, int]

    @property
    def low_grid(self) -> list[int]:
        return [round(LOW_RESOLUTION_SCALE * patch_count) for patch_count in self.grid_size]

    @property
    def low_size(self) -> tuple[int, ...] | None:
        size = tuple(n * patch for n, patch in zip(self.low_grid, self.patch_size, strict=True))
        return size if min(self.grid_size) >= 3 else None


def _find_vit(clip: Any) -> _VitGeometry | None:
    visual, trunk = clip.visual, getattr(clip.visual, "trunk", None)
    if isinstance(visual, VisionTransformer):
        return _VitGeometry(visual, "positional_embedding", visual.patch_size, visual.grid_size)
    if isinstance(trunk, timm.models.VisionTransformer) and trunk.pos_embed is not None:
        patch_embed = trunk.patch_embed
        if type(patch_embed) is timm.layers.PatchEmbed:
            return _VitGeometry(trunk, "pos_embed", patch_embed.patch_size, patch_embed.grid_size)
    return None


def get_low_resolution_size(clip: Any) -> tuple[int, ...] | None:
    """Return the reduced (height, width), or None if the tower supports only its native size."""
    return vit.low_size if (vit := _find_vit(clip)) else None


@contextmanager
def resample_position_embeddings(images: Tensor, clip: Any) -> Iterator[None]:
    """Resample the position embeddings to the patch grid of `images`, for one forward pass."""
    vit = _find_vit(clip)
    resamples_itself = vit and getattr(vit.module, "dynamic_img_size", False)
    if not vit or images.shape[2:] != vit.low_size or resamples_itself:
        yield
        return
    original = getattr(vit.module, vit.embedding_name)
    prefix_count = original.shape[-2] - vit.grid_size[0] * vit.grid_size[1]
    table = original.view(1, *original.shape[-2:])
    table = resample_abs_pos_embed(table, vit.low_grid, vit.grid_size, prefix_count, "bilinear")
    vit.module._parameters[vit.embedding_name] = table  # as in torch.func: gradients flow back
    patch_embed: Any = getattr(vit.module, "patch_embed", None)
    if is_strict := getattr(patch_embed, "strict_img_size", False):
        patch_embed.strict_img_size = False
    try:
        yield
    finally:
        vit.module._parameters[vit.embedding_name] = original
        if is_strict:
            patch_embed.strict_img_size = True

"""Checks, before training, that open_clip can rebuild and run the model that a run will save."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from clipld.errors import InputError, summarize_error
from clipld.model.loading import LoadedModel, create_random_model


def ensure_reloadable(model: LoadedModel, is_resized: bool) -> None:
    """Raise unless `model.architecture` rebuilds the model. Add a resized timm trunk's sizes."""
    if not is_resized:  # the same architecture built the model, so the shapes suffice
        with suppress(Exception), torch.device("meta"):  # not every tower builds on this device
            if _get_shapes(create_random_model(model.architecture, "meta")) == _get_shapes(
                model.clip
            ):
                return
    vision_cfg, reason = model.architecture["vision_cfg"], ""
    for sizes in _list_trunk_sizes(model):
        kwargs = (vision_cfg.get("timm_model_kwargs") or {}) | sizes
        candidate = vision_cfg | {"timm_model_kwargs": kwargs} if sizes else vision_cfg
        try:
            _compare_embeddings(
                model, create_random_model(model.architecture | {"vision_cfg": candidate})
            )
        except Exception as error:  # timm, torch and open_clip raise different classes
            reason = summarize_error(error)
        else:
            model.architecture["vision_cfg"] = candidate
            return
    remedy = "Remove --force-image-size" if is_resized else "Check its open_clip_config.json"
    size = " x ".join(map(str, model.image_shape[1:]))
    raise InputError(f"The saved model would not load and run at size {size} ({reason}). {remedy}.")


def _get_shapes(module: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in module.state_dict().items()}


def _list_trunk_sizes(model: LoadedModel) -> list[dict[str, Any]]:
    """open_clip builds a timm trunk at the size in its name, unless keywords give another."""
    if (trunk := getattr(model.clip.visual, "trunk", None)) is None:
        return [{}]
    size = {"img_size": model.image_shape[1:]}
    windows = [module.window_size for module in trunk.modules() if hasattr(module, "window_size")]
    return [{}, size, *(size | {"window_size": window} for window in windows[:1])]


@torch.no_grad()
def _compare_embeddings(model: LoadedModel, rebuilt: Any) -> None:
    clip: Any = model.clip
    rebuilt.load_state_dict(clip.state_dict())
    image = torch.randn(1, *model.image_shape, generator=torch.Generator().manual_seed(0))
    actual, expected = (each.eval().encode_image(image) for each in (rebuilt, clip))
    clip.train()
    if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True):
        raise ValueError(f"its image embeddings differ by {(actual - expected).abs().max():.1e}")

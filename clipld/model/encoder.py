"""The model interface for training and evaluation."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from clipld.errors import InputError, summarize_error
from clipld.model.compilation import disable_compilation
from clipld.model.fast.images import build_fast_image_forward
from clipld.model.fast.packing import TextInputs
from clipld.model.fast.text import build_fast_text_forward, build_stock_text_forward
from clipld.model.loading import LoadedModel
from clipld.model.resolution import resample_position_embeddings
from clipld.runtime.device import copy_to_device
from clipld.runtime.distributed import get_local_shard

logger = logging.getLogger(__name__)

# Duplicates, shared prefixes, different lengths and truncation: every case that packing handles.
_PROBE_CAPTIONS = ["a photo of a dog.", "two", "a photo of a red car", "two", "very long " * 200]


class TowerForward(nn.Module):
    """A whole tower as one module, for hooks and fp32. open_clip's CLIP has none for text."""

    def __init__(self, clip: Any, tower: str, fast_path: bool):
        super().__init__()
        build: Any = build_fast_image_forward if tower == "visual" else build_fast_text_forward
        fast_forward = build(clip) if fast_path else None
        self.is_fast = fast_forward is not None
        self.lookup: Any = None  # replaces a frozen text tower, for the training captions
        if tower == "visual":
            self.encode: Any = partial(_encode_images, clip, fast_forward or clip.encode_image)
        else:
            self.encode = fast_forward or build_stock_text_forward(clip)

    def forward(self, inputs: Tensor | TextInputs) -> Tensor:
        return self.get_forward()(inputs)

    def get_forward(self) -> Any:
        return self.lookup if self.lookup and self.training else self.encode


def _encode_images(clip: Any, encode: Any, images: Tensor) -> Tensor:
    with resample_position_embeddings(images, clip):
        return encode(images)


def get_named_modules(clip: nn.Module, towers: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Return the submodules of `clip`, and `towers` as "visual tower" and "text tower"."""
    pairs = clip.named_modules(remove_duplicate=False)
    submodules = {name: module for name, module in pairs if name and "parametrizations" not in name}
    return submodules | {f"{name} tower": tower for name, tower in towers.items()}


class DualEncoder(nn.Module):
    """Computes L2-normalized fp32 embeddings, on the fast path wherever that is exact."""

    def __init__(
        self,
        model: LoadedModel,
        device: torch.device,
        fast_path: bool,
        eval_mode_modules: Sequence[nn.Module] = (),
    ):
        super().__init__()
        self.clip: Any = model.clip.to(device).eval()
        self.device, self._eval_mode_modules = device, eval_mode_modules
        self._mean = torch.tensor(model.preprocess["mean"], device=device).view(-1, 1, 1)
        self._std = torch.tensor(model.preprocess["std"], device=device).view(-1, 1, 1)
        images = torch.randn(2, *model.image_shape, generator=torch.Generator().manual_seed(0))
        self._probes = {"visual": images.to(device), "text": model.tokenizer(_PROBE_CAPTIONS)}
        towers = {name: TowerForward(self.clip, name, fast_path=False) for name in self._probes}
        self.towers: Any = nn.ModuleDict(towers)
        if not self.has_finite_outputs():
            raise InputError("--model has or computes NaN or infinity. Use an earlier checkpoint.")
        for tower in self._probes if fast_path else ():
            self._try_fast_path(tower)

    @property
    def fast_towers(self) -> list[str]:
        return [name for name, tower in self.towers.items() if tower.is_fast]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self._eval_mode_modules:
            module.eval()
        return self

    def forward(
        self, images: Tensor | None = None, tokens: Tensor | np.ndarray | TextInputs | None = None
    ) -> list[Tensor]:
        """Embed the given inputs. This is the only entry point, because DDP and FSDP hook it.

        Unprepared `tokens` are on the host, where they are packed; FSDP does not move an array.
        `images` of shape (B, E) are cached embeddings, and bypass the tower.
        """
        embeddings = []
        if images is not None:
            images = copy_to_device(images, self.device)
            if images.dtype == torch.uint8:
                images = images.float().div_(255).sub_(self._mean).div_(self._std)
            embeddings.append(images if images.ndim == 2 else self.towers["visual"](images))
        if tokens is not None:
            inputs = tokens if isinstance(tokens, TextInputs) else torch.as_tensor(tokens).cpu()
            embeddings.append(self.towers["text"](inputs))
        return [F.normalize(tensor.float(), dim=-1) for tensor in embeddings]

    @torch.no_grad()
    def has_finite_outputs(self) -> bool:
        """Check this rank's weights, and the embeddings too: large finite weights can overflow."""
        self.eval()
        with disable_compilation():
            tensors = [*map(get_local_shard, self.parameters()), *self(*self._probes.values())]
        return bool(torch.stack([tensor.sum() for tensor in tensors]).isfinite().all())

    @torch.no_grad()
    def _try_fast_path(self, tower: str) -> None:
        """Enable the fast path if it matches the stock forward, which open_clip may change."""
        probe = self._probes[tower]
        tolerance = 1e-4 if self.device.type == "cpu" else 1e-2  # a GPU may round fp32 to TF32
        try:
            if not (candidate := TowerForward(self.clip, tower, fast_path=True)).is_fast:
                return
            # Encode the last row separately: next to the long caption, no padding is trimmed.
            actual = torch.cat([candidate(probe[:-1]), candidate(probe[-1:])])
            expected = self.towers[tower](probe)
            max_error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max()
            if max_error < tolerance:
                self.towers[tower] = candidate
                return
            reason = f"relative error {max_error:.1e}, tolerance {tolerance:.0e}"
        except Exception as error:
            reason = summarize_error(error)
        logger.warning(
            f"The fast path does not match this open_clip's {tower} tower ({reason}). "
            "The tower uses its stock forward, which is correct but slower."
        )

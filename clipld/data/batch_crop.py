"""torchvision's RandomResizedCrop for whole batches of reduced images.

Each image is reduced once, to a fixed size that leaves its smallest crop at the model's resolution.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torchvision.transforms import PILToTensor, RandomResizedCrop

from clipld.data.image_cache import DecodedImage
from clipld.data.images import decode_image
from clipld.data.index import Sample
from clipld.data.transforms import OVERSAMPLING, ImageTransform

CROP_ATTEMPTS = 10  # as in torchvision, before it falls back to a centre crop
RANDOM_COUNT = 2 * CROP_ATTEMPTS + 2  # uniform numbers per crop
MIN_CROP_SCALE = 0.5  # smaller crops would need too large a reduced image
MAX_UNFILTERED_REDUCTION = 1.15  # a larger reduction needs an antialiasing filter
MAX_GRID_ROWS = 128  # bounds the memory of the fp32 intermediates


@dataclass(frozen=True)
class BatchCrop:
    transform: ImageTransform  # the per-image equivalent
    size: tuple[int, ...]  # the model's input height and width
    scale: tuple[float, float] = (1.0, 1.0)  # bounds of a crop's area, as a fraction of the image
    ratio: tuple[float, float] = (1.0, 1.0)  # bounds of a crop's width / height
    interpolation: str = "bicubic"  # or "bilinear"

    @cached_property
    def reduced_size(self) -> tuple[int, ...]:
        return tuple(math.ceil(side / self.scale[0]) for side in self.size)

    def decode_sample(self, sample: Sample) -> DecodedImage | str:
        """A random crop needs no oversampling, so a JPEG is decoded at about the model's size."""
        min_size = math.ceil(self.transform.min_decode_size / OVERSAMPLING)
        image = decode_image(sample.image, min_size, self.transform.pixel_range)
        return image if isinstance(image, str) else self.reduce_image(image)

    def reduce_image(self, image: Image.Image) -> DecodedImage:
        """Return the region that crops can cover, as (H, W, 3)."""
        (width, height), (min_ratio, max_ratio) = image.size, self.ratio
        aspect = min(max(width / height, min_ratio * self.scale[0]), max_ratio / self.scale[0])
        left, top = (
            int(max(0, x)) // 2 for x in (width - height * aspect, height - width / aspect)
        )
        region = image.crop((left, top, width - left, height - top)) if left or top else image
        pixels = self._resize_image(torch.from_numpy(np.array(region)), self.reduced_size)
        return DecodedImage(pixels[0].permute(1, 2, 0).numpy(), aspect)

    def sample_boxes(self, aspects: np.ndarray, uniform: np.ndarray) -> np.ndarray:
        """Map `uniform` (B, RANDOM_COUNT) to (B, 4): left, top, width, height in reduced pixels."""
        area = np.interp(uniform[:, :CROP_ATTEMPTS], (0, 1), self.scale)
        ratio = np.exp(np.interp(uniform[:, CROP_ATTEMPTS:-2], (0, 1), np.log(self.ratio)))
        stretch = ratio / aspects[:, None]
        sides = np.sqrt(np.stack([area * stretch, area / stretch], axis=2))  # (B, attempts, 2)
        fits = (sides <= 1).all(axis=2)
        first_fit, has_fit = sides[np.arange(len(sides)), fits.argmax(axis=1)], fits.any(axis=1)
        stretch, extent = aspects.clip(*self.ratio) / aspects, np.array(self.reduced_size[::-1])
        centre_crop = np.stack([stretch, 1 / stretch], axis=1).clip(max=1)
        sides = (extent * np.where(has_fit[:, None], first_fit, centre_crop)).round().clip(min=1)
        corners = (extent - sides + 1) * np.where(has_fit[:, None], uniform[:, -2:], 0.5)
        return np.concatenate([corners, sides], axis=1).astype(np.int64)

    def crop_images(self, images: Tensor, boxes: Tensor, size: tuple[int, ...]) -> Tensor:
        """Map uint8 (B, H, W, 3) to the uint8 crops (B, 3, *size). `boxes` is on the host."""
        if self.reduced_size == size and self.ratio == (1.0, 1.0):
            return images.permute(0, 3, 1, 2).contiguous()
        if images.is_cpu:
            pairs = zip(images, boxes.tolist(), strict=True)
            crops = [
                self._resize_image(im[y : y + h, x : x + w], size) for im, (x, y, w, h) in pairs
            ]
            return torch.cat(crops).contiguous()
        boxes = (boxes / torch.tensor(self.reduced_size[::-1] * 2)).to(
            images.device, non_blocking=True
        )
        parts = zip(images.split(MAX_GRID_ROWS), boxes.split(MAX_GRID_ROWS), strict=True)
        return torch.cat([self.sample_grid(*part, size) for part in parts])

    def sample_grid(self, images: Tensor, boxes: Tensor, size: tuple[int, ...]) -> Tensor:
        """Crop all images with one kernel, which suits a GPU. `boxes` are fractions."""
        rows, columns = (
            max(side, int(reduced / MAX_UNFILTERED_REDUCTION))
            for side, reduced in zip(size, self.reduced_size, strict=True)
        )
        left, top, width, height = (2 * boxes).T[:, :, None]  # the grid spans -1 to 1
        x, y = ((torch.arange(n, device=boxes.device) + 0.5) / n for n in (columns, rows))
        axes = (left - 1 + width * x)[:, None], (top - 1 + height * y)[:, :, None]
        grid = torch.stack(torch.broadcast_tensors(*axes), dim=3)
        images = images.permute(0, 3, 1, 2).float()
        crops = F.grid_sample(images, grid, self.interpolation, "border", align_corners=False)
        if (rows, columns) != size:
            crops = F.interpolate(crops, size, mode=self.interpolation, antialias=True)
        return crops.round_().clamp_(0, 255).byte()

    def _resize_image(self, pixels: Tensor, size: tuple[int, ...]) -> Tensor:
        """Map uint8 (H, W, 3) to (1, 3, *size) with Pillow's filter, at four times its speed."""
        image = pixels[None].permute(0, 3, 1, 2)
        return F.interpolate(image, size, mode=self.interpolation, antialias=True)


class _FixedCrop(BatchCrop):
    """The evaluation transform, whose result is the reduced image."""

    def decode_sample(self, sample: Sample) -> DecodedImage | str:
        if isinstance(image := self.transform.decode_image(sample.image), str):
            return image
        return DecodedImage(self.transform.apply(image).permute(1, 2, 0).numpy())


def to_batch_crop(
    transform: ImageTransform, size: tuple[int, ...], augment: bool
) -> BatchCrop | None:
    """Return the equivalent of `transform`, or None unless it only crops, to MIN_CROP_SCALE."""
    match transform.apply.transforms:
        case [*_, PILToTensor()] if not augment:
            return _FixedCrop(transform, size)
        case [RandomResizedCrop() as crop, _, PILToTensor()]:  # the second converts to RGB
            if MIN_CROP_SCALE <= crop.scale[0] <= 1:
                return BatchCrop(transform, size, crop.scale, crop.ratio, crop.interpolation.value)
    return None

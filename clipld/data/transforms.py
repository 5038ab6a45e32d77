"""Builds open_clip's image transforms, from a decoded image to the encoder's input tensor."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image
from torchvision.transforms import Compose, Normalize, PILToTensor, ToTensor

from clipld.config.value_parsers import evaluate_assignments
from clipld.data.images import Source, decode_image
from clipld.data.pixel_values import PixelRange
from clipld.data.thread_random import install_random_proxy
from clipld.errors import InputError, summarize_error

# A JPEG is decoded at no less than this multiple of the output size, so that the transform's
# resampling filter, not the decoder's, determines the result.
OVERSAMPLING = 2


class ImageTransform(NamedTuple):
    apply: Compose
    min_decode_size: int  # the shortest decoded side at which every crop is still oversampled
    pixel_range: PixelRange | None = None

    def decode_image(self, source: Source) -> Image.Image | str:
        return decode_image(source, self.min_decode_size, self.pixel_range)


def build_transform(
    preprocess: dict[str, Any],
    augment: bool,
    aug_cfg: Sequence[str] = (),
    pixel_range: PixelRange | None = None,
) -> ImageTransform:
    """Return open_clip's transform. If it ends by normalizing, it outputs uint8 instead."""
    config = PreprocessCfg(**preprocess)
    transform = image_transform_v2(config, augment, evaluate_assignments(aug_cfg))
    *steps, to_tensor, normalize = transform.transforms
    if isinstance(to_tensor, ToTensor) and isinstance(normalize, Normalize):
        transform = Compose([*steps, PILToTensor()])
    install_random_proxy(transform.transforms if augment else ())
    min_crop_area = min(1, *getattr(steps[0], "scale", (1,)))  # as a fraction of the image
    min_size = OVERSAMPLING * np.max(config.size) / math.sqrt(max(min_crop_area, 1e-4))
    return ImageTransform(transform, math.ceil(min_size), pixel_range)


def check_augmentation(augment: bool, aug_cfg: Sequence[str]) -> None:
    if aug_cfg and not augment:
        raise InputError(f"--aug-cfg {' '.join(aug_cfg)} conflicts with --no-augment. Drop one.")
    try:
        build_transform({}, augment, aug_cfg).apply(Image.new("RGB", (8, 8)))
    except Exception as error:  # open_clip, timm and torchvision raise different types
        raise InputError(
            f"--aug-cfg {' '.join(aug_cfg)} is invalid ({summarize_error(error)}). It takes the "
            "fields of open_clip's AugmentationCfg, as in scale=(0.5,1.0)."
        ) from None

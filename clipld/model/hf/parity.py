"""The parity check: both libraries must compute the same embeddings from the same raw inputs."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from open_clip.transform import PreprocessCfg, image_transform_v2
from PIL import Image

MIN_COSINE = 0.999
CAPTIONS = [
    "a photo of a dog",
    "  TWO Dogs' owner isn't here:  (really!?) 1,024 well-fed snake_cases & more...",
    "Crème brûlée in a São Paulo CAFÉ, señor",
    "a caption that goes on, and on, " * 100,
]


class MismatchError(Exception):
    """The converted model is not equivalent to its source."""


@torch.no_grad()
def check_parity(
    clip: Any, tokenizer: Any, preprocess: dict[str, Any], hf_model: Any, processor: Any
) -> dict[str, float]:
    """Return the minimum cosine similarity between the libraries, for "text" and "image"."""
    tokens = tokenizer(CAPTIONS)
    text = processor(text=CAPTIONS, padding="max_length", truncation=True, return_tensors="pt")
    # For CLIP the libraries use different padding tokens, which a causal tower never attends to.
    mask = text.get("attention_mask", torch.ones_like(tokens)).bool()
    if tokens.shape != text["input_ids"].shape or (tokens != text["input_ids"])[mask].any():
        raise MismatchError("the two tokenizers produce different tokens for the same captions")
    images = _create_test_images(hf_model.config.vision_config.image_size)
    transform = image_transform_v2(PreprocessCfg(**preprocess), is_train=False)
    pixels = torch.stack([transform(image) for image in images])
    output = hf_model.eval()(**text, **processor(images=images, return_tensors="pt"))
    clip.eval()
    cosines = {
        "text": F.cosine_similarity(clip.encode_text(tokens), output.text_embeds).min().item(),
        "image": F.cosine_similarity(clip.encode_image(pixels), output.image_embeds).min().item(),
    }
    for name, cosine in cosines.items():
        if not cosine > MIN_COSINE:  # also true for NaN
            raise MismatchError(f"{name} embeddings have cosine {cosine:.4f}, minimum {MIN_COSINE}")
    return cosines


def _create_test_images(size: int) -> list[Image.Image]:
    # One square to downscale, one to upscale, and a wide image to distinguish crop from squash.
    # Its crop margins are whole pixels, because the libraries round half pixels differently.
    sizes = [(size * 3 // 2, size * 3 // 2), (size * 3 // 4, size * 3 // 4), (size * 3, size)]
    noise = np.random.default_rng(0).integers(0, 256, (len(sizes), 6, 6, 3), dtype=np.uint8)
    images = zip(map(Image.fromarray, noise), sizes, strict=True)
    return [image.resize(shape, Image.Resampling.BICUBIC) for image, shape in images]

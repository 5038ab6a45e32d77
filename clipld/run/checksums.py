"""Checksums of a run's base weights and image files, which a resume compares."""

import zlib

import numpy as np
import torch
from torch import nn

from clipld.config.schema import ModelConfig
from clipld.data.image_files import get_image_paths, map_chunks, read_file_samples
from clipld.data.index import DatasetIndex
from clipld.data.inspection import sample_evenly
from clipld.data.stream import Stream

MAX_CHECKED_FILES = 100_000
CHUNK_BYTES, CHUNK_COUNT = 16 << 10, 4  # a larger file is sampled at even intervals


def compute_weights_checksum(clip: nn.Module, config: ModelConfig) -> str | None:
    """Skip random weights and resized position embeddings, whose bits depend on the machine."""
    if not config.has_checkpoint:
        return None
    crc, is_resized = 0, config.force_image_size or config.force_context_length
    for name, tensor in sorted(clip.state_dict().items()):
        if not (is_resized and "pos" in name):
            crc = zlib.crc32(tensor.flatten().view(torch.uint8).numpy(), crc)
    return f"{crc:08x}"


def compute_images_checksum(index: DatasetIndex | Stream | None) -> str | None:
    """Return None for images inside other files, whose content the fingerprint already covers."""
    if not isinstance(index, DatasetIndex) or index.has_embedded_images:
        return None

    def compute_checksums(image_ids: np.ndarray) -> np.ndarray:
        paths = get_image_paths(index, image_ids)
        contents = (read_file_samples(path, CHUNK_BYTES, CHUNK_COUNT) for path in paths)
        return np.fromiter(map(zlib.crc32, contents), np.uint32)

    parts = map_chunks(compute_checksums, sample_evenly(len(index.images), MAX_CHECKED_FILES), 500)
    return f"{zlib.crc32(b''.join(parts)):08x}"

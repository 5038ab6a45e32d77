"""Encodes all images or captions of a dataset, in batches that are split among the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BytesIO

import torch
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from clipld.data.collation import collate_images
from clipld.data.image_cache import ImageCache
from clipld.data.index import DatasetIndex
from clipld.data.tokenization import SynchronizedTokenizer
from clipld.data.transforms import build_transform
from clipld.data.worker_pool import WorkerPool
from clipld.model.compilation import disable_compilation
from clipld.model.encoder import DualEncoder
from clipld.model.fast.packing import find_unique_rows
from clipld.model.fast.text_table import build_text_lookup
from clipld.model.loading import LoadedModel
from clipld.runtime.device import Hardware
from clipld.runtime.distributed import is_sharded


@dataclass(frozen=True)
class Encoder:
    model: LoadedModel
    dual_encoder: DualEncoder
    hardware: Hardware
    pool: WorkerPool
    on_batch_end: Callable[[], None] = lambda: None
    image_cache: ImageCache | None = None  # for a single dataset
    is_exact: bool = False  # decode JPEGs at full size, and use no TF32 on a GPU

    def is_approximate(self, index: DatasetIndex) -> bool:
        """Whether reduced precision or reduced decoding may change the embeddings of `index`."""
        if self.hardware.precision != "fp32" or self.hardware.device.type != "cpu":
            return True
        min_size = 2 * build_transform(self.model.preprocess, augment=False).min_decode_size
        return any(_read_jpeg_size(index, i) >= min_size for i in range(len(index.images)))

    @contextmanager
    def set_matmul_precision(self) -> Iterator[None]:
        matmul = torch.backends.cuda.matmul
        if is_changed := self.is_exact and matmul.fp32_precision == "tf32":
            matmul.allow_tf32 = False
        try:
            yield
        finally:
            if is_changed:
                matmul.allow_tf32 = True

    def tokenize_texts(self, texts: list[str]) -> Tensor:
        return SynchronizedTokenizer(self.model.tokenizer)(texts)

    def encode_images(self, index: DatasetIndex, batch_size: int) -> tuple[Tensor, Tensor]:
        """Return the embeddings (images, E), and a mask of the images that could be decoded."""
        count, model = len(index.images), self.model
        transform = build_transform(model.preprocess, augment=False, pixel_range=model.pixel_range)
        transform = transform._replace(min_decode_size=0) if self.is_exact else transform
        cache = self.image_cache or ImageCache(count, self.model.image_shape)
        load = partial(collate_images, index, transform, cache, pin_memory=self.pool.pin_memory)
        tasks = (partial(load, rows) for rows in self._get_local_batches(count, batch_size))
        parts, ids = [], []
        with self._enter_inference_mode():
            for batch in self.pool.load_batches(tasks, count, is_shuffled=False):
                parts += self.dual_encoder(cache.load_images(batch.images, self.hardware.device))
                ids.append(batch.image_ids)
                self.on_batch_end()
        return self._gather_embeddings(parts, ids, count)

    def encode_tokens(self, tokens: Tensor, batch_size: int) -> Tensor:
        """Map (rows, context length) to (rows, E)."""
        parts, ids = [], []
        with self._enter_inference_mode():
            for rows in self._get_local_batches(len(tokens), batch_size):
                parts += self.dual_encoder(tokens=tokens[rows.start : rows.stop].numpy())
                ids.append(torch.tensor(rows))
                self.on_batch_end()
        return self._gather_embeddings(parts, ids, len(tokens))[0]

    def cache_text_embeddings(self, index: DatasetIndex, batch_size: int) -> None:
        """In training mode, replace the frozen text tower by a table of the captions."""
        captions = [caption for i in range(len(index.texts)) for caption in index.get_captions(i)]
        tokens = torch.from_numpy(find_unique_rows(self.tokenize_texts(captions).numpy())[0])
        embeddings = self.encode_tokens(tokens, 4 * batch_size)
        self.dual_encoder.towers["text"].lookup = build_text_lookup(
            self.model.clip, tokens, embeddings
        )

    @contextmanager
    def _enter_inference_mode(self) -> Iterator[None]:
        self.dual_encoder.eval()
        # Cast each weight once for all batches, unless the cached casts would undo the sharding.
        cache_casts = not any(map(is_sharded, self.dual_encoder.parameters()))
        with torch.no_grad(), self.hardware.autocast(cache_casts), disable_compilation():
            yield

    def _get_local_batches(self, count: int, batch_size: int) -> list[range]:
        """Return this rank's batches. FSDP needs equal counts, so the first batch may repeat."""
        rank, world_size = self.pool.ranks.rank, self.pool.ranks.world_size
        batches = [range(i, min(i + batch_size, count)) for i in range(0, count, batch_size)]
        return (batches + batches[:1] * (-len(batches) % world_size))[rank::world_size]

    def _gather_embeddings(
        self, parts: list[Tensor], ids: list[Tensor], count: int
    ) -> tuple[Tensor, Tensor]:
        """Order all ranks' embeddings by id, dropping id -1. Also return a mask of the ids seen."""
        sums = parts[0].new_zeros(count + 1, parts[0].shape[1])
        counts = sums.new_zeros(count + 1)
        for embeddings, rows in zip(parts, ids, strict=True):
            sums[rows], counts[rows] = embeddings, 1.0
        self.pool.ranks.all_reduce_sum(sums, counts)
        return sums.div_(counts[:, None])[:count], counts[:count] > 0


def _read_jpeg_size(index: DatasetIndex, image_id: int) -> int:
    """Return the shorter side from the header, or 0 if the image is not a readable JPEG."""
    with suppress(Exception):  # decoders raise many exception types for corrupt files
        source = index.get_image(image_id)[1]
        with JpegImageFile(BytesIO(source) if isinstance(source, bytes) else source) as image:
            return min(image.size)
    return 0

"""Sources of a training step's image input: decoded pixels, or cached embeddings."""

from dataclasses import dataclass
from typing import Protocol

from numpy.random import Generator
from torch import Tensor

from clipld.data.index import Sample
from clipld.data.thread_random import seed_current_thread
from clipld.data.transforms import ImageTransform
from clipld.redaction import redact_sample_name


class ImageSource(Protocol):
    def load_image(self, sample: Sample, step: int, rng: Generator) -> Tensor | str:
        """Return the visual input, or the reason that it is unusable. Must be thread-safe.

        On success it draws one seed from `rng`, so the caption drawn next is source-independent.
        """


@dataclass(frozen=True)
class FileDecoder:
    transform: ImageTransform
    low_resolution_transform: ImageTransform
    low_resolution_steps: int = 0

    def load_image(self, sample: Sample, step: int, rng: Generator) -> Tensor | str:
        is_low_resolution = step < self.low_resolution_steps
        transform = self.low_resolution_transform if is_low_resolution else self.transform
        if isinstance(image := transform.decode_image(sample.image), str):
            return image
        with seed_current_thread(int(rng.integers(2**63))):
            return transform.apply(image)


@dataclass(frozen=True)
class FeatureCache:
    """The embeddings of a frozen visual tower, for a run without augmentation."""

    embeddings: Tensor  # (images, E)
    is_readable: Tensor  # (images,)
    skip_reasons: dict[str, str]  # of the unreadable images, by name

    def load_image(self, sample: Sample, step: int, rng: Generator) -> Tensor | str:
        if not self.is_readable[sample.image_id]:
            return self.skip_reasons[redact_sample_name(sample.name)]
        rng.integers(2**63)
        return self.embeddings[sample.image_id]

"""Batched crops and the image cache."""

import os
import shutil

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop

from clipld.config.schema import SourceConfig
from clipld.data import crop_loader
from clipld.data.batch_crop import RANDOM_COUNT, BatchCrop, to_batch_crop
from clipld.data.cache_storage import SLOT_DTYPE, StorageAllocator
from clipld.data.image_cache import ImageCache
from clipld.data.index import Sample, compute_class_id
from clipld.data.loader import BatchShape
from clipld.data.sampler import ClassSampler, StratifiedSampler
from clipld.data.skipped import SkipLog
from clipld.data.sources import read_dataset
from clipld.data.tokenization import TokenCache
from clipld.data.transforms import build_transform
from clipld.data.worker_pool import start_worker_pool
from clipld.runtime.device import Hardware
from clipld.runtime.distributed import Ranks

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


def build_crop(*aug_cfg, size=(32, 32), augment=True):
    return to_batch_crop(build_transform({"size": size}, augment, aug_cfg), size, augment)


def sample_pixel_boxes(crop, image, count):
    """Return boxes in pixels of the reduced image, and of `image`."""
    aspect, (width, height) = crop.reduce_image(image)[1], image.size
    uniform = crop_loader._hash_to_uniform([0], np.arange(count), RANDOM_COUNT)
    boxes = crop.sample_boxes(np.full(count, aspect), uniform)
    fractions = boxes / (crop.reduced_size[::-1] * 2)
    region = np.array([min(width, height * aspect), min(height, width / aspect)])
    corners = (image.size - region) / 2 + fractions[:, :2] * region
    return boxes, np.concatenate([corners, fractions[:, 2:] * region], axis=1)


@pytest.mark.parametrize("image_size", [(640, 480), (500, 500), (300, 900), (1000, 690)])
@pytest.mark.parametrize("scale", ["(0.9,1.0)", "(0.5,0.8)"])
def test_boxes_follow_torchvision_distribution(image_size, scale):
    crop, image = build_crop(f"scale={scale}", size=(224, 224)), Image.new("RGB", image_size)
    torch.manual_seed(0)
    expected = [RandomResizedCrop.get_params(image, crop.scale, crop.ratio) for _ in range(600)]
    expected, actual = np.array(expected)[:, [1, 0, 3, 2]], sample_pixel_boxes(crop, image, 5000)[1]
    for statistic in (np.mean, np.std):
        assert statistic(actual, axis=0) == pytest.approx(statistic(expected, axis=0), abs=6)


@pytest.mark.parametrize("uses_grid", [False, True])
@pytest.mark.parametrize("image_size", [(640, 480), (200, 700), (40, 40)])
@pytest.mark.parametrize(("size", "scale"), [((64, 64), 0.9), ((32, 32), 0.9), ((48, 80), 0.5)])
def test_crop_matches_pillow(image_size, size, scale, uses_grid):
    noise = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    image = Image.fromarray(noise).resize(image_size, Image.Resampling.BICUBIC)
    crop = build_crop(f"scale=({scale},1.0)", size=(64, 64) if scale == 0.9 else size)
    boxes, pixel_boxes = sample_pixel_boxes(crop, image, 4)
    reduced, boxes = (
        torch.tensor(crop.reduce_image(image)[0]).expand(4, -1, -1, -1),
        torch.tensor(boxes),
    )
    if uses_grid:  # as on a GPU
        crops = crop.sample_grid(reduced, boxes / torch.tensor(crop.reduced_size[::-1] * 2), size)
    else:
        crops = crop.crop_images(reduced, boxes, size)
    for actual, (left, top, width, height) in zip(
        crops.permute(0, 2, 3, 1).numpy(), pixel_boxes, strict=True
    ):
        box = left, top, min(left + width, image.width), min(top + height, image.height)
        expected = np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box), float)
        assert np.abs(actual - expected).mean() < 1.5  # a shift of one pixel gives over 5


def test_no_augmentation_gives_evaluation_transform(class_directory):
    crop, file = build_crop(size=(24, 32), augment=False), class_directory / "red/0.png"
    pixels = torch.tensor(crop.decode_sample(Sample("", file, [], 0, None)).pixels)[None]
    boxes = torch.tensor(crop.sample_boxes(np.ones(1), np.full((1, RANDOM_COUNT), 0.99)))
    assert boxes.tolist() == [[0, 0, 32, 24]]
    assert torch.equal(
        crop.crop_images(pixels, boxes, (24, 32))[0], crop.transform.apply(Image.open(file))
    )


@pytest.mark.parametrize("aug_cfg", ["scale=(0.1,1.0)", "gray_scale_prob=0.2", "use_timm=True"])
def test_other_augmentations_are_applied_per_sample(aug_cfg):
    assert build_crop(aug_cfg) is None


@pytest.fixture
def root(class_directory, tmp_path):
    root = shutil.copytree(
        class_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv")
    )
    (root / "red/3.png").write_bytes(b"corrupt")
    return root


@pytest.fixture
def decodes(monkeypatch):
    sources, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda f, **k: sources.append(f) or open_image(f, **k))
    return sources


@pytest.fixture
def load_epochs(root, model_name, decodes):
    """Return 3 epochs' tensors and the number of decodes, for data with one corrupt image."""
    tokenizer, source = (
        tiny.load_model(model_name).tokenizer,
        SourceConfig(prompt=("a {}", "the {}")),
    )
    index = read_dataset(str(root), "data", source, SkipLog(0.05))

    def load(capacity, mode="host", workers=0, shape=(16, 1, 1), first_step=0, on_step=None):
        decodes.clear()
        crop, skip_log, device = build_crop(), SkipLog(0.05), torch.device("cpu")
        cache = ImageCache(80, (*crop.reduced_size, 3))
        max_bytes = capacity * (np.prod(cache.shape) + SLOT_DTYPE.itemsize)

        def allocate_cache():
            if not cache.is_allocated:
                cache.allocate_storage(StorageAllocator(mode, device, Ranks(), max_bytes=max_bytes))
                if mode == "device":  # the GPU's code path
                    cache.storage = cache.storage._replace(location=mode)

        classes, sampler = (
            ClassSampler(TokenCache(index, tokenizer), 0, 0, Ranks()),
            StratifiedSampler(index, 16, 0),
        )
        with start_worker_pool(Hardware(device, "fp32", workers), Ranks(), skip_log) as pool:
            common = classes, pool, BatchShape(*shape), 1, 80, 0, index, sampler
            loader = crop_loader.CropLoader(
                *common, crop, cache, allocate_cache, device, (32, 32), 0
            )
            parts = []
            for batch in loader.iter_batches(range(first_step, 15)):
                parts += [part[:3] for part, _ in batch.iter_microbatches(16)]
                assert not (on_step and batch.step == 7) or on_step(loader)
        assert list(skip_log.reasons) == [str(root / "red/3.png")]
        return [torch.cat(column) for column in zip(*parts, strict=True)], len(decodes)

    return load


@pytest.mark.parametrize("mode", ["device", "host", "disk"])
def test_batches_do_not_depend_on_cache_workers_or_accumulation(load_epochs, mode):
    expected, decode_count = load_epochs(capacity=80, mode="off")
    assert decode_count == 3 * 81
    assert len(expected[1].unique(dim=0)) == 8  # both prompts of each class
    assert len(expected[0].unique(dim=0)) > 80  # other crops in each epoch
    release = None if mode == "disk" else crop_loader.CropLoader.release_memory
    for options in (
        {"capacity": 1000},
        {"capacity": 80, "workers": 2, "on_step": release},
        {"capacity": 30, "workers": 3},
        {"capacity": 80, "shape": (4, 4, 1)},
    ):
        torch.testing.assert_close(load_epochs(mode=mode, **options)[0], expected, rtol=0, atol=0)
    resumed = load_epochs(capacity=80, mode=mode, first_step=7)[0]
    torch.testing.assert_close(resumed, [column[7 * 16 :] for column in expected], rtol=0, atol=0)


def test_out_of_memory_in_crop_releases_cache(load_epochs, monkeypatch):
    expected, crop_images, caches = load_epochs(capacity=0)[0], BatchCrop.crop_images, []

    def crop_without_cache(*args):
        if caches and caches[0].storage:
            raise torch.OutOfMemoryError
        return crop_images(*args)

    monkeypatch.setattr(BatchCrop, "crop_images", crop_without_cache)
    actual, _ = load_epochs(80, "device", 2, on_step=lambda loader: not caches.append(loader.cache))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert caches[0].storage is None


def test_cached_images_are_not_decoded_again(load_epochs):
    """The first batch precedes the allocation, and the corrupt image is retried in each epoch."""
    assert 80 + 16 <= load_epochs(capacity=80)[1] <= 80 + 16 + 5
    assert 80 + 2 * 40 <= load_epochs(capacity=40)[1] <= 80 + 2 * 40 + 16 + 5


def test_changed_file_is_not_served_from_cache(load_epochs, root):
    def replace_images(_):
        for file in root.glob("blue/*"):
            stat = file.stat()
            Image.new("RGB", (8, 8), "white").save(file)
            file.write_bytes(file.read_bytes().ljust(stat.st_size, b"\0"))
            os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
        return True

    (images, _, ids), _ = load_epochs(capacity=80, on_step=replace_images)
    is_white = (images == 255).flatten(1).all(1)
    assert not is_white[: 8 * 16].any()
    assert torch.equal(is_white[8 * 16 :], ids[8 * 16 :, 1] == compute_class_id("blue"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
def test_cached_and_uncached_runs_give_same_weights(train_model, val_directory, decodes, device):
    flags = {"device": device, "max_steps": 30, "val_data": val_directory, "eps": 1e-3}
    results, counts = {}, {}
    for mode in ("off", "auto", "disk"):
        decodes.clear()
        results[mode], counts[mode] = train_model(**flags, image_cache=mode), len(decodes)
    locations = [
        [e["location"] for e in tiny.read_events(r, "image_cache")] for r in results.values()
    ]
    assert locations == [[], ["host" if device == "cpu" else "device"], ["disk"]]
    evaluation_count = len(tiny.read_events(results["off"], "eval"))
    assert counts["off"] - counts["auto"] > (evaluation_count - 1) * 40 + (
        100 if device == "cpu" else 0
    )
    expected, *others = (tiny.read_weights(result.model_path) for result in results.values())
    for actual in others:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0 if device == "cpu" else 1e-4)

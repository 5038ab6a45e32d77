"""The programs that the benchmarks run where no library has a command for the task.

Each imports only what it uses, because some are timed from process start to exit.
"""

import argparse
import csv
import json
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class PairDataset(torch.utils.data.Dataset):
    def __init__(self, rows: list[list[str]], transform: Callable[[Image.Image], Tensor]):
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        image, caption = self.rows[index]
        return self.transform(Image.open(image).convert("RGB")), caption


def read_rows(table: str) -> list[list[str]]:
    with Path(table).open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file, delimiter="\t"))[1:]


def make_autocast(args: argparse.Namespace) -> torch.autocast:
    dtype = torch.float16 if args.precision == "amp" else torch.bfloat16
    return torch.autocast(args.device.type, dtype, enabled=args.precision != "fp32")


def make_loader(dataset: PairDataset, size: int, args: argparse.Namespace, **options: Any) -> Any:
    options |= {"pin_memory": args.device.type == "cuda", "persistent_workers": args.workers > 0}
    return DataLoader(dataset, size, num_workers=args.workers, **options)


def write_model(args: argparse.Namespace) -> None:
    """Write a directory that every library loads. Only ViT-B/32 is scored, so others are random."""
    import open_clip

    name, directory = args.inputs
    base = {"SigLIP": "ViT-B-16-SigLIP", "timm-hf": "ViT-B-32"}.get(name, f"{name}-quickgelu")
    config = open_clip.get_model_config(base)
    if name == "timm-hf":
        config["vision_cfg"] = {"timm_model_name": "resnet18", "timm_pool": "avg"}
        config["text_cfg"] = {"hf_model_name": MINILM, "hf_tokenizer_name": MINILM}
    if name == "SigLIP":  # CLIP's tokenizer needs no download, and only changes the embedding size
        del config["text_cfg"]["hf_tokenizer_name"]
        config["text_cfg"]["vocab_size"] = 49408
    Path(directory).mkdir()
    Path(directory, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    if name == "timm-hf":
        from transformers import AutoTokenizer

        AutoTokenizer.from_pretrained(MINILM).save_pretrained(directory)
    if name == "ViT-B-32" and not args.random_weights:
        model = open_clip.create_model(base, pretrained="openai")
    else:
        model = open_clip.create_model(f"local-dir:{directory}", pretrained_text=False)
    torch.save(model.state_dict(), Path(directory, "open_clip_pytorch_model.bin"))


def train_with_transformers(args: argparse.Namespace) -> None:
    """Run a plain loop: captions padded to the longest, fused AdamW, and tuned learning rates."""
    from torchvision import transforms
    from transformers import CLIPModel, CLIPProcessor

    from clipld import Schedule, create_optimizer, lock_tower

    directory, table = args.inputs
    model = CLIPModel.from_pretrained(directory).to(args.device).train()
    processor = CLIPProcessor.from_pretrained(directory)
    for tower in args.frozen_towers:
        lock_tower(model, tower)
    crop = transforms.RandomResizedCrop(224, (0.9, 1), interpolation=Image.Resampling.BICUBIC)
    mean_std = processor.image_processor.image_mean, processor.image_processor.image_std
    transform = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize(*mean_std)])
    torch.manual_seed(args.seed)
    dataset = PairDataset(read_rows(table), transform)
    loader = make_loader(dataset, args.batch_size, args, shuffle=True, drop_last=True)
    optimizer = create_optimizer(
        model, lr=3e-5, visual_layer_decay=0.8, text_layer_decay=0.8, betas=(0.9, 0.98), eps=1e-6
    )
    schedule = Schedule(optimizer, args.epochs * len(loader), args.warmup)

    seconds: list[float] = []
    start_time = time.perf_counter()
    for images, captions in (batch for _ in range(args.epochs) for batch in loader):
        schedule.apply(len(seconds))
        text = processor.tokenizer(
            list(captions), padding=True, truncation=True, return_tensors="pt"
        )
        images = images.to(args.device, non_blocking=True)
        with make_autocast(args):
            loss = model(**text.to(args.device), pixel_values=images, return_loss=True).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert math.isfinite(loss.item())
        seconds.append(time.perf_counter() - start_time)
        start_time = time.perf_counter()
        print(
            f"[{len(seconds) * args.batch_size}/{args.epochs * len(dataset)} samples]", flush=True
        )
    model.save_pretrained(args.out)
    processor.save_pretrained(args.out)
    print(json.dumps({"seconds": seconds}))


@torch.no_grad()  # inference_mode would cast the weights again for each batch
def evaluate_with_open_clip(args: argparse.Namespace) -> None:
    """Encode each image once. open_clip's trainer would encode it once for each caption."""
    import open_clip

    name, rows = f"local-dir:{args.inputs[0]}", read_rows(args.inputs[1])
    model, _, transform = open_clip.create_model_and_transforms(name, device=args.device)
    ids = {image: image_id for image_id, image in enumerate(dict.fromkeys(row[0] for row in rows))}
    loader = make_loader(PairDataset([[image, ""] for image in ids], transform), 32, args)
    tokens = open_clip.get_tokenizer(name)([caption for _, caption in rows]).to(args.device)
    with make_autocast(args):
        images = torch.cat([model.eval().encode_image(x.to(args.device), True) for x, _ in loader])
        texts = torch.cat([model.encode_text(batch, True) for batch in tokens.split(128)])
    similarity = texts.float() @ images.float().T
    labels = torch.tensor([ids[image] for image, _ in rows], device=args.device)
    to_image = similarity.topk(10).indices == labels[:, None]
    to_text = labels[similarity.T.topk(10).indices] == torch.arange(len(images)).to(labels)[:, None]
    print([hits[:, :k].any(1).float().mean() for hits in (to_image, to_text) for k in (1, 5, 10)])


def time_loader(args: argparse.Namespace) -> None:
    """Time one batch of all the table's rows, with the training transform, in one thread."""
    import open_clip
    from benchmark_loader import open_trainer
    from open_clip_train.data import CsvDataset

    library, directory, table = args.inputs
    tokenizer, count = open_clip.get_tokenizer(f"local-dir:{directory}"), len(read_rows(table))
    load_batch: Callable[[], object]
    if library == "clipld":
        stack = ExitStack()  # until the process exits
        trainer = stack.enter_context(
            open_trainer(directory, table, batch_size=count, image_cache="off")
        )
        load_batch = partial(next, trainer.loader.iter_batches(range(3)))
    else:
        transform = open_clip.image_transform(224, is_train=True)
        dataset = CsvDataset(table, transform, "filepath", "title", "\t", tokenizer)
        load_batch = partial(list, DataLoader(dataset, count))
    print(json.dumps({"seconds": [time_call(load_batch, args.device) for _ in range(3)]}))


def measure_flops(args: argparse.Namespace) -> None:
    """Count the FLOPs of clipld's passes over a table, and measure the peak matmul FLOP/s."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    from clipld import lock_tower
    from clipld.config.schema import ModelConfig
    from clipld.model.encoder import DualEncoder
    from clipld.model.loading import load_model

    model = load_model(ModelConfig(f"local-dir:{args.inputs[0]}"), for_training=True)
    for tower in args.frozen_towers:
        lock_tower(model.clip, tower)
    encoder = DualEncoder(model, args.device, fast_path=True).train()
    tokens = model.tokenizer([caption for _, caption in read_rows(args.inputs[1])])
    forward = total = 0
    two_images = torch.zeros(2, *model.image_shape)
    for inputs, repeat_count in (((two_images, None), len(tokens) // 2), ((None, tokens), 1)):
        with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
            (embeddings,) = encoder(*inputs)
            forward += repeat_count * counter.get_total_flops()
            if embeddings.requires_grad:
                embeddings.sum().backward()
        total += repeat_count * counter.get_total_flops()

    rates = []
    for size in (1024, 2048) if args.device.type == "cpu" else (4096, 8192):
        with make_autocast(args):
            x = torch.randn(size, size, device=args.device) @ torch.eye(size, device=args.device)
        rates += [
            2 * size**3 / time_call(partial(torch.mm, x, x.T), args.device) for _ in range(20)
        ]
    print(json.dumps({"forward": forward, "total": total, "peak_rate": max(rates)}))


def time_call(function: Callable[[], object], device: torch.device) -> float:
    start_time = time.perf_counter()
    function()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start_time


PROGRAMS = {
    "model": write_model,
    "transformers": train_with_transformers,
    "evaluate": evaluate_with_open_clip,
    "load": time_loader,
    "flops": measure_flops,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", choices=PROGRAMS)
    parser.add_argument("inputs", nargs="+")
    parser.add_argument("--device", type=torch.device, default="cpu")
    for name in ("--precision", "--out"):
        parser.add_argument(name)
    for name in ("--workers", "--batch-size", "--epochs", "--warmup", "--seed"):
        parser.add_argument(name, type=int, default=0)
    for name, tower in (("--lock-image", "visual"), ("--lock-text", "text")):
        parser.add_argument(
            name, action="append_const", dest="frozen_towers", const=tower, default=[]
        )
    parser.add_argument("--random-weights", action="store_true")
    args = parser.parse_args()
    if args.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    PROGRAMS[args.program](args)


if __name__ == "__main__":
    main()

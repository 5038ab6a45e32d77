"""Tiny real models and small datasets for the tests. Nothing here needs the network."""

import copy
import csv
import io
import json
import tarfile
from pathlib import Path

import numpy as np
import open_clip
import torch
import transformers
import yaml
from PIL import Image
from safetensors.torch import load_file

from clipld.config.schema import ModelConfig
from clipld.model import loading

ARCHITECTURE = {
    "embed_dim": 16,
    "vision_cfg": {"image_size": 32, "patch_size": 8, "width": 32, "head_width": 16, "layers": 3},
    "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
}
RESNET = {"layers": [1, 2, 1, 1], "width": 8, "head_width": 16, "patch_size": None}
TIMM = {"timm_model_name": "test_vit", "timm_pool": "token", "image_size": 160}
TIMM_SIGLIP = TIMM | {
    "timm_pool": "map",
    "timm_model_kwargs": {"class_token": False, "global_pool": "map", "dynamic_img_size": False},
}
COLORS = {"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220), "grey": (128,) * 3}


def make_architecture(vision=(), text=(), **overrides):
    config = copy.deepcopy(ARCHITECTURE) | overrides
    config["vision_cfg"].update(vision)
    config["text_cfg"].update(text)
    return config


def write_model(directory, vision=(), text=(), preprocess=(), **overrides):
    """Write a randomly initialized model with open_clip, and return its `local-dir:` name."""
    directory.mkdir(parents=True, exist_ok=True)
    config = {
        "model_cfg": make_architecture(vision, text, **overrides),
        "preprocess_cfg": dict(preprocess),
    }
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    if tokenizer := config["model_cfg"]["text_cfg"].get("hf_tokenizer_name"):
        transformers.AutoTokenizer.from_pretrained(tokenizer).save_pretrained(directory)
    torch.manual_seed(0)
    model = open_clip.create_model(f"local-dir:{directory}", pretrained_text=False)
    for parameter in model.parameters():  # zero biases would mask a bias-handling bug
        if parameter.ndim == 1:
            parameter.data += 0.05 * torch.randn_like(parameter)
    torch.save(model.state_dict(), directory / "open_clip_pytorch_model.bin")
    return f"local-dir:{directory}"


def write_hf_text_tower(directory, model_type="bert", **sizes):
    """Write an HF config and tokenizer to `directory`, and return the `text_cfg` for them."""
    directory.mkdir(parents=True, exist_ok=True)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "photo", "of", *COLORS]
    (directory / "vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizerFast.from_pretrained(directory).save_pretrained(directory)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2} | sizes
    config = transformers.AutoConfig.for_model(model_type, vocab_size=32, pad_token_id=0, **sizes)
    config.save_pretrained(directory)
    return {"hf_model_name": str(directory), "hf_tokenizer_name": str(directory)}


def load_model(name, **flags):
    return loading.load_model(
        loading.resolve_model(ModelConfig(model=name, **flags)), for_training=True
    )


def read_weights(directory):
    return load_file(directory / "open_clip_model.safetensors")


def are_weights_equal(first, second):
    return first.keys() == second.keys() and all(
        torch.equal(first[name], second[name]) for name in first
    )


def write_class_directories(root, images_per_class, seed=0):
    """Write solid colors with Gaussian noise, in one subdirectory per color."""
    rng = np.random.default_rng(seed)
    for name, color in COLORS.items():
        (root / name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = rng.normal(color, 40, (40, 48, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def make_caption_rows(root):
    """Return two (path, caption) rows per image in `root`. Each caption has several images."""
    return [
        (image.relative_to(root).as_posix(), caption)
        for image in sorted(root.glob("*/*.png"))
        for caption in (f"{image.parent.name} noise", f"{image.parent.name} tile {image.stem[-1]}")
    ]


def write_table(file, rows, header=("filepath", "title"), encoding="utf-8", **dialect):
    with file.open("w", encoding=encoding, newline="") as stream:
        csv.writer(stream, **dialect).writerows([header, *rows])
    return file


def build_model(**options):
    config = make_architecture(**options)
    has_custom_text = config.pop("custom_text", False)
    return (open_clip.CustomTextCLIP if has_custom_text else open_clip.CLIP)(**config)


def get_group_values(model, optimizer, key="lr"):
    values = {id(p): group[key] for group in optimizer.param_groups for p in group["params"]}
    return {name: values[id(p)] for name, p in model.named_parameters() if id(p) in values}


def read_events(result, kind):
    lines = (getattr(result, "folder", result) / "events.jsonl").read_text().splitlines()
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_config(result):
    return yaml.safe_load((result.folder / "config.yaml").read_text())


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_outputs(directory):
    """Return a run's summary and the bytes of its weights file, for an exact comparison."""
    return read_summary(directory), (directory / "model/open_clip_model.safetensors").read_bytes()


def load_initial_weights(name):
    return open_clip.create_model(name).state_dict()


def compute_distance(first, second):
    return torch.stack([(first[name] - second[name]).float().norm() for name in first]).norm()


def write_tar(file, members, mode="w"):
    """Write `members`, which are (name, bytes or text) pairs."""
    with tarfile.open(file, mode) as tar:
        for name, data in members:
            data = data if isinstance(data, bytes) else data.encode()
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return file


def write_shards(directory, root, rows, shard_count=1):
    """Write `rows` in order to 0.tar, 1.tar, ..., and return the brace pattern."""
    directory.mkdir(exist_ok=True)
    for shard, row_indices in enumerate(np.array_split(range(len(rows)), shard_count)):
        members = []
        for index in row_indices:
            members += [
                (f"{index}.png", (root / rows[index][0]).read_bytes()),
                (f"{index}.txt", rows[index][1]),
            ]
        write_tar(directory / f"{shard}.tar", members)
    return f"{directory}/{{0..{shard_count - 1}}}.tar"


def format_flags(**keywords):
    flags = []
    for name, value in keywords.items():
        if value is not None:
            flags += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return flags


def edit_weights(name, edit):
    """Apply `edit` to the state dict of a model from `write_model`, and return `name`."""
    file = Path(name.removeprefix("local-dir:")) / "open_clip_pytorch_model.bin"
    state = torch.load(file)
    edit(state)
    torch.save(state, file)
    return name


def write_overflowing_model(directory, blocks=(1,)):
    """Write a model whose visual MLPs in `blocks` are finite in fp32 and overflow in fp16."""

    def scale_weights(state):
        for block in blocks:
            state[f"visual.transformer.resblocks.{block}.mlp.c_proj.weight"] *= 1e6

    return edit_weights(write_model(directory, quick_gelu=True), scale_weights)

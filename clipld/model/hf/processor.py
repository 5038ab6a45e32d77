"""Conversion of image preprocessing, tokenizers and text cleaning to a transformers processor."""

import json
import string
from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers
from open_clip.tokenizer import SimpleTokenizer
from open_clip.transform import PreprocessCfg
from PIL.Image import Resampling

from clipld.errors import InputError

_HF_SPECIAL_TOKENS = {"<start_of_text>": "<|startoftext|>", "<end_of_text>": "<|endoftext|>"}


def to_image_processor(preprocess: dict[str, Any], config: Any) -> Any:
    image_size = config.vision_config.image_size
    square = {"height": image_size, "width": image_size}
    is_bilinear = preprocess["interpolation"] == "bilinear"  # "random" evaluates as bicubic
    options: dict[str, Any] = {
        "image_mean": list(preprocess["mean"]),
        "image_std": list(preprocess["std"]),
        "resample": Resampling.BILINEAR if is_bilinear else Resampling.BICUBIC,
        "do_convert_rgb": True,
    }
    crop = preprocess["resize_mode"] == "shortest"
    if config.model_type == "siglip" and not crop:
        return transformers.SiglipImageProcessor(size=square, **options)
    options["size"] = {"shortest_edge": image_size} if crop else square
    return transformers.CLIPImageProcessor(do_center_crop=crop, crop_size=square, **options)


def to_preprocess_cfg(image_processor: Any, config: Any) -> dict[str, Any]:
    options = image_processor.to_dict()
    mean = options["image_mean"] if options["do_normalize"] else 0.0
    std = options["image_std"] if options["do_normalize"] else 1.0
    preprocess = PreprocessCfg(
        size=config.vision_config.image_size,
        mean=tuple(mean) if isinstance(mean, list | tuple) else (mean,) * 3,
        std=tuple(std) if isinstance(std, list | tuple) else (std,) * 3,
        interpolation="bilinear" if options["resample"] == Resampling.BILINEAR else "bicubic",
        resize_mode="shortest" if options["size"].get("shortest_edge") else "squash",
    )
    return asdict(preprocess)


def get_clip_vocabulary(tokenizer: SimpleTokenizer) -> dict[str, int]:
    return {_HF_SPECIAL_TOKENS.get(token, token): i for token, i in tokenizer.encoder.items()}


def write_tokenizer(tokenizer: Any, text_cfg: dict[str, Any], directory: Path) -> Any:
    """Convert an open_clip tokenizer, save it in `directory`, and return it."""
    clean = (text_cfg.get("tokenizer_kwargs") or {}).get("clean", "whitespace")
    if isinstance(tokenizer, SimpleTokenizer):
        merges = sorted(tokenizer.bpe_ranks, key=tokenizer.bpe_ranks.__getitem__)
        lines = ["#version: 0.2", *map(" ".join, merges), ""]
        (directory / "merges.txt").write_text("\n".join(lines), encoding="utf-8")
        (directory / "vocab.json").write_text(json.dumps(get_clip_vocabulary(tokenizer)), "utf-8")
        converted = transformers.CLIPTokenizer.from_pretrained(directory)
        converted = _add_cleaning(converted, "lower", directory, use_mask=True)
    elif tokenizer.tokenizer.is_fast:  # SigLIP's text tower attends to padding, so use no mask
        converted = _add_cleaning(tokenizer.tokenizer, clean, directory, use_mask=False)
    elif clean == "whitespace":  # such as SiglipTokenizer, which cleans the text itself
        converted = tokenizer.tokenizer
    else:
        raise InputError(
            f"{type(tokenizer.tokenizer).__name__} cannot apply open_clip's text cleaning "
            f"({clean=}). Add a tokenizer.json to the model directory."
        )
    converted.model_max_length = tokenizer.context_length
    converted.save_pretrained(directory)
    return converted


def _add_cleaning(tokenizer: Any, clean: str, directory: Path, use_mask: bool) -> Any:
    """Return a generic tokenizer: the CLIP and T5 classes would discard the added normalizers."""
    # The subset of ftfy's fixes that typed text needs.
    steps = [{"type": "NFC"}]
    steps += [_build_replace("[\u2018-\u201b]", "'"), _build_replace("[\u201c-\u201f]", '"')]
    if clean in ("canonicalize", "whitespace_underscore"):
        steps.append(_build_replace("_", " "))
    if clean == "canonicalize":
        steps.append(_build_replace("[" + "".join("\\" + c for c in string.punctuation) + "]", ""))
    if clean in ("canonicalize", "lower"):
        steps.append({"type": "Lowercase"})
    steps += [_build_replace(r"\s+", " "), _build_replace(r"\A | \z", "")]

    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    steps += filter(None, [pipeline["normalizer"]])
    pipeline["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in pipeline["added_tokens"]:
        token["normalized"] = False  # otherwise "</s>" is cleaned to "s", and matches that letter
    if suffix := pipeline["model"].get("end_of_word_suffix"):  # CLIPTokenizer strips it in Python
        decoders = [pipeline["decoder"], _build_replace(suffix, " "), _build_replace(r" \z", "")]
        pipeline["decoder"] = {"type": "Sequence", "decoders": decoders}
    (directory / "tokenizer.json").write_text(json.dumps(pipeline), encoding="utf-8")
    return transformers.TokenizersBackend(
        tokenizer_file=str(directory / "tokenizer.json"),
        model_input_names=["input_ids", "attention_mask"] if use_mask else ["input_ids"],
        split_special_tokens=clean == "canonicalize",  # that cleaning removes special tokens
        **{f"{n}_token": getattr(tokenizer, f"{n}_token") for n in ("bos", "eos", "pad", "unk")},
    )


def _build_replace(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}

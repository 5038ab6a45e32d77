"""Check the allowlist against the order in which each tower's forward pass uses its parameters.

Builds every open_clip config, timm's architectures and a list of HF architectures, without
pretrained weights or downloads, and prints the support table of docs/towers.md. The exit code is 1
if any learning rate assignment is incorrect.
"""

import argparse
import json
import logging
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import open_clip
import timm
import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from clipld import UnsupportedTowerWarning, create_optimizer

HF_TEXT_TYPES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "distilbert",
    "mpnet",
    "deberta-v2",
    "t5",
    "mt5",
    "m2m_100",
    "modernbert",
    "gpt2",
    "qwen2",
    "qwen3",
    "llama",
    "gemma2",
    "electra",
    "bart",
]
# The last two are the image tower of a VisionTextDualEncoderModel.
HF_DUAL_TYPES = ["clip", "siglip", "siglip2", "vit", "dinov2"]
# Maps part of an `hf_model_name` in an open_clip config to the model type that replaces it.
HF_TYPES_BY_NAME = {
    "xlm": "xlm-roberta",
    "roberta": "roberta",
    "mt5": "mt5",
    "nllb": "m2m_100",
    "modernbert": "modernbert",
}
TOKENS = torch.ones(1, 4, dtype=torch.long)
HF_BLOCK_COUNT = 3
HF_SIZES = {
    "num_hidden_layers": HF_BLOCK_COUNT,
    "hidden_size": 48,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}


class Probe(NamedTuple):
    run_forward: Callable[[], Any]
    block_count: int | None = None  # from the config, if the tower is a plain stack of blocks


type Case = tuple[nn.Module, dict[str, Probe]]


class ParameterOrderRecorder(TorchFunctionMode):
    """Records the ids of parameters in the order of their first use in a computation."""

    def __init__(self) -> None:
        super().__init__()
        self.parameter_ids: dict[int, None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result)):  # not `.shape`
            used = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, nn.Parameter)]
            self.parameter_ids |= dict.fromkeys(map(id, used))
        return result


def find_order_violation(model: nn.Module, tower: str, probe: Probe) -> str | None:
    """Compare the optimizer's learning rates with the forward pass, without using the layout."""
    options = {"lr": 7.0, f"{tower}_lr": 1.0, f"{tower}_layer_decay": 0.5}
    model.requires_grad_()
    optimizer = create_optimizer(model, strict=True, **options)  # type: ignore[arg-type]
    lrs = {id(p): group["lr"] for group in optimizer.param_groups for p in group["params"]}
    names = {id(p): name for name, p in model.named_parameters()}
    with torch.no_grad(), ParameterOrderRecorder() as recorder:
        probe.run_forward()
    order = [key for key in recorder.parameter_ids if key in lrs]
    min_lr = min(lrs.values())

    if unassigned := [key for key in order if lrs[key] > 1]:
        return f"{names[unassigned[0]]} is not assigned to the {tower} tower"
    if lrs[order[0]] != min_lr:
        return f"{names[order[0]]} runs first, but is not in the stem"
    if probe.block_count and min_lr != 0.5 ** (probe.block_count + 1):
        return f"the stem's learning rate, {min_lr}, does not match {probe.block_count=}"
    # Tokens, position tables and the latter's norm belong to the stem wherever they are used.
    stem_names = ("token", "pos_embed", "rel_pos", "rel_embed", "crpe", "encoder.LayerNorm")
    order = [k for k in order if lrs[k] > min_lr or not any(s in names[k] for s in stem_names)]
    for earlier, later in pairwise(order):
        # The final norm belongs to the last block, even where it follows the pooler.
        if lrs[later] < lrs[earlier] and not names[later].startswith("visual.ln_post"):
            return f"{names[later]} runs after {names[earlier]}, at a lower learning rate"
    if lrs[order[-1]] < 0.5:
        return f"{names[order[-1]]} runs last, but is below the last block"
    return None


def check_case(build_case: Callable[[], Case]) -> tuple[str, str]:
    """Return the outcome, which is "correct", "unsupported" or "incorrect", and its details."""
    model, probes = build_case()
    try:
        violations = [find_order_violation(model.eval(), *item) for item in probes.items()]
    except UnsupportedTowerWarning as warning:
        return "unsupported", str(warning)
    details = "; ".join(filter(None, violations))
    return "incorrect" if details else "correct", details


def build_hf_config(model_type: str) -> Any:
    config = transformers.AutoConfig.for_model(model_type)
    extras: dict[str, Any] = {"num_key_value_heads": 2, "vocab_size": 64, "pad_token_id": 0}
    if model_type == "deberta-v2":
        extras |= {"relative_attention": True, "norm_rel_ebd": "layer_norm", "conv_kernel_size": 3}
    return type(config)(**HF_SIZES | extras)


def build_dual_encoder(visual: nn.Module | None = None, text: nn.Module | None = None) -> nn.Module:
    """Return a dual encoder with the given tower, and a placeholder for the other."""
    return nn.ModuleDict({"visual": visual or nn.Linear(1, 1), "text": text or nn.Linear(1, 1)})


def build_open_clip_case(name: str) -> Case:
    config = open_clip.get_model_config(name)
    text_cfg = config.get("text_cfg") or config["multimodal_cfg"]
    with tempfile.TemporaryDirectory() as directory, torch.device("meta"):
        if hf_name := text_cfg.get("hf_model_name"):
            model_type = next(t for key, t in HF_TYPES_BY_NAME.items() if key in hf_name)
            build_hf_config(model_type).save_pretrained(directory)
            text_cfg["hf_model_name"] = directory
        Path(directory, "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        model = open_clip.create_model(
            f"local-dir:{directory}", device="meta", pretrained_text=False
        )
    if hf_name:  # transformers reads its masks, so they need values
        for tensor in model.text.to_empty(device="cpu").state_dict().values():
            tensor.zero_()
        for buffer in model.text.buffers():
            buffer.zero_()
    size = model.visual.image_size
    images = torch.zeros(1, 3, *((size, size) if isinstance(size, int) else size), device="meta")
    length = text_cfg.get("context_length", 77)
    tokens = torch.ones(1, length, dtype=torch.long, device="cpu" if hf_name else "meta")
    trunk, layers = getattr(model.visual, "trunk", None), config["vision_cfg"].get("layers")
    visual_block_count = (
        count_timm_blocks(trunk) if trunk else layers if isinstance(layers, int) else None
    )
    return model, {
        "visual": Probe(lambda: model.encode_image(images), visual_block_count),
        "text": Probe(
            lambda: model.encode_text(tokens), HF_BLOCK_COUNT if hf_name else text_cfg["layers"]
        ),
    }


def count_timm_blocks(trunk: Any) -> int | None:
    is_plain = type(trunk).__name__ in ("VisionTransformer", "Eva", "Beit", "NaFlexVit")
    return len(trunk.blocks) if is_plain else None


def build_timm_case(name: str) -> Case:
    try:
        with torch.device("meta"):
            trunk = timm.create_model(name)
        images = torch.zeros(1, *trunk.pretrained_cfg["input_size"], device="meta")
        trunk.eval()(images)
    except (RuntimeError, NotImplementedError):  # the model reads tensor values
        trunk = timm.create_model(name)
        images = torch.zeros(1, *trunk.pretrained_cfg["input_size"])
    return build_dual_encoder(visual=trunk), {
        "visual": Probe(lambda: trunk(images), count_timm_blocks(trunk))
    }


def build_hf_text_case(model_type: str) -> Case:
    text = transformers.AutoModel.from_config(build_hf_config(model_type))
    text = text.encoder if text.config.is_encoder_decoder else text
    return build_dual_encoder(text=text), {
        "text": Probe(lambda: text(input_ids=TOKENS), HF_BLOCK_COUNT)
    }


def build_hf_dual_case(model_type: str) -> Case:
    vision = HF_SIZES | {"image_size": 32, "patch_size": 16}
    if model_type in ("vit", "dinov2"):
        towers = transformers.AutoConfig.for_model(model_type, **vision), build_hf_config("bert")
        config = transformers.VisionTextDualEncoderConfig.from_vision_text_configs(*towers)
    else:
        config = transformers.AutoConfig.for_model(
            model_type, vision_config=vision, text_config=HF_SIZES
        )
    model = transformers.AutoModel.from_config(config)
    images = [torch.zeros(1, 3, 32, 32)]
    if model_type == "siglip2":  # patches, their mask and their grid
        images = [torch.zeros(1, 4, 768), torch.ones(1, 4), torch.tensor([[2, 2]])]
    return model, {
        "visual": Probe(lambda: model.get_image_features(*images), HF_BLOCK_COUNT),
        "text": Probe(lambda: model.get_text_features(TOKENS), HF_BLOCK_COUNT),
    }


def generate_cases(all_timm_models: bool) -> Iterator[tuple[str, str, str, Callable[[], Case]]]:
    """Yield each case's section, family, name and builder."""
    for name in open_clip.list_models():
        config = open_clip.get_model_config(name)
        if "vision_cfg" in config and "genlip_cfg" not in config:
            yield "open_clip two-tower configs", name, name, partial(build_open_clip_case, name)
    for family in timm.list_modules():
        names = timm.list_models(module=family)
        for name in names if all_timm_models else dict.fromkeys(names[:1] + names[-1:]):
            yield "timm families", family, name, partial(build_timm_case, name)
    for name in HF_TEXT_TYPES:
        yield "HF text towers", name, name, partial(build_hf_text_case, name)
    for name in HF_DUAL_TYPES:
        yield "HF dual encoders", name, name, partial(build_hf_dual_case, name)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these models or families")
    parser.add_argument(
        "--all", action="store_true", help="every timm model, instead of two per family"
    )
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    outcomes: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for section, family, name, build_case in generate_cases(args.all or bool(args.names)):
        if not args.names or {family, name} & set(args.names):
            try:
                outcome, detail = check_case(build_case)
            except Exception as error:
                outcome, detail = "error", repr(error)[:200]
            outcomes[section][family].add(outcome)
            if detail:
                print(f"{family}: {name} {outcome}: {detail}", file=sys.stderr, flush=True)

    columns = ["correct", "unsupported", "incorrect", "error"]
    print("| Towers | Checked | Correct | Unsupported | Incorrect | Error |")
    print("|---|---|---|---|---|---|")
    failed = False
    for section, families in outcomes.items():
        # A family's outcome is the worst among its models.
        counts = Counter(max(results, key=columns.index) for results in families.values())
        print(f"| {section} | {len(families)} | {' | '.join(str(counts[c]) for c in columns)} |")
        failed |= bool(counts["incorrect"] or counts["error"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

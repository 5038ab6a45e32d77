"""Every option, in one section per component. A field's name is its flag, keyword and YAML key.

A default of None is resolved from the model, data or hardware: see defaults.py.
"""

import math
from collections.abc import Callable
from dataclasses import MISSING, Field, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from clipld.config import value_parsers as parsers

# open_clip flags for behaviour that is always on in clipld. They are accepted and have no effect.
NO_OP_FLAGS = (
    *("local_loss", "gather_with_grad", "lock_image_freeze_bn_stats"),
    *("lock_text_freeze_layer_norm", "save_most_recent", "delete_previous_checkpoint"),
    *("dataset_resampled", "persistent_workers"),
)
DEFAULT_PROMPTS = ("a photo of a {}.",)  # for a model that records none


def make_option(parse: Callable, metavar: str, default: Any, help: str, **metadata: Any) -> Any:
    """Return a dataclass field. A tuple `default` makes the flag repeatable.

    `metadata` may hold `aliases`, `positional`, `lengths` (of a tuple that is one value, and so not
    repeatable), `is_joined` (repeated values are joined by `::`), `may_change` (a resumed run may
    have another value; a section sets it for all its fields), `none_is_off` (None is equivalent to
    0 or False), and `legacy` (the value that gives the behaviour of releases without the option, if
    the default does not).
    """
    metadata |= {"parse": parse, "metavar": metavar, "help": help}
    return field(default=default, metadata=metadata)


def make_choice(choices: str, default: Any, help: str, **metadata: Any) -> Any:
    parse = parsers.make_choice_parser(*choices.split("|"))
    return make_option(parse, choices, default, help, **metadata)


def is_switch(option: Field) -> bool:
    return option.metadata["parse"] is parsers.parse_bool


make_switch = partial(make_option, parsers.parse_bool, "")  # --name and --no-name
make_text = partial(make_option, str)
make_count = partial(make_option, parsers.make_int_parser(0), "N")
make_positive_count = partial(make_option, parsers.make_int_parser(1), "N")
make_sample_count = partial(make_option, parsers.make_int_parser(2), "N", None)
make_float = partial(make_option, parsers.parse_non_negative, "X")
make_fraction = partial(make_option, parsers.parse_fraction, "F")
make_decay = partial(make_option, parsers.parse_decay, "D", None)
make_directory = partial(make_option, parsers.parse_path, "DIR")
make_source = partial(make_option, parsers.parse_source, "PATH", None, may_change=True)
make_entries = partial(make_option, parsers.parse_entry, "", ())
make_column = partial(make_text, "COLUMN", None, may_change=True)


@dataclass(frozen=True)
class ModelConfig:
    """model"""

    model: str = make_text("NAME", "", "name, hf-hub:ID or PATH; open_clip or transformers format")
    pretrained: str = make_text(
        "TAG", "", "weights for --model: a tag, a checkpoint file or a peft adapter"
    )
    pretrained_image: bool = make_switch(
        False, "without a CLIP checkpoint: load the timm tower's and any HF text tower's weights"
    )
    pretrained_text: bool = make_switch(False, "without a CLIP checkpoint: load HF text weights")
    from_scratch: bool = make_switch(False, "start from random weights")
    force_quick_gelu: bool = make_switch(False, "use QuickGELU, for a checkpoint with no config")
    force_image_size: tuple[int, ...] = make_positive_count(
        (), "input size, or height and width", lengths=(1, 2)
    )
    force_context_length: int | None = make_sample_count(
        "tokens per caption; the position embeddings are interpolated"
    )
    force_patch_dropout: float | None = make_fraction(None, "a ViT's patch dropout probability")
    siglip: bool = make_switch(False, "use the sigmoid loss (always on for SigLIP models)")
    image_mean: tuple[float, ...] = make_option(
        parsers.parse_alpha, "X", (), "normalization mean: 1 or 3 values", lengths=(1, 3)
    )
    image_std: tuple[float, ...] = make_option(
        parsers.parse_positive, "X", (), "normalization standard deviation", lengths=(1, 3)
    )
    image_interpolation: str | None = make_choice("bicubic|bilinear|random", None, "resize filter")
    image_resize_mode: str | None = make_choice(
        "shortest|longest|squash", None, "evaluation resize"
    )
    pixel_range: tuple[float, ...] = make_option(
        parsers.make_float_parser("a number", math.isfinite),
        "X",
        (),
        "LOW HIGH: black and white in float and 16-bit images (default: the model's or the data's)",
        lengths=(2,),
    )
    cache_dir: Path | None = make_directory(None, "download cache directory", may_change=True)

    @property
    def has_checkpoint(self) -> bool:
        return not (self.from_scratch or self.pretrained_image or self.pretrained_text)

    @property
    def forced_size(self) -> int | tuple[int, ...] | None:
        """--force-image-size in the format of open_clip's `image_size`: an int for a square."""
        size = self.force_image_size
        return size[0] if len(set(size)) == 1 else size or None


@dataclass(frozen=True)
class DataConfig:
    """training data"""

    train_data: str | None = make_source(
        "a table, a directory, or shards (path, URL or pipe:); may be repeated", is_joined=True
    )
    train_data_upsampling_factors: str | None = make_option(
        parsers.parse_factors,
        "X::Y",
        None,
        "for each source of --train-data, the relative frequency of its samples",
        is_joined=True,
    )
    train_num_samples: int | None = make_sample_count("stream the shards, N samples per epoch")
    val_fraction: float | None = make_fraction(
        None, "fraction of images in the validation split; 0: none (default: 0.1, at most 2,000)"
    )
    augment: bool = make_switch(True, "random crops; --no-augment uses the evaluation transform")
    aug_cfg: tuple[str, ...] = make_option(
        parsers.parse_assignment, "KEY=VALUE", (), "fields of open_clip's AugmentationCfg"
    )


@dataclass(frozen=True)
class SourceConfig:
    """reading data"""

    val_data: str | None = make_source("validation set: a table, directory or shards")
    val_num_samples: int | None = make_sample_count("evaluate on at most N images of --val-data")
    prompt: tuple[str, ...] = make_option(
        parsers.parse_template,
        "TEMPLATE",
        (),
        "class prompt; may be repeated (default: the model's, or 'a photo of a {}.')",
    )
    class_names: str = make_option(
        parsers.parse_class_names,
        "FILE",
        "auto",
        "a name on each line, in label order, or a JSON map from label to name; auto: use "
        "classnames.txt or WordNet, and drop leading numbers; none: keep the labels",
        legacy="none",
    )
    dataset_type: str = make_choice(
        "auto|csv|webdataset|classes|captions",
        "auto",
        "classes: a subdirectory per class; captions: a .txt file per image",
        may_change=True,
    )
    image_root: Path | None = make_directory(
        None, "base of relative image paths (default: the table's directory, or .)", may_change=True
    )
    encoding: str | None = make_option(
        parsers.parse_encoding,
        "NAME",
        None,
        "encoding of text files that are not UTF-8 or UTF-16, such as windows-1252",
        aliases=["csv_encoding"],
        may_change=True,
    )
    csv_separator: str | None = make_option(
        parsers.parse_separator, "CHAR", None, "delimiter (default: detected)", may_change=True
    )
    csv_img_key: str | None = make_column("image column (default: filepath, image, ...)")
    csv_caption_key: str | None = make_column(
        "caption column, or a shard's JSON field (default: title, caption, text, ...)",
        aliases=["json_text_key"],
    )
    csv_label_key: str | None = make_column("class column, instead of captions (default: label)")
    infer_layout: bool = make_switch(
        True, "infer columns, lists, image paths and layouts from the content", legacy=False
    )
    caption_template: tuple[str, ...] = make_text(
        "TEMPLATE", (), "build captions from columns, as in '{Colour} {Type}'; may be repeated"
    )
    image_key: str | None = make_text(
        "SUFFIX", None, "a shard's image members, as in 'rgb.jpg;png'", may_change=True
    )
    text_key: str | None = make_text("SUFFIX", None, "a shard's caption members", may_change=True)
    max_skipped_fraction: float = make_fraction(
        0.05, "stop if a larger fraction of the samples is unusable", may_change=True
    )


@dataclass(frozen=True)
class LearningRateConfig:
    """learning rates and decay"""

    lr: float | None = make_float(
        None, "peak learning rate of the heads (default: 6e-5, scaled by batch and model size)"
    )
    visual_lr: float | None = make_float(None, "--lr for the visual tower")
    text_lr: float | None = make_float(None, "--lr for the text tower")
    head_lr: float | None = make_float(None, "--lr for the heads alone (random heads: 1e-3)")
    visual_layer_decay: float | None = make_decay(
        "layer-wise learning rate decay: each visual layer gets D times the rate of the layer "
        "above; 1: none (default: 0.75 for 12 blocks)",
        aliases=["visual_ld", "image_layer_decay"],
    )
    text_layer_decay: float | None = make_decay("the same for text layers", aliases=["text_ld"])
    wd: float = make_float(0.1, "weight decay of both towers")
    visual_wd: float | None = make_float(None, "--wd for the visual tower")
    text_wd: float | None = make_float(None, "--wd for the text tower")
    wd_exclude: tuple[str, ...] = make_text("GLOB", (), "more parameters without weight decay")
    strict: bool = make_switch(False, "fail if layer decay is unsupported", may_change=True)


@dataclass(frozen=True)
class FreezeConfig:
    """freezing and LoRA"""

    lock_image: bool | None = make_switch(None, "freeze the visual tower", none_is_off=True)
    lock_image_unlocked_groups: int | None = make_count(
        None, "keep its top N layers trainable, counting the head", none_is_off=True
    )
    lock_text: bool | None = make_switch(None, "freeze the text tower", none_is_off=True)
    lock_text_unlocked_layers: int | None = make_count(
        None, "keep its top N layers trainable, counting the head", none_is_off=True
    )
    update_bn_stats: bool = make_switch(False, "update pretrained BatchNorm running statistics")
    lora_rank: int = make_count(0, "rank of LoRA adapters, merged on saving; 0: no LoRA")

    @property
    def locked_towers(self) -> list[str]:
        """Names of the towers that are completely frozen."""
        image = bool(self.lock_image) and not self.lock_image_unlocked_groups
        text = bool(self.lock_text) and not self.lock_text_unlocked_layers
        return ["visual"] * image + ["text"] * text


@dataclass(frozen=True)
class LossConfig:
    """loss"""

    min_temperature: float = make_float(
        0.025, "minimum softmax temperature; 0: the model's own", legacy=0.0
    )
    max_classes: int = make_count(
        256, "classes sampled per step as extra negatives; 0: none", legacy=0
    )


@dataclass(frozen=True)
class RetainConfig:
    """forgetting and weight interpolation (WiSE-FT)"""

    retain_data: str | None = make_source("data whose score must be retained; never trained on")
    retain_allowance: float = make_float(1.0, "points of the --retain-data score that may be lost")
    mix: float | None = make_option(
        parsers.parse_alpha, "ALPHA", None, "save ALPHA * fine-tuned + (1 - ALPHA) * pretrained"
    )
    imagenet_val: str | None = make_source("like --retain-data, but only scored", may_change=False)


@dataclass(frozen=True)
class OptimizerConfig:
    """optimizer"""

    opt: str = make_option(str.lower, "NAME", "adamw", "adamw, or timm/<name>")
    beta1: float | None = make_fraction(None, "beta1 (adamw default: 0.6 to 0.9, by run length)")
    beta2: float | None = make_fraction(None, "beta2 (adamw default: 0.98)")
    eps: float | None = make_option(parsers.parse_positive, "X", None, "(adamw default: 1e-6)")
    momentum: float | None = make_fraction(None, "momentum, for timm optimizers that have it")
    opt_kwargs: tuple[str, ...] = make_option(
        parsers.parse_assignment, "KEY=VALUE", (), "further keyword arguments of the optimizer"
    )
    grad_clip_norm: str | float = make_option(
        parsers.parse_clip_norm, "auto|X", "auto", "gradient clipping norm; auto: adaptive; 0: none"
    )


@dataclass(frozen=True)
class ScheduleConfig:
    """run length, schedule and model selection"""

    quick: bool = make_switch(False, "preset for a good score in the shortest time")
    epochs: int | None = make_positive_count(
        None, "passes over the data (default: 1, or up to 10 to reach 100 steps)", may_change=True
    )
    max_steps: int | None = make_positive_count(None, "optimizer steps; overrides --epochs")
    warmup: int | None = make_count(None, "warmup steps (default: 10%% of the run, at most 2,000)")
    lr_scheduler: str | None = make_choice(
        "cosine|const|trapezoid", None, "schedule (default: cosine; with --quick, trapezoid)"
    )
    unfreeze_steps: int = make_count(0, "gradual unfreezing, from the head down, over N steps")
    low_res_fraction: float | None = make_fraction(
        None,
        "train the first F of the steps at low resolution (default: 0; --quick: 0.67)",
        none_is_off=True,
    )
    backward_skip: float | None = make_fraction(
        None,
        "at full resolution, backpropagation skips the F of image tokens with the smallest "
        "gradients (default: 0; --quick: 0.75)",
        none_is_off=True,
    )
    eval_every_n_steps: int | None = make_positive_count(
        None, "validation interval in steps (default: up to 10 validations per run)"
    )
    val_frequency: int | None = make_count(
        None, "the same in epochs; 0: at the end", aliases=["zeroshot_frequency"], may_change=True
    )
    select: str = make_choice(
        "best|last", "best", "save the best validated weights (raw or EMA), or the last raw weights"
    )
    seed: int = make_count(0, "random seed of sample order, augmentation and dropout")


@dataclass(frozen=True)
class ComputeConfig:
    """hardware"""

    may_change = True
    batch_size: int = make_positive_count(32, "samples per device and forward pass (microbatch)")
    device: str = make_text("DEVICE", "auto", "cpu, cuda, cuda:1, mps, ...; auto prefers a GPU")
    precision: str = make_choice(
        "auto|fp32|amp_bf16|amp_bfloat16|bf16|amp|fp16",
        "auto",
        "mixed precision; auto: bf16 where native, fp16 (amp) on older GPUs, otherwise fp32",
    )
    workers: int | None = make_count(None, "decoding threads (default: up to 8 on a GPU, else 0)")
    fast_path: bool = make_switch(True, "use clipld's faster, equivalent forward pass")
    dist_timeout: float = make_option(
        parsers.parse_positive, "MINUTES", 30.0, "how long a rank waits for the others"
    )


@dataclass(frozen=True)
class GpuConfig:
    """image cache and CUDA graphs"""

    may_change = True
    cuda_graphs: bool = make_switch(False, "experimental: replay the step from CUDA graphs")
    image_cache: str = make_choice(
        "auto|device|host|disk|off", "auto", "where decoded images are kept; auto: the first to fit"
    )


@dataclass(frozen=True)
class ScaleConfig:
    """large batches, models and runs"""

    may_change = True
    accum_freq: int = make_positive_count(1, "gradient accumulation: multiplies the batch size")
    grad_checkpointing: bool = make_switch(False, "gradient (activation) checkpointing per block")
    fsdp: bool = make_switch(False, "under torchrun: shard weights and optimizer state with FSDP2")
    torchcompile: bool = make_switch(False, "torch.compile each block; worthwhile in long runs")


@dataclass(frozen=True)
class Fp32Config:
    """modules kept in fp32 under mixed precision"""

    fp32_attention: bool = make_switch(False, "every attention module")
    fp32_modules: tuple[str, ...] = make_text("GLOB", (), "module names, such as 'visual.*.mlp'")


@dataclass(frozen=True)
class CheckpointConfig:
    """checkpoints"""

    may_change = True
    resume: str | None = make_text(
        "latest|DIR", None, "latest: continue or start the run --name; or a run directory"
    )
    save_every_n_steps: int | None = make_positive_count(None, "checkpoint interval in steps")
    save_frequency: int = make_count(0, "checkpoint interval in epochs; 0: none")
    save_every_minutes: float = make_option(
        parsers.parse_positive, "X", 10.0, "checkpoint interval in minutes"
    )


@dataclass(frozen=True)
class OutputConfig:
    """output"""

    may_change = True
    logs: Path = make_directory(Path("logs"), "parent of run directories", aliases=["output_dir"])
    name: str | None = make_option(
        parsers.parse_run_name, "NAME", None, "run directory name (default: the date and time)"
    )
    dry_run: bool = make_switch(False, "print the plan and the data summary, then exit")
    report_to: str = make_option(parsers.parse_trackers, "LIST", "", "tensorboard and/or wandb")
    log_every_n_steps: int = make_positive_count(1, "logging interval of --report-to, in steps")
    wandb_project_name: str = make_text("NAME", "clipld", "Weights & Biases project")
    wandb_notes: str | None = make_text("TEXT", None, "Weights & Biases run notes")

    @property
    def tracker_names(self) -> list[str]:
        return list(filter(None, self.report_to.split(",")))


@dataclass(frozen=True)
class ProvenanceConfig:
    """written by clipld: which values it derived, to derive them again if their inputs change"""

    may_change = is_internal = True
    derived_from: str = make_text("", "", "hash of the inputs of the derivation")
    derived: tuple[str, ...] = make_entries("the derived values")
    requested: tuple[str, ...] = make_entries("the given values that derived ones replaced")
    tuned: tuple[str, ...] = make_entries("the values that a sweep chose")
    tuned_at_lr: float | None = make_float(None, "the --lr of that sweep")
    # The names of the options that the user gave. build_config always sets it.
    given: tuple[str, ...] = field(default=(), compare=False, metadata={"parse": str})


@dataclass(frozen=True)
class SearchConfig:
    """hyperparameter search"""

    budget: float = make_option(parsers.parse_budget, "RUNS", 6.0, "step budget, in full runs")


@dataclass(frozen=True)
class PrintConfig:
    """evaluation"""

    split: str = make_choice("validation|test", "validation", "rows to score, by a split column")
    json: bool = make_switch(False, "print the metrics as one JSON object")


@dataclass(frozen=True)
class ExportOptions:
    """export"""

    run: Path = make_directory(MISSING, "a run or open_clip model directory", positional="RUN")
    out: Path = make_directory(MISSING, "output directory, new or empty")
    format: str = make_choice("transformers", "transformers", "target library")


@dataclass(frozen=True)
class ReplayOptions:
    """replay"""

    incident: Path = make_directory(MISSING, "the incident's directory", positional="INCIDENT")
    device: str = make_text("DEVICE", "auto", "cpu, cuda, cuda:1, ...; auto prefers cuda")


@dataclass(frozen=True)
class TrainConfig:
    model: ModelConfig
    data: DataConfig
    source: SourceConfig
    rates: LearningRateConfig
    freeze: FreezeConfig
    loss: LossConfig
    retain: RetainConfig
    optimizer: OptimizerConfig
    schedule: ScheduleConfig
    compute: ComputeConfig
    gpu: GpuConfig
    scale: ScaleConfig
    fp32: Fp32Config
    checkpoint: CheckpointConfig
    output: OutputConfig
    provenance: ProvenanceConfig


@dataclass(frozen=True)
class SweepConfig(TrainConfig):
    search: SearchConfig


@dataclass(frozen=True)
class EvaluateConfig:
    model: ModelConfig
    source: SourceConfig
    compute: ComputeConfig
    output: PrintConfig


@dataclass(frozen=True)
class ExportConfig:
    export: ExportOptions


@dataclass(frozen=True)
class ReplayConfig:
    replay: ReplayOptions

"""Parameter name patterns for each supported tower family."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from clipld.errors import InputError


@dataclass(frozen=True)
class Family:
    """Patterns as in `register_tower`. A family applies only if they match all parameters."""

    name: str
    stem: str
    block: str | Sequence[str]
    final_norm: str = ""
    head: str = ""
    class_names: tuple[str, ...] = ()  # set if the patterns also match another architecture
    get_stride: Callable[[Any, str], int] = lambda tower, name: 1  # blocks per index increment


FAMILIES = [
    Family(
        "open_clip ViT",
        stem=r"conv1|class_embedding|positional_embedding|ln_pre",
        block=r"transformer\.resblocks\.(\d+)",
        final_norm=r"ln_post",
        head=r"attn_pool|attn_pool_contrastive|proj",
    ),
    Family(
        "open_clip text transformer",
        stem=r"token_embedding|positional_embedding|cls_emb",
        block=r"transformer\.resblocks\.(\d+)",
        final_norm=r"ln_final",
        head=r"text_projection",
    ),
    Family(
        "open_clip ResNet",
        stem=r"(conv|bn)[123]",
        block=r"layer(\d+)",
        head=r"attnpool",
        class_names=("ModifiedResNet",),
    ),
    Family(
        "open_clip modern text",
        stem=r"token_embedding|reg_tokens|norm_pre",
        block=r"blocks\.(\d+)",
        final_norm=r"ln_final",
        head=r"pool|text_projection|lm_head",
    ),
    Family(
        "open_clip MaMMUT text",
        stem=r"token_embedding|positional_embedding",
        block=r"(?:resblocks|cross_attn)\.(\d+)",
        final_norm=r"ln_final",
        head=r"text_projection|lm_head",
        class_names=("MultimodalDecoder",),
        get_stride=lambda tower, name: tower.cross_step if name.startswith("cross_attn") else 1,
    ),
    Family(
        "HF BERT, RoBERTa, XLM-R, MPNet, DistilBERT, ELECTRA",
        stem=r"embeddings|embeddings_project|encoder\.relative_attention_bias",
        block=r"(?:encoder|transformer)\.layer\.(\d+)",
        head=r"pooler",
    ),
    Family(
        "HF DeBERTa",
        stem=r"embeddings|encoder\.(rel_embeddings|LayerNorm)",  # it normalizes the positions
        block=r"encoder\.layer\.(\d+)|encoder\.conv",
        class_names=("DebertaModel", "DebertaV2Model"),
    ),
    Family(
        "HF T5, mT5",
        stem=r"shared|(encoder\.)?embed_tokens",
        block=r"(?:encoder\.)?block\.(\d+)",
        final_norm=r"(encoder\.)?final_layer_norm",
    ),
    Family(
        "HF M2M100, BART",
        stem=r"embed_tokens|embed_positions|layernorm_embedding",
        block=r"layers\.(\d+)",
        final_norm=r"layer_norm",
    ),
    Family("HF ModernBERT", stem=r"embeddings", block=r"layers\.(\d+)", final_norm=r"final_norm"),
    Family("HF GPT-2", stem=r"wte|wpe", block=r"h\.(\d+)", final_norm=r"ln_f"),
    Family("HF Qwen, Llama", stem=r"embed_tokens", block=r"layers\.(\d+)", final_norm=r"norm"),
    Family(
        "HF CLIP, SigLIP, ViT, DINOv2",
        stem=r"embeddings|pre_layrnorm",  # transformers' spelling
        block=r"(?:encoder\.)?layers?\.(\d+)",
        final_norm=r"post_layernorm|final_layer_norm|layernorm",
        head=r"head|pooler",
    ),
    # timm trunks whose own `group_matcher` is missing or out of order.
    Family(
        "timm CaiT",
        stem=r"cls_token|pos_embed|patch_embed",
        block=(r"blocks\.(\d+)", r"blocks_token_only\.(\d+)"),
        final_norm=r"norm",
        head=r"head",
        class_names=("Cait",),
    ),
    Family(
        "timm CoaT",
        stem=r"(cls_token|patch_embed|cr?pe)1",
        block=(
            r"(?:cls_token|patch_embed|cr?pe)(\d)|serial_blocks(\d)\.(\d+)",
            r"parallel_blocks\.(\d+)",
        ),
        final_norm=r"norm\d",
        head=r"aggregate|head",
        class_names=("CoaT",),
    ),
    Family(
        "timm MetaFormer",
        stem=r"stem",
        block=r"stages\.(\d+)\.(?:downsample|blocks\.(\d+))",
        head=r"head",
        class_names=("MetaFormer",),
    ),
    Family(
        "timm PiT",
        stem=r"cls_token|pos_embed|patch_embed",
        block=r"transformers\.(\d+)\.(?:pool|norm|blocks\.(\d+))",
        final_norm=r"norm",
        head=r"head|head_dist",
        class_names=("PoolingVisionTransformer",),
    ),
    Family(
        "timm MobileNetV5 encoder",
        stem=r"conv_stem",
        block=r"blocks\.(\d+)\.(\d+)",
        head=r"msfa",
        class_names=("MobileNetV5Encoder",),
    ),
]

# Other timm trunks are indexed by their own `group_matcher`. These two patterns override it.
TIMM_STEM = r"(cls|reg|dist)_token|(absolute_)?pos_embed|shared_rel_pos|rope"
TIMM_CLASSIFIER = r"head|head_dist|aux_head|fc|classif|classifier|last_linear"
# These two patterns cover the names that `group_matcher` omits.
TIMM_FINAL_NORM = r"norm|norm_pre|features\.norm5"
TIMM_HEAD = (
    r"attn_pool|fc_norm|pre_logits|conv_head|norm_head|final_conv|neck|msfa"
    r"|in_conv|pre_classifier|incre_modules|downsamp_modules|final_layer"
)

# Names of the layers after a trunk: joined to a tower name in a model, or alone in a wrapper.
HEAD_NAMES = r"proj|projection|projector|head|pool|pooler|fc|linear"
WRAPPER_HEAD = rf"((out|output|final|attn|lm|visual|vision|image|text)_)?({HEAD_NAMES})"
WRAPPER_HEAD += r"|classifier|\d+"


def register_tower(
    name: str, *, stem: str, block: str | Sequence[str], final_norm: str = "", head: str = ""
) -> None:
    """Register a tower family. It takes precedence over the built-in families.

    Args:
        name: Name of the family.
        stem: Regular expression for the module or parameter names before the first block.
        block: Pattern that captures the block index, or a stage and a block index; an omitted
            index counts as 0. Several patterns describe consecutive stacks of blocks.
        final_norm: Pattern for the normalization after the last block.
        head: Pattern for the pooling and projection layers.
    """
    blocks = [block] if isinstance(block, str) else list(block)
    try:
        group_counts = [re.compile(pattern).groups for pattern in (*blocks, stem, final_norm, head)]
    except (re.error, TypeError) as error:
        message = f"Tower {name!r}: each pattern must be a regular expression, as in 'a|b': {error}"
        raise InputError(message) from None
    if not any(group_counts[: len(blocks)]):
        raise InputError(rf"block must capture an index, as in 'layers\.(\d+)', not {block!r}.")
    FAMILIES.insert(0, Family(name, stem, blocks, final_norm, head))

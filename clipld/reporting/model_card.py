"""Model cards of runs and exports. A card may be published, so it has no local path or caption."""

import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CardData, ModelCardData, RepoCard

from clipld.config.schema import ModelConfig
from clipld.model.loading import HF_HUB_PREFIX, LOCAL_DIR_PREFIX
from clipld.redaction import redact_urls
from clipld.reporting.paths import Anonymizer, remove_directories
from clipld.runtime.atomic_write import write_text_atomically

_USE_SECTION = re.compile(r"^## Use[ \t]*$.*?(?=^## |\Z)", re.DOTALL | re.MULTILINE)
_OPEN_CLIP_USAGE = """```python
import open_clip

model, _, preprocess = open_clip.create_model_and_transforms("local-dir:PATH")  # or "hf-hub:ID"
tokenizer = open_clip.get_tokenizer("local-dir:PATH")
```"""
_TRANSFORMERS_USAGE = """```python
from PIL import Image
from transformers import AutoModel, AutoProcessor

path = "path/to/this/model"  # or its Hub id
model, processor = AutoModel.from_pretrained(path), AutoProcessor.from_pretrained(path)
texts, images = ["a photo of a cat", "a photo of a dog"], [Image.open("photo.jpg")]
options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
inputs = processor(text=texts, images=images, **options)
outputs = model(**inputs)  # image_embeds, text_embeds, logits_per_image
```

`sentence_transformers.SentenceTransformer(path).encode(...)` also takes texts and images."""


def write_model_card(
    file: Path,
    *,
    model_config: ModelConfig,
    data_description: str,
    weights_description: str,
    scores: dict[str, tuple[dict[str, float] | None, dict[str, float] | None]],
    test_scores: dict[str, float] | None,
    notes: list[str],
    settings: dict[str, Any],
) -> None:
    """Write the card of a run. `scores` maps a data set name to its (before, after) metrics."""
    metadata = ModelCardData(pipeline_tag="zero-shot-image-classification", tags=["clip", "clipld"])
    if model_config.model.startswith(HF_HUB_PREFIX):
        metadata.base_model = model_config.model.removeprefix(HF_HUB_PREFIX)
    body = f"# A CLIP fine-tuned with clipld\n\n- **Base model:** {_describe_base(model_config)}\n"
    body += f"- **Data:** {data_description}\n- **Weights:** {weights_description}\n"
    if rows := "".join(
        f"| {data_name} | {metric} | {before[metric]:.2f} | {after[metric]:.2f} |\n"
        for data_name, (before, after) in scores.items()
        if before and after
        for metric in before
    ):
        body += f"\n## Scores\n\n| Data | Metric | Before | After |\n|---|---|---|---|\n{rows}\n"
        body += "In percent. Model selection may have used these data: they are not a test set.\n"
    if test_scores:
        body += "\n## Test scores\n\n| Metric | Percent |\n|---|---|\n"
        body += "".join(f"| {metric} | {value:.2f} |\n" for metric, value in test_scores.items())
    body += "".join(f"\n{note}\n" for note in notes)
    settings = Anonymizer(settings.values()).anonymize_value(settings)
    settings_yaml = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=math.inf)
    fence = _get_delimiter(settings_yaml, 3)
    body += f"\n## Settings\n\n{fence}yaml\n{settings_yaml}{fence}"
    write_text_atomically(file, _render_card(metadata, "open_clip", body, _OPEN_CLIP_USAGE))


def convert_model_card(source_card: str, note: str) -> str:
    """Return `source_card`, which may be empty or malformed, as the card of an export."""
    metadata, body = CardData(), remove_directories(source_card)
    if body.lstrip().startswith("---"):
        with suppress(yaml.YAMLError, ValueError, TypeError):  # keep invalid metadata as text
            card = RepoCard(body)  # ModelCard would drop a `model-index` that it cannot parse
            metadata, body = card.data, card.text
    usage = f"{_TRANSFORMERS_USAGE}\n\n{note}"
    return _render_card(metadata, "transformers", _USE_SECTION.sub("", body), usage)


def _render_card(metadata: CardData, library_name: str, body: str, usage: str) -> str:
    metadata["library_name"] = library_name
    sections = [f"---\n{metadata.to_yaml()}\n---", body.strip(), "## Use", usage.strip()]
    return "\n\n".join(filter(None, sections)) + "\n"


def _describe_base(config: ModelConfig) -> str:
    if config.model.startswith(LOCAL_DIR_PREFIX):
        return "a local model"
    model = _format_code(config.model)
    if not config.has_checkpoint:
        return f"{model}, without a CLIP checkpoint"
    if "/" in config.pretrained or "\\" in config.pretrained:
        return f"{model}, from a local checkpoint"
    return model + (f", {_format_code(config.pretrained)}" if config.pretrained else "")


def _format_code(text: str) -> str:
    text = " ".join(remove_directories(redact_urls(text)).split())
    delimiter, padding = _get_delimiter(text, 1), " " * ("`" in text)
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def _get_delimiter(text: str, min_length: int) -> str:
    """Return more backticks than `text` has in a row, so that it cannot close its code block."""
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])

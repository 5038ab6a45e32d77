"""The image directory reader: one subdirectory per class, or one caption file per image."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from clipld.config.schema import SourceConfig
from clipld.config.value_parsers import is_remote
from clipld.data import limits
from clipld.data.file_listing import join_location, read_file
from clipld.data.image_records import EMBEDDED_SCHEMA, ImageRecord, make_embedded_record
from clipld.data.indexing import Entry, RecordBlock, make_blocks
from clipld.data.readers.annotation_images import IMAGE_DIRECTORY_NAME, find_annotation_images
from clipld.data.readers.caption_files import match_caption_files, read_text_file, split_captions
from clipld.data.readers.directory_splits import (
    check_class_names,
    find_labels,
    select_training_directory,
    separate_splits,
)
from clipld.errors import InputError
from clipld.redaction import get_public_name

_PART_NAME = re.compile(
    r"(.*[\W_])?(part|batch|chunk|shard|fold|images?|imgs?)[\W_]?\d+|\d{5,}", re.I
)


@dataclass
class ImageDirectory:
    """The images of a directory and the origin of their texts. Paths are relative to `root`."""

    root: str
    splits: dict[str, list[str]] = field(default_factory=dict)  # "" without split directories
    labels: dict[str, str] = field(default_factory=dict)  # by image; empty for captions
    caption_files: dict[str, str] = field(default_factory=dict)  # by image
    json_files: set[str] = field(default_factory=set)
    ignored: dict[str, str] = field(default_factory=dict)  # the reason, by file
    overrides_tables: bool = False  # if not, a table in the directory has priority
    problem: str = ""  # why the images cannot be read without a table

    @property
    def description(self) -> str:
        if self.labels:
            return "class directories"
        image, file = next(iter(self.caption_files.items()), ("", ""))
        is_beside = image.rpartition("/")[0] == file.rpartition("/")[0]
        return "a caption file " + ("beside each image" if is_beside else f"by stem, as in {file}")


def inspect_directory(
    root: str, images: list[str], files: list[str], config: SourceConfig
) -> ImageDirectory:
    """Choose between caption files and class directories, for `images` among `files`."""
    paths = {image: image.split("/")[:-1] for image in images}
    is_flat = all(len(parts) == 1 for parts in paths.values())
    is_literal = not config.infer_layout or (is_flat and config.dataset_type == "classes")
    if annotations := set() if is_literal else find_annotation_images(images):
        paths = {image: parts for image, parts in paths.items() if image not in annotations}
        images = list(paths)
    if is_literal:
        splits, labels = {"": paths}, {"": {i: parts[0] for i, parts in paths.items() if parts}}
    else:
        splits = separate_splits(paths)
        labels = {
            split: find_labels(group if split else select_training_directory(group))
            for split, group in splits.items()
        }
    classes = {label for by_image in labels.values() for label in by_image.values()}
    candidates, yolo_files = match_caption_files(root, images, files, config.infer_layout)
    directory = ImageDirectory(root, ignored=dict.fromkeys(yolo_files, "YOLO label files"))
    directory.ignored |= dict.fromkeys(annotations, "masks or other annotation images")
    has_majority = 2 * len(candidates) >= len(images)
    is_captioned = candidates and (has_majority or len(classes) < 2)

    if config.dataset_type == "captions" or (config.dataset_type == "auto" and is_captioned):
        directory.caption_files = _select_caption_files(candidates)
        directory.json_files = {name for name in files if name.endswith(".json")}
        directory.overrides_tables = bool(candidates) and has_majority
        # A split without any captions, such as a competition's test set, cannot be scored.
        usable = {s: list(p) for s, p in splits.items() if not s or p.keys() & candidates.keys()}
        reason = "images in a directory without captions"
    else:
        directory.labels = {
            image: name for split in labels.values() for image, name in split.items()
        }
        directory.overrides_tables = len(classes) > 1 and not all(
            map(_PART_NAME.fullmatch, classes)
        )
        usable = {split: list(by_image) for split, by_image in labels.items() if by_image}
        reason = "images outside of the class directories"
        if config.dataset_type != "classes" and not is_literal and directory.overrides_tables:
            check_class_names(classes)
        containers = sorted(filter(IMAGE_DIRECTORY_NAME.fullmatch, classes))
        if containers and config.dataset_type != "classes" and not is_literal:
            directory.overrides_tables = False
            directory.problem = (
                f"{containers[0]}/ is not named like a class. Pass {root}/{containers[0]} or a "
                "table, or pass --dataset-type classes if it is a class."
            )
        elif len(classes) == 1 and all(paths[i][-1] not in classes for i in directory.labels):
            parent = next(iter(directory.labels)).rsplit("/", 2)[0]
            directory.problem = f"expected one subdirectory per class. Pass {root}/{parent}."
    if not usable:
        yolo_note = " The .txt files hold YOLO's boxes, not captions." * bool(yolo_files)
        directory.problem = (
            f"found no images in class directories or with captions.{yolo_note} Use the layout "
            "<class>/<image>, add a .txt caption file per image, or pass a table."
        )
    directory.splits = usable if len(splits) > 1 else {"": next(iter(usable.values()), [])}
    used = {image for names in usable.values() for image in names}
    directory.ignored |= {image: reason for image in images if image not in used}
    return directory


def _select_caption_files(candidates: dict[str, list[str]]) -> dict[str, str]:
    """Raise unless each image has one file, and that file belongs to one stem."""
    stems: dict[str, str] = {}
    for image, (file, *others) in candidates.items():
        if others:
            raise InputError(f"{image} has the caption files {file} and {others[0]}. Move one.")
        if (other := stems.setdefault(file, stem := image.rpartition(".")[0])) != stem:
            raise InputError(
                f"the caption file {file} matches both {other} and {stem}. Put it beside its "
                "image, or pass --dataset-type classes to read the directories as classes."
            )
    return {image: files[0] for image, files in candidates.items()}


def count_unread_files(directory: ImageDirectory, files: list[str]) -> Counter[str]:
    """Count the `files` that are neither a sample's image nor its text, by reason."""
    used = {*directory.caption_files.values(), *(i for s in directory.splits.values() for i in s)}
    return Counter(
        directory.ignored.get(name) or describe_unread_file(name)
        for name in files
        if name not in used
    )


def describe_unread_file(name: str) -> str:
    suffix = re.search(r"\.\w{1,10}$", name)
    return f"unused {suffix[0].lower()} files" if suffix else "unused files without an extension"


def read_directory(
    directory: ImageDirectory, images: list[str], config: SourceConfig
) -> Iterator[RecordBlock]:
    """Return the blocks of `images`. Those of a remote directory are loaded into memory."""
    root, loaded_bytes = directory.root, 0

    def make_record(image: str) -> ImageRecord:
        nonlocal loaded_bytes
        if not is_remote(root):
            return {"name": image}
        data = read_file(location := join_location(root, image), limits.MAX_MEMBER_BYTES)
        loaded_bytes += len(data)
        remedy = "Copy the directory to a local disk, or pack it as shards."
        limits.check_size("in-memory data", loaded_bytes, limits.MAX_IN_MEMORY_BYTES, remedy)
        return make_embedded_record(get_public_name(location), data)

    def read_entry(image: str) -> Entry:
        if directory.labels:
            return make_record(image), [directory.labels[image]]
        file, json_text = directory.caption_files.get(image, ""), ""
        text = read_text_file(join_location(root, file), config.encoding) if file else ""
        is_multiline = config.infer_layout and "\n" in text.strip()
        if is_multiline and (json_file := file[:-3] + "json") in directory.json_files:
            json_text = read_text_file(join_location(root, json_file), config.encoding)
        return make_record(image), split_captions(text, json_text)

    return make_blocks(map(read_entry, images), EMBEDDED_SCHEMA if is_remote(root) else None)

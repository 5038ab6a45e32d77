"""Recognizes images that annotate other images, such as segmentation masks."""

import re
from collections import defaultdict

from clipld.data.readers.column_names import split_words
from clipld.data.readers.image_search import split_path
from clipld.data.split_names import find_split_name

IMAGE_DIRECTORY_NAME = re.compile(r"((jpe?g|png)_?)?(images|imgs)", re.I)
_IMAGE_WORDS = {"image", "images", "img", "imgs"}
_ANNOTATION_WORD = re.compile(r"(mask|annotation|label|seg|segmentation|trimap|depth|gt|truth)s?")


def find_annotation_images(images: list[str]) -> set[str]:
    """Return those in a sibling of images/ that is named like masks/, or repeats its stems."""
    by_directory = defaultdict(list)
    for image in images:
        by_directory[image.rpartition("/")[0]].append(image)
    children: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for directory, files in by_directory.items():
        parts = directory.split("/") if directory else []
        for depth, name in enumerate(parts):
            children["/".join(parts[:depth])][name] += files

    annotations = set[str]()
    for siblings in children.values():
        originals = {name for name in siblings if split_words(name) & _IMAGE_WORDS}
        containers = filter(IMAGE_DIRECTORY_NAME.fullmatch, originals)
        stems = {split_path(image)[1] for name in containers for image in siblings[name]}
        for name in siblings.keys() - originals if originals else ():
            files = siblings[name]
            repeats_stems = 2 * sum(split_path(image)[1] in stems for image in files) > len(files)
            is_named = any(map(_ANNOTATION_WORD.fullmatch, split_words(name)))
            if is_named or (repeats_stems and not find_split_name(name)):
                annotations.update(files)
    return annotations

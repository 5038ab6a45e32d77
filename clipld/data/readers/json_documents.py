"""Conversion of the common layouts of a JSON document to rows."""

from collections import defaultdict
from itertools import chain
from typing import Any

from clipld.config.schema import SourceConfig
from clipld.data.readers.cells import is_image_path
from clipld.data.readers.column_names import SPLIT_NAMES, count_required_columns
from clipld.data.readers.raw_table import MissingTextError
from clipld.errors import InputError

type Row = dict[str, Any]

_KEY_COLUMN = "key"  # holds the keys of an object that maps to rows
_SPLIT_KEYS = {"train", "val", "valid", "validation", "dev", "test"}


def convert_to_rows(document: Any, config: SourceConfig) -> tuple[str, list[Any]]:
    """Return (the name of the layout, rows). A row is an object or an array."""
    if isinstance(document, list):
        return "JSON array", document
    if not isinstance(document, dict):
        raise InputError("expected a JSON array or object, found a single value.")
    if document.keys() >= {"images", "annotations"}:
        return "COCO captions", _convert_coco(document)
    if isinstance(document.get("columns"), list) and _has_items(document.get("data"), list):
        names = list(map(str, document["columns"]))
        return "pandas JSON", [dict(zip(names, row, strict=False)) for row in document["data"]]
    if not any(map(is_image_path, document)) and (result := _convert_fields(document, config)):
        return result
    rows = [
        {_KEY_COLUMN: key} | value if isinstance(value, dict) else {"image": key, "caption": value}
        for key, value in document.items()
    ]
    return "JSON object with an entry per image", rows


def _has_items(values: Any, item_type: type) -> bool:
    """Return whether `values` is a non-empty array of `item_type`."""
    return isinstance(values, list) and {type(value) for value in values} == {item_type}


def _convert_fields(document: Row, config: SourceConfig) -> tuple[str, list[Row]] | None:
    """Convert an object whose keys name columns, splits or the array of rows, and not images."""
    arrays = {key: value for key, value in document.items() if _has_items(value, dict)}
    if len(arrays) > 1 and arrays.keys() <= _SPLIT_KEYS:
        return "JSON with splits", [{"split": key} | r for key in arrays for r in arrays[key]]
    if len(arrays) == 1:
        ((key, rows),) = arrays.items()
        if key == "images" and "sentences" in rows[0]:
            return "Karpathy JSON", list(map(_join_karpathy_path, rows))
        return f"JSON array {key[:100]!r}", rows

    columns, named_count = list(document.values()), count_required_columns(list(document), config)
    if _has_items(columns, dict) and (
        named_count or all(key.isdecimal() or is_image_path(key) for key in columns[0])
    ):
        keys = dict.fromkeys(chain.from_iterable(columns))
        rows = [{name: column.get(key) for name, column in document.items()} for key in keys]
        if list(keys) != list(map(str, range(len(keys)))):  # the index may name the images
            rows = [{_KEY_COLUMN: key} | row for key, row in zip(keys, rows, strict=True)]
        return "pandas JSON", rows
    if named_count and _has_items(columns, list) and len(set(map(len, columns))) == 1:
        cells = zip(*columns, strict=True)
        return "JSON columns", [dict(zip(document, row, strict=True)) for row in cells]
    return ("JSON Lines", [document]) if named_count == 2 else None


def _join_karpathy_path(row: Row) -> Row:
    """In Karpathy's COCO splits, `filepath` is the directory of `filename`."""
    directory = row.get("filepath")
    if directory and "filename" in row and not is_image_path(str(directory)):
        row["filename"] = f"{row.pop('filepath')}/{row['filename']}"
    return row


def _convert_coco(document: Any) -> list[Row]:
    """Return one row per image id. `file_name` is None for an id that `images` does not list."""
    try:
        captions = defaultdict(list)
        for annotation in document["annotations"]:
            captions[annotation["image_id"]].append(annotation["caption"])
        images = {image["id"]: _select_coco_fields(image) for image in document["images"]}
    except (KeyError, TypeError) as error:
        if error.args == ("caption",):
            raise MissingTextError(
                "its annotations have no caption, as in COCO's instances and keypoints. Pass a "
                "file of COCO captions, such as captions_train2017.json."
            ) from None
        problem = (
            f"{error} is missing" if isinstance(error, KeyError) else "a value has the wrong type"
        )
        raise InputError(
            f"{problem}: expected an array of rows or COCO captions (`images` with id and "
            "file_name, and `annotations` with image_id and caption)."
        ) from None
    missing = {"file_name": None}
    return [images.get(id_, missing) | {"caption": captions[id_]} for id_ in images | captions]


def _select_coco_fields(image: Row) -> Row:
    splits = {key: value for key, value in image.items() if key.lower() in chain(*SPLIT_NAMES)}
    return {"file_name": image["file_name"], **splits}

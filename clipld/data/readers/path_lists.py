"""The reader for a list of image paths, one on each line, whose directories are the classes."""

import re
from collections.abc import Callable, Iterator
from itertools import batched

import pyarrow as pa

from clipld.data.indexing import RecordBlock
from clipld.data.limits import MB
from clipld.data.readers.cells import is_image_path
from clipld.data.readers.raw_table import SAMPLE_ROW_COUNT, MissingTextError, RawTable
from clipld.data.readers.table_files import TableFile


def open_path_list(
    file: TableFile, encoding: str, is_image_id: Callable[[str], bool]
) -> RawTable | None:
    """Return None unless the file has a single column, of images."""
    with file.open_text(encoding) as stream:
        lines = list(filter(None, map(str.strip, stream.read(MB).splitlines())))
    if not lines or any(re.search(r"[\t,;|]", line) for line in lines):
        return None
    paths = lines[:SAMPLE_ROW_COUNT]
    if 2 * sum(" " not in p and (is_image_path(p) or is_image_id(p)) for p in paths) <= len(paths):
        return None
    if len(set(map(_get_parent_name, lines)) - {""}) < 2:
        raise MissingTextError(
            f"{file.name} lists images, but no captions or labels. Add a column of them."
        )

    def read_blocks(image: int, others: list[int]) -> Iterator[RecordBlock]:
        with file.open_text(encoding) as stream:
            for batch in batched(map(str.strip, stream), 10_000):
                columns = [pa.array(batch), pa.array(map(_get_parent_name, batch))]
                texts = [columns[index] for index in others]
                yield RecordBlock(pa.table({"name": columns[image]}), texts, file.name)

    samples = [paths, list(map(_get_parent_name, paths))]
    return RawTable("a list of <label>/<image> paths", ["image", "label"], samples, read_blocks)


def _get_parent_name(path: str) -> str:
    return re.split(r"[/\\]", f"/{path}")[-2]

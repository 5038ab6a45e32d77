"""The CSV and TSV reader. A malformed row costs one sample, and never the rows after it."""

import csv
import io
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from clipld.config.schema import SourceConfig
from clipld.data import limits
from clipld.data.images import is_image_name
from clipld.data.indexing import RecordBlock
from clipld.data.readers.cells import is_identifier, is_image_path
from clipld.data.readers.dialect import MAX_HEADER_LINE, Dialect, detect_dialect
from clipld.data.readers.raw_table import SAMPLE_ROW_COUNT, RawTable
from clipld.data.readers.spreadsheet import unescape_cells
from clipld.data.readers.table_files import TableFile
from clipld.data.skipped import BadSample
from clipld.errors import InputError, format_count

_CHUNK_LENGTH = limits.MB
_LINE_BREAK = re.compile(r"\r\n?|\n")
_QUOTED_CELL = re.compile(r'"([^"]|"")*+"\s*')


def open_csv(
    file: TableFile, encoding: str, config: SourceConfig, is_image_id: Callable[[str], bool]
) -> RawTable:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_ROW_BYTES))
    with file.open_text(encoding) as stream:
        prefix = io.StringIO(stream.read(_CHUNK_LENGTH), newline="")
    dialect = detect_dialect(list(islice(prefix, 2 * MAX_HEADER_LINE)), config, is_image_id)

    def parse_file(
        indices: list[int], is_quoted: bool, max_chunk_count: int | None = None
    ) -> tuple[list[list[pa.Array]], "_RowParser"]:
        with file.open_text(encoding) as stream:
            parser = _RowParser(stream, dialect, is_quoted)
            return list(islice(parser.read_batches(indices), max_chunk_count)), parser

    def read_blocks(image: int, others: list[int]) -> Iterator[RecordBlock]:
        batches, parser = parse_file([image, *others], is_quoted=True)
        if parser.stray_quote_columns.intersection(others):  # a TSV file that was never quoted
            unquoted = parse_file([image, *others], is_quoted=False)
            if len(unquoted[1].bad_rows) <= len(parser.bad_rows):
                batches, parser = unquoted
        while batches:  # release each batch after use
            paths, *texts = (unescape_cells(column, dialect.header) for column in batches.pop(0))
            yield RecordBlock(pa.table({"name": paths}), texts, file.name)
        if rows := parser.bad_rows:
            # Stored fingerprints include, after all other rows, the lines with only a path.
            paths = pa.table({"name": [path for _, _, path in rows]})
            bad_samples = [BadSample(f"{file.name}, line {n}", reason) for n, reason, _ in rows]
            texts = [pa.nulls(len(rows), pa.string())] * len(others)
            yield RecordBlock(paths, texts, file.name, bad_samples=bad_samples)

    samples: list[list[str]] = [[] for _ in dialect.header]
    for batch in parse_file(list(range(len(samples))), True, 1)[0] if samples else ():
        samples = [column[:SAMPLE_ROW_COUNT].to_pylist() for column in batch]
    layout = {",": "CSV", "\t": "TSV"}.get(dialect.separator, f"{dialect.separator!r}-separated")
    layout += "" if dialect.has_header else " without a header"
    return RawTable(layout, dialect.header, samples, read_blocks)


class _RowParser:
    """Parses regular chunks with Arrow, and the others line by line, which can recover."""

    def __init__(self, stream: TextIO, dialect: Dialect, is_quoted: bool):
        self.bad_rows: list[tuple[int, str, str]] = []  # line number, reason, path or ""
        self.stray_quote_columns = set[int]()  # of a TSV file, with a quote that is not quoting
        self._stream, self._dialect, self._is_quoted = stream, dialect, is_quoted
        self._lines = deque[str]()  # read from `_stream`, and not yet parsed
        self._line_number = dialect.skipped_line_count
        for _ in range(dialect.skipped_line_count):
            self._read_line()

    def read_batches(self, indices: list[int]) -> Iterator[list[pa.Array]]:
        while chunk := self._stream.read(_CHUNK_LENGTH) + self._read_line():
            if batch := self._parse_regular_chunk(chunk, indices):
                self._line_number += chunk.count("\n") + chunk.count("\r") - chunk.count("\r\n")
                yield batch
                continue
            self._lines.extend(io.StringIO(chunk, newline=""))
            rows = list(self._parse_lines())
            yield [pa.array([row[index] for row in rows], pa.string()) for index in indices]

    def _read_line(self) -> str:
        line = self._stream.readline(limits.MAX_ROW_BYTES)
        if len(line) == limits.MAX_ROW_BYTES:
            limit = limits.format_bytes(limits.MAX_ROW_BYTES)
            raise InputError(f"a row is over the limit of {limit}. Shorten it.")
        return line

    def _parse_regular_chunk(self, chunk: str, indices: list[int]) -> list[pa.Array] | None:
        """Return None unless each line is a row of the regular width, with balanced quotes."""
        separator = self._dialect.separator
        if self._is_quoted and '"' in chunk:
            end = rf"\x{{{ord(separator):x}}}\r\n"
            cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{end}]*)'
            if not pc.match_substring_regex(chunk, rf"^(?:{cell}[{end}])*{cell}$").as_py():
                return None
        names, data = list(map(str, range(len(self._dialect.header)))), chunk.encode()
        padding = names[self._dialect.max_width :]
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    column_names=names, block_size=len(data) + 1, use_threads=False
                ),
                pyarrow.csv.ParseOptions(delimiter=separator, quote_char=self._is_quoted and '"'),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, pa.string()),  # preserves "007" and "NA"
                    include_columns=list({*padding, *(names[index] for index in indices)}),
                ),
            )
            if any(pc.any(pc.not_equal(table[name], "")).as_py() for name in padding):
                return None
            # Copy each column, because Arrow allocates a full block for it.
            return [table[names[index]].combine_chunks() for index in indices]
        return None

    def _parse_lines(self) -> Iterator[list[str]]:
        dialect, width = self._dialect, len(self._dialect.header)
        while self._lines:
            self._line_number += 1
            number, line = self._line_number, self._lines.popleft()
            cells = literal = line.rstrip("\r\n").split(dialect.separator)
            if self._is_quoted and '"' in line:
                cells = self._parse_quoted_row(line, literal)
            if self._has_valid_width(cells):
                yield cells + [""] * (width - len(cells))
            elif text := " ".join(literal).strip():
                reason = f"{format_count(len(cells), 'cell')} instead of {dialect.min_width}"
                reason += "; quote cells that contain the separator" * (
                    len(cells) > dialect.max_width
                )
                path = text if len(cells) == 1 and is_image_name(text) else ""
                self.bad_rows.append((number, reason if cells else "unclosed quote", path))

    def _has_valid_width(self, cells: list[str]) -> bool:
        width, min_width = len(self._dialect.header), self._dialect.min_width
        if "".join(cells[self._dialect.max_width :]).strip():
            return False
        if len(cells) > width:  # with more columns, a trailing empty cell may be a shifted one
            return width == 2
        return len(cells) >= min_width

    def _parse_quoted_row(self, line: str, literal: list[str]) -> list[str]:
        """Return the row that starts with `line`, or [] if it has an unclosed quote."""
        separator, continuation = self._dialect.separator, list[str]()

        def iterate_lines() -> Iterator[str]:
            yield line
            length = 0
            while length < limits.MAX_ROW_BYTES:
                continuation.append(self._lines.popleft() if self._lines else self._read_line())
                if not continuation[-1]:
                    break
                length += len(continuation[-1])
                yield continuation[-1]
            raise csv.Error

        try:
            cells = next(
                csv.reader(
                    iterate_lines(),
                    delimiter=separator,
                    skipinitialspace=self._dialect.skips_spaces,
                )
            )
        except csv.Error:
            cells = []
        if continuation and self._has_valid_width(cells) and not self._spans_rows(cells):
            self._line_number += len(continuation)
            return cells
        self._lines.extendleft(filter(None, reversed(continuation)))
        if separator == "\t" and self._has_valid_width(literal):
            stray = [
                i for i, c in enumerate(literal) if c[:1] == '"' and not _QUOTED_CELL.fullmatch(c)
            ]
            self.stray_quote_columns.update(stray)
            if stray and (continuation or len(cells) != len(literal)):
                return literal
        return [] if continuation else cells

    def _spans_rows(self, cells: list[str]) -> bool:
        """Return whether a cell holds the end of one row and the start of another.

        Those parts then form a row with an image path, or else an id, where `cells` has one.
        """
        dialect = self._dialect
        values = ["" if _LINE_BREAK.search(cell) else cell.strip() for cell in cells]
        is_key = is_image_path if any(map(is_image_path, values)) else is_identifier
        key = next(
            (i for i, value in enumerate(values[: dialect.min_width]) if is_key(value)), None
        )
        for index, cell in enumerate(cells[: dialect.min_width]):
            lines = [line.split(dialect.separator) for line in _LINE_BREAK.split(cell)]
            if len(lines) < 2 or len(lines[0]) < dialect.min_width - index:
                continue
            tail = lines[0][index - len(dialect.header) :]
            rows = (line[:index] + tail for line in lines[1:] if len(line) > index)
            if any(key is None or is_key(row[key].strip(' "')) for row in rows):
                return True
        return False

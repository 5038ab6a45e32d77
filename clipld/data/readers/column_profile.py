"""What a column holds, judged from its first cells."""

import re
from collections.abc import Callable
from statistics import fmean

from clipld.data.readers.cells import is_identifier, parse_list

# Chinese, Japanese and Thai have no spaces, so two of their characters count as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]*\w[^\s{_UNSPACED}]*")
_MAX_CELL_LENGTH = 300
_MAX_CLASS_WORD_COUNT = 3


class ColumnProfile:
    def __init__(self, cells: list[str]):
        items = (item for cell in cells for item in parse_list(cell)[:1])
        self.values = [item.strip()[-_MAX_CELL_LENGTH:] for item in items if item.strip()]

    def has_values(self, predicate: Callable[[str], bool]) -> bool:
        """Return whether most of the non-empty cells satisfy `predicate`."""
        return 2 * sum(map(predicate, self.values)) > len(self.values)

    @property
    def is_informative(self) -> bool:
        """Whether the cells vary, and are not identifiers."""
        return len(set(self.values)) > 1 and not self.has_values(is_identifier)

    def is_prose(self, min_word_count: float) -> bool:
        """Return whether the cells read as captions. Short phrases that repeat are classes."""
        if not (
            self.is_informative and self.has_values(lambda value: any(map(str.isalpha, value)))
        ):
            return False
        word_count = fmean(len(_WORD.findall(value)) for value in self.values)
        repeats = 2 * len(set(self.values)) <= len(self.values)
        return word_count > _MAX_CLASS_WORD_COUNT if repeats else word_count >= min_word_count

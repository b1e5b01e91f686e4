"""The cells of one column, which can be seen row by row or as distinct values.

Numbers and dates are parsed row by row, by Polars. Labels are judged value by value, in Python.
A sheet's column with the text "<5", the number 7.5, an empty cell and 7.5 again is::

    text     ["<5", "7.5", "", "7.5"]       values   ["<5", "7.5", ""]
    stored   [null,  7.5, null, 7.5 ]       codes    [0, 1, 2, 1]

Each kind of `Cells` holds what its source gave it, and works out another view when that is first
asked for. So a column of measurements never becomes a million Python strings, and a phone that
holds a few labels never calls Polars.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from fedchi2_flwr.reading.values import LabelledCode, StoredNumber, as_text, number_as_text
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical

if TYPE_CHECKING:
    import polars as pl


class Cells(ABC):
    """A column's cells. `records.Column` says what each view means."""

    is_stored_numbers = False

    @abstractmethod
    def __len__(self) -> int: ...

    @cached_property
    def text(self) -> "pl.Series":
        """Each row's text."""
        return self._text()

    @cached_property
    def stored(self) -> "pl.Series | None":
        """Each row's stored number, or None if the column has no such thing."""
        return self._stored()

    @cached_property
    def values(self) -> Sequence[str]:
        """The distinct values."""
        return self._values()

    @cached_property
    def codes(self) -> Counts:
        """For each row, the position of its value in `values`."""
        return self._codes()

    @abstractmethod
    def is_empty(self) -> NDArray[np.bool_]:
        """Say of each row whether its text is ""."""

    def has_label(self, label: str) -> NDArray[np.bool_]:
        """Say of each row whether its value has this canonical spelling."""
        return np.array([canonical(value) == label for value in self.values], bool)[self.codes]

    def count_distinct(self) -> int:
        """Count the distinct values, without spelling them."""
        return int(self.codes.max(initial=-1)) + 1

    def as_array(self) -> NDArray[Any] | None:
        """Return the numbers in their own type, 0 where empty, if `is_stored_numbers`."""
        return None

    def take(self, rows: Counts) -> "Cells":
        """Keep these rows, and only the values that occur in them."""
        return _TakenCells(self, rows)

    def labelled(self, labels: Mapping[Any, str]) -> "Cells":
        """Show each code that has a value label as that label. No two may have the same one."""
        return _LabelledCells(self, labels) if labels else self

    @abstractmethod
    def _text(self) -> "pl.Series": ...

    @abstractmethod
    def _stored(self) -> "pl.Series | None": ...

    @abstractmethod
    def _values(self) -> Sequence[str]: ...

    @abstractmethod
    def _codes(self) -> Counts: ...


class ListedCells(Cells):
    """Cells that are held as their distinct values, and a code for each row."""

    def __init__(self, values: Sequence[str], codes: Counts) -> None:
        self._listed = values
        self._positions = codes

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        """List the texts of a column's rows, as `values.as_text` spells them."""
        texts = list(texts)
        code_of = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        return cls(list(code_of), np.fromiter(map(code_of.__getitem__, texts), np.int64))

    @classmethod
    def merging(cls, values: Iterable[str], codes: Counts) -> Self:
        """List values of which some may be equal. Those become one."""
        distinct = cls.of(values)
        return cls(distinct.values, distinct.codes[codes])

    def __len__(self) -> int:
        return len(self._positions)

    def is_empty(self) -> NDArray[np.bool_]:
        """Say of each row whether its text is ""."""
        return np.array([not value for value in self.values], bool)[self.codes]

    def _text(self) -> "pl.Series":
        import polars as pl

        return pl.Series(list(map(str, self.values)), dtype=pl.String).gather(self.codes)

    def _stored(self) -> "pl.Series | None":
        import polars as pl

        numbers = list(map(_stored_number, self.values))
        if numbers.count(None) == len(numbers):
            return None
        return pl.Series(numbers, dtype=pl.Float64).gather(self.codes)

    def _values(self) -> Sequence[str]:
        return self._listed

    def _codes(self) -> Counts:
        return self._positions


class TextCells(Cells):
    """Cells that are held as a Polars Series of text, without nulls."""

    def __init__(self, text: "pl.Series") -> None:
        self._series = text

    def __len__(self) -> int:
        return len(self._series)

    def is_empty(self) -> NDArray[np.bool_]:
        """Say of each row whether its text is ""."""
        return (self._series == "").to_numpy()

    def has_label(self, label: str) -> NDArray[np.bool_]:
        """Say of each row whether its value has this canonical spelling."""
        candidates = self._series
        # This spares Python a column of numbers or dates: a leading digit or sign stays one.
        if not label.startswith(tuple("0123456789+-")):
            candidates = candidates.filter(~candidates.str.contains(r"^ *[+-]?[0-9]"))
        spellings = [value for value in candidates.unique() if canonical(value) == label]
        return self._series.is_in(spellings).to_numpy()

    def count_distinct(self) -> int:
        """Count the distinct values, without spelling them."""
        return self._series.n_unique()

    @cached_property
    def _distinct(self) -> "pl.Series":
        return self._series.unique(maintain_order=True)

    def _text(self) -> "pl.Series":
        return self._series

    def _stored(self) -> None:
        return None

    def _values(self) -> Sequence[str]:
        return self._distinct.to_list()

    def _codes(self) -> Counts:
        import polars as pl

        positions = self._series.cast(pl.Enum(self._distinct)).to_physical()
        return positions.to_numpy().astype(np.int64)


class NumberCells(Cells):
    """Cells that are held as an array of integers, or of floats with 4 or 8 bytes.

    A cell is empty where it is NaN, or where `is_missing` says so.
    """

    is_stored_numbers = True

    def __init__(self, numbers: NDArray[Any], is_missing: NDArray[np.bool_] | bool = False) -> None:
        self._is_missing: NDArray[np.bool_] = np.isnan(numbers) | is_missing
        # This is a copy, which the caller cannot change. Adding zero turns -0.0 into 0.0.
        self._numbers = np.where(self._is_missing, 0, numbers) + 0

    def __len__(self) -> int:
        return len(self._numbers)

    def is_empty(self) -> NDArray[np.bool_]:
        """Say of each row whether it lacks a number."""
        return self._is_missing

    def as_array(self) -> NDArray[Any]:
        """Return the numbers in their own type, 0 where empty."""
        return self._numbers

    def _series(self) -> "pl.Series":
        import polars as pl

        return pl.Series(self._numbers).scatter(np.flatnonzero(self._is_missing), None)

    def _text(self) -> "pl.Series":
        text = self._series().cast(str).fill_null("").str.strip_suffix(".0")
        # Polars gives a very large or small number an exponent sooner than `number_as_text` does.
        with_exponent = text.filter(text.str.contains("e", literal=True)).unique().to_list()
        if not with_exponent:
            return text
        return text.replace({spelling: str(number_as_text(spelling)) for spelling in with_exponent})

    def _stored(self) -> "pl.Series":
        series = self._series()
        if self._numbers.dtype == np.float32:
            # Widened bit by bit, 5.7 would be 5.6999998, and fall below an edge at 5.7.
            series = series.cast(str)
        return series.cast(float)

    def _values(self) -> Sequence[str]:
        first_rows, _ = self._coding
        return ["" if self._is_missing[row] else as_text(self._numbers[row]) for row in first_rows]

    def _codes(self) -> Counts:
        _, codes = self._coding
        return codes

    @cached_property
    def _coding(self) -> tuple[Counts, Counts]:
        _, ranks = np.unique(self._numbers, return_inverse=True)
        return by_first_row(np.where(self._is_missing, -1, ranks))


class _TakenCells(Cells):
    """Some rows of other cells. All that are taken from one column share the work on its views."""

    def __init__(self, whole: Cells, rows: Counts) -> None:
        self._whole = whole
        self._rows = rows
        self.is_stored_numbers = whole.is_stored_numbers

    def __len__(self) -> int:
        return len(self._rows)

    def is_empty(self) -> NDArray[np.bool_]:
        return self._whole.is_empty()[self._rows]

    def as_array(self) -> NDArray[Any] | None:
        numbers = self._whole.as_array()
        return None if numbers is None else numbers[self._rows]

    def _text(self) -> "pl.Series":
        return self._whole.text.gather(self._rows)

    def _stored(self) -> "pl.Series | None":
        stored = self._whole.stored
        return None if stored is None else stored.gather(self._rows)

    def _values(self) -> Sequence[str]:
        return [self._whole.values[code] for code in self._used_codes.tolist()]

    def _codes(self) -> Counts:
        return np.searchsorted(self._used_codes, self._whole.codes[self._rows])

    @cached_property
    def _used_codes(self) -> Counts:
        return np.flatnonzero(np.bincount(self._whole.codes[self._rows]))


class _LabelledCells(Cells):
    """Codes, some of which have a value label. The text is the label, and the number the code."""

    def __init__(self, coded: Cells, labels: Mapping[Any, str]) -> None:
        self._coded = coded
        self._labels = {str(as_text(code)): label for code, label in labels.items() if label}
        self._labels.pop("", None)

    def __len__(self) -> int:
        return len(self._coded)

    def is_empty(self) -> NDArray[np.bool_]:
        return self._coded.is_empty()

    def _text(self) -> "pl.Series":
        return self._coded.text.replace(self._labels)

    def _stored(self) -> "pl.Series | None":
        return self._coded.stored

    def _values(self) -> Sequence[str]:
        return list(map(self._label_of, self._coded.values))

    def _codes(self) -> Counts:
        return self._coded.codes

    def _label_of(self, value: str) -> str:
        label = self._labels.get(str(value))
        if label is None:
            return value
        return LabelledCode(label, float(value)) if isinstance(value, StoredNumber) else label


def by_first_row(keys: Counts) -> tuple[Counts, Counts]:
    """Number the distinct keys as they first occur. Return their first rows, and each row's number.

    >>> [part.tolist() for part in by_first_row(np.array([7, 7, 3, 7, 5]))]
    [[0, 2, 4], [0, 0, 1, 0, 2]]
    """
    rows = len(keys)
    # Keys from -1 to `rows` - 1 can index a table as they are, which spares sorting them.
    if rows and not -1 <= keys.min() <= keys.max() < rows:
        _, keys = np.unique(keys, return_inverse=True)
    first_row_of = np.full(keys.max(initial=0) + 2, rows)
    np.minimum.at(first_row_of, keys, np.arange(rows))
    first_rows = np.sort(first_row_of[first_row_of < rows])
    number_of = np.zeros_like(first_row_of)
    number_of[keys[first_rows]] = np.arange(len(first_rows))
    return first_rows, number_of[keys]


def _stored_number(value: str) -> float | None:
    if isinstance(value, LabelledCode):
        return value.code
    return float(value) if isinstance(value, StoredNumber) else None

"""The class of each of a node's training examples, from wherever its app keeps them.

A class is an exact value: a number, or a name. None of the guesses that suit an exported file apply
here, and `labels.exact` keeps a name from being respelt later.

    label                        class
    3, 3.0                       the number 3
    "a", "A", " ", "3", "NA"     five names
    a `ClassLabel`'s code        its name, since each client may have numbered its classes itself
    None, NaN, "", masked        none, so the example is left out. So is a `ClassLabel`'s -1.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedchi2_flwr.limits import MAX_LEVELS
from fedchi2_flwr.reading import hugging_face
from fedchi2_flwr.reading.column_cells import Cells, ListedCells
from fedchi2_flwr.reading.conversion import cells_of
from fedchi2_flwr.reading.layout import too_many_levels
from fedchi2_flwr.reading.records import Column, Records, Wanted, unreadable
from fedchi2_flwr.reading.values import StoredNumber, as_text
from fedchi2_flwr.study.labels import canonical, exact, is_too_long
from fedchi2_flwr.text import suggestion

_ORIGIN = "the labels"
# These number the classes of most data sets, and say little about anybody.
_SMALL_NUMBERS = frozenset(map(str, range(-1, 1001)))
# A name that is too long for a level keeps this many bytes, and gets a digest for the rest.
_BYTES_KEPT = 96


def read_classes(
    data: object, column: str, listed: Iterable[object] | None, wanted: Wanted, at_site: bool
) -> Records:
    """Read the labels as records with that one column, or raise RecordsError.

    `listed` are the classes that the app says are public.
    """
    if hugging_face.is_dataset(data):
        labels, names = _from_dataset(data, column)
    else:
        labels, names = _from_table(data, column), None
    cells = cells_of(_one_for_each_example(labels))
    # Python must not spell every value of a measurement, only to find too many.
    is_cut_at_edges = canonical(column) in map(canonical, wanted.unbounded)
    if not is_cut_at_edges and cells.count_distinct() > MAX_LEVELS:
        raise too_many_levels(_ORIGIN, column, MAX_LEVELS)

    public = set(_SMALL_NUMBERS)
    if listed is not None:
        public.update(str(_label_of(as_text(value))) for value in listed)
    if names is not None:
        by_code = _labels_by_code(names)
        public.update(by_code.values())
        cells = _named(cells, by_code)
    elif not cells.is_stored_numbers:
        cells = ListedCells.merging(map(_label_of, cells.values), cells.codes)
    return Records(
        _ORIGIN,
        [Column(column, cells)],
        np.ones(len(cells), np.int64),
        at_site=at_site,
        public_classes=frozenset(public),
    )


def _from_dataset(dataset: Any, column: str) -> tuple[Any, Sequence[str] | None]:
    """Return a Dataset's labels and, for a `ClassLabel`, the names that its codes stand for."""
    hugging_face.refuse_relatives(dataset, _ORIGIN)
    _check_column(column, dataset.column_names)
    # A transform may need the other columns, and would decode every image.
    alone = dataset.with_format(None).select_columns([column])
    return alone.with_format("polars")[:][column], getattr(alone.features[column], "names", None)


def _from_table(data: Any, column: str) -> Any:
    """Drop all other columns, so that no study can have one of them treated as classes."""
    if not (isinstance(data, dict) or hasattr(data, "columns")):
        return data
    _check_column(column, getattr(data, "columns", data))
    return data[column]


def _check_column(column: str, columns: Iterable[object]) -> None:
    names = list(columns)
    if column not in names:
        hint = suggestion(column, map(str, names))
        raise unreadable(_ORIGIN, f"the table has no column {column!r}. {hint}")


def _one_for_each_example(data: Any) -> Any:
    """Return the labels as an array with one axis."""
    refusal = unreadable(
        _ORIGIN,
        "pass one number or name for each example. For one-hot labels, pass their argmax(axis=1)",
    )
    try:
        labels = np.asanyarray(data)
        # Beside text, NumPy would make text of a NaN or a number.
        if labels.dtype.kind in "US":
            labels = np.asanyarray(data, dtype=object)
    except (TypeError, ValueError):
        raise refusal from None
    # Keras and MedMNIST give each label a row of its own.
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise refusal
    if labels.dtype.kind == "O":
        types = set(map(type, np.asarray(labels)))
        if any(issubclass(kind, list | tuple | set | dict | np.ndarray) for kind in types):
            raise refusal
    return labels


def _labels_by_code(names: Sequence[str]) -> dict[str, str]:
    """Return the label of each code of a `ClassLabel`.

    Classes that share a name stay apart, as "crane (134)" and "crane (517)".
    """
    uses = Counter(names)
    labels = {}
    for code, name in enumerate(names):
        is_telling = name and uses[name] == 1
        labels[str(code)] = _within_limit(exact(name if is_telling else f"{name} ({code})"))
    return labels


def _within_limit(label: str) -> str:
    if not is_too_long(label):
        return label
    whole = label.encode()
    start = whole[:_BYTES_KEPT].decode(errors="ignore")
    return f"{start}… ({hashlib.sha256(whole).hexdigest()[:16]})"


def _named(codes: Cells, by_code: dict[str, str]) -> Cells:
    """Replace each code by its label. Only -1 has none, and stands for an unlabelled example."""
    return ListedCells.merging((by_code.get(str(code), "") for code in codes.values), codes.codes)


def _label_of(value: str) -> str:
    is_name = value and not isinstance(value, StoredNumber)
    return exact(value) if is_name else value

"""The class of each of a node's training examples, from wherever its app keeps them."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedchi2_flwr.reading import hugging_face
from fedchi2_flwr.reading.reader import read_at_site
from fedchi2_flwr.reading.records import Records, Wanted, unreadable
from fedchi2_flwr.study.origin import Reading

# Every row is an example, so none is a second header, a count or a total. A `ClassLabel` stays the
# number that the model trains on, since two classes can have names as alike as "a" and "A".
_AS_THEY_ARE = Reading(weight="", skip_rows=0, confirm=("totals",), value_labels=False)
_ORIGIN = "the labels"


def read_classes(
    data: object, column: str, wanted: Wanted, own_columns: tuple[str, ...] | None
) -> Records:
    """Read the labels as records with that one column. Every failure is a SiteError."""
    try:
        source = _column_alone(data, column)
    except (KeyError, TypeError, ValueError):
        problem = f"pass one label for each example, or a table with the column {column!r}"
        raise unreadable(_ORIGIN, problem) from None
    records = read_at_site(source, _AS_THEY_ARE, wanted, own_columns, _ORIGIN)
    return replace(records, holds_classes=True)


def _column_alone(data: Any, column: str) -> object:
    """Drop all other columns, so that no study can have one of them treated as classes."""
    if hugging_face.is_dataset(data):
        # A transform may need the other columns, and would decode every image.
        return data.with_format(None).select_columns([column])
    if isinstance(data, dict) or hasattr(data, "columns"):
        if column not in data:
            raise KeyError(column)
        data = data[column]
    labels = np.asarray(data)
    # Keras and MedMNIST give each label a row of its own.
    if labels.shape[1:] == (1,):
        labels = labels[:, 0]
    if labels.ndim != 1:
        raise ValueError("there is not one label for each example")
    return {column: labels}

"""A Hugging Face `Dataset`, such as a partition from Flower Datasets, without importing it.

A `ClassLabel` is a code with a value label, as in an SPSS file. It is read as its name, since two
sites that each encoded their own classes may have given one class two numbers.
"""

from typing import Any

from fedchi2_flwr.reading import frames
from fedchi2_flwr.reading.layout import ReadRequest
from fedchi2_flwr.reading.records import Records, unreadable
from fedchi2_flwr.study.labels import canonical

# The code of a record without a class, as in the test split of a competition.
_NO_CLASS = -1


def is_dataset(source: object) -> bool:
    """Say whether this is a Dataset, or one of its relatives that `read` refuses by name."""
    return hasattr(type(source), "with_format") and hasattr(type(source), "select_columns")


def refuse_relatives(dataset: object, origin: str) -> None:
    """Refuse a `DatasetDict` or an `IterableDataset`, and say how to get a Dataset from it."""
    if hasattr(dataset, "keys"):
        raise unreadable(origin, "it holds splits; pass one, such as dataset['train']")
    if not hasattr(dataset, "__len__"):
        raise unreadable(origin, "it is streamed; pass Dataset.from_list(list(dataset))")


def read(dataset: Any, request: ReadRequest) -> Records:
    """Read the columns of single values. Images, sounds and lists are never decoded."""
    refuse_relatives(dataset, request.origin)
    wanted = set(map(canonical, request.wanted.names or ()))
    features = {}
    for name, feature in dataset.features.items():
        if _holds_single_values(feature):
            features[name] = feature
        elif canonical(name) in wanted:
            problem = f"column {name!r} holds images, lists or the like, and no labels or numbers"
            raise unreadable(request.origin, problem)

    columns = {}
    if features:
        columns = dataset.select_columns(list(features)).with_format("polars")[:].to_dict()
    orders = {}
    for name, feature in features.items():
        if hasattr(feature, "names"):
            columns[name] = columns[name].replace(_NO_CLASS, None)
            if request.reading.value_labels:
                orders[name] = tuple(feature.names)
    labels = {name: dict(enumerate(classes)) for name, classes in orders.items()}
    return frames.read(columns, request, labels, orders)


def _holds_single_values(feature: Any) -> bool:
    return type(feature).__name__ in ("Value", "ClassLabel") and "binary" not in feature.dtype

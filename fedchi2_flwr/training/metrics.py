"""Weighted means of metrics, which can be lists, and need not be finite."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.training.codes import TwoWords, noise
from fedchi2_flwr.training.outline import Outline

Metrics = dict[str, float | list[float]]

# Two for the number, and a flag each for +∞ and -∞. NaN raises both.
WORDS = 4


def outlined(metrics: Mapping[str, Any]) -> tuple[tuple[str, int | None], ...]:
    names = sorted(metrics)
    return tuple((n, len(metrics[n]) if isinstance(metrics[n], list) else None) for n in names)


def encode(
    metrics: Mapping[str, Any], weight: float, most: float, code: TwoWords, room: int
) -> Counts:
    """A place that this client leaves empty gets noise, or the sum would cover only the others.

    A value past `most` counts as NaN.
    """
    values = np.concatenate([[], *(np.ravel(metrics[n]).astype(float) for n in sorted(metrics))])
    is_fine = np.abs(values) <= most
    numbers = np.empty(2 * len(values), np.int64)
    code.encode(np.where(is_fine, values, 0), weight, numbers)
    words = noise(WORDS * room).reshape(room, WORDS)
    used = words[: len(values)]
    used[is_fine, :2] = numbers.reshape(-1, 2)[is_fine]
    used[is_fine | (values == -np.inf), 2] = 0
    used[is_fine | (values == np.inf), 3] = 0
    return words.ravel()


def decode(total: Counts, weight: float, code: TwoWords, outline: Outline) -> Metrics:
    words = total.reshape(-1, WORDS)[: outline.metric_values]
    up, down = words[:, 2] != 0, words[:, 3] != 0
    means = code.decode(words[:, :2].ravel(), len(words)) / weight
    values = iter(np.select([up & down, up, down], [np.nan, np.inf, -np.inf], means).tolist())
    return {
        name: next(values) if length is None else [next(values) for _ in range(length)]
        for name, length in outline.metrics
    }

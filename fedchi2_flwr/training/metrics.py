"""Weighted means of metrics, which can be lists, and need not be finite."""

import math
import secrets
from collections.abc import Mapping
from fractions import Fraction
from itertools import starmap
from typing import Any

import numpy as np

from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.training.codes import CARRY_BITS, TwoWords, change, noise
from fedchi2_flwr.training.outline import Outline

Metrics = dict[str, float | list[float]]

# Three for the number, and a flag each for +∞ and -∞. NaN raises both.
WORDS = 5
# The third word counts in this unit, so that a metric can be a timestamp or a count of operations.
_LARGE = 2**32


def outlined(metrics: Mapping[str, Any]) -> tuple[tuple[str, int | None], ...]:
    names = sorted(metrics)
    return tuple((n, len(metrics[n]) if isinstance(metrics[n], list) else None) for n in names)


def encode(
    metrics: Mapping[str, Any], weight: float, factor: float, code: TwoWords, room: int
) -> Counts:
    """A place that this client leaves empty gets noise, or the sum would cover only the others."""
    words = noise(WORDS * room).reshape(room, WORDS)
    values = (float(value) for name in sorted(metrics) for value in np.ravel(metrics[name]))
    for own, value in zip(words, values, strict=False):
        if abs(value) * weight * factor < _LARGE * code.bound / 2:
            # A loss is often a float32, and needs the same dither as a parameter.
            is_short = abs(value) < 2**24 and value % 1 and value == float(np.float32(value))
            (exact,) = change(np.array([value], np.float32 if is_short else float), None, weight)
            scaled = exact * weight * factor
            large, carry = round(scaled / _LARGE), secrets.randbits(CARRY_BITS)
            code.encode(np.array([scaled - large * _LARGE]), 1.0, own[:2])
            own[0], own[2], own[3:] = own[0] - carry * _LARGE, large + carry, 0
        elif math.isinf(value):
            own[4 if value > 0 else 3] = 0
    return words.ravel()


def decode(total: Counts, weight: float, code: TwoWords, outline: Outline) -> Metrics:
    def mean(whole: int, fraction: int, large: int, up: int, down: int) -> float:
        if up or down:
            return math.nan if up and down else math.inf if up else -math.inf
        return float(large * _LARGE + whole + fraction * Fraction(code.unit)) / weight

    values = starmap(mean, total.reshape(-1, WORDS).tolist())
    return {
        name: next(values) if length is None else [next(values) for _ in range(length)]
        for name, length in outline.metrics
    }

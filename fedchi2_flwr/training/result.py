"""Flower's result of a run, with who took part, what was skipped and what the server learned."""

from collections.abc import Container
from dataclasses import dataclass, field, fields
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Result

from fedchi2_flwr.text import for_stdout
from fedchi2_flwr.training import array_records

# A round's number, and "train" or "evaluate".
StepName = tuple[int, str]


@dataclass(repr=False)
class TrainingResult(Result):
    """A `flwr.serverapp.strategy.Result` with five more attributes.

    A *step* is a round's training or its evaluation, named as in `(3, "train")`. If an app's own
    loop does that step again, the next is `(3, "train 2")`.

    Attributes
    ----------
    skipped
        Why a step gave no mean.
    disclosure
        What the server learned, in sentences.
    precision
        The most that rounding moved any parameter of any round's mean. The dither on short floats
        comes on top; see `docs/reference/training-rules.md`.
    participants
        By step, the nodes that its mean covers. A skipped step has none.
    dropouts
        By step, the nodes that were asked and gave nothing: they failed, refused or were too late.
    """

    skipped: dict[StepName, str] = field(default_factory=dict)
    disclosure: tuple[str, ...] = ()
    precision: float = 0.0
    participants: dict[StepName, tuple[int, ...]] = field(default_factory=dict)
    dropouts: dict[StepName, tuple[int, ...]] = field(default_factory=dict)

    def __str__(self) -> str:
        return for_stdout(repr(self))


def unused_name(server_round: int, task: str, taken: Container[StepName]) -> StepName:
    """Return a step's name, so that one which is repeated does not erase the first."""
    name = (server_round, task)
    times = 1
    while name in taken:
        times += 1
        name = (server_round, f"{task} {times}")
    return name


def take_over(outer: TrainingResult, inner: TrainingResult) -> None:
    """Add the steps of a run to those of the run that it was a part of."""
    outer.precision = max(outer.precision, inner.precision)
    for name, participants in inner.participants.items():
        outer_name = unused_name(*name, outer.participants)
        outer.participants[outer_name] = participants
        outer.dropouts[outer_name] = inner.dropouts[name]
        if name in inner.skipped:
            outer.skipped[outer_name] = inner.skipped[name]


def completed(returned: Any, ours: TrainingResult, initial_arrays: ArrayRecord | None) -> Any:
    """Return what a strategy's `start` returned, with the attributes that only `ours` has.

    An app's own kind of `Result` keeps its class and its own attributes. Anything else is left as
    it is.
    """
    if not isinstance(returned, Result):
        return returned
    # Flower leaves the model out if no round changed it.
    if not returned.arrays and initial_arrays is not None:
        returned.arrays = initial_arrays
    returned.arrays = array_records.as_bytes_if_encrypted(returned.arrays)
    if type(returned) is Result:
        vars(ours).update(vars(returned))
        return ours
    for each in fields(ours):
        if not hasattr(returned, each.name):
            setattr(returned, each.name, getattr(ours, each.name))
    return returned

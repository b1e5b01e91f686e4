"""A weighted mean of models and metrics, as whole numbers that can be masked or encrypted.

Theory of operation
-------------------
A client adds its weight w, and w times each value. Whoever opens the sum divides: the server under
masking, and each client under Paillier. In a masked sum all clients first multiply w by one secret
factor, which cancels in the mean and blurs the total. With weights 10, 30 and 60, values 1, 2 and 4
and a factor of 5, the sums are 500 and 1550. The mean is 3.1, as it is without the factor:

>>> plan = Averaging(shapes={"bias": (1,)}, clients=3)
>>> total = np.zeros(plan.length, np.int64)
>>> for weight, value in [(10, 1.0), (30, 2.0), (60, 4.0)]:
...     update = Update(weight, {"bias": np.array([value])}, metrics={})
...     words, problem = plan.encode(update, factor=5, sent={})
...     total += words
>>> mean = plan.decode(total, sent={})
>>> mean.weight, mean.arrays["bias"].tolist()
(500.0, [3.1])

Every client fills the same public layout of 64-bit words, which an `Averaging` fixes:

=======  ==============================================================================
head     1, to count the clients; a flag for a ConfigRecord; two on the weight; a count;
         the weight
flags    for each array: not finite; past the bound; needs a float32; needs a float64
outline  the names and sizes in the client's update; see `outline`
metrics  five words for each number; see `metrics`
arrays   each array's weighted values, or changes, in one of the `codes`
=======  ==============================================================================

A client raises a flag by adding a random word, so the total shows that some client raised it and
not which. A client whose update is unusable, or does not fit the plan, adds noise in place of its
count, weight, metrics and arrays. So no sum opens the values of only some of its clients, which a
second sum could be subtracted from. Nothing is ever clipped.

The clients are trusted to encode honestly, and to have been sent the same plan and model unless one
of them insists on that (`same_message`). See "Training" in `docs/internals/protocol.md`, and
`docs/training.md` for the limits of the factor.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, structs
from numpy.typing import NDArray

from fedchi2_flwr.errors import ProtocolError, SiteError
from fedchi2_flwr.limits import MAX_CLIENTS, MIN_CLIENTS
from fedchi2_flwr.secagg.vectors import aligned_zeros
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import listing
from fedchi2_flwr.training import metrics as metric_words
from fedchi2_flwr.training import outline as outline_words
from fedchi2_flwr.training.codes import Code, HalfWord, OneWord, TwoWords, dithered_change, noise
from fedchi2_flwr.training.metrics import Metrics
from fedchi2_flwr.training.outline import Outline, Shapes, Size

Arrays = dict[str, NDArray[Any]]

# The most that rounding may move a mean, with eight bytes a value and with four.
PRECISION = 2e-5
HALF_WORD_PRECISION = 1e-4
LARGEST_FACTOR = 64
DEFAULT_BOUND = 2.0**30

# Vectors this short, such as BatchNorm's buffers, can hold large numbers and cost little.
_SHORT_VECTOR = 2048
_MORE_IF_SHORT = 2**14
# Half words keep their precision if the next total weight is up to this many times smaller. The
# secret factor alone can make it 64 times smaller.
_LARGEST_FALL_IN_WEIGHT = 300
# Arrays are encoded this many values at a time, so that every pass finds them in the cache.
_STRETCH = 2**15

# Places in the head. The weight takes the last two words.
_CLIENTS, _HAD_CONFIG, _BAD_WEIGHT, _LARGE_WEIGHT, _COUNT, _WEIGHT = range(6)
_HEAD_WORDS = _WEIGHT + 2
# Places among an array's flags.
_FLAGS_PER_ARRAY = 4
_NOT_FINITE, _PAST_BOUND, _NEEDS_FLOAT32, _NEEDS_FLOAT64 = range(_FLAGS_PER_ARRAY)


class BoundError(ProtocolError):
    """The mean does not fit its range or its precision, which a setting can mend."""


@dataclass(frozen=True)
class Update:
    """One client's part in a mean. `count` is added up without a weight.

    `had_config` says that the app's reply also held a `ConfigRecord`, which has no mean.
    """

    weight: float = field(repr=False)
    arrays: Arrays = field(repr=False)
    metrics: Mapping[str, Any] = field(repr=False)
    count: int = field(default=0, repr=False)
    had_config: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Mean:
    """The weighted means of the clients' arrays and metrics, and the sum of their counts.

    `weight` is the total weight times the secret factor. `error` is the most that rounding moved
    any value of an array. `had_config` says that some client's reply held a `ConfigRecord`.
    """

    arrays: Arrays = field(repr=False)
    metrics: Metrics
    count: int
    weight: float
    error: float
    had_config: bool


class _Sections(NamedTuple):
    """Views of one vector of words. `flags` has a row for each array."""

    head: Counts
    flags: Counts
    outline: Counts
    metrics: Counts
    arrays: list[Counts]


class Averaging(
    msgspec.Struct, frozen=True, tag="averaging", kw_only=True, forbid_unknown_fields=True
):
    """The public plan of one mean: what its words hold, and in which units.

    Attributes
    ----------
    shapes
        The arrays that the clients are expected to return, in the order of their words.
    clients
        The most clients that the sum can have.
    bound
        The most that a client's weight times any value may be.
    is_encrypted
        Whether the words are added under Paillier. They then have no secret factor.
    relative
        The arrays that travel as their change from the model that was sent.
    halved
        Those of the relative arrays that take four bytes a value, in multiples of `unit`.
    metric_room
        How many numbers the metrics may have.
    outline_room
        How many bytes the outline may have.
    """

    shapes: Shapes
    clients: Annotated[int, Meta(ge=MIN_CLIENTS, le=MAX_CLIENTS)]
    bound: Annotated[float, Meta(gt=0)] = DEFAULT_BOUND
    is_encrypted: bool = False
    relative: frozenset[str] = frozenset()
    halved: frozenset[str] = frozenset()
    unit: Annotated[float, Meta(gt=0)] = 1.0
    metric_room: Size = 32
    outline_room: Size = 512

    @property
    def length(self) -> int:
        """How many words each client adds."""
        return sum(self._section_lengths)

    @property
    def head_length(self) -> int:
        """How many of the first words `check` needs: the head and the arrays' flags."""
        return _HEAD_WORDS + _FLAGS_PER_ARRAY * len(self.shapes)

    def relative_to(self, sent: Shapes) -> "Averaging":
        """Return the plan with eight bytes, for clients that are sent a model of these shapes."""
        same = frozenset(name for name, shape in self.shapes.items() if sent.get(name) == shape)
        return structs.replace(self, relative=same, halved=frozenset())

    def with_half_words(self, weight: float) -> "Averaging":
        """Return the plan with four bytes, in a unit that suits a total `weight` of about this."""
        halved = frozenset(name for name in self.relative if not _is_short(self.shapes[name]))
        # Each client rounds by up to half a unit, and the sum is divided by the total weight.
        unit = HALF_WORD_PRECISION * weight / _LARGEST_FALL_IN_WEIGHT / (self.clients / 2)
        return structs.replace(self, halved=halved, unit=unit)

    def fits(self, update: Update) -> bool:
        """Return whether the plan has a place for all of an update's arrays and metrics."""
        outline = self._outline_of(update)
        return self._has_room_for(outline) and outline_words.fits(outline, self.outline_room)

    def encode(
        self, update: Update, factor: float, sent: Arrays, leading_zeros: int = 0
    ) -> tuple[Counts, str]:
        """Return a client's words, and for its own log what is wrong with its update, if anything.

        An update that cannot be added becomes noise, with flags that say why but not whose it is.
        One that merely does not fit the plan becomes noise too, and its outline asks for more room.
        """
        words = aligned_zeros(leading_zeros + self.length).view("<i8")
        sections = self._sections(words[leading_zeros:])
        sections.head[_CLIENTS] = 1
        if update.had_config:
            sections.head[_HAD_CONFIG] = self._noise(1)[0]
        sections.outline[:] = outline_words.encode(self._outline_of(update), self.outline_room)

        fits = self.fits(update)
        problem = ""
        if not 0 <= update.weight <= self._largest_weight:
            flag = _LARGE_WEIGHT if 0 < update.weight < math.inf else _BAD_WEIGHT
            sections.head[flag] = self._noise(1)[0]
            problem = "the weight is unusable"
        elif fits:
            problem = self._encode_arrays(update, factor, sent, sections)

        if problem or not fits:
            for section in (sections.head[_COUNT:], sections.metrics, *sections.arrays):
                section[:] = self._noise(len(section))
            return words, problem
        sections.head[_COUNT] = update.count
        self._two_words.encode(np.ones(1), factor * update.weight, sections.head[_WEIGHT:])
        sections.metrics[:] = metric_words.encode(
            update.metrics, update.weight, factor, self._two_words, self.metric_room
        )
        return words, ""

    def widened(self, total: Counts, sent: Shapes) -> "Averaging | None":
        """Return the plan that the clients' outlines call for, or None if this one served."""
        outline = self._outline_in(total)
        if isinstance(outline, int):
            return structs.replace(self, outline_room=outline)
        if self._has_room_for(outline):
            return None
        wider = structs.replace(self, metric_room=max(self.metric_room, outline.metric_values))
        if outline.shapes is None:
            return wider
        return structs.replace(wider, shapes=outline.shapes).relative_to(sent)

    def check(self, head: Counts) -> tuple[float, float]:
        """Raise unless a sum is sound. Return its weight, and the most that rounding did.

        `head` is the sum, or at least its first `head_length` words.
        """
        clients = int(head[_CLIENTS])
        if not MIN_CLIENTS <= clients <= self.clients:
            raise ProtocolError(f"a mean must cover {MIN_CLIENTS} to {self.clients} clients")
        self._check_flags(head)
        weight = float(self._two_words.decode(head[_WEIGHT:_HEAD_WORDS], 1)[0])
        if not weight > 0:
            raise ProtocolError("the clients' weights add up to zero")
        return weight, self._rounding_error(clients, weight)

    def decode(self, total: Counts, sent: Arrays) -> Mean:
        """Return the mean that a sum stands for, or raise if the sum is not sound."""
        weight, error = self.check(total)
        outline = self._outline_in(total)
        if isinstance(outline, int) or not self._has_room_for(outline):
            raise ProtocolError("the clients' replies keep changing their arrays or metrics")
        sections = self._sections(total)
        arrays = {}
        for name, flags, words in zip(self.shapes, sections.flags, sections.arrays, strict=True):
            shape = self.shapes[name]
            values = self._code(name).decode(words, math.prod(shape)).reshape(shape)
            values /= weight
            if name in self.relative:
                values += sent[name]
            arrays[name] = values.astype(_widest_type(flags), copy=False)
        metrics = metric_words.decode(sections.metrics, weight, self._two_words, outline.metrics)
        head = sections.head
        return Mean(arrays, metrics, int(head[_COUNT]), weight, error, bool(head[_HAD_CONFIG]))

    def is_noise(self, total: Counts) -> bool:
        """Return whether some client added noise in place of its values, so the sum shows none."""
        sections = self._sections(total)
        has_bad_weight = sections.head[[_BAD_WEIGHT, _LARGE_WEIGHT]].any()
        has_bad_array = sections.flags[:, [_NOT_FINITE, _PAST_BOUND]].any()
        if has_bad_weight or has_bad_array:
            return True
        try:
            outline = self._outline_in(total)
        except ProtocolError:
            # The clients' outlines differ. Each may still have fitted the plan.
            return False
        return isinstance(outline, int) or not self._has_room_for(outline)

    def _encode_arrays(
        self, update: Update, factor: float, sent: Arrays, sections: _Sections
    ) -> str:
        """Fill in the arrays and their flags. Return what is wrong with the last bad one."""
        problem = ""
        raised = np.zeros(sections.flags.shape, bool)
        for name, flags, words in zip(self.shapes, raised, sections.arrays, strict=True):
            array = update.arrays[name]
            # As in FedAvg, the mean of whole numbers is a float64.
            float_bytes = array.itemsize if array.dtype.kind == "f" else 8
            flags[_NEEDS_FLOAT32] = float_bytes > 2
            flags[_NEEDS_FLOAT64] = float_bytes > 4

            before = sent[name] if name in self.relative else None
            with np.errstate(invalid="ignore"):
                flag = self._encode_array(name, update, factor, before, words)
            if flag is not None:
                flags[flag] = True
                fault = "not finite" if flag == _NOT_FINITE else "past the bound"
                problem = f"array {name!r} is {fault}"
        sections.flags[raised] = self._noise(int(raised.sum()))
        return problem

    def _encode_array(
        self, name: str, update: Update, factor: float, sent: NDArray[Any] | None, words: Counts
    ) -> int | None:
        """Write one array's words. If it is unusable, return the place of the flag to raise."""
        code = self._code(name)
        limit = self._largest_value(name, update.weight, factor)
        values = update.arrays[name].ravel()
        if sent is not None:
            sent = sent.ravel()
        flag = None
        for start in range(0, len(values), _STRETCH):
            stretch = slice(start, start + _STRETCH)
            before = None if sent is None else sent[stretch]
            change = dithered_change(values[stretch], before, update.weight)
            # Two passes, since `abs` would copy the array. NaN survives both.
            largest = max(float(change.max()), -float(change.min()))
            if not math.isfinite(largest):
                return _NOT_FINITE
            if largest > limit:
                flag = _PAST_BOUND
            else:
                code.encode(change, factor * update.weight, words, start)
        return flag

    def _check_flags(self, head: Counts) -> None:
        past_bound = "exceeds the public bound of the sum"
        if head[_BAD_WEIGHT]:
            raise ProtocolError("at some client, the weight is negative or not finite")
        if head[_LARGE_WEIGHT]:
            raise BoundError(f"at some client, the weight {past_bound}; raise `bound`")

        rows = head[_HEAD_WORDS : self.head_length].reshape(-1, _FLAGS_PER_ARRAY)
        flags = dict(zip(self.shapes, rows, strict=True))
        not_finite = [name for name in flags if flags[name][_NOT_FINITE]]
        if not_finite:
            raise ProtocolError(f"at some client, array {listing(not_finite)} has NaN or infinity")
        too_large = [name for name in flags if flags[name][_PAST_BOUND]]
        if too_large:
            is_halved = any(name in self.halved for name in too_large)
            advice = "use weight_bytes=8" if is_halved else "raise `bound`"
            raise BoundError(
                f"at some client, array {listing(too_large)} times the weight {past_bound}; "
                f"{advice}"
            )

    def _rounding_error(self, clients: int, weight: float) -> float:
        """Return the most that rounding moved a value of an array, or raise if that is too much."""
        # Each client rounds by up to half a unit, and the sum is divided by the total weight.
        error_in_units = clients / 2 / weight
        units = {name: self._code(name).unit for name in self.shapes}
        fine_units = [unit for name, unit in units.items() if name not in self.halved]
        if error_in_units * max([self._two_words.unit, *fine_units]) > PRECISION:
            raise BoundError(
                f"the weights are too small for a mean within {PRECISION:g}; "
                "lower the strategy's bound"
            )
        error = error_in_units * max(units.values(), default=0)
        if error > HALF_WORD_PRECISION:
            raise BoundError("the total weight fell too far for four bytes; use weight_bytes=8")
        return error

    def _outline_of(self, update: Update) -> Outline:
        shapes = shapes_of(update.arrays)
        unexpected_shapes = None if shapes == self.shapes else shapes
        return Outline(unexpected_shapes, metric_words.sizes_of(update.metrics))

    def _outline_in(self, total: Counts) -> Outline | int:
        words = self._sections(total).outline
        return outline_words.decode(words, int(total[_CLIENTS]), self.outline_room)

    def _has_room_for(self, outline: Outline) -> bool:
        return outline.shapes is None and outline.metric_values <= self.metric_room

    def _code(self, name: str) -> Code:
        if name in self.halved:
            return HalfWord(self.unit, self.clients)
        if _is_short(self.shapes[name]):
            return self._two_words
        largest_factor = 1 if self.is_encrypted else LARGEST_FACTOR
        return OneWord(largest_factor * self.bound, self.clients)

    @property
    def _two_words(self) -> TwoWords:
        return TwoWords(self.clients)

    def _largest_value(self, name: str, weight: float, factor: float) -> float:
        """Return the largest value of an array that a client of this weight can add."""
        if weight == 0:
            return math.inf
        stated_bound = self._bound_if_short if _is_short(self.shapes[name]) else self.bound
        return min(stated_bound, self._code(name).bound / factor) / weight

    @property
    def _largest_weight(self) -> float:
        return min(self._bound_if_short, self._two_words.bound / LARGEST_FACTOR)

    @property
    def _bound_if_short(self) -> float:
        """An app that lowers the bound means it for short vectors too."""
        if self.bound < DEFAULT_BOUND:
            return self.bound
        return self.bound * _MORE_IF_SHORT

    def _noise(self, count: int) -> Counts:
        return noise(count, self.clients if self.is_encrypted else 1)

    @property
    def _section_lengths(self) -> list[int]:
        return [
            _HEAD_WORDS,
            _FLAGS_PER_ARRAY * len(self.shapes),
            outline_words.words(self.outline_room),
            metric_words.WORDS_PER_VALUE * self.metric_room,
            *(self._code(name).words(math.prod(shape)) for name, shape in self.shapes.items()),
        ]

    def _sections(self, words: Counts) -> _Sections:
        cuts = np.cumsum(self._section_lengths[:-1])
        head, flags, outline, metrics, *arrays = np.split(words, cuts)
        return _Sections(head, flags.reshape(-1, _FLAGS_PER_ARRAY), outline, metrics, arrays)


def shapes_of(arrays: Arrays) -> Shapes:
    """Return the arrays' shapes. Refuse any type but Booleans, integers and floats to 64 bits."""
    for name, array in arrays.items():
        if array.dtype.kind not in "biuf" or array.itemsize > 8:
            raise SiteError(
                f"array {name!r} has the type {array.dtype}; only reals can be averaged"
            )
    return {name: array.shape for name, array in arrays.items()}


def _is_short(shape: tuple[int, ...]) -> bool:
    return len(shape) <= 1 and math.prod(shape) <= _SHORT_VECTOR


def _widest_type(flags: Counts) -> type[np.floating[Any]]:
    """Return the widest type that any client had for an array."""
    if flags[_NEEDS_FLOAT64]:
        return np.float64
    if flags[_NEEDS_FLOAT32]:
        return np.float32
    return np.float16

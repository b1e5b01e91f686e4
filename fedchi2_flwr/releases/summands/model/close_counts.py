"""A model's numbers of records and events, where another analysis's would leave a small count.

Theory of operation
-------------------
A Table 1 has 303 records and says that `<5` lack a value. A model of the other 301 would give that
2 away. So under `min_cell`, a model is compared with every other `RecordSet` of its study, and
opens its exact counts only if it is *close* to none. It is close if:

- it lacks some of a set's records, and the two differ in fewer than k: in all, among the events or
  the others, or in one group of a Table 1
- it has a few records more than a test or a Table 1, which must open their own numbers
- a Table 1 hides a count of missing values in one of its columns. Three columns that each lack 4
  leave out 12 records, which is not small, but shows that each lacks 4.
- a Table 1 hides a cell in a column of which the model would give the totals

One check covers all of that, so nobody learns which it was.

A close model gives bounds. Rounding would not do: a multiple of 8 that is 296, beside 297 records,
still shows that 1 is left out. So the sites toss 16 coins between them, and add the heads to their
counts. The truth lies from 16 below that total up to it. A bound is met only if all coins agree,
and so leaves a single value once in over 30,000 studies. A site's coins follow from its secret and
its count, so repeats and models of the same records get the same ones, and cannot average them out.

The estimates of a *saturated* model are its table, which no bounds can hide. So it is withheld.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import RecordSet, SetKind
from fedchi2_flwr.releases.summands.model.design import Design, SiteDesign
from fedchi2_flwr.releases.summands.model.estimates import CountBounds
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import concatenate
from fedchi2_flwr.secagg.primitives import Use, derive
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import CompleteRecords, SiteCounts

_LEAST_COINS = 16
# Each of the two counts has its own coins.
_RECORDS, _EVENTS = range(2)
# The classes of the outcome. A number is an event unless it is 0.
_EVENT, _NO_EVENT, _NO_OUTCOME = range(3)


class Heads(NamedTuple):
    """What a site adds to its numbers of records and of events."""

    records: int
    events: int


class CloseCounts:
    """The comparison of one model with the other record sets of its study."""

    def __init__(
        self, design: Design, min_cell: int, most_sites: int, others: Sequence[RecordSet]
    ) -> None:
        self._design = design
        self._min_cell = min_cell
        self._most_sites = most_sites
        self._others = others
        self._coins_of_a_site = math.ceil(_LEAST_COINS / most_sites)
        self.is_saturated = design.model.is_saturated(design.question)

    @classmethod
    def of(
        cls, design: Design, min_cell: int, most_sites: int, record_sets: Sequence[RecordSet]
    ) -> Self | None:
        """Return the comparison, unless there is nothing that the model could be close to."""
        places = set(design.model.places)
        # A model that needs all of this one's columns has no record that this one lacks.
        others = [
            other
            for other in record_sets
            if other.kind is not SetKind.MODEL or not places.issubset(other.places)
        ]
        return cls(design, min_cell, most_sites, others) if others else None

    def parts(self) -> dict[str, Part]:
        """Return the parts of the sum. Each count is capped, which changes no verdict."""
        classes = sum(map(self._classes_of, self._others))
        parts = {"lacked and extra": Part((2, classes), self._min_cell)}
        if hidden := sum(math.prod(self._hidden_shape(other)) for other in self._others):
            parts["hidden by a table 1"] = Part((hidden,), least_open_count(self._min_cell))
        return parts

    def terms(self, own: SiteDesign, site: SiteCounts) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        outcomes = self._outcome_classes(site)
        differences: list[Counts] = []
        hidden = []
        for other in self._others:
            theirs = site.complete(other.places)
            groups = site.complete(other.places[-1:]) if other.kind.has_groups else None
            differences += self._differences(own.records, other, theirs, outcomes, groups)
            if groups and self._hidden_shape(other)[0]:
                hidden.append(self._hidden_counts(other, theirs, groups).ravel())
        terms: dict[str, ArrayLike] = {
            "lacked and extra": np.minimum(np.hstack(differences), self._min_cell)
        }
        if hidden:
            least_open = least_open_count(self._min_cell)
            terms["hidden by a table 1"] = np.minimum(np.concatenate(hidden), least_open)
        return terms

    def check(self, stage: Stage, totals: Sum, only_if: Sequence[Check]) -> Check:
        """Add the check that the model is close to no other set."""
        k = self._min_cell
        least_open = least_open_count(k)
        lacked, extra = totals["lacked and extra"][0], totals["lacked and extra"][1]
        # Of two analyses that can both hide, the one that lacks records does.
        hides_for_other = np.repeat(
            [not (other.kind.can_hide or self.is_saturated) for other in self._others],
            list(map(self._classes_of, self._others)),
        )
        # Each margin is negative for a small count only.
        margins = [(lacked + extra * hides_for_other.astype(float)) * (lacked + extra - k)]
        if "hidden by a table 1" in totals.parts:
            hidden = totals["hidden by a table 1"]
            margins.append(hidden * (hidden - least_open))
        most = (2 * least_open * self._most_sites) ** 2 + 0.5
        return stage.check(concatenate(margins), -0.5, most, tolerance=0.25, only_if=only_if)

    def heads(self, own: SiteDesign) -> Heads:
        """Toss a site's coins. One without records has no counts to add them to."""
        records = int(own.records.weights.sum())
        if not records:
            return Heads(0, 0)
        # Without a lasting secret, the records stand in for it, so that a repeat is still the same.
        secret = own.secret or own.records.is_row.tobytes() + own.outcome.tobytes()
        events = 0 if self._design.model.family == "linear" else int(own.weights @ own.outcome)
        return Heads(self._tossed(secret, _RECORDS, records), self._tossed(secret, _EVENTS, events))

    def near(self, records: int, events: int | None) -> tuple[int, int | None, CountBounds]:
        """Turn the totals with heads into the likeliest records and events, and their bounds."""
        k = self._min_cell
        coins = self._coins_of_a_site * self._most_sites
        # The checks on the counts have passed, so each outcome has k records.
        n_bounds = max(records - coins, k), records
        likely_records = max(records - coins // 2, 2 * k)
        if events is None:
            return likely_records, None, CountBounds(n_bounds, None)
        likely_events = max(events - coins // 2, k)
        if self._design.model.family == "logistic":
            likely_events = min(likely_events, likely_records - k)
        event_bounds = max(events - coins, k), events
        return likely_records, likely_events, CountBounds(n_bounds, event_bounds)

    def _tossed(self, secret: bytes, counted: int, count: int) -> int:
        key = derive(secret, b"", Use.COINS, counted, count)
        return int(np.unpackbits(np.frombuffer(key, np.uint8))[: self._coins_of_a_site].sum())

    def _classes_of(self, other: RecordSet) -> int:
        """Return in how many ways `_differences` compares the model with a set."""
        outcomes = 0 if self._design.model.family == "linear" else 2
        return 1 + outcomes + self._groups_of(other)

    def _groups_of(self, other: RecordSet) -> int:
        if not other.kind.has_groups:
            return 0
        return self._design.question.variables[other.places[-1]].size

    def _differences(
        self,
        own: CompleteRecords,
        other: RecordSet,
        theirs: CompleteRecords,
        outcomes: Counts,
        groups: CompleteRecords | None,
    ) -> Iterator[Counts]:
        """Yield the records that only the set has, over those that only the model has, by class."""

        def by_class(classes: Counts, count: int) -> Counts:
            pairs = (theirs, own), (own, theirs)
            return np.array([_only_in(*pair, classes, count) for pair in pairs])

        by_outcome = by_class(outcomes, _NO_OUTCOME + 1)
        yield by_outcome.sum(axis=1, keepdims=True)
        if self._design.model.family != "linear":
            yield by_outcome[:, :_NO_OUTCOME]
        if groups:
            count = self._groups_of(other)
            levels = _in_all_rows(groups, groups.values[other.places[-1]], otherwise=count)
            yield by_class(levels, count + 1)[:, :count]

    def _outcome_classes(self, site: SiteCounts) -> Counts:
        place = self._design.model.outcome
        event = self._design.event
        records = site.complete([place])
        values = records.values[place]
        is_event = values != 0 if event is None else values == event
        return _in_all_rows(records, np.where(is_event, _EVENT, _NO_EVENT), otherwise=_NO_OUTCOME)

    def _hidden_shape(self, other: RecordSet) -> tuple[int, int]:
        """Return how many lines of a Table 1's row the model could give away, and their width.

        The first line is that of the missing values, and any others are the levels'.
        """
        model = self._design.model
        question = self._design.question
        if other.kind is not SetKind.ROW:
            return 0, 0
        sources = self._sources(other.places[:1])
        if sources.isdisjoint(self._sources(model.places)):
            return 0, 0
        totalled = model.places if self.is_saturated else [model.outcome]
        variable = question.variables[other.places[0]]
        if variable.numeric or sources.isdisjoint(self._sources(totalled)):
            return 1, self._groups_of(other)
        return 1 + variable.size, self._groups_of(other)

    def _sources(self, places: Sequence[int]) -> set[str]:
        """Return the columns behind some variables. A column and its bands lack the same values."""
        question = self._design.question
        variables = (question.variables[place] for place in places)
        return {canonical(source.name) for own in variables for source in question.sources(own)}

    def _hidden_counts(
        self, row: RecordSet, with_value: CompleteRecords, groups: CompleteRecords
    ) -> Counts:
        lines, width = self._hidden_shape(row)
        place, group = row.places
        lacks_value = ~with_value.is_row[groups.is_row]
        missing = _counted(groups.values[group][lacks_value], groups.weights[lacks_value], width)
        if lines == 1:
            return missing
        cells = with_value.values[place] * width + with_value.values[group]
        return np.append(missing, _counted(cells, with_value.weights, (lines - 1) * width))


def _in_all_rows(records: CompleteRecords, values: NDArray[np.integer], otherwise: int) -> Counts:
    spread = np.full(len(records.is_row), otherwise)
    spread[records.is_row] = values
    return spread


def _only_in(one: CompleteRecords, other: CompleteRecords, classes: Counts, count: int) -> Counts:
    """Count the records that the one has and the other lacks, in each class."""
    is_lacking = ~other.is_row[one.is_row]
    return _counted(classes[one.is_row][is_lacking], one.weights[is_lacking], count)


def _counted(classes: NDArray[np.integer], weights: Counts, count: int) -> Counts:
    return np.bincount(classes.astype(np.int64), weights, count).astype(np.int64)

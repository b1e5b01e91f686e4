"""A model's numbers of records and events, where another analysis's would leave a small count.

Theory of operation
-------------------
A Table 1 has 303 records and says that `<5` lack a value. A model of the other 301 would give that
2 away. So under `min_cell`, a model is compared with every other `RecordSet` of its study, and
opens its exact counts only if it is *close* to none. It is close if:

- it lacks some of a set's records, and the two differ in fewer than k: in all, among the events or
  the others, or in one group of a Table 1
- it has a few records more than a test or a Table 1, which must open their own numbers
- it would give one of a Table 1's `HiddenCounts`. Three columns that each lack 4 values leave out
  12 records, which is not small, but shows that each lacks 4.

One check covers all of that, so nobody learns which it was. A close model opens its counts with the
heads of the sites' `Coins` added, and so gives bounds.

The estimates of a *saturated* model are its table, which no bounds can hide. So it is withheld.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import RecordSet, Scope, SetKind
from fedchi2_flwr.releases.summands.coins import Coins, Tossed
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts, counted
from fedchi2_flwr.releases.summands.model.design import Design, SiteDesign
from fedchi2_flwr.releases.summands.model.estimates import CountBounds
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import concatenate
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import CompleteRecords, SiteCounts

# The classes of the outcome. A number is an event unless it is 0.
_EVENT, _NO_EVENT, _NO_OUTCOME = range(3)


class Heads(NamedTuple):
    """What a site adds to its numbers of records and of events."""

    records: int
    events: int


class CloseCounts:
    """The comparison of one model with the other record sets of its study."""

    def __init__(
        self, design: Design, min_cell: int, scope: Scope, others: Sequence[RecordSet]
    ) -> None:
        model = design.model
        self._design = design
        self._min_cell = min_cell
        # At k = 2, to call a difference small would be to open it. So 2 is hidden too.
        self._least_open = least_open_count(min_cell)
        self._others = others
        self._coins = Coins(scope.quorum.started)
        self.is_saturated = model.is_saturated(design.question)
        totalled = model.places if self.is_saturated else [model.outcome]
        self._hidden = HiddenCounts.of(scope, min_cell, model.places, totalled)

    @classmethod
    def of(cls, design: Design, min_cell: int, scope: Scope) -> Self | None:
        """Return the comparison, unless there is nothing that the model could be close to."""
        places = set(design.model.places)
        # A model that needs all of this one's columns has no record that this one lacks.
        others = [
            other
            for other in scope.record_sets
            if other.kind is not SetKind.MODEL or not places.issubset(other.places)
        ]
        return cls(design, min_cell, scope, others) if min_cell and others else None

    def parts(self) -> dict[str, Part]:
        """Return the parts of the sum. Each count is capped, which changes no verdict."""
        classes = sum(map(self._classes_of, self._others))
        parts = {"lacked and extra": Part((2, classes), self._least_open)}
        if self._hidden:
            parts["hidden counts"] = self._hidden.part
        return parts

    def terms(self, own: SiteDesign, site: SiteCounts) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        outcomes = self._outcome_classes(site)
        differences: list[Counts] = []
        for other in self._others:
            differences += self._differences(own.records, other, site, outcomes)
        terms: dict[str, ArrayLike] = {
            "lacked and extra": np.minimum(np.hstack(differences), self._least_open)
        }
        if self._hidden:
            terms["hidden counts"] = self._hidden.terms(site)
        return terms

    def check(self, stage: Stage, totals: Sum, only_if: Sequence[Check]) -> Check:
        """Add the check that the model is close to no other set."""
        lacked, extra = totals["lacked and extra"][0], totals["lacked and extra"][1]
        # Of two analyses that can both hide, the one that lacks records does.
        hides_for_other = np.repeat(
            [not (other.kind.can_hide or self.is_saturated) for other in self._others],
            list(map(self._classes_of, self._others)),
        )
        at_stake = lacked + extra * hides_for_other.astype(float)
        # Each margin is negative for a small count only.
        margins = [at_stake * (lacked + extra - self._least_open)]
        if self._hidden:
            margins.append(self._hidden.margins(totals["hidden counts"]))
        most = (2 * self._least_open * self._coins.sites) ** 2 + 0.5
        return stage.check(concatenate(margins), -0.5, most, tolerance=0.25, only_if=only_if)

    def heads(self, own: SiteDesign) -> Heads:
        """Toss a site's coins. One without records has none to give the heads' weight to."""
        records = int(own.records.weights.sum())
        if not records:
            return Heads(0, 0)
        # Without a lasting secret, the records stand in for it, so that a repeat is still the same.
        secret = own.secret or own.records.is_row.tobytes() + own.outcome.tobytes()
        events = 0 if self._design.model.family == "linear" else int(own.weights @ own.outcome)
        return Heads(
            self._coins.heads(secret, Tossed.MODEL_RECORDS, records),
            self._coins.heads(secret, Tossed.MODEL_EVENTS, events),
        )

    def near(self, records: int, events: int | None) -> tuple[int, int | None, CountBounds]:
        """Turn the totals with heads into the likeliest records and events, and their bounds."""
        k = self._min_cell
        coins = self._coins.most_heads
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

    def _classes_of(self, other: RecordSet) -> int:
        """Return in how many ways `_differences` compares the model with a set."""
        outcomes = 0 if self._design.model.family == "linear" else 2
        return 1 + outcomes + self._groups_of(other)

    def _groups_of(self, other: RecordSet) -> int:
        if not other.kind.has_groups:
            return 0
        return self._design.question.variables[other.places[-1]].size

    def _differences(
        self, own: CompleteRecords, other: RecordSet, site: SiteCounts, outcomes: Counts
    ) -> Iterator[Counts]:
        """Yield the records that only the set has, over those that only the model has, by class."""
        theirs = site.complete(other.places)

        def by_class(classes: Counts, count: int) -> Counts:
            pairs = (theirs, own), (own, theirs)
            return np.array([_only_in(*pair, classes, count) for pair in pairs])

        by_outcome = by_class(outcomes, _NO_OUTCOME + 1)
        yield by_outcome.sum(axis=1, keepdims=True)
        if self._design.model.family != "linear":
            yield by_outcome[:, :_NO_OUTCOME]
        if count := self._groups_of(other):
            group = other.places[-1]
            in_a_group = site.complete([group])
            groups = _in_all_rows(in_a_group, in_a_group.values[group], otherwise=count)
            yield by_class(groups, count + 1)[:, :count]

    def _outcome_classes(self, site: SiteCounts) -> Counts:
        place = self._design.model.outcome
        event = self._design.event
        records = site.complete([place])
        values = records.values[place]
        is_event = values != 0 if event is None else values == event
        return _in_all_rows(records, np.where(is_event, _EVENT, _NO_EVENT), otherwise=_NO_OUTCOME)


def _in_all_rows(records: CompleteRecords, values: Counts, otherwise: int) -> Counts:
    spread = np.full(len(records.is_row), otherwise)
    spread[records.is_row] = values
    return spread


def _only_in(one: CompleteRecords, other: CompleteRecords, classes: Counts, count: int) -> Counts:
    """Count the records that the one has and the other lacks, in each class."""
    is_lacking = ~other.is_row[one.is_row]
    return counted(classes[one.is_row][is_lacking], one.weights[is_lacking], count)

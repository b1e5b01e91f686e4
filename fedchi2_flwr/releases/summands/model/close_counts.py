"""A model's numbers of records and events, where another analysis's would leave a small count.

Theory of operation
-------------------
A Table 1 has 303 records and says that `<5` lack a value. A model of the other 301 would give that
2 away. So under `min_cell`, each model is compared with every other `RecordSet` of its study. It is
*close* if:

- it lacks some of a set's records, and the two differ in fewer than k: in all, among the events or
  the others, or in one group of a Table 1
- it has a few records more than a test or a Table 1, which must open their own numbers
- it would give one of a Table 1's `HiddenCounts`. Three columns that each lack 4 values leave out
  12 records, which is not small, but shows that each lacks 4.

A verdict for each model would tell of the hidden counts. If the first has 303 records, the second
hides 299 to 302, and the third may show its 297, then the second has 302. So there is one verdict
for the study: if any model is close, or the Table 1 hides a group's number of missing values, they
all give bounds, by the coins of `hidden_size`. Every model's program works that verdict out.

The estimates of a *saturated* model are its table, which no bounds can hide. So it is withheld if
it is close, or if a model of some of its columns is. The rest of the study does not matter. If it
only has a few records more than a test or a Table 1, its own table is not at fault, and it gives
bounds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import least_open_count
from fedchi2_flwr.releases.scope import ComparedModel, RecordSet, Scope, SetKind
from fedchi2_flwr.releases.summands.hidden_counts import HiddenCounts, counted
from fedchi2_flwr.releases.summands.model.count_checks import MOST_VARIETY
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import CompleteRecords, SiteCounts

# The classes of the outcome. A number is an event unless it is 0.
_EVENT, _NO_EVENT, _NO_OUTCOME = range(3)
# All models of a study upload the same differences, so a site counts them once in its round.
_DIFFERENCES: WeakKeyDictionary[SiteCounts, dict[ComparedModel, Counts]] = WeakKeyDictionary()


class ModelGates(NamedTuple):
    """The checks that a model's exact counts depend on, and those for all else of it."""

    exact_if: Sequence[Check]
    fitted_if: Sequence[Check]


class CloseCounts:
    """The comparisons that decide whether one model is withheld, or gives bounds."""

    def __init__(self, model: Model, min_cell: int, scope: Scope) -> None:
        # At k = 2, to call a difference small would be to open it. So 2 is hidden too.
        self._least_open = least_open_count(min_cell)
        self._most = (2 * self._least_open * scope.quorum.started) ** 2 + 0.5
        models = [other.model for other in scope.record_sets if other.model]
        variables = scope.question.variables
        has_numbers = any(variables[term[0]].numeric for term in model.terms)
        self._of_table: list[_Comparison] = []
        self._of_study: list[_Comparison] = []
        self._missing = None
        if model.has_term_for_each_cell:
            inside = [own for own in models if set(own.places) <= set(model.places)]
            self._of_table = _comparisons(inside, min_cell, scope, is_saturated=True)
        if model.has_term_for_each_cell and not has_numbers:
            self._of_study = _comparisons(inside, min_cell, scope, is_saturated=False)
        else:
            self._of_study = _comparisons(models, min_cell, scope, is_saturated=False)
            self._missing = HiddenCounts.of(scope, min_cell, range(len(variables)), totalled=())

    @classmethod
    def of(cls, model: Model, min_cell: int, scope: Scope) -> Self | None:
        """Return the comparisons, unless there is nothing to be close to."""
        if not min_cell:
            return None
        close = cls(model, min_cell, scope)
        return close if close._of_table or close._of_study else None

    def parts(self) -> dict[str, Part]:
        """Return the parts of the sum. Each count is capped, which changes no verdict."""
        parts = {"missing": self._missing.part} if self._missing else {}
        for comparison in (*self._of_table, *self._of_study):
            parts |= comparison.parts()
        return parts

    def terms(self, site: SiteCounts) -> dict[str, ArrayLike]:
        """Return one site's array for each part."""
        terms: dict[str, ArrayLike] = {}
        if self._missing:
            terms["missing"] = self._missing.terms(site)
        for comparison in (*self._of_table, *self._of_study):
            terms |= comparison.terms(site)
        return terms

    def check(
        self, stage: Stage, totals: Sum, variety: Sealed | None, only_if: Sequence[Check]
    ) -> ModelGates:
        """Add the checks. `variety` is at least 1 if some numeric predictor has over two values."""

        def none_is_small(margins: Sealed, most: float, gates: Sequence[Check]) -> list[Check]:
            return [stage.check(margins, -0.5, most, tolerance=0.25, only_if=gates)]

        fitted_if = only_if
        if self._of_table:
            margins = concatenate([own.margins(totals) for own in self._of_table])
            lift = self._least_open**2
            if variety is not None:
                margins = margins + lift * variety
            fitted_if = none_is_small(margins, self._most + 2 * lift * MOST_VARIETY, only_if)
        if not self._of_study:
            return ModelGates(fitted_if, fitted_if)
        of_study = [own.margins(totals) for own in self._of_study]
        if self._missing:
            of_study.append(self._missing.margins(totals["missing"]))
        hidden = [self._missing, *(own.hidden for own in self._of_study)]
        most = max([self._most, *(own.most_margin for own in hidden if own)])
        return ModelGates(none_is_small(concatenate(of_study), most, fitted_if), fitted_if)


def _comparisons(
    models: Sequence[ComparedModel], min_cell: int, scope: Scope, is_saturated: bool
) -> list["_Comparison"]:
    comparisons = (
        _Comparison(f"{number} {is_saturated}", model, min_cell, scope, is_saturated)
        for number, model in enumerate(models)
    )
    return [comparison for comparison in comparisons if comparison.others]


class _Comparison:
    """The comparison of one model with the other record sets of its study."""

    def __init__(
        self, label: str, model: ComparedModel, min_cell: int, scope: Scope, is_saturated: bool
    ) -> None:
        self._model = model
        self._question = scope.question
        self._is_saturated = is_saturated
        self._least_open = least_open_count(min_cell)
        # A model that needs all of this one's columns has no record that this one lacks.
        self.others = [
            other
            for other in scope.record_sets
            if other.kind is not SetKind.MODEL or not set(model.places).issubset(other.places)
        ]
        totalled = model.places if is_saturated else [model.outcome]
        self.hidden = HiddenCounts.of(scope, min_cell, model.places, totalled)
        self._differences_part = f"lacked and extra {label}"
        self._hidden_part = f"hidden counts {label}"

    def parts(self) -> dict[str, Part]:
        classes = sum(map(self._classes_of, self.others))
        parts = {self._differences_part: Part((2, classes), self._least_open)}
        if self.hidden:
            parts[self._hidden_part] = self.hidden.part
        return parts

    def terms(self, site: SiteCounts) -> dict[str, ArrayLike]:
        known = _DIFFERENCES.setdefault(site, {})
        if self._model not in known:
            own = site.complete(self._model.places)
            outcomes = self._outcome_classes(site)
            differences: list[Counts] = []
            for other in self.others:
                differences += self._differences(own, other, site, outcomes)
            known[self._model] = np.hstack(differences)
        capped = np.minimum(known[self._model], self._least_open)
        terms: dict[str, ArrayLike] = {self._differences_part: capped}
        if self.hidden:
            terms[self._hidden_part] = self.hidden.terms(site)
        return terms

    def margins(self, totals: Sum) -> Sealed:
        """Return numbers that are negative for a hidden count. If saturated, none is below -k²."""
        lacked, extra = totals[self._differences_part][0], totals[self._differences_part][1]
        # Of two analyses that can both hide, the one that lacks records does.
        hides_for_other = np.repeat(
            [not (other.kind.can_hide or self._is_saturated) for other in self.others],
            list(map(self._classes_of, self.others)),
        )
        at_stake = lacked + extra * hides_for_other.astype(float)
        margins = [at_stake * (lacked + extra - self._least_open)]
        if self.hidden:
            margins.append(self.hidden.margins(totals[self._hidden_part]))
        return concatenate(margins)

    def _classes_of(self, other: RecordSet) -> int:
        """Return in how many ways `_differences` compares the model with a set."""
        outcomes = 0 if self._model.family == "linear" else 2
        return 1 + outcomes + self._groups_of(other)

    def _groups_of(self, other: RecordSet) -> int:
        if not other.kind.has_groups:
            return 0
        return self._question.variables[other.places[-1]].size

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
        if self._model.family != "linear":
            yield by_outcome[:, :_NO_OUTCOME]
        if count := self._groups_of(other):
            group = other.places[-1]
            in_a_group = site.complete([group])
            groups = _in_all_rows(in_a_group, in_a_group.values[group], otherwise=count)
            yield by_class(groups, count + 1)[:, :count]

    def _outcome_classes(self, site: SiteCounts) -> Counts:
        place = self._model.outcome
        event = self._model.event_level(self._question)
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

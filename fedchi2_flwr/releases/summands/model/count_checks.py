"""The checks on a model's counts under `min_cell`. Nothing is opened unless all of them pass.

Theory of operation
-------------------
Each term is crossed with the outcome, and no cell may be small. So is the outcome alone.

A number can be levels in disguise. No site knows the pooled column's values, so each sorts its
records by the remainder of their number in thousandths, or of its bits if it has more decimals,
modulo each of two primes. The remainders serve as its levels, and its tables have two rules:

- If no more than two remainders occur, the number has two values, and no cell may be small.
- If k or more records of a level or an outcome share one value, the others may not be a few. The
  mean of 40 scores of 15 and one of 7 gives that one away.

In a table of several numbers, the second rule applies to each one if the others have two values.
Which rule applies is decided under seal too.

Different values can have the same remainders, as 15 and 158 do. That makes the others look fewer
than they are, which errs on the safe side until they look like none. So remainders never decide
that there are no others: `sameness` does, exactly. Values that differ, and all have the same two
remainders, are refused however many records each has.

A numeric outcome also has the two classes "any" and "not 0", so that a level has enough records,
and enough events. In Cox's model the classes are the records with the event, and those that are
censored or outlive their site's first event. No opening counts a level's censored records, unless
the events share one time, and then they are all that the second class has.

With an intercept for each site, a level is compared with others only where it varies. Other sites
would pad its table, so the table is checked again without them. And a term must vary in at least k
records outside any one site, or its coefficient would be that site's own.
"""

from collections.abc import Sequence

from fedchi2_flwr.releases.summands.model import sameness
from fedchi2_flwr.releases.summands.model.counted_tables import PRIMES, CountedTables, Crossing
from fedchi2_flwr.releases.summands.model.estimates import ObstructedError, Obstruction
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Check, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate

# A numeric variable has too many values to check if this is at least 1.
MOST_VARIETY = sum((prime - 1) * (prime - 2) // 2 for prime in PRIMES)


class CountChecks:
    """The checks in a model's first stage: the outcome's alone, and then each term's against it."""

    def __init__(self, stage: Stage, totals: Sum, tables: CountedTables, most_sites: int) -> None:
        self._stage = stage
        self._totals = totals
        self._tables = tables
        self._most_sites = most_sites
        self._most_count = tables.min_cell * most_sites * max(PRIMES)
        self._shared: dict[Crossing, Sealed] = {}
        self._variety = _variety(totals["remainders"], most_sites) if tables.numeric else None
        model = tables.design.model
        self._of_outcome = self._check((), [])
        self._of_terms = {term: self._check(term, [self._of_outcome]) for term in model.terms}
        self.checks = list(self._of_terms.values())
        self._has_sites = None
        if model.by_site:
            records = totals["records where terms vary"]
            k = tables.min_cell
            # A term that varies nowhere passes here, so that the analyst is told of just that.
            self._has_sites = routines.check_not_small(
                stage, records, 2 * k, k * most_sites, axes=1, only_if=self.checks
            )
            self.checks = [self._has_sites]

    def variety_of_predictors(self) -> Sealed | None:
        """Return 0 if no numeric predictor has over two values, or None if there is no such one."""
        outcome = self._tables.design.model.outcome
        numbers = [own for own, place in enumerate(self._tables.numeric) if place != outcome]
        return self._variety[0][numbers].sum() if numbers and self._variety else None

    def refuse_small(self) -> None:
        """Raise ObstructedError if a check has failed."""
        if not self._of_outcome.all_passed:
            raise ObstructedError(Obstruction.SMALL_OUTCOME)
        if failed := [term for term, check in self._of_terms.items() if not check.all_passed]:
            raise ObstructedError(Obstruction.SMALL_COUNTS, *failed)
        if self._has_sites and not self._has_sites.all_passed:
            verdicts = zip(self._of_terms, self._has_sites.passed, strict=True)
            failed = [term for term, has_passed in verdicts if not has_passed]
            raise ObstructedError(Obstruction.FEW_SITES, *failed)

    def _check(self, term: Term, only_if: Sequence[Check]) -> Check:
        k = self._tables.min_cell
        margins = []
        for crossing in self._tables.crossings:
            if crossing.term != term:
                continue
            counts = self._totals[crossing.name]
            # This is negative for the small counts only, and never below -k² / 4.
            margin = counts * (counts - k)
            numbers = self._tables.numbers_in(crossing)
            margins.append(self._waived_by(numbers, margin))
            for axis, number in self._tables.sampled_axes(crossing).items():
                others = [own for own in numbers if own != number]
                beside = self._beside_numbers if others else self._of_lone_number
                margins.append(self._waived_by(others, beside(crossing, axis)))
        most = self._most_count**2 + 3 * k * k * (1 + MOST_VARIETY)
        return self._stage.check(concatenate(margins), -0.5, most, tolerance=0.5, only_if=only_if)

    def _of_lone_number(self, crossing: Crossing, axis: int) -> Sealed:
        """Return -1 for a class in which k records share a value and just a few do not.

        It must look so for both primes. Otherwise its values only seem alike modulo one of them.
        """
        k = self._tables.min_cell
        margin = 2 - self._numbers_differ(crossing, axis)
        for prime in PRIMES:
            own = crossing._replace(prime=prime)
            others = _with_another_value(self._table(own), axis)
            are_many = routines.at_least(others, k - 0.5, self._most_count, 0.25)
            # This holds for one remainder at most, since it takes a majority.
            has_nearly_all = self._is_shared(own) * (1 - are_many)
            margin = margin - has_nearly_all.rearranged(lambda x: x.sum(axis=axis, keepdims=True))
        return margin

    def _beside_numbers(self, crossing: Crossing, axis: int) -> Sealed:
        """Return numbers that are negative where k records share a value, and just a few do not.

        The other numbers make different classes for each prime, so the two tables cannot be
        compared. The sites say instead how many records differ modulo the other prime, which shows
        that weeks of 13, 26 and 52 vary enough.
        """
        k = self._tables.min_cell
        unusual = self._totals[crossing.name_of_unusual(axis)]
        are_many = routines.at_least(unusual, k - 0.5, k * self._most_sites, 0.25)
        is_shared = self._is_shared(crossing)
        reasons_to_pass = are_many + (1 - is_shared) + (1 - self._numbers_differ(crossing, axis))
        return _with_another_value(self._table(crossing), axis) - k + k * reasons_to_pass

    def _is_shared(self, crossing: Crossing) -> Sealed:
        """Return 1 for each cell that has k records. A table's axes share the one comparison."""
        if crossing not in self._shared:
            k = self._tables.min_cell
            table = self._table(crossing)
            self._shared[crossing] = routines.at_least(table, k - 0.5, k * self._most_sites, 0.25)
        return self._shared[crossing]

    def _numbers_differ(self, crossing: Crossing, axis: int) -> Sealed:
        samples = self._totals[crossing.name_of_samples(axis)]
        return sameness.numbers_differ(samples, self._most_sites)

    def _table(self, crossing: Crossing) -> Sealed:
        table = self._totals[crossing.name].reshape(*self._tables.full_shape(crossing))
        return table[: self._tables.versions_of_records]

    def _waived_by(self, numbers: list[int], margin: Sealed) -> Sealed:
        """Flatten margins, and lift them above 0 if one of these numbers has over two values."""
        if not (numbers and self._variety):
            return margin.reshape(-1)
        versions = margin.shape[0]
        # A table's third version covers the same sites as its second.
        variety = self._variety[[0, 1, 1][:versions]][:, numbers].sum(axis=1)
        lift = self._tables.min_cell**2 * variety.reshape(versions, 1)
        return (margin.reshape(versions, -1) + lift).reshape(-1)


def _with_another_value(table: Sealed, axis: int) -> Sealed:
    """Return, for each cell, the count of the records that differ from it along that axis only."""
    return table.rearranged(lambda own: own.sum(axis=axis, keepdims=True) - own)


def _variety(sites_by_remainder: Sealed, most_sites: int) -> Sealed:
    """Return, for each numeric variable, 0 if it seems to have one or two values, or else more."""
    remainders = routines.at_least(sites_by_remainder, 0.5, most_sites, 0.25).sum(axis=-1)
    return ((remainders - 1) * (remainders - 2)).sum(axis=-1) / 2

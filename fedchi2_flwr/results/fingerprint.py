"""Telling from two results alone whether they are the same test on the same records.

A ledger must not count a test twice, or an analyst could earn wealth by repeating a discovery. Nor
may it hand an old rejection to new records. So a fingerprint has two halves:

- The question: the test, its columns, strata and subgroup, in any order and spelling. A derived
  variable stands for its real columns, so a test does not become new by taking another name.
- The records: their number, the sorted marginal totals, and a range that holds the statistic.

Say that smoking × cough gave χ² = 26.7 on 652 records. A sketch of cough × smoking with the same
totals, whose range holds 26.7, repeats it. A run on 653 records is a new test. Under differential
privacy all the numbers are noisy, and there is no telling.

Ledgers store fingerprints, so whatever goes into a digest must stay as it is.
"""

import hashlib
import json
import math
from collections.abc import Iterable
from typing import Self

import msgspec

from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.kinds import BatchResult, Chi2Result
from fedchi2_flwr.study.labels import canonical

# The share by which rounding can move a statistic, without strata and with them.
_ROUNDING = 1e-9
_STRATIFIED_ROUNDING = 2.5e-3
# A sketch's interval misses now and then. One that is this much wider does not.
_WIDER = 4


class Fingerprint(msgspec.Struct, frozen=True, omit_defaults=True):
    """What no method, seed or order of the columns changes. What a result hides is None.

    Attributes
    ----------
    question, totals
        Digests of what was asked, and of the marginal totals.
    is_named
        Whether the question names columns. All arrays ask the same question.
    statistic, is_exact
        A range that holds the uncorrected statistic, and whether it is only as wide as rounding
        here and by the keepers.
    """

    question: str
    is_named: bool
    is_exact: bool = False
    n: int | None = None
    totals: str | None = None
    statistic: tuple[float, float] | None = None

    @classmethod
    def of(cls, test: Finding, result: Chi2Result | BatchResult) -> Self:
        """Take the fingerprint of one of a result's tests."""
        if test.is_named_after_columns or not test.name:
            term = ""
            columns = test.columns
        else:
            term = test.name
            columns = _text_and_label_columns(result)
        question = _digest(
            result.words.test,
            canonical(term),
            _real_columns(columns, result),
            _real_columns(result.stratified_by, result),
            sorted(set(map(_condition, result.where))),
        )
        is_named = bool(columns)
        if result.epsilon or math.isnan(test.statistic):
            return cls(question, is_named)
        sides = [marginal.totals for marginal in test.marginals]
        if test.merged_rows or any(None in side for side in sides):
            return cls(question, is_named, n=test.n)
        totals = sorted(sorted(filter(None, side)) for side in sides)
        statistic = _statistic_range(test, result)
        return cls(
            question,
            is_named,
            is_exact=statistic is not None and not test.interval,
            n=test.n,
            totals=_digest(totals) if len(totals) == 2 else None,
            statistic=statistic,
        )

    def repeats(self, earlier: "Fingerprint") -> bool | None:
        """Compare two tests of one question. Return None where there is no telling."""
        if self._contradicts(earlier):
            return False
        totals_agree = self.totals is not None and earlier.totals is not None
        statistics_agree = self.statistic is not None and earlier.statistic is not None
        if self.is_named:
            # An earlier rejection must never pass to other records.
            return True if totals_agree or statistics_agree else None
        if self.is_exact and earlier.is_exact:
            return True
        # Arrays that show no totals have nothing to be known by.
        return None if totals_agree else False

    def _contradicts(self, other: "Fingerprint") -> bool:
        """Say whether anything that both tests show is different."""
        if _both_known_and_unequal(self.n, other.n):
            return True
        if _both_known_and_unequal(self.totals, other.totals):
            return True
        if self.statistic is None or other.statistic is None:
            return False
        low, high = self.statistic
        other_low, other_high = other.statistic
        return high < other_low or other_high < low


def _both_known_and_unequal(first: object, second: object) -> bool:
    return first is not None and second is not None and first != second


def _statistic_range(test: Finding, result: Chi2Result | BatchResult) -> tuple[float, float] | None:
    value = test.statistic
    if test.interval:
        low, high = test.interval
        return value - _WIDER * (value - low), value + _WIDER * (high - value)
    if result.method == "sketch":
        return None
    if test.correction:
        if test.cramers_v is None or result.stratified_by:
            return None
        # Cramér's V comes from the uncorrected statistic, which in a 2×2 table is n V².
        value = test.n * test.cramers_v**2
    rounding = _STRATIFIED_ROUNDING if result.stratified_by else _ROUNDING
    slack = (result.resolution or 0) + rounding * (value + 1)
    return value - slack, value + slack


def _text_and_label_columns(result: Chi2Result | BatchResult) -> list[str]:
    """Return the columns behind a test of a term, which only the study's settings name."""
    study = result.study or {}
    columns = []
    for analysis in study.get("analyses", [study]):
        if analysis.get("text"):
            columns += [analysis["text"], analysis["y"]]
    return columns


def _real_columns(names: Iterable[str], result: Chi2Result | BatchResult) -> list[str]:
    """Name each variable by the columns that it comes from, in an order that is always the same."""
    sources = {
        canonical(definition.name): " + ".join(sorted(map(canonical, definition.columns)))
        for definition in result.definitions
    }
    return sorted(sources.get(name, name) for name in map(canonical, names))


def _condition(text: str) -> str:
    """Write a subgroup's condition in one form: "a == 1" is "a in 1", and values are a set."""
    name, _, values = canonical(text).replace(" == ", " in ", 1).partition(" in ")
    return json.dumps([name, sorted(values.split(", "))])


def _digest(*facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]

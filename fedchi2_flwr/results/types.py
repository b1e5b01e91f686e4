"""The public results: frozen values that print well and convert to and from JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.results import text
from fedchi2_flwr.results.fields import RESULT_FORMAT, ManyTests, OneTest, Result
from fedchi2_flwr.results.finding import Finding, Wording


@dataclass(frozen=True, kw_only=True, repr=False)
class Chi2Result(OneTest):
    """The result of one test.

    Attributes
    ----------
    statistic
        The χ² statistic on the clients that finished. An estimate if `interval` is set.
    pvalue, pvalue_method
        The p-value to report, and whether it is "asymptotic", "monte-carlo" or, under
        differential privacy, "bootstrap". If `min_cell` leaves nothing to test, it is "withheld",
        and the statistic and the p-value are NaN.
    reliable
        False if the p-value is asymptotic on a sparse table, or is that of method "paper".
    dof, n
        The table's degrees of freedom and number of records.
    correction
        Whether Yates' correction was applied.
    cramers_v
        Cramér's V, from the uncorrected statistic.
    tested, reference_dof
        The value that the p-value refers to, and the degrees of freedom of its asymptotic null.
        They differ from `statistic` and `dof` for a sketch.
    resolution
        For a sealed statistic, the most that the keepers' noise can have moved it.
    odds_ratio
        Mantel and Haenszel's common odds ratio, for a stratified 2×2 test where it is finite.
    z
        For a test with a direction, the root of the statistic with its sign.
    online
        SAFFRON's decision, if the result went into a ledger.
    """

    @property
    def parts(self) -> tuple[Self]:
        """The result of each analysis: here, this one alone."""
        return (self,)

    def __str__(self) -> str:
        return text.of_test(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class BatchResult(ManyTests):
    """The result of many tests at once.

    Attributes
    ----------
    tests
        One `Finding` per table, in the order in which they were asked for.
    adjust, alpha
        The rule by which tests were `rejected`, and the error rate that it keeps.
    selected
        For feature selection, the positions in `tests` of the best k, best first.
    """

    @property
    def parts(self) -> tuple[Self]:
        """The result of each analysis: here, this one alone."""
        return (self,)

    def __str__(self) -> str:
        return text.of_batch(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class StudyResult(Result):
    """The result of a study with several analyses, which shared their secure sums.

    Attributes
    ----------
    results
        A `Chi2Result` or `BatchResult` for each analysis, in the study's order. No p-value is
        adjusted for the other analyses.
    """

    kind: ClassVar[str] = "study"

    results: tuple[Chi2Result | BatchResult, ...]

    @property
    def findings(self) -> tuple[Finding, ...]:
        return tuple(finding for result in self.results for finding in result.findings)

    @property
    def parts(self) -> tuple[Chi2Result | BatchResult, ...]:
        return self.results

    @classmethod
    def of(cls, results: Sequence[Chi2Result | BatchResult]) -> "StudyResult":
        """Gather results of one run. Its warnings and its disclosure are those of all of them."""
        shared = {name: getattr(results[0], name) for name in Result.__dataclass_fields__}
        del shared["kind"]
        lines = (line for result in results for line in result.disclosure.splitlines())
        own: dict[str, Any] = {
            "analysis": "study",
            "method": ", ".join(dict.fromkeys(result.method for result in results)),
            "warnings": tuple(dict.fromkeys(w for result in results for w in result.warnings)),
            "notices": tuple(dict.fromkeys(n for result in results for n in result.notices)),
            "notes": tuple(dict.fromkeys(n for result in results for n in result.notes)),
            "excluded": results[0].excluded if len({r.excluded for r in results}) == 1 else None,
            "disclosure": "\n".join(dict.fromkeys(lines)),
            "wording": Wording(f"A study of {len(results)} analyses"),
        }
        return cls(results=tuple(results), **shared | own)

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"results": [result.to_dict() for result in self.results]}

    def __str__(self) -> str:
        return text.of_study(self, self.results)


AnyResult = Chi2Result | BatchResult | StudyResult


def result_from_json(text: str | bytes) -> AnyResult:
    """Read back what `to_json`, `--json` or `--output` wrote, in this or an earlier version.

    Parameters
    ----------
    text : str or bytes
        One JSON object.

    Returns
    -------
    Chi2Result, BatchResult or StudyResult
        The result that was written.

    Raises
    ------
    InputError
        If the text is not a result, or is in a format that this version does not know.

    Examples
    --------
    >>> from fedchi2_flwr import chi2_contingency
    >>> result = chi2_contingency([[[8, 3], [4, 7]]] * 3)
    >>> result_from_json(result.to_json()) == result
    True
    """
    try:
        fields = json.loads(text)
        if fields["format"] != RESULT_FORMAT:
            raise InputError(
                f"this version reads result format {RESULT_FORMAT}, not {fields['format']!r}"
            )
        if fields["kind"] == StudyResult.kind:
            return StudyResult.of([_single(part) for part in fields["results"]])
        return _single(fields)
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"not a fedchi2 result: {error}") from None


def _single(fields: dict[str, Any]) -> Chi2Result | BatchResult:
    for row in (fields, *fields.get("tests", ())):
        # JSON has no NaN, so a withheld number is stored as null.
        if row.get("pvalue_method") == "withheld":
            row |= dict.fromkeys(row.keys() & {"statistic", "pvalue", "tested"}, math.nan)
    if fields["kind"] == BatchResult.kind:
        return msgspec.convert(fields, BatchResult)
    return msgspec.convert(fields, Chi2Result)

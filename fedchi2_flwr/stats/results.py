"""Results: frozen values that print well and convert to and from JSON."""

import json
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec
import numpy as np

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.stats import summary
from fedchi2_flwr.stats.fdr import SaffronStep
from fedchi2_flwr.stats.tables import Reals

RESULT_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Simulation:
    """How a simulated p-value came about. No p-value from it can be below `floor`."""

    draws: int
    standard_error: float
    floor: float
    percentiles: tuple[float, ...] = field(repr=False)  # the 1st to 99th of the null


@dataclass(frozen=True, kw_only=True)
class Marginal:
    """The pooled count of each level of one variable."""

    name: str
    levels: tuple[str, ...]
    totals: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Divergence:
    statistic: float
    pvalue_asymptotic: float


@dataclass(frozen=True, kw_only=True)
class TableDetails:
    """What method "table" adds. Residuals are standardised; "log-likelihood" is the G-test."""

    counts: tuple[tuple[int, ...], ...]
    residuals: tuple[tuple[float, ...], ...]
    divergences: dict[str, Divergence | None]
    fisher_pvalue: float | None
    fisher_simulated: bool


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What every result says about its run.

    Attributes
    ----------
    warnings
        Reasons to be careful with the answer, or about what the run revealed.
    disclosure
        What the server, the keepers and the other clients learned, in plain words.
    bytes_up, bytes_down
        Payload from and to all clients together, without Flower's framing.
    """

    kind: ClassVar[str]

    analysis: str
    method: str
    warnings: tuple[str, ...] = ()
    disclosure: str = ""
    epsilon: float | None = None
    delta: float | None = None
    clients_started: int = 0
    clients_finished: int = 0
    bytes_up: int = 0
    bytes_down: int = 0
    exchanges: int = 0

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types, with the format's version."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        return {"format": RESULT_FORMAT, "kind": self.kind, **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class Chi2Result(Result):
    """The result of one test.

    Attributes
    ----------
    statistic
        The χ² statistic on the clients that finished. An estimate if `interval` is set.
    pvalue, pvalue_method
        The p-value to report, and whether it is "asymptotic", "monte-carlo" or, under
        differential privacy, "bootstrap".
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
    online
        SAFFRON's decision, if the result went into a ledger.
    """

    kind: ClassVar[str] = "test"

    statistic: float
    pvalue: float
    dof: int
    n: int
    interval: tuple[float, float] | None = None
    confidence: float | None = None
    cramers_v: float | None = None
    correction: bool = False
    reliable: bool = True
    pvalue_method: str
    pvalue_asymptotic: float | None
    tested: float
    reference_dof: int
    simulation: Simulation | None = None
    encoding_size: int | None = None
    resolution: float | None = None
    marginals: tuple[Marginal, ...] = ()
    table: TableDetails | None = None
    odds_ratio: float | None = None
    online: SaffronStep | None = None

    def __str__(self) -> str:
        return summary.of_test(self)


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One test of a batch. It is not `reliable` if its p-value is asymptotic on a sparse table."""

    name: str
    statistic: float
    pvalue: float
    dof: int
    n: int
    cramers_v: float | None = None
    correction: bool = False
    pvalue_method: str = "untested"
    pvalue_asymptotic: float | None = None
    pvalue_adjusted: float | None
    rejected: bool = False
    reliable: bool = True


@dataclass(frozen=True, kw_only=True, repr=False)
class BatchResult(Result):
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

    kind: ClassVar[str] = "batch"

    tests: tuple[Finding, ...]
    adjust: str
    alpha: float
    selected: tuple[int, ...] = ()
    encoding_size: int | None = None
    resolution: float | None = None

    @property
    def statistics(self) -> Reals:
        return np.array([test.statistic for test in self.tests])

    @property
    def pvalues(self) -> Reals:
        return np.array([test.pvalue for test in self.tests])

    def __str__(self) -> str:
        return summary.of_batch(self)


def result_from_json(text: str | bytes) -> Chi2Result | BatchResult:
    """Read back what `to_json`, `--json` or `--output` wrote."""
    try:
        fields = json.loads(text)
        if fields["format"] != RESULT_FORMAT:
            raise InputError(
                f"this version reads result format {RESULT_FORMAT}, not {fields['format']!r}"
            )
        if fields["kind"] == BatchResult.kind:
            return msgspec.convert(fields, BatchResult)
        return msgspec.convert(fields, Chi2Result)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"not a fedchi2 result: {error}") from None

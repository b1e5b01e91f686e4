"""The fields of a result. `text` puts them into words, and `types` joins the two."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import msgspec
import numpy as np

from fedchi2_flwr.notices import Notice, brief, is_exposure, worded
from fedchi2_flwr.results import legacy
from fedchi2_flwr.results.finding import Finding, Marginal, Wording
from fedchi2_flwr.stats.cellwise import Stratum, TableDetails
from fedchi2_flwr.stats.effects import Effect, Homogeneity
from fedchi2_flwr.stats.fdr import SaffronStep
from fedchi2_flwr.stats.montecarlo import Simulation
from fedchi2_flwr.stats.tables import Reals

RESULT_FORMAT = 1
# A batch can have 100,000 rows, so each leaves these out unless it has them.
OPTIONAL_IN_ROWS = (
    "interval",
    "z",
    "odds_ratio",
    "merged_rows",
    "notices",
    "marginals",
    "table",
    "strata",
    "effects",
    "homogeneity",
    "at_floor",
)
# How a report names a level that only one record has.
LONE_LEVEL = "(a level with one record)"


@dataclass(frozen=True, kw_only=True, repr=False)
class Result:
    """What every result says about its run.

    Attributes
    ----------
    warnings
        Reasons to be careful with the answer, or about what the run revealed.
    notes
        Facts about the run that call for no action.
    notices
        The warnings and notes for programs, each with a `code` and its `values`.
    excluded
        The pooled records that were left out, as missing or undeclared. None if ε or a site's
        policy forbids the number, or if the tests of a batch differ in it; each has its own.
    disclosure
        What the server, the keepers and the other clients learned, in plain words.
    summary
        What the server learned, in one line.
    where, stratified_by
        The conditions of the subgroup, and the columns that make the strata, with "site" last.
    date, version, study
        The day of the run in UTC, the package's version, and every setting, as in a study file.
    bytes_up, bytes_down
        Payload from and to all clients together, without Flower's framing.
    sites
        The names of the sites, if they have any.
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
    notices: tuple[Notice, ...] = ()
    wording: Wording | None = None
    min_cell: int | None = None
    sites: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    excluded: int | None = None
    summary: str = ""
    where: tuple[str, ...] = ()
    stratified_by: tuple[str, ...] = ()
    date: str | None = None
    version: str | None = None
    study: dict[str, Any] | None = field(default=None, hash=False)

    @property
    def parts(self) -> Sequence["Result"]:
        """The result of each analysis."""
        return (self,)

    @property
    def findings(self) -> tuple[Finding, ...]:
        """One row for each test in the result."""
        raise NotImplementedError

    @property
    def words(self) -> Wording:
        return self.wording or legacy.wording_for(self.analysis)

    def with_notices(self, after: Sequence[Notice] = (), before: Sequence[Notice] = ()) -> Self:
        """Return a copy with further warnings. Those about exposure join the disclosure too."""
        said = set(map(worded, self.notices))
        before, after = (
            [n for n in dict.fromkeys(own) if worded(n) not in said] for own in (before, after)
        )
        exposures = [worded(notice) for notice in (*before, *after) if is_exposure(notice)]
        briefs = dict.fromkeys(b for n in (*before, *after) if (b := brief(n)) not in self.summary)
        return replace(
            self,
            summary=" ".join([self.summary, *briefs]) if self.summary else "",
            notices=(*before, *self.notices, *after),
            warnings=(*_worded(before, False), *self.warnings, *_worded(after, False)),
            notes=(*_worded(before, True), *self.notes, *_worded(after, True)),
            disclosure="\n".join(filter(None, [self.disclosure, *exposures])),
        )

    def without_notices(self, notices: Iterable[Notice]) -> Self:
        texts = set(map(worded, notices))
        return replace(
            self,
            notices=tuple(notice for notice in self.notices if worded(notice) not in texts),
            warnings=tuple(text for text in self.warnings if text not in texts),
            notes=tuple(text for text in self.notes if text not in texts),
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON types, with the format's version."""
        fields = msgspec.json.decode(msgspec.json.encode(self))
        for row in fields.get("tests", ()):
            for key in OPTIONAL_IN_ROWS:
                if row.get(key) is False or row.get(key) in (None, []):
                    row.pop(key, None)
        return {"format": RESULT_FORMAT, "kind": self.kind, **fields}

    def to_json(self) -> str:
        return json.dumps(self.to_dict())

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True, kw_only=True, repr=False)
class OneTest(Result):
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
    z: float | None = None
    strata: tuple[Stratum, ...] = ()
    effects: tuple[Effect, ...] = ()
    homogeneity: Homogeneity | None = None
    alpha: float = 0.05

    @property
    def findings(self) -> tuple[Finding]:
        shared = Finding.__dataclass_fields__.keys() & self.__dataclass_fields__.keys()
        finding = Finding(
            name=" × ".join(marginal.name for marginal in self.marginals if marginal.name),
            pvalue_adjusted=None,
            rejected=bool(self.online and self.online.rejected),
            **{name: getattr(self, name) for name in shared},
        )
        return (finding,)


@dataclass(frozen=True, kw_only=True, repr=False)
class ManyTests(Result):
    kind: ClassVar[str] = "batch"

    tests: tuple[Finding, ...]
    adjust: str
    alpha: float
    selected: tuple[int, ...] = ()
    encoding_size: int | None = None
    resolution: float | None = None

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.tests

    @property
    def statistics(self) -> Reals:
        return np.array([test.statistic for test in self.tests])

    @property
    def pvalues(self) -> Reals:
        return np.array([test.pvalue for test in self.tests])


def _worded(notices: Sequence[Notice], informing: bool) -> list[str]:
    return [worded(notice) for notice in notices if notice.is_note == informing]

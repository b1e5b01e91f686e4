"""Is there an association within the sites? The generalised Cochran-Mantel-Haenszel test."""

from typing import Annotated, ClassVar, cast

import numpy as np
import scipy

from fedchi2_flwr.analyses.common.base import Analysis
from fedchi2_flwr.analyses.common.cautions import checked_marginals
from fedchi2_flwr.analyses.common.draft import Draft
from fedchi2_flwr.analyses.common.options import Correction, PValue, Shape, X, Y
from fedchi2_flwr.analyses.common.run import Run
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.base import Release
from fedchi2_flwr.releases.packing import layer_marginals
from fedchi2_flwr.releases.strata import Parts, Strata
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.types import Chi2Result
from fedchi2_flwr.stats import tables
from fedchi2_flwr.study.settings import Section, Setting

_LOW_RANK = Template(
    "few-shared-levels",
    "The sites share too few levels to test all {dof} contrasts, so {rank} were tested.",
)
_SPARSE = Template(
    "sparse-strata",
    "The asymptotic p-value is unreliable here: some levels are rare, or vary little within the "
    "sites. It cannot be simulated without each site's marginals.",
)
_UNSEALED = Template(
    "unsealed-strata",
    "The stratified sums are not sealed. With the marginals they come close to the pooled table, "
    "and with few sites they can narrow down each site's own marginals or counts.",
    exposure=True,
)


class Stratified(Analysis, frozen=True):
    """Test whether two columns are related within the sites."""

    name: ClassVar[str] = "stratified"
    family: ClassVar[str] = "test"
    switch: ClassVar[str] = "stratify_by_site"
    wording: ClassVar[Wording] = Wording(
        "Cochran–Mantel–Haenszel test, stratified by site",
        "{subject} are related within the sites",
        "the two variables",
    )

    stratify_by_site: Annotated[
        bool,
        Setting(
            Section.METHOD, "Test within the sites (Cochran–Mantel–Haenszel).", stray="refused"
        ),
    ] = False
    x: X = None
    y: Y = None
    shape: Shape = None
    correction: Correction = True
    pvalue: PValue = "auto"

    def __post_init__(self) -> None:
        if self.pvalue == "monte-carlo":
            raise InputError("the stratified test has only the asymptotic p-value")

    def release(self, draft: Draft) -> Release:
        return Strata(tables=(draft.pair(self.x, self.y, self.shape),))

    def conclude(self, run: Run) -> Chi2Result:
        parts = cast(Strata, run.opened.release).parts(run.opened)
        ((rows, columns),) = layer_marginals(run.opened.scope.blocks, parts.marginals)
        marginals = checked_marginals(rows, columns, run)
        dof = tables.degrees_of_freedom(rows, columns)
        statistic, rank = _quadratic_form(parts)
        variance = _smallest_variance(parts, len(rows), len(columns))
        if corrected := dof == 1 and self.correction:
            statistic = max(np.sqrt(statistic * variance) - 0.5, 0) ** 2 / variance
        if rank < dof:
            run.warn(_LOW_RANK(dof=dof, rank=rank))
        expected = tables.expected_counts(rows[rows > 0], columns[columns > 0])
        if sparse := variance < 1 or not tables.meets_cochran(expected):
            run.warn(_SPARSE())
        run.warn(_UNSEALED())
        pvalue = float(scipy.special.chdtrc(rank, statistic))
        has_odds = len(parts.odds) and parts.odds[1] > 0
        return Chi2Result(
            analysis=self.name,
            method=run.opened.release.method,
            statistic=float(statistic),
            pvalue=pvalue,
            dof=dof,
            n=int(rows.sum()),
            correction=corrected,
            reliable=not sparse,
            pvalue_method="asymptotic",
            pvalue_asymptotic=pvalue,
            tested=float(statistic),
            reference_dof=rank,
            marginals=marginals,
            odds_ratio=float(parts.odds[0] / parts.odds[1]) if has_odds else None,
        )


def _quadratic_form(parts: Parts) -> tuple[float, int]:
    """Return dᵀV⁺d and the rank of V."""
    variances = np.diag(parts.covariance)
    varying = variances > 0
    if not varying.any():
        raise InputError("no site has two levels of both variables, so there is nothing to compare")
    scale = np.sqrt(variances[varying])
    values, vectors = np.linalg.eigh(
        parts.covariance[np.ix_(varying, varying)] / np.outer(scale, scale)
    )
    # Rounding moves an eigenvalue by at most this much, so anything smaller is a true zero.
    kept = values > parts.rounding * (1 / scale**2).sum() + 1e-12 * len(scale)
    if not kept.any():
        raise InputError("the sites' tables vary too little for the stratified test")
    scores = vectors[:, kept].T @ (parts.deviations[varying] / scale)
    return float((scores**2 / values[kept]).sum()), int(kept.sum())


def _smallest_variance(parts: Parts, rows: int, columns: int) -> float:
    """Return the least variance of any cell or contrast that varies, the implied cells included."""
    implied = np.kron(
        *(np.vstack([np.eye(side - 1), -np.ones(side - 1)]) for side in (rows, columns))
    )
    covariance = implied @ parts.covariance @ implied.T
    variances = np.append(np.diag(covariance), np.linalg.eigvalsh(covariance))
    rounding = parts.rounding * len(covariance) ** 2 + 1e-12 * variances.max()
    return float(variances[variances > rounding].min(initial=variances.max()))

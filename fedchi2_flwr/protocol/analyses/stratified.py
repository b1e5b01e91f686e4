"""Is there an association within the sites? The generalised Cochran-Mantel-Haenszel test."""

import numpy as np
from scipy import special

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.independence import checked_marginals
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.rounds.base import each_table, split_marginals
from fedchi2_flwr.protocol.rounds.strata import Parts, Strata
from fedchi2_flwr.stats import tables
from fedchi2_flwr.stats.results import Chi2Result


def test(question: Question, run: Run) -> Steps[Chi2Result]:
    request = Strata(question=question, clients=run.quorum.started)
    parts = request.parts((yield from run.ask(request)))
    ((rows, columns),) = each_table(split_marginals(question, parts.marginals))
    marginals = checked_marginals(question, rows, columns, run)
    dof = tables.degrees_of_freedom(rows, columns)
    statistic, rank = _quadratic_form(parts)
    variance = _smallest_variance(parts, len(rows), len(columns))
    if corrected := dof == 1 and run.study.correction:
        statistic = max(np.sqrt(statistic * variance) - 0.5, 0) ** 2 / variance
    if rank < dof:
        run.warn(
            f"The sites share too few levels to test all {dof} contrasts, so {rank} were tested."
        )
    if sparse := variance < 1 or not tables.meets_cochran(
        tables.expected_counts(rows[rows > 0], columns[columns > 0])
    ):
        run.warn(
            "The asymptotic p-value is unreliable here: some levels are rare, or vary little "
            "within the sites. It cannot be simulated without each site's marginals."
        )
    run.warn_of_exposure(
        "The stratified sums are not sealed. With the marginals they come close to the pooled "
        "table, and with few sites they can narrow down each site's own marginals or counts."
    )
    pvalue = float(special.chdtrc(rank, statistic))
    has_odds = len(parts.odds) and parts.odds[1] > 0
    return Chi2Result(
        method="stratified",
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
        **run.notes(),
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

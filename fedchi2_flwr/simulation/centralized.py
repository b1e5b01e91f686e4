"""SciPy's answer on the pooled demo data, to set beside the federated one."""

from typing import Any

import numpy as np
import scipy

from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.results.fleet_report import FleetReport
from fedchi2_flwr.simulation import virtual_sites
from fedchi2_flwr.stats.tables import Counts, without_empty_levels
from fedchi2_flwr.study.origin import Origin

# For each set of clients, by its name: the statistic, pvalue, dof and n.
Answers = dict[str, dict[str, Any]]


def centralized(
    study: Study, origin: Origin, clients: int, fleet: FleetReport | None = None
) -> Answers:
    """Return the answers for all clients and for the finishers, if SciPy has the same test."""
    analysis, *others = study.analyses
    correction = analysis.scipy_correction
    if others or correction is None:
        return {}
    plan = study.planned().plan
    tables = []
    for client in range(clients):
        source = virtual_sites.source(origin, client, clients)
        tables.append(source.tables(plan.question, plan.releases[0].tables)[0])
    answers = {"all clients": _scipy_answer(tables, correction)}
    leaving = virtual_sites.leaving(origin, clients)
    if fleet:
        answers["finishers"] = _scipy_answer([tables[each] for each in fleet.finishers], correction)
    # A client that vanishes while unmasking is still in the last sum of a one-round method.
    elif leaving and virtual_sites.UNMASKING not in leaving.values():
        finished = [table for client, table in enumerate(tables) if client not in leaving]
        answers["finishers"] = _scipy_answer(finished, correction)
    return answers


def described(answers: Answers) -> str:
    """Return the answers as lines for the terminal."""
    lines = ["Centralized answer (SciPy on the pooled records)"]
    for name, answer in answers.items():
        lines.append(
            f"  {name:<15}statistic {answer['statistic']:.4f}, "
            f"asymptotic p {answer['pvalue']:.4g}, dof {answer['dof']}, {answer['n']:,} records"
        )
    return "\n".join(lines)


def _scipy_answer(tables: list[Counts], correction: bool) -> dict[str, Any]:
    pooled = without_empty_levels(np.sum(tables, axis=0))
    test = scipy.stats.chi2_contingency(pooled, correction=correction)
    return {
        "statistic": float(test.statistic),
        "pvalue": float(test.pvalue),
        "dof": int(test.dof),
        "n": int(pooled.sum()),
    }

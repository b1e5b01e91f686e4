"""What the server does with a simulation's data before the run: declare levels, catch errors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from msgspec import structs
from scipy import stats

from fedchi2_flwr.data import demo
from fedchi2_flwr.data.counting import releasable_labels, wanted_by
from fedchi2_flwr.data.ledger import Saffron, entered
from fedchi2_flwr.data.records import Wanted
from fedchi2_flwr.data.survey import check_sites, with_default_columns
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower import virtual
from fedchi2_flwr.flower.in_process import check_participation
from fedchi2_flwr.flower.job import Job
from fedchi2_flwr.flower.strategy import split_settings
from fedchi2_flwr.protocol.analyses.subject import subject_of, with_levels
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats.results import Result
from fedchi2_flwr.stats.tables import without_empty_levels

_DEMO_COLUMNS = {"x": "occupation", "y": "native-country"}


def prepared(job: Job) -> Job:
    """Return the job with its study file read in, and with the levels of pooled data declared."""
    origin, settings, notes = job.origin, dict(job.settings), list[str]()
    study, federation = split_settings(settings.pop("study", None), settings)
    if origin.data == "demo":
        study = _for_demo(study)
    if origin.data != "sites":
        files = range(1 if origin.data == "demo" else len(origin.data))
        everything = (virtual.whole(origin, place, Wanted()) for place in files)
        study, notes = with_default_columns(study, everything, origin.site_column)
    subject = subject_of(study)
    if origin.is_pooled and subject.undeclared:
        # Dealing records out at random makes no real sites, so their levels are no secret.
        question = subject.question()
        whole = virtual.pooled(origin, wanted_by(question))
        variables = [
            with_levels(variable, releasable_labels(whole, variable, question, study.max_levels))
            for variable in subject.undeclared
        ]
        study = structs.replace(study, variables=(*variables, *study.variables))
    if clients := virtual.natural_count(job.origin):
        federation = structs.replace(federation, clients=clients)
    settings = structs.asdict(study) | structs.asdict(federation)
    return structs.replace(job, settings=settings, notes=tuple(notes))


def _for_demo(study: Study) -> Study:
    """Fill in the demo's pair of columns, and its levels, which are public."""
    if study.analysis == "test" and not (study.x or study.y):
        study = structs.replace(study, **_DEMO_COLUMNS)
    variables = [study.variable(name) for name in demo.columns()]
    declared = (
        v if v.labels or v.aliases else structs.replace(v, levels=demo.levels(v.name))
        for v in variables
    )
    return structs.replace(study, variables=tuple(declared))


def ledger_of(job: Job) -> Saffron | None:
    """Open the job's ledger. Do so before the run too, since a result must not go unrecorded."""
    if job.ledger is None:
        return None
    study = split_settings(None, job.settings)[0]
    if study.method == "paper" or study.analysis == "select" or len(study.expected) > 1:
        raise InputError(
            "a ledger takes the p-values of a test, a single fit or a screening, "
            "and not those of method 'paper'"
        )
    return Saffron(study.alpha, ledger=job.ledger)


def finished(result: Result, job: Job, notes: Sequence[str]) -> Result:
    result = replace(result, warnings=(*job.notes, *notes, *result.warnings))
    stream = ledger_of(job)
    return entered(result, stream) if stream else result


def check_simulation(job: Job, clients: int) -> list[str]:
    """Read every virtual site's data here, where errors and notes may quote them."""
    study, federation = split_settings(None, job.settings)
    check_participation(clients, virtual.leaving(job.origin, clients), federation)
    wanted = wanted_by(subject_of(study).question())
    if job.origin.is_pooled:
        return check_sites([virtual.pooled(job.origin, wanted)], study)
    return check_sites(
        (virtual.records(job.origin, wanted, i, clients) for i in range(clients)), study
    )


def centralized(job: Job, clients: int) -> dict[str, dict[str, Any]]:
    """Return SciPy's answer on the pooled demo data, for all clients and for the finishers."""
    study = split_settings(None, job.settings)[0]
    question, leaving = subject_of(study).question(), virtual.leaving(job.origin, clients)
    tables = [virtual.source(job.origin, i, clients).tables(question)[0] for i in range(clients)]
    groups = {"all clients": tables}
    # A client that vanishes while unmasking is still in the last sum of a one-round method.
    if leaving and "Unmask" not in leaving.values():
        groups["finishers"] = [table for i, table in enumerate(tables) if i not in leaving]
    answers = {}
    for name, group in groups.items():
        table = without_empty_levels(np.sum(group, axis=0))
        test = stats.chi2_contingency(table, correction=study.correction)
        answers[name] = {
            "statistic": float(test.statistic),
            "pvalue": float(test.pvalue),
            "dof": int(test.dof),
            "n": int(table.sum()),
        }
    return answers


def describe_centralized(answers: dict[str, dict[str, Any]]) -> str:
    lines = [
        f"  {name:<15}statistic {a['statistic']:.4f}, asymptotic p {a['pvalue']:.4g}, "
        f"dof {a['dof']}, {a['n']:,} records"
        for name, a in answers.items()
    ]
    return "\n".join(["Centralized answer (SciPy on the pooled records)", *lines])

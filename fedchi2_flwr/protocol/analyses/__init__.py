"""The server's side of each analysis.

An analysis is a generator. It yields a request, is sent that round's total, and returns a result.
"""

from collections.abc import Callable

from fedchi2_flwr.protocol.analyses import (
    batch,
    fit,
    heterogeneity,
    independence,
    methods,
    stratified,
)
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.analyses.subject import settle, subject_of
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.stats.results import Result

_ANALYSES: dict[str, Callable[[Question, Run], Steps[Result]]] = {
    "test": independence.test,
    "screen": batch.test,
    "select": batch.test,
    "fit": fit.test,
    "heterogeneity": heterogeneity.test,
}


def most_rounds(study: Study) -> int:
    """Return how many secure sums the study can need, so that their keys are set up together."""
    subject = subject_of(study)
    discovery = bool(subject.undeclared)
    if study.analysis == "fit" or study.stratify_by_site:
        return discovery + 1
    if study.analysis == "heterogeneity":
        return discovery + 2
    method = study.method if discovery else methods.choose_method(study, subject.question())
    return discovery + (1 if method in ("exact", "table") or study.marginals else 2)


def analyse(study: Study, quorum: Quorum) -> Steps[Result]:
    run = Run(study, quorum)
    question = yield from settle(subject_of(study), run)
    test = stratified.test if study.stratify_by_site else _ANALYSES[study.analysis]
    return (yield from test(question, run))

"""The server's side of each analysis.

An analysis is a generator. It yields a request, is sent that round's total, and returns a result.
"""

from fedchi2_flwr.protocol.analyses import independence, methods
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.analyses.subject import settle, subject_of
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.stats.results import Chi2Result


def most_rounds(study: Study) -> int:
    """Return how many secure sums the study can need, so that their keys are set up together."""
    subject = subject_of(study)
    if subject.undeclared:
        return 2 if study.method in ("exact", "table") else 3
    method = methods.choose_method(study, subject.question())
    return 2 if method in ("sketch", "paper") and study.marginals is None else 1


def analyse(study: Study, quorum: Quorum) -> Steps[Chi2Result]:
    run = Run(study, quorum)
    question = yield from settle(subject_of(study), run)
    return (yield from independence.test(question, run))

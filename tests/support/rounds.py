"""One release on its own, without a study around it."""

from fedchi2_flwr.engine.plain import plain_total
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.study.question import Question


def round_for(release, shape, quorum=Quorum(3, 3, 1), **request):  # noqa: B008
    return Round(
        Plan(question=Question(shape=shape, is_private=bool(release.budget)), releases=(release,)),
        quorum,
        Request(**request),
    )


def opened_by(current, sources):
    return current.split(plain_total(current, sources))[0]

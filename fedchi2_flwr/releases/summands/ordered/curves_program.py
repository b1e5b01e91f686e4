"""Survival curves as a summand."""

from dataclasses import dataclass

from fedchi2_flwr.notices import Notice
from fedchi2_flwr.releases.protections.calculated_sum import ProgramSummand
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp
from fedchi2_flwr.study.question import Question


@dataclass(frozen=True, kw_only=True)
class CurvesProgram(ProgramSummand):
    """One set of curves. It ends with the same `OpenedCurves` or `NoCurves` for each table."""

    follow_up: FollowUp
    resolution: float

    def tells_sites(self, question: Question) -> tuple[Notice, ...]:
        """Say what every site learns, since it needs that for its second sum."""
        raise NotImplementedError

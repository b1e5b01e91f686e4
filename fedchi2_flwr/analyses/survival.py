"""Times to an event: Kaplan–Meier curves, the log-rank test and, with columns, Cox's model.

The curves and the model are two releases, so either can be given without the other.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Annotated, ClassVar

from typing_extensions import override

from fedchi2_flwr.analyses import model_columns
from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.analyses.cox import cox_release, cox_result
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.kaplan_meier import concluded_curves
from fedchi2_flwr.notices import Template
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import (
    BySite,
    Columns,
    Confidence,
    Method,
    Numeric,
    Outcome,
    ReferenceLevel,
    ResolutionSetting,
    X,
    Y,
    refuse_numbers_as_levels,
)
from fedchi2_flwr.releases.catalog import SealedCurves
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.ordered.follow_up import FollowUp
from fedchi2_flwr.results.finding import Wording
from fedchi2_flwr.results.kinds import SurvivalResult
from fedchi2_flwr.study import study_wide
from fedchi2_flwr.study.labels import canonical, is_number
from fedchi2_flwr.study.question import Question, Table
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.study.variables import Variable

# The event is the last level, and words are sorted by the alphabet. That is right for "alive" and
# "dead", and wrong for "dead" and "living". These last levels raise no doubt.
_EVENT_WORDS = frozenset({"dead", "died", "death", "deceased", "event"})
_WORDS_FOR_YES = frozenset({"yes", "y", "true"})
# In a column with such a name, as in CDISC's CNSR, 1 usually stands for censoring.
_NAMED_FOR_CENSORING = re.compile(r"(?<![a-z])(?:censor|cnsr|alive|survived)")

_EVENT_IN_DOUBT = Template(
    "event-in-doubt",
    "The event is {column!r} = {event!r}, only because that is the last level. If it means that a "
    "record is censored, the result is wrong. Name the event with --outcome.",
)
_SEVERAL_CENSORED = Template(
    "several-levels-censored",
    "In {column!r}, {levels:list} all counted as censored. If some site codes the event as one of "
    "those, as with 0 and 1 beside 1 and 2, the result is wrong: recode it in that site's mapping. "
    "If one is a competing event, the curves overstate the risk. Declared levels end this warning.",
)
_GROUPS_NOT_IN_MODEL = Template(
    "groups-not-in-model",
    "Cox's model does not have {column!r}. For its hazard ratio, add it to `columns`.",
    informs=True,
)


class Survival(Analysis, frozen=True):
    """Give Kaplan–Meier curves and the log-rank test and, with columns, Cox's model."""

    name: ClassVar[str] = "survival"
    asked_as: ClassVar[str] = "survival"
    command: ClassVar[str] = "survival"
    takes_min_cell: ClassVar[bool] = True
    repeatable: ClassVar[tuple[str, ...]] = ("reference",)
    wording: ClassVar[Wording] = Wording("Survival")

    time: Annotated[
        str | None,
        Setting(Section.COUNTING, "The column of each record's time to its event or censoring."),
    ] = None
    y: Y = None
    x: X = None
    times: Annotated[
        tuple[float, ...],
        Setting(
            Section.METHOD,
            "The times at which survival curves are given. On the command line, separate them by "
            "commas.",
            default="round ones",
            option=list[str],
            keyword="ArrayLike",
        ),
    ] = ()
    stratify_by_site: BySite = False
    columns: Columns = ()
    numeric: Numeric = ()
    interaction: model_columns.Interaction = ()
    reference: ReferenceLevel = None
    outcome: Outcome = None
    confidence: Confidence = 0.95
    method: Method = "auto"
    resolution: ResolutionSetting = study_wide.DEFAULT_RESOLUTION

    @property
    @override
    def suits_a_ledger(self) -> bool:
        return False

    @override
    def releases(self, builder: PlanBuilder) -> tuple[Release, ...]:
        if not self.time or not self.y:
            raise InputError(
                "survival needs the column of times as `time`, and as y the column that says "
                "whether each ended in the event"
            )
        self._check_settings()
        follow_up = FollowUp(
            time=builder.numbers(self.time),
            status=builder.column(self.y),
            event=None if self.outcome is None else str(self.outcome),
            group=builder.groups(self.x),
            times=self._ordered_times(),
            # Without groups there is no test, and the model is within sites anyway.
            by_site=self.stratify_by_site and bool(self.x),
            counts_left_out=builder.common.counting.checks,
        )
        curves = SealedCurves(
            tables=follow_up.tables,
            follow_up=follow_up,
            min_cell=builder.min_cell,
            resolution=self.resolution,
        )
        if not self._model_columns() and not self.interaction:
            return (curves,)
        model = cox_release(
            builder,
            time=self.time,
            event=self.y,
            outcome=self.outcome,
            columns=self.columns,
            numeric=self.numeric,
            interaction=self.interaction,
            reference=self.reference,
        )
        return curves, model

    @override
    def check_levels(self, variables: Sequence[Variable]) -> None:
        remedies = {
            canonical(self.x or ""): "for groups, name another column as x",
            canonical(self.y or ""): "name as y the column that says whether there was an event",
        }
        for variable in variables:
            remedy = remedies.get(canonical(variable.name), "list it under `numeric`")
            refuse_numbers_as_levels(variable, remedy)

    @override
    def check_tables(self, question: Question, tables: tuple[Table, ...]) -> None:
        model_columns.check_references(self.reference, question)

    @override
    def conclude(self, run: FinishedRun) -> SurvivalResult:
        result = concluded_curves(self.name, run, self.confidence)
        self._warn_of_coding(result, run)
        if not run.further:
            return result
        if self.x and canonical(self.x) not in map(canonical, self._model_columns()):
            run.warn(_GROUPS_NOT_IN_MODEL(column=result.x))
        model = cox_result(run.further[0], self.confidence)
        # The runner gives its facts to the whole result. The model's own text needs these.
        protection = run.common.protection
        model = replace(
            model,
            min_cell=protection.min_cell if protection.checks_cells else None,
            clients_started=run.opened.scope.quorum.started,
            clients_finished=run.opened.clients,
        )
        return replace(result, model=model)

    def _model_columns(self) -> list[str]:
        return model_columns.column_names(self.columns, self.numeric, (self.time, self.y))

    def _check_settings(self) -> None:
        if self.method not in ("auto", "exact"):
            raise InputError(
                f"survival is estimated under seal, so its method is 'exact', not {self.method!r}"
            )
        names = [canonical(name) for name in (self.time, self.y, self.x) if name]
        if len(set(names)) < len(names):
            raise InputError("`time`, y and x must be different columns")

    def _ordered_times(self) -> tuple[float, ...]:
        for time in self.times:
            if time < 0 or not math.isfinite(time):
                raise InputError(f"`times` count from 0 and are finite, unlike {time:g}")
        # Adding 0 turns a negative zero into 0.
        ordered = sorted(time + 0.0 for time in self.times)
        for earlier, later in pairwise(ordered):
            if earlier == later:
                raise InputError(f"`times` has {later:g} twice; name each time once")
        return tuple(ordered)

    def _warn_of_coding(self, result: SurvivalResult, run: FinishedRun) -> None:
        """Warn if the event's levels were found in the data, and may have been misread."""
        status = run.common.counting.variable(result.y)
        if status.labels and status.name not in run.common.found_in_data:
            return
        if len(result.censored) > 1:
            run.warn(_SEVERAL_CENSORED(column=result.y, levels=result.censored))
        if self.outcome is None and _may_mean_censored(result.y, result.event):
            run.warn(_EVENT_IN_DOUBT(column=result.y, event=result.event))


def _may_mean_censored(column: str, level: str) -> bool:
    label = canonical(level)
    if label in _EVENT_WORDS:
        return False
    if _NAMED_FOR_CENSORING.search(canonical(column)):
        return True
    return not (is_number(label) or label in _WORDS_FOR_YES)

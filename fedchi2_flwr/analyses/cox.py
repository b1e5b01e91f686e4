"""Cox's model within sites, as a part of the analysis of survival."""

from collections.abc import Sequence

from fedchi2_flwr.analyses import model_columns
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.inference.model_conclusion import concluded_model
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import Outcome, ReferenceLevel
from fedchi2_flwr.releases.catalog import SealedModel
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.results.kinds import RegressionResult


def cox_release(
    builder: PlanBuilder,
    *,
    time: str,
    event: str,
    outcome: Outcome,
    columns: Sequence[str],
    numeric: Sequence[str],
    interaction: Sequence[str],
    reference: ReferenceLevel,
) -> Release:
    """Return the release of the model. The event is the level `outcome`, or else the last."""
    names = model_columns.column_names(columns, numeric, (time, event))
    if not names:
        raise InputError("Cox's model needs at least one of `columns`")
    parts = "as the time, as the event or among `columns`"
    model_columns.refuse_repeats((time, event, *names), parts)
    time_place = builder.numbers(time)
    event_place = builder.column(event)
    places = model_columns.add_columns(builder, names, numeric)
    model = Model(
        family="cox",
        outcome=event_place,
        event=None if outcome is None else str(outcome),
        time=time_place,
        terms=model_columns.terms_of(places, interaction),
        references=tuple(model_columns.references_of(builder, places, reference)),
        by_site=True,
        counts_left_out=builder.common.counting.checks,
    )
    return SealedModel(tables=model.tables, model=model, min_cell=builder.min_cell)


def cox_result(run: FinishedRun, confidence: float) -> RegressionResult:
    """Conclude from the run of that release. A model that was not fitted has a `reason`."""
    return concluded_model("survival", run, confidence)

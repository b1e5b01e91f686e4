"""A model's result from what its program opened: its estimates, or why it has none."""

from fedchi2_flwr.inference import model_cautions, obstructions, wald
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.releases.catalog import SealedModel
from fedchi2_flwr.releases.summands.model.estimates import FittedModel, UnfittedModel
from fedchi2_flwr.results.kinds import RegressionResult


def concluded_model(analysis: str, run: FinishedRun, confidence: float) -> RegressionResult:
    """Return the result of the run's model, and give the run its warnings."""
    release = run.opened.release
    if not isinstance(release, SealedModel):
        raise TypeError(f"release {release.name} holds no model")
    model = release.model
    result = wald.without_estimates(analysis, model, run, confidence)
    if run.holds(UnfittedModel):
        return obstructions.explained(result, run.value(UnfittedModel), model, run)
    fit = run.value(FittedModel)
    result = wald.with_estimates(result, fit, model, run.question)
    return model_cautions.with_cautions(result, fit, model, run)

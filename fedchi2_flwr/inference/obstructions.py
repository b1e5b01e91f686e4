"""Why a model could not be fitted, and what to do about it, in words for the analyst."""

from dataclasses import replace

from fedchi2_flwr import limits
from fedchi2_flwr.inference import wald
from fedchi2_flwr.inference.finished_run import FinishedRun
from fedchi2_flwr.notices import Template
from fedchi2_flwr.releases.summands.model.estimates import Obstruction, UnfittedModel
from fedchi2_flwr.releases.summands.model.specification import Model
from fedchi2_flwr.results.kinds import RegressionResult
from fedchi2_flwr.text import listing

_UNFITTED = Template("model-unfitted", "The model {model} was not fitted: {reason}.")

_MERGE = "Merge rare levels with aliases or wider edges, or leave the column out"
# In these, `outcome` is y with its event, `columns` are the terms at fault, and `k` is min_cell.
_REASONS = {
    Obstruction.SMALL_OUTCOME: (
        "under min_cell, fewer than {k} records are complete, or fewer than {k} {differ}. Use a "
        "wider subgroup or a commoner outcome, or leave out columns that are often missing"
    ),
    Obstruction.SMALL_COUNTS: (
        "under min_cell, the table of {columns} against {y!r} has a count from 1 to {largest}. "
        f"{_MERGE}{{nearly_constant}}"
    ),
    Obstruction.FEW_RECORDS: (
        "under min_cell, a coefficient of {columns} would rest on about {k} records or fewer. That "
        "happens if two columns differ in only a few records, if a number lies far out, or if the "
        "columns nearly tell the outcome. Leave out one of two such columns, merge rare levels, "
        "take a skewed number's logarithm by a formula, or give it a `range` with `outside = "
        '"missing"`'
    ),
    Obstruction.FEW_RESIDUALS: (
        "under min_cell, the standard errors would rest on about {k} records or fewer, whose "
        "{y!r} lies far from what the model expects. Give {y!r} a `range` with `outside = "
        '"missing"`, or model its logarithm by a formula'
    ),
    Obstruction.FEW_SITES: (
        "under min_cell, {columns} must vary at two or more sites that bear on the fit, in at "
        "least {k} records outside any one, or the estimate would be one site's own. Leave that "
        "out of the model, or leave out `stratify_by_site`"
    ),
    Obstruction.TOO_FEW_RECORDS: (
        "there are no more complete records{in_subgroup} than it has coefficients and intercepts. "
        "Use fewer columns, above all fewer that are often missing, or a wider subgroup"
    ),
    Obstruction.TOO_MANY_RECORDS: (
        f"it has over {limits.MAX_RECORDS_IN_A_MODEL:,} records, which is the limit. Fit it to "
        "subgroups, with `where`"
    ),
    Obstruction.CONSTANT_OUTCOME: (
        "{outcome} does not vary among the complete records{of_any_site}. {vary}"
    ),
    Obstruction.CONSTANT_COLUMN: (
        "there is no variation in {columns} among the complete records{of_any_site}, so no effect "
        "can be estimated. Leave that out of the model{or_pool}"
    ),
    Obstruction.EMPTY_REFERENCE: (
        "no record that bears on the fit has the reference level of {columns}. Choose another "
        "with --reference"
    ),
    Obstruction.COLLINEAR: (
        "some of its columns follow from the others{or_site} (collinearity), so their effects "
        "cannot be told apart. Leave out one of {columns}"
    ),
    Obstruction.SEPARATION: (
        "some values of {columns} always or never go with {event}{but_for_a_few} (separation), so "
        "an estimate would be infinite. Merge such a level with another, by aliases or wider "
        "edges, or leave the column out. One number that lies very far out can look the same"
    ),
    Obstruction.EXACT_FIT: (
        "its columns give {y!r} exactly, so there are no standard errors. Leave out a column that "
        "{y!r} was worked out from"
    ),
    Obstruction.NO_CONVERGENCE: (
        "its steps did not converge. Most often some columns nearly tell the outcome or nearly "
        "follow from each other, or a number lies far out. Use fewer columns, or give each number "
        'a `range` with `outside = "missing"`'
    ),
    Obstruction.RECORDS_CHANGED: (
        "some site's records changed between two of its steps. Run the study again while no "
        "site's file is being written"
    ),
    Obstruction.CLOSE_ANALYSIS: (
        "under min_cell, its estimates would give its table, and that beside another analysis of "
        "the study would show a count from 1 to {largest}. Most often a few records lack a value. "
        'Then give all analyses the same records, as with where = ["{first} is present"]. '
        "Otherwise adjust for a number, or leave out one of the two analyses"
    ),
}
# Cox's model is always within sites, and compares each event with those at risk.
_REASONS_OF_COX = {
    Obstruction.SMALL_OUTCOME: (
        "under min_cell, fewer than {k} complete records have {event}, or fewer than {k} are "
        "censored or outlive their site's first event. Use a wider subgroup or a commoner event, "
        "or leave out columns that are often missing"
    ),
    Obstruction.SMALL_COUNTS: (
        "under min_cell, a level of {columns} has from 1 to {largest} events, or so few records "
        f"that are censored or outlive their site's first event. {_MERGE}{{nearly_constant}}"
    ),
    Obstruction.FEW_RECORDS: (
        "under min_cell, a coefficient of {columns} would rest on about {k} records or events, or "
        "fewer. That happens if a level is rare among those at risk, if two columns differ in only "
        "a few records, if a number lies far out, or if the columns nearly tell the order of the "
        "events. Leave out one of two such columns, merge rare levels, take a skewed number's "
        'logarithm by a formula, or give it a `range` with `outside = "missing"`'
    ),
    Obstruction.FEW_SITES: (
        "under min_cell, {columns} must vary at two or more sites with events, in at least {k} "
        "records and beside {k} events outside any one, or the estimate would be one site's own. "
        "Leave that out of the model"
    ),
    Obstruction.CONSTANT_OUTCOME: (
        "no complete record has {event}. Name another event with --outcome, or use a wider subgroup"
    ),
    Obstruction.CONSTANT_COLUMN: (
        "there is no variation in {columns} within any site that has events, and the model "
        "compares only records of one site. Leave that out of the model"
    ),
    Obstruction.COLLINEAR: (
        "among the records at risk, some of its columns follow from the others and the site "
        "(collinearity), so their effects cannot be told apart. Leave out one of {columns}"
    ),
    Obstruction.SEPARATION: (
        "some values of {columns} never go with {event}, or at each site have it before all others "
        "or after them{but_for_a_few} (monotone likelihood), so a hazard ratio would be 0 or "
        "infinite. Merge such a level with another, by aliases or wider edges, or leave the column "
        "out. One number that lies very far out can look the same"
    ),
}
# For FEW_RECORDS, if no one column is at fault.
_FEW_FITTED_ALONE = (
    "under min_cell, {intercept_or}a combination of coefficients would rest on about {k} "
    "records or fewer. That happens if only a few records have some combination of levels, or lie "
    "far out in some combination of numbers. Use fewer columns, above all of closely related ones, "
    "merge rare levels, or take a skewed number's logarithm by a formula"
)


def explained(
    result: RegressionResult, unfitted: UnfittedModel, model: Model, run: FinishedRun
) -> RegressionResult:
    """Return the result with the reason why it has no estimates, and warn of that."""
    text = _REASONS[unfitted.obstruction]
    if model.family == "cox":
        text = _REASONS_OF_COX.get(unfitted.obstruction, text)
    if unfitted.obstruction is Obstruction.FEW_RECORDS and not unfitted.terms:
        text = _FEW_FITTED_ALONE
    reason = text.format(**_blanks(result, unfitted, model, run))
    run.warn(_UNFITTED(model=result.formula, reason=reason))
    obstruction = unfitted.obstruction.name.lower()
    return replace(result, obstruction=obstruction, reason=reason, reliable=False)


def _blanks(
    result: RegressionResult, unfitted: UnfittedModel, model: Model, run: FinishedRun
) -> dict[str, object]:
    """Return the words that fit a reason to this model."""
    question = run.question
    names = [wald.term_name(term, question) for term in unfitted.terms]
    has_numbers = any(
        question.variables[place].numeric for term in unfitted.terms for place in term
    )
    blanks: dict[str, object] = {
        "y": result.y,
        "first": result.columns[0],
        "k": run.largest_hidden_count + 1,
        "largest": run.largest_hidden_count,
        "columns": listing(names, most=None) or "the columns",
        "outcome": repr(result.y),
        "event": f"a count above 0 in {result.y!r}",
        "differ": f"differ from the others in {result.y!r}",
        "vary": "Choose another outcome, or a wider subgroup",
        "in_subgroup": " in the subgroup" if question.where else "",
        "intercept_or": "" if model.by_site else "the intercept or ",
        "but_for_a_few": "",
        "nearly_constant": "",
        "of_any_site": "",
        "or_site": "",
        "or_pool": "",
    }
    if result.event is not None:
        event = f"the event {result.y!r} = {result.event!r}"
        blanks["outcome"] = blanks["event"] = event
        blanks["differ"] = f"have {event}, or lack it"
        blanks["vary"] = "Name another event with --outcome, or use a wider subgroup"
    if has_numbers or result.event is None:
        blanks["nearly_constant"] = (
            ". That includes a number with two values, and a number that has one value in all but "
            "a few records of a level or an outcome"
        )
    if run.common.protection.checks_cells:
        blanks["but_for_a_few"] = ", except perhaps in a few records"
    if model.by_site:
        blanks["of_any_site"] = " of any one site"
        blanks["nearly_constant"] = (
            f"{blanks['nearly_constant']}. Within sites, a level counts only where it varies"
        )
        blanks["or_site"] = " and the site"
        blanks["or_pool"] = ", or leave out `stratify_by_site`"
        blanks["vary"] = f"{blanks['vary']}, or leave out `stratify_by_site`"
    return blanks

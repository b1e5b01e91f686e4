"""A model in words: what an operator approves, and what an analyst can do about a refusal."""

from collections.abc import Iterator

from msgspec import structs

from fedchi2_flwr.errors import Fault
from fedchi2_flwr.releases.release import ProgramAccount
from fedchi2_flwr.releases.summands.model import support
from fedchi2_flwr.releases.summands.model.specification import Model, Term
from fedchi2_flwr.screen_sentences import Sentence
from fedchi2_flwr.small_counts import Leak
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.text import joined

_EQUATIONS = Leak(
    "a model's estimates and steps",
    "A model's estimates, standard errors and steps are equations in the joint table of its "
    "columns and its outcome. With few categorical columns they can give that table's cells, small "
    "ones too, and a numeric outcome's mean and spread among the few people in such a cell.",
    (Sentence.EQUATIONS,),
)
_TWO_MODELS = Leak(
    "comparing two models",
    "Two models can be compared. If they differ in a few records, as through missing values, a "
    "subgroup or a formula, the difference can show those records.",
    (Sentence.SUBTRACTION,),
)
_EXTREME_VALUES = Leak(
    "a rough SD or a standard error",
    "A column's rough SD or a standard error can show that one person's value is extreme. If the "
    "others' values are nearly equal, an estimate can show that value.",
    (Sentence.MODEL_VALUES,),
)
_AIMED_FORMULAS = Leak(
    "a formula in a model",
    "A formula can be aimed at one person, or make equal values differ a little so that they pass "
    "the checks. Then the estimates, or just whether the model is refused, can show one person's "
    "values.",
    (Sentence.FORMULAS,),
)
_OWN_LEVELS = Leak(
    "a level that one site has",
    "In a model within sites, the coefficient of a level that occurs at only one site is that "
    "site's own. If one site has nearly all of the information, the estimates are nearly its "
    "own. With few sites, each can narrow down the others' from the estimates.",
    (Sentence.SITES_NARROWED,),
)
_ORDER_OF_TIMES = Leak(
    "Cox's model and its test of proportional hazards",
    "Cox's estimates and steps are equations in the order of each site's times. The test of "
    "proportional hazards is one in the times themselves, without their unit or origin. If that "
    "test is withheld, it can show that a few events came far later than the rest.",
    (Sentence.MODEL_VALUES,),
)

# What an analyst can do if a site's policy lacks one of the model's permissions.
ADVICE_BY_PERMISSION = {
    "count_excluded": (
        "to fit the model without counting the records left out, pass --no-checks, or set "
        "`checks = false`"
    ),
    "stratify_by_site": (
        "a model within sites needs a policy that lists method 'stratified', or an approval under "
        "one that sets `min-cell`"
    ),
    "subgroups": (
        "a model can show the joint table of its columns, so it needs an approval, or a policy "
        "that sets `subgroups` or lists method 'table' without `min-cell`"
    ),
}


def account(model: Model, min_cell: int, question: Question) -> ProgramAccount:
    """Describe a model by the names of its columns, with all that it promises and risks."""
    leaks = [_EQUATIONS, _TWO_MODELS]
    if any(question.variables[place].numeric for place in model.places):
        leaks.append(_EXTREME_VALUES)
    if any(each.formula and not each.second_use_of for each in question.definitions):
        leaks.append(_AIMED_FORMULAS)
    if model.by_site:
        leaks.append(_OWN_LEVELS)
    sealed = "a model's pooled score and information matrix (which holds every two-way table)"
    if min_cell or model.robust or model.may_give_risk_ratios:
        sealed += (
            f", and the same sums for each of {support.lots_for(min_cell)} random lots of the "
            "records (in a small study, single records)"
        )
    if model.time is not None:
        leaks.append(_ORDER_OF_TIMES)
        sealed += (
            ", all of those also weighted by the events' times (in a small study, single records' "
            "times), and how many sites have an event after each power of two"
        )
    refusal = Sentence.MODEL_REFUSED if model.time is None else Sentence.COX_REFUSED
    return ProgramAccount(
        subject=_subject(model, question),
        settings=_settings(model, question) | {"min_cell": min_cell},
        answer="each model, its estimates and standard errors included",
        sealed=sealed,
        promise=_promise(model, min_cell),
        headline=refusal(largest=min_cell - 1),
        leaks=tuple(leaks),
    )


def advice_on_fault(model: Model, question: Question, fault: Fault, column: str) -> str:
    """Say how the study can mend a fault that comes of how the model reads a column."""
    places = (
        place
        for place in model.places
        if canonical(question.variables[place].name) == canonical(column)
    )
    place = next(places, None)
    if place is None:
        return ""
    is_outcome = place == model.outcome
    is_count = is_outcome and model.family == "poisson" and question.variables[place].numeric
    if fault is Fault.UNDECLARED and is_count:
        return (
            f"A Poisson model reads {column!r} as counts. If it holds labels such as no and yes, "
            "declare them as its `levels` in a study file, with the event last"
        )
    if fault is Fault.UNRELEASABLE and is_outcome and model.family == "cox":
        return ""
    if fault is Fault.UNRELEASABLE and is_outcome:
        return f"If {column!r} is a measurement or a count, choose `family` 'linear' or 'poisson'"
    if fault is Fault.UNRELEASABLE:
        return f"If {column!r} is a measurement, list it under `numeric`"
    return ""


def _promise(model: Model, min_cell: int) -> str:
    if model.time is not None:
        return (
            f"Cox's model is refused if a predictor's category has from 1 to {min_cell - 1} "
            f"records or events, if {min_cell} or more events share one value of a numeric "
            f"predictor and only so few do not, or if a coefficient rests on fewer than {min_cell} "
            "records or events. If only so few records are censored, it gives ranges for its "
            "numbers of records and events."
        )
    return (
        f"A model is refused if a predictor's category has from 1 to {min_cell - 1} records, "
        f"in all or with either answer of a yes-or-no outcome, if {min_cell} or more records "
        f"share one value of a numeric outcome within a category, or of a numeric predictor "
        f"within an answer of a yes-or-no outcome, and only so few do not, or if a coefficient "
        f"rests on fewer than {min_cell} records."
    )


def _subject(model: Model, question: Question) -> str:
    family = model.family.capitalize() if model.family in ("poisson", "cox") else model.family
    columns = joined(_name((place,), question) for place, *others in model.terms if not others)
    subject = f"a {family} model of {_name((model.outcome,), question)} on {columns}"
    details = "; ".join(_details(model, question))
    return f"{subject} ({details})" if details else subject


def _details(model: Model, question: Question) -> Iterator[str]:
    outcome = question.variables[model.outcome]
    if model.event is not None:
        yield f"the event is {model.event!r}"
    elif not outcome.numeric:
        yield f"the event is {repr(outcome.labels[-1]) if outcome.labels else 'its last level'}"
    for term in model.terms:
        if len(term) > 1:
            yield f"with the interaction of {_name(term, question)}"
    for place, level in model.references:
        yield f"the reference level of {_name((place,), question)} is {level!r}"
    if model.exposure is not None:
        yield f"the exposure is {_name((model.exposure,), question)}"
    if model.time is not None:
        yield f"the time is {_name((model.time,), question)}"
        yield "each site has its own baseline hazard, which is not opened"
    elif model.by_site:
        yield "each site has its own intercept, which is not opened"
    if robust := _robust(model, question):
        yield "with robust standard errors" + ("" if robust is True else f" {robust}")


def _robust(model: Model, question: Question) -> bool | str:
    """Say whether the errors will be robust, or on what that depends. Risk ratios need them."""
    if model.robust or not model.may_give_risk_ratios:
        return model.robust
    return "if every outcome is 0 or 1" if question.variables[model.outcome].numeric else True


def _settings(model: Model, question: Question) -> dict[str, object]:
    """Return the model's fields as they take effect, with names in place of variables' places.

    A field that holds nothing is left out.
    """
    names = [variable.name for variable in question.variables]
    outcome = question.variables[model.outcome]
    event = model.event
    if event is None and outcome.labels and not outcome.numeric:
        event = outcome.labels[-1]
    settings = structs.asdict(model) | {
        "event": event,
        "robust": _robust(model, question),
        "outcome": names[model.outcome],
        "terms": [":".join(names[place] for place in term) for term in model.terms],
        "references": {names[place]: level for place, level in model.references},
        "exposure": None if model.exposure is None else names[model.exposure],
        "time": None if model.time is None else names[model.time],
    }
    return {name: value for name, value in settings.items() if value not in (None, {})}


def _name(term: Term, question: Question) -> str:
    return " and ".join(repr(question.variables[place].name) for place in term)

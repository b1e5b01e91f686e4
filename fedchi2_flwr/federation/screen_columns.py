"""The part of the approval screen that says what is counted. None of it is left to the details."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fedchi2_flwr.releases import assurances
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined

_CHOOSES = "used to choose the records"
_OUTSIDE = {
    "stop": "stops the run",
    "clip": "is clipped to that range",
    "missing": "counts as missing",
}


def columns(plan: Plan) -> Iterator[Statement]:
    """Describe every definition once, for all the columns that have it."""
    names: dict[str, list[str]] = defaultdict(list)
    for name, definition in _definitions(plan):
        names[definition].append(name)
    for definition, alike in names.items():
        yield Sentence.COLUMN(names=quoted(alike), definition=definition)


def _definitions(plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the columns that are counted, and then those that only serve others, by name."""
    question = plan.question
    averaged = assurances.averaged(plan)
    choosing = {canonical(condition.variable.name) for condition in question.conditions}
    for variable in question.named_variables:
        definition = _definition(question, variable, role=None, has_mean=variable in averaged)
        if canonical(variable.name) in choosing:
            definition += f"; also {_CHOOSES}"
        yield variable.name, definition
    serving = [(condition.variable, _CHOOSES) for condition in question.conditions]
    serving += [(source, "read by a formula") for source in question.derivations.inputs]
    # Definitions are compared as text, since to Python the level 1 equals the level True.
    shown = set(map(repr, question.variables))
    for variable, role in serving:
        if repr(variable) not in shown:
            shown.add(repr(variable))
            yield variable.name, _definition(question, variable, role)


def _definition(
    question: Question, variable: Variable, role: str | None, has_mean: bool = False
) -> str:
    """`role` says what a variable is for, unless it is counted."""
    if variable.vocabulary:
        return f"free text, searched for each of {quoted(variable.vocabulary)}"
    parts = []
    if variable.formula:
        columns = quoted([source.name for source in question.sources(variable)])
        parts.append(f"derived from the site's {columns}, by the formula {str(variable.formula)!r}")
    if variable.numeric:
        parts.append("numbers, for their mean and SD" if has_mean else "numbers")
    elif variable.labels:
        parts.append(f"the categories {quoted(variable.labels)}")
    elif not role:
        parts.append("every value that occurs at any site is published as a category")
    if role:
        parts.append(role)
    parts += _recoding(variable)
    return "; ".join(parts)


def _recoding(variable: Variable) -> Iterator[str]:
    """Describe each setting that changes how a value is counted."""
    # Labels round an edge to 12 digits, and the rest could hide a cut aimed at one value.
    if any(float(f"{edge:.12g}") != edge for edge in variable.edges):
        yield f"cut at exactly {', '.join(map(repr, variable.edges))}"
    if variable.class_names:
        yield f"which stand for {quoted(variable.intervals)}"
    sources: dict[str, list[str]] = defaultdict(list)
    for alias, target in variable.aliases.items():
        # An alias to the empty cell is a mark for missing values, and is listed with those.
        if variable.key(target):
            sources[str(target)].append(repr(alias) if alias else "an empty cell")
    for label, aliases in sources.items():
        yield f"{' or '.join(aliases)} counts as {label!r}"
    if variable.marks:
        marks = quoted(sorted(variable.marks), "or")
        yield f"{marks} counts as missing"
    if variable.range:
        low, high = (repr(end).removesuffix(".0") for end in variable.range)
        yield f"a number outside {low} to {high} {_OUTSIDE[variable.outside]}"
    if variable.other is not None:
        yield f"any other value counts as {variable.other!r}"
    if variable.verbatim:
        yield "spelling must match exactly"
    if variable.scores:
        yield f"scored {', '.join(map(repr, variable.scores))}"


def records(plan: Plan) -> Iterator[Statement]:
    """Say which records are counted, and what becomes of those that lack a value."""
    question = plan.question
    missing = "is empty"
    if question.missing:
        missing += f", or is {quoted(question.missing, 'or')}"
    if question.where:
        yield Sentence.SUBGROUP(conditions=joined(map(str, question.where)), missing=missing)
    else:
        yield Sentence.ALL_RECORDS(missing=missing)
    if any(variable.formula for variable in question.definitions):
        yield Sentence.FORMULA_MISSING()
    if question.drop_undeclared or question.is_private:
        yield Sentence.UNDECLARED()
    if any(release.counts_missing for release in plan.releases):
        yield Sentence.MISSING_COUNTED()
    if not all(release.counts_missing for release in plan.releases):
        yield Sentence.MISSING_LEFT_OUT()


def quoted(values: Sequence[str], conjunction: str = "and") -> str:
    """List all the values in quotes, so that none of an analyst's words can pass for ours."""
    *others, last = map(repr, values or [""])
    if not others:
        return last
    return f"{', '.join(others)} {conjunction} {last}"

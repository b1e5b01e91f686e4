"""Whether a study sees a pinned variable only as the site has pinned it.

A pin is the site's own definition of a column, or of a derived variable. A study that names it must
define it alike. But a formula could read the column under that definition, and then cut it anew.
So the analyst's formulas may tell apart only what the pin itself does:

==============================  ====================================  =========================
Pinned as                       A formula may use                     And not
==============================  ====================================  =========================
levels = [1, 2, 3]              stage, stage * 2, stage >= 2
levels = [1, 2], other = "3+"   stage == 1                            stage, stage >= 4
edges = [65]                    age >= 65, age is present             age, age > 65, age / 10
numeric = true, or a range      age is present                        age, age >= 65, age / 10
==============================  ====================================  =========================

A site allows any other formula by pinning it too. `judging` turns these answers into refusals.
"""

from collections.abc import Iterable, Iterator

from msgspec import structs

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.derivations import Applied, FormulaStep, Read
from fedchi2_flwr.study.formulas import names_in
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.subgroups import Condition
from fedchi2_flwr.study.variables import Variable


class PinError(SiteError):
    """A refusal that the site's operator could lift, by pinning `variable` as the study has it."""

    def __init__(self, rule: str, variable: Variable) -> None:
        super().__init__(refusal(rule).reason)
        self.variable = variable


def is_as_pinned(policy: Policy, variable: Variable) -> bool:
    """Say whether the policy pins the variable's name, and to this very definition."""
    pinned = policy.pinned(variable.name)
    return pinned is not None and _meaning(variable) == _meaning(pinned)


def is_the_sites_own(policy: Policy, question: Question, variable: Variable) -> bool:
    """Say whether the analyst has had no say in how the variable counts records.

    A pinned formula is not enough. Take `age + dose`, cut at 65: aliases that turn every dose into
    1 would cut age at 64. So each input must be the site's own too, or be read as it stands.
    """
    if not is_as_pinned(policy, variable):
        return False
    names = names_in(variable.formula) if variable.formula else ()
    return all(
        _is_as_it_stands(source) or is_the_sites_own(policy, question, source)
        for source in map(question.definition, names)
    )


def lacking_for(policy: Policy, question: Question, variable: Variable) -> list[Variable]:
    """Return the definitions that must still be pinned for a variable to be the site's own."""
    lacking: dict[str, Variable] = {}
    seen = set()
    waiting = [variable]
    while waiting:
        current = waiting.pop()
        if not is_as_pinned(policy, current):
            lacking[current.name] = current
        for name in names_in(current.formula) if current.formula else ():
            source = question.definition(name)
            if source.name not in seen and not _is_as_it_stands(source):
                seen.add(source.name)
                waiting.append(source)
    return list(lacking.values())


def recut_by(policy: Policy, question: Question, derived: Variable) -> Iterator[Variable]:
    """Yield the pinned variables of which a formula can show more than their pins do."""
    for reading in _readings(question.derivations.steps(derived)):
        if policy.pinned(reading.variable.name) and not _keeps_to_definition(reading):
            yield reading.variable


def split_by(marks: Iterable[str], variable: Variable) -> set[str]:
    """Return the marks for missing values that leave out only part of a level with aliases.

    If HIV is an alias of the level flu, the mark HIV shows how many it stands for. So does the mark
    flu, which leaves only those. The two together leave out the whole level.
    """
    values_of = {level: {level} for level in variable.places}
    for alias, level in variable.aliases.items():
        if target := variable.key(level):
            values_of.setdefault(target, {target}).add(variable.key(alias))
    marked = set(map(variable.key, marks)) - {""}
    return {mark for values in values_of.values() if values - marked for mark in values & marked}


def _meaning(variable: Variable) -> tuple[object, ...]:
    """Return a value that is equal for two variables only if they count records alike.

    To Python, 1 equals 1.0 and True. As labels they can differ, so the labels are compared too.
    """
    targets = [variable.aliases[alias] for alias in sorted(variable.aliases)]
    labels = [*variable.labels, *targets, *variable.missing]
    return structs.replace(variable, name=""), *map(variable.key, labels)


def _is_as_it_stands(variable: Variable) -> bool:
    """Say whether a column's values reach a formula unchanged. Marks have a rule of their own."""
    return variable == Variable(variable.name, numeric=variable.numeric, missing=variable.missing)


def _readings(step: FormulaStep) -> Iterator[Read | Condition]:
    """Yield the steps at which a formula reads a variable, or compares one with constants."""
    if isinstance(step, Read | Condition):
        yield step
    elif isinstance(step, Applied):
        for operand in step.operands:
            yield from _readings(operand)


def _keeps_to_definition(reading: Read | Condition) -> bool:
    """Say whether all values that the variable counts as one level are read alike."""
    variable = reading.variable
    if isinstance(reading, Read):
        return not variable.holds_numbers and variable.other is None
    # A numeric variable has one level, which any comparison with a number would split.
    return reading.by_level if variable.numeric else reading.keeps_levels_whole

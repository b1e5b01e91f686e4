"""A policy's rules on what an analyst can compute from a record, with formulas and ranges.

`judging` applies them. Like its own rules, they read the policy and the question, and no record.
"""

from fedchi2_flwr.site import pins
from fedchi2_flwr.site.policy import Policy, refusal
from fedchi2_flwr.study.formulas import NO_VALUE, PRESENCES, Formula, Operation, Reference
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

_WHERE_TO_SEE_PINS = "`fedchi2 check --study --policy` lists all the pins that the study needs"


def judge_formulas_on_pins(policy: Policy, question: Question) -> None:
    """Refuse a formula that would show a pinned variable otherwise than as it is pinned."""
    for derived in question.definitions:
        if derived.formula is None or pins.is_the_sites_own(policy, question, derived):
            continue
        recut = next(pins.recut_by(policy, question, derived), None)
        if recut is None:
            continue
        remedy = f"Its operator can pin {derived.name!r} too"
        if policy.pinned(derived.name):
            remedy = f"Its operator can pin all inputs of {derived.name!r} as the study has them"
        raise pins.PinError(
            f"allows only its own definition of column {recut.name!r}, of which the formula of "
            f"{derived.name!r} could show more. {remedy}; {_WHERE_TO_SEE_PINS}",
            derived,
        )


def judge_counting_the_missing(policy: Policy, question: Question) -> None:
    """Under `count_excluded = false`, refuse what would count the records that lack a value."""
    if policy.count_excluded is not False:
        return
    if any(variable.is_whole_cohort for variable in question.variables):
        raise refusal("does not allow counting all records, with those that lack a value")
    counted = [
        condition.variable
        for condition in question.conditions
        if condition.relation == "is missing"
    ]
    for variable in _defined_by_analyst(policy, question):
        # An alias from the empty cell makes a level of the records that are otherwise left out.
        if "" in map(variable.key, variable.aliases):
            counted.append(variable)
        if variable.formula and _shows_the_missing(variable.formula):
            raise refusal(
                f"does not allow counting empty cells, as the formula of {variable.name!r} can"
            )
    if counted:
        raise refusal(f"does not allow counting the empty cells of column {counted[0].name!r}")


def judge_formulas_and_ranges(policy: Policy, question: Question) -> None:
    """Refuse the analyst's own formulas and ranges, for a site that allows no subgroups.

    The mean of `weight if age == 87 else 0` gives one person's weight, and two ranges that clip
    differ by the values between their ends.

    Two settings show only what a study of the column could anyway, and so need no permission.
    One is a range that stops the run, as an undeclared value would. The other is a bare second use
    of a column, unless that is pinned: then it could merge levels that the site keeps apart.
    """
    for variable in _defined_by_analyst(policy, question):
        source = variable.second_use_of
        if variable.formula and (source is None or policy.pinned(source)):
            aimed = "formula"
        elif variable.range and variable.outside != "stop":
            aimed = "range"
        else:
            continue
        raise pins.PinError(
            f"does not allow subgroups, and so not the {aimed} of {variable.name!r}, which could "
            "single out a record as well. Its operator can pin that variable, or allow subgroups",
            variable,
        )


def judge_means_of_categories(policy: Policy, question: Question) -> None:
    """Refuse the mean of a column whose values the site pins, or the study counts, as categories.

    Say that stages 1 and 4 are withheld, with 32 records together, and stages 2 and 3 are open. If
    the mean leaves a sum of 125 for those 32, then exactly one is in stage 1.
    """
    counted = {
        canonical(column.name)
        for variable in question.variables
        if (column := _column_by_value(question, variable))
    }
    for variable in question.variables:
        if not variable.numeric or pins.is_the_sites_own(policy, question, variable):
            continue
        column, *others = question.sources(variable)
        if others:
            continue
        rule = (
            f"withholds small counts of the categories of column {column.name!r}, which the mean "
            f"of {variable.name!r} could give away"
        )
        if column.levels and policy.pinned(column.name):
            raise pins.PinError(f"{rule}. Its operator can pin {variable.name!r} too", variable)
        if canonical(column.name) in counted:
            raise refusal(f"{rule}. Ask for its categories or for its mean, and not for both")


def _defined_by_analyst(policy: Policy, question: Question) -> list[Variable]:
    return [
        variable
        for variable in question.definitions
        if not pins.is_the_sites_own(policy, question, variable)
    ]


def _column_by_value(question: Question, variable: Variable) -> Variable | None:
    """Return the real column whose values are the variable's categories, if there is one."""
    if variable.holds_numbers:
        return None
    column = question.first_use(variable)
    return None if column.formula or column.edges else column


def _shows_the_missing(formula: Formula) -> bool:
    """Say whether a formula asks if a value is missing, or can have a value without any input.

    `x > 0 or True` is true of an empty row too, and so counts all records. `x > 0 or y > 0` needs
    one of the two, and counts only records that a table of x or of y does.
    """
    return _tests_presence(formula) or not _needs_an_input(formula)


def _tests_presence(node: Formula) -> bool:
    if not isinstance(node, Operation):
        return False
    return node.operator in PRESENCES or any(map(_tests_presence, node.operands))


def _needs_an_input(node: Formula) -> bool:
    """Say whether a part of a formula is surely missing in a record that has no value at all."""
    if not isinstance(node, Operation):
        return isinstance(node, Reference)
    are_missing = list(map(_needs_an_input, node.operands))
    if node.operator in ("and", "or"):
        return all(are_missing)
    if node.operator == "if":
        test, *branches = are_missing
        return test or all(branches)
    return node == NO_VALUE or any(are_missing)

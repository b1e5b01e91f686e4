"""Where no operator is asked, the first study of a column fixes all that the policy has not pinned.

Two answers that differ in a subgroup, an edge, a mark or a formula can differ by one record. Only
the records can say whether they do, and a refusal that rested on them would tell the analyst. So
under `min_cell` a site refuses every such pair, unless its operator has approved the study or the
difference is made of whole categories that the policy pins. The verdict rests on plans alone.

A run stops at a value that its definition does not cover, and the analyst then adds a level, an
alias or a mark. That is no second definition: if the first run did not stop, no record has the
value, and the two count alike.
"""

import hashlib
from collections.abc import Iterable, Iterator
from functools import cached_property

import msgspec

from fedchi2_flwr.site import pins
from fedchi2_flwr.site.policy import Policy
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import canonical, is_number
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.subgroups import Condition
from fedchi2_flwr.study.variables import Value, Variable

_HASH_LETTERS = 16
# It stands for every value that neither of two definitions names.
_ANY_OTHER_VALUE = "(any other value)"

_Meaning = int | str | None


class Selector(msgspec.Struct, frozen=True):
    """One condition of a subgroup, as a log keeps it: the names that it reads, and its hash."""

    names: tuple[str, ...]
    digest: str


class _Definition(msgspec.Struct, frozen=True, dict=True):
    """A variable with all else that decides how it counts. `recipe` is a hash of any formula."""

    variable: Variable
    recipe: str
    marks: tuple[str, ...]
    drops_undeclared: bool

    @property
    def named_values(self) -> set[str]:
        variable = self.variable
        named = (*variable.levels, *variable.aliases, *variable.aliases.values(), *variable.missing)
        return {*map(str, named), *self.marks}

    @cached_property
    def _aliases(self) -> dict[str, Value]:
        variable = self.variable
        return {variable.key(alias): level for alias, level in variable.aliases.items()}

    def meaning(self, value: str) -> _Meaning:
        """Return a value's level, its number, "" if it is left out, or None if it stops the run."""
        variable = self.variable
        key = variable.key(value)
        if key and (key in variable.marks or key in map(variable.key, self.marks)):
            return ""
        key = variable.key(self._aliases.get(key, key))
        if not key or (variable.holds_numbers and is_number(key)):
            return key
        if key in variable.places:
            return variable.places[key]
        if variable.other is not None:
            return variable.places[variable.key(variable.other)]
        return "" if self.drops_undeclared else None


def selectors(question: Question) -> tuple[Selector, ...]:
    """Describe the conditions of a subgroup for the log."""
    return tuple(_selector(question, condition) for condition in question.where)


def definitions(question: Question) -> dict[str, tuple[str, ...]]:
    """Describe for the log how the variables count, under each use of a real column."""
    described: dict[str, tuple[str, ...]] = {}
    for variable in question.variables:
        text = text_of(question, variable)
        for use in uses(question, variable):
            described[use] = (*described.get(use, ()), text)
    return described


def text_of(question: Question, variable: Variable) -> str:
    """Describe for the log how one variable counts."""
    return msgspec.json.encode(_definition(question, variable)).decode()


def is_among(question: Question, variable: Variable, texts: Iterable[str]) -> bool:
    """Say whether a variable counts as one of those that these `texts` describe."""
    now = _definition(question, variable)
    return any(_count_alike(now, _decoded(text)) for text in texts)


def are_alike(first: str, second: str) -> bool:
    """Say whether two texts describe variables that count alike."""
    return _count_alike(_decoded(first), _decoded(second))


def uses(question: Question, variable: Variable) -> list[str]:
    """Name what a variable shows of each of its columns. Means count apart from categories."""
    if variable.vocabulary:
        return []
    shown = "mean" if variable.numeric else "categories"
    return [f"{shown} of {canonical(source.name)}" for source in question.sources(variable)]


def unpinned(policy: Policy, subgroup: Iterable[Selector]) -> frozenset[Selector]:
    """Return the conditions that can part what the policy's pins keep together."""

    def is_in_categories(name: str) -> bool:
        pinned = policy.pinned(name)
        return pinned is not None and bool(pinned.size) and not pinned.numeric

    return frozenset(each for each in subgroup if not all(map(is_in_categories, each.names)))


def redefined(
    policy: Policy, question: Question, earlier: dict[str, set[str]]
) -> Iterator[Variable]:
    """Yield the analyst's variables that count a column otherwise than any `earlier` one did."""
    for variable in question.variables:
        if pins.is_the_sites_own(policy, question, variable):
            continue
        for use in uses(question, variable):
            texts = earlier.get(use)
            if texts and not is_among(question, variable, texts):
                yield variable


def matched_levels(
    question: Question, variable: Variable, other_question: Question, other: Variable
) -> list[int] | None:
    """Return, for each level that both variables have, its place in the `other`.

    Return None unless the two count alike, wherever neither stops the run.
    """
    pairs = _meanings(_definition(question, variable), _definition(other_question, other))
    if pairs is None:
        return None
    places = [(new, old) for new, old in pairs if isinstance(new, int) and isinstance(old, int)]
    return [old for _, old in sorted(places)]


def _selector(question: Question, condition: Condition) -> Selector:
    variables = [single.variable for single in condition.singles]
    # Declaring a column's levels, or taking its mean, changes nothing about a condition on it.
    meanings = [
        (
            str(each.formula),
            each.aliases,
            each.missing,
            each.other,
            each.edges if not all(map(is_number, condition.values)) else (),
            each.range if each.outside != "stop" else None,
        )
        for each in (*inputs_of(variables, question.definition), *variables)
    ]
    names = tuple(canonical(variable.name) for variable in variables)
    return Selector(names, _hash((str(condition), meanings, sorted(question.missing))))


def _definition(question: Question, variable: Variable) -> _Definition:
    recipe = ""
    if variable.formula and not _only_renames(question, variable):
        inputs = inputs_of([variable], question.definition)
        recipe = _hash((variable.formula, inputs, sorted(question.missing)))
    bare = msgspec.structs.replace(variable, scores=())
    return _Definition(bare, recipe, question.missing, question.drop_undeclared)


def _only_renames(question: Question, variable: Variable) -> bool:
    """Say whether the variable is a second use that sees a real column's values as they are."""
    if not variable.second_use_of:
        return False
    source = question.definition(variable.second_use_of)
    leaves_some_out = source.marks or (source.levels and question.drop_undeclared)
    recodes = source.aliases or source.other is not None or source.outside != "stop"
    return not (source.formula or leaves_some_out or recodes)


def _decoded(text: str) -> _Definition | None:
    try:
        return msgspec.json.decode(text, type=_Definition)
    except (msgspec.DecodeError, ValueError):
        return None


def _count_alike(now: _Definition | None, then: _Definition | None) -> bool:
    """Say whether two definitions agree on every value at which neither stops the run."""
    return now is not None and then is not None and _meanings(now, then) is not None


def _meanings(now: _Definition, then: _Definition) -> set[tuple[_Meaning, _Meaning]] | None:
    """Return what each value is to the two definitions, or None unless they count alike."""
    if now.recipe != then.recipe or now.variable.edges != then.variable.edges:
        return None
    if not _bound_alike(now.variable, then.variable):
        return None
    values = {"", _ANY_OTHER_VALUE, *now.named_values, *then.named_values}
    meanings = {(now.meaning(value), then.meaning(value)) for value in values}
    pairs = {pair for pair in meanings if None not in pair}
    if any(new != old for new, old in pairs if isinstance(new, str) or isinstance(old, str)):
        return None
    # The levels may have other names and another order, which `level_orders` deals with.
    is_one_to_one = len(pairs) == len({new for new, _ in pairs}) == len({old for _, old in pairs})
    return pairs if is_one_to_one else None


def _bound_alike(first: Variable, second: Variable) -> bool:
    """Say whether two ranges alter the same numbers, in any run that neither of them stops."""
    if first.outside == second.outside == "stop":
        return True
    if first.range != second.range:
        return False
    return first.outside == second.outside or "stop" in (first.outside, second.outside)


def _hash(value: object) -> str:
    encoded = msgspec.msgpack.encode(value, order="deterministic")
    return hashlib.sha256(encoded).hexdigest()[:_HASH_LETTERS]

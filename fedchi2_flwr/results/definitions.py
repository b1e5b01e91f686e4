"""What a result keeps of its formulas and ranges, without which its numbers would be misread."""

from collections.abc import Iterable
from dataclasses import dataclass

from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined

# What became of the numbers outside a range. A range that stops the run leaves no result.
_IN_BRIEF = {"stop": "none outside", "clip": "clipped to it", "missing": "missing outside it"}
_IN_FULL = {
    "stop": "All values of {name} lay within the plausible range of {range}.",
    "clip": "Any value of {name} outside {range} was clipped to that range.",
    "missing": "Any value of {name} outside {range} was treated as missing.",
}


@dataclass(frozen=True, kw_only=True)
class Definition:
    """A variable that is derived, or has a range, or both.

    Attributes
    ----------
    formula
        As a study file would write it, or None for a column.
    columns
        The real columns that its values come from.
    range, outside
        The least and the greatest plausible number, and "stop", "clip" or "missing" for any other.
    """

    name: str
    formula: str | None = None
    columns: tuple[str, ...] = ()
    range: tuple[float, float] | None = None
    outside: str | None = None

    @property
    def range_in_brief(self) -> str:
        """The range and what became of other numbers, for a line below a result."""
        return f"{self.name} from {self._ends}, {_IN_BRIEF[self.outside or 'stop']}"

    @property
    def range_in_full(self) -> str:
        """The same as a sentence."""
        return _IN_FULL[self.outside or "stop"].format(name=self.name, range=self._ends)

    @property
    def _ends(self) -> str:
        return " to ".join(f"{end:.12g}" for end in self.range or ())


def definitions_behind(question: Question, counted: Iterable[Variable]) -> tuple[Definition, ...]:
    """Return the formulas and ranges that bear on some variables, or on the study's subgroup."""
    named = (variable for variable in counted if not variable.is_whole_cohort)
    users = [*named, *(condition.variable for condition in question.conditions)]
    definitions = [
        Definition(
            name=variable.name,
            formula=str(variable.formula) if variable.formula else None,
            columns=tuple(source.name for source in question.sources(variable)),
            range=variable.range,
            outside=variable.outside if variable.range else None,
        )
        for variable in (*inputs_of(users, question.definition), *users)
        if variable.formula or variable.range
    ]
    return tuple(dict.fromkeys(definitions))


def derivation_sentences(definitions: Iterable[Definition]) -> list[str]:
    """Say what was derived, for a paper's methods section."""
    derived = [f"{each.name} as {each.formula}" for each in definitions if each.formula]
    if not derived:
        return []
    return [
        f"We derived {joined(derived)}.",
        "A derived value was missing where it needed a missing input, or was undefined.",
    ]

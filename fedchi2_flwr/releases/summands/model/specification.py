"""A regression model as a plan holds it. Approvals store its hash, so its fields cannot change."""

from typing import Literal

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing

RegressionFamily = Literal["logistic", "poisson", "linear"]
ModelFamily = Literal["logistic", "poisson", "linear", "cox"]
# The places of one variable, or of the two in an interaction.
Term = tuple[int, ...]


class Model(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """All that the analyst chooses of a model. Variables are named by their place in the question.

    Attributes
    ----------
    outcome
        It is numeric in a linear model, either in Poisson's, and otherwise has levels.
    event
        For an outcome with levels, the one that counts as the event. By default it is the last.
    terms
        The main effects, and then the interactions between two of them.
    references
        The reference level of each variable whose reference is not its first level with records.
    exposure
        In a Poisson model, a numeric variable for the time at risk.
    time
        In Cox's model, a numeric variable for the time to the event or to censoring.
    robust
        Whether the errors come from the sandwich estimator.
    by_site
        Whether each site has its own intercept, or in Cox's model its own baseline hazard, which
        never leaves it.
    counts_left_out
        Whether to open how many records lack a value.
    """

    family: ModelFamily
    outcome: int
    event: str | None = None
    terms: tuple[Term, ...]
    references: tuple[tuple[int, str], ...] = ()
    exposure: int | None = None
    time: int | None = None
    robust: bool = False
    by_site: bool = False
    counts_left_out: bool = True

    @property
    def places(self) -> tuple[int, ...]:
        """The variables that a record needs: the outcome, main effects and any exposure or time."""
        main_effects = (term[0] for term in self.terms if len(term) == 1)
        durations = (place for place in (self.exposure, self.time) if place is not None)
        return self.outcome, *main_effects, *durations

    @property
    def tables(self) -> tuple[tuple[int, ...], ...]:
        """The `tables` of its release: each variable alone, since none is crossed in the open."""
        return tuple((place,) for place in self.places)

    @property
    def may_give_risk_ratios(self) -> bool:
        """Whether it does if its outcome turns out to be yes or no. Those need robust errors."""
        return self.family == "poisson" and self.exposure is None

    @property
    def needs_non_events(self) -> bool:
        """Whether records that all have the event say nothing. Counts and times still differ."""
        return self.family == "logistic"

    @property
    def has_term_for_each_cell(self) -> bool:
        """Whether it is one column, or two with their interaction, and is not within sites.

        Unless a number has over two values, it is then saturated: its errors give its table.
        """
        main_effects = sum(len(term) == 1 for term in self.terms)
        return not self.by_site and (main_effects, len(self.terms)) in ((1, 1), (2, 3))

    def check_variables(self, question: Question) -> None:
        """Refuse variables that do not suit the model, whose places must be in the question."""
        places = self.places
        if len(set(places)) < len(places):
            raise InputError("the study must name different columns, but names one twice")
        self._check_terms()
        if any(question.variables[place].vocabulary for place in places):
            raise InputError("a model cannot take a column of text")
        outcome = question.variables[self.outcome]
        if self.family == "logistic" and outcome.numeric:
            raise InputError(
                f"a logistic model needs an outcome with levels, and {outcome.name!r} is numeric; "
                "cut it at edges, or choose family 'linear' or 'poisson'"
            )
        if self.family == "linear" and not outcome.numeric:
            raise InputError(f"a linear model needs a numeric outcome, unlike {outcome.name!r}")
        is_number = self.exposure is not None and question.variables[self.exposure].numeric
        if self.exposure is not None and not (is_number and self.family == "poisson"):
            raise InputError("an exposure is a numeric column, and needs family 'poisson'")
        if self.family == "cox" or self.time is not None:
            self._check_cox(question)
        named = [place for place, _ in self.references]
        if len(set(named)) < len(named) or not all((place,) in self.terms for place in named):
            raise InputError("a reference level belongs to one of the model's columns, once")

    def event_level(self, question: Question) -> int | None:
        """Return the outcome's level that is the event, or None for a numeric outcome."""
        outcome = question.variables[self.outcome]
        if self.event is not None:
            return _level_named(outcome, self.event)
        return None if outcome.numeric else outcome.size - 1

    def reference_levels(self, question: Question) -> dict[int, int]:
        """Return the reference levels that the analyst named, by the variable's place."""
        return {
            place: _level_named(question.variables[place], label)
            for place, label in self.references
        }

    def _check_cox(self, question: Question) -> None:
        has_time = self.time is not None and question.variables[self.time].numeric
        if not (self.family == "cox" and has_time):
            raise InputError("Cox's model needs a numeric time, and no other model takes one")
        if question.variables[self.outcome].numeric:
            raise InputError("Cox's model needs an event column with levels")
        if self.robust or not self.by_site:
            raise InputError("Cox's model is fitted within sites, and has no robust errors")

    def _check_terms(self) -> None:
        are_different = len({frozenset(term) for term in self.terms}) == len(self.terms)
        if not self.terms or not are_different:
            raise InputError("a model needs at least one column, and takes each term once")
        for term in self.terms:
            has_main_effects = all((place,) in self.terms for place in term)
            if len(term) not in (1, 2) or not has_main_effects:
                raise InputError("an interaction is between two of the model's own columns")


def _level_named(variable: Variable, label: str) -> int:
    if variable.numeric:
        raise InputError(f"{variable.name!r} is numeric, so it has no level {label!r}")
    level = variable.places.get(variable.key(label))
    if level is None:
        raise InputError(
            f"{variable.name!r} has no level {label!r}; it has {listing(variable.labels)}"
        )
    return level

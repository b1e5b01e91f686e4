"""From a model's settings to its terms and reference levels, for every kind of model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.planning.shared_settings import ReferenceLevel
from fedchi2_flwr.releases.summands.model.specification import Term
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.settings import Section, Setting
from fedchi2_flwr.text import suggestion

Interaction = Annotated[
    tuple[str, ...],
    Setting(
        Section.METHOD,
        "Two of a model's columns, as in A:B, of which each can change the other's effect.",
        keyword="str | Sequence[str]",
    ),
]


def column_names(
    columns: Sequence[str], numeric: Sequence[str], others: Sequence[str | None]
) -> list[str]:
    """Return the columns, and then the numeric ones that are not the model's `others`."""
    taken = {canonical(name or "") for name in (*columns, *others)}
    return [*columns, *(name for name in numeric if canonical(name) not in taken)]


def refuse_repeats(names: Sequence[str | None], parts: str) -> None:
    """Refuse a column that has two of the `parts` in a model."""
    seen = set()
    for name in filter(None, names):
        if canonical(name) in seen:
            raise InputError(f"a model takes each column once, {parts}, but names {name!r} twice")
        seen.add(canonical(name))


def is_numeric(builder: PlanBuilder, name: str, numeric: Sequence[str]) -> bool:
    """Say whether a column is listed under `numeric`, or defined as numbers."""
    is_listed = canonical(name) in map(canonical, numeric)
    return is_listed or builder.common.counting.variable(name).numeric


def add_columns(
    builder: PlanBuilder, names: Sequence[str], numeric: Sequence[str]
) -> dict[str, int]:
    """Add the columns to the plan, and return their places by name."""
    return {
        name: builder.numbers(name) if is_numeric(builder, name, numeric) else builder.column(name)
        for name in names
    }


def terms_of(places: Mapping[str, int], interactions: Sequence[str]) -> tuple[Term, ...]:
    """Return the main effects, and then the interactions."""
    main_effects = [(place,) for place in places.values()]
    return *main_effects, *(_interaction_term(text, places) for text in interactions)


def references_of(
    builder: PlanBuilder, places: Mapping[str, int], reference: ReferenceLevel
) -> Iterator[tuple[int, str]]:
    """Yield each reference level that was chosen, with its column's place."""
    if reference is None:
        return
    if isinstance(reference, Mapping):
        levels = {canonical(name): str(level) for name, level in reference.items()}
        for name, place in places.items():
            if canonical(name) in levels:
                yield place, levels[canonical(name)]
        return
    text = str(reference)
    named, _, level = text.partition("=")
    for name, place in places.items():
        if level and canonical(name) == canonical(named):
            yield place, level
            return
    categorical = [place for place in places.values() if not builder.variable(place).numeric]
    if len(categorical) != 1:
        raise InputError(
            f"reference {text!r} must name one of the model's columns and its level, as in "
            '`sex=F`, or in a study file `reference = { sex = "F" }`'
        )
    yield categorical[0], text


def check_references(reference: ReferenceLevel, question: Question) -> None:
    """Refuse a reference for no column of the study. Its analyses can share one table of them."""
    if not isinstance(reference, Mapping):
        return
    names = [variable.name for variable in question.variables]
    for name in reference:
        if canonical(name) not in map(canonical, names):
            raise InputError(
                f"reference names {name!r}, which is no column of the study. "
                f"{suggestion(name, names)}"
            )


def _interaction_term(text: str, places: Mapping[str, int]) -> Term:
    """Read "A:B". A column's name can have a colon of its own, so each colon is tried."""
    known = {canonical(name): place for name, place in places.items()}
    pieces = text.split(":")
    for cut in range(1, len(pieces)):
        first = canonical(":".join(pieces[:cut]))
        second = canonical(":".join(pieces[cut:]))
        if first != second and first in known and second in known:
            return known[first], known[second]
    raise InputError(
        f"interaction {text!r} must name two different ones of the model's `columns`, as in A:B"
    )

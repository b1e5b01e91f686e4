"""Looking over local data before a simulated run, where errors and notes may quote them."""

from collections.abc import Iterable

from msgspec import structs

from fedchi2_flwr.data.counting import check_records, testable_columns
from fedchi2_flwr.data.records import Records
from fedchi2_flwr.protocol.analyses.subject import subject_of
from fedchi2_flwr.protocol.labels import canonical
from fedchi2_flwr.protocol.question import Question
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.text import listing

_MOST_NOTES = 10


def check_sites(sites: Iterable[Records], study: Study) -> list[str]:
    question = subject_of(study).question()
    notes = []
    for site in sites:
        notes += check_records(site, question, study.max_levels)
        if not site.weights.any():
            notes.append(f"{site.origin} has no records. It takes part, and hides nobody else's.")
    # The notes are exact, so they stay out of a differentially private result.
    return [] if study.epsilon else list(dict.fromkeys(notes))[:_MOST_NOTES]


def with_default_columns(
    study: Study, sites: Iterable[Records], besides: str | None = None
) -> tuple[Study, list[str]]:
    """Give a batch that names no columns all those that every site can test, and name the rest."""
    if study.analysis not in ("screen", "select") or study.columns or study.text:
        return study, []
    if study.epsilon:
        declared = (
            v.name for v in study.variables if canonical(v.name) != canonical(study.y or "")
        )
        return structs.replace(study, columns=tuple(dict.fromkeys(declared))), []
    question = Question(variables=study.variables, missing=study.missing)
    verdicts = [testable_columns(site, question, study.max_levels) for site in sites]
    usable = [{canonical(name) for name, holds in site.items() if holds} for site in verdicts]
    names = {canonical(name): name for site in verdicts for name in site}
    for name in (study.y, besides):
        names.pop(canonical(name or ""), None)
    columns = [name for key, name in names.items() if all(key in site for site in usable)]
    note = "Left out {}: absent at some site, or with too many values. Cut numbers at edges."
    rest = [name for name in names.values() if name not in columns]
    return structs.replace(study, columns=tuple(columns)), [
        note.format(listing(rest))
    ] if rest else []

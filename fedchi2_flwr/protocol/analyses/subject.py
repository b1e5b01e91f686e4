"""From a study to a question: which tables, over which levels."""

import re
from dataclasses import dataclass, replace

from msgspec import structs

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.labels import MISSING_LOOKALIKES, canonical, in_natural_order, is_number
from fedchi2_flwr.protocol.question import Block, Question, Variable
from fedchi2_flwr.protocol.rounds.discovery import Discovery
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats.results import Marginal
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import listing


@dataclass(frozen=True)
class Subject:
    """A study's variables, and the pairs of them that make tables. Arrays have neither."""

    study: Study
    variables: tuple[Variable, ...] = ()
    pairs: tuple[tuple[int | None, int], ...] = ()

    @property
    def undeclared(self) -> list[Variable]:
        return [variable for variable in self.variables if not variable.labels]

    def question(self) -> Question:
        """Return what to ask. It has no tables while some levels are unknown."""
        study = self.study
        if study.shape:
            count, rows, columns = (1, 1, *study.shape)[-3:]
            return Question(blocks=(Block(count, rows, columns),))
        return Question(
            blocks=() if self.undeclared else tuple(self._block(*pair) for pair in self.pairs),
            variables=self.variables,
            missing=study.missing,
            drop_undeclared=study.drop_undeclared,
        )

    def _block(self, x: int | None, y: int) -> Block:
        rows = 1 if x is None else len(self.variables[x].labels)
        return Block(1, rows, len(self.variables[y].labels), x, y)


def subject_of(study: Study) -> Subject:
    """Check that the study says what to count."""
    if study.shape is not None:
        if study.x or study.y:
            raise InputError("give either a shape or column names, not both")
        if len(study.shape) != 2 or min(study.shape) < 2:
            raise InputError(
                f"a test needs a table of at least two rows and two columns, not {study.shape}"
            )
        return Subject(study)
    if not study.x or not study.y:
        raise InputError("name two columns with x and y, or give the shape of the sites' tables")
    if canonical(study.x) == canonical(study.y):
        raise InputError("x and y must be different columns")
    subject = Subject(study, (study.variable(study.x), study.variable(study.y)), ((0, 1),))
    if subject.undeclared and study.marginals:
        raise InputError("known marginals need declared levels, in the same order")
    return subject


def settle(subject: Subject, run: Run) -> Steps[Question]:
    """Discover the levels that are not declared."""
    if subject.undeclared:
        study = run.study
        request = Discovery(
            question=subject.question(),
            purpose=study.method,
            max_levels=study.max_levels,
            seed=run.seed,
        )
        found = request.union((yield from run.ask(request)).plain)
        run.discovered = True
        run.clients_learned(*request.reveals)
        variables = tuple(map(with_levels, subject.variables, found))
        subject = replace(subject, variables=variables)
    for variable in subject.variables:
        _warn_about_labels(variable, run)
    return subject.question()


def marginal_of(question: Question, index: int | None, totals: Counts) -> Marginal:
    """Name the levels that somebody has. Levels of an array are named by position."""
    name, labels = "", tuple(map(str, range(len(totals))))
    if index is not None:
        name, labels = question.variables[index].name, question.variables[index].labels
    kept = [place for place, total in enumerate(totals) if total]
    return Marginal(
        name=name,
        levels=tuple(labels[place] for place in kept),
        totals=tuple(int(totals[place]) for place in kept),
    )


def with_levels(variable: Variable, found: set[str]) -> Variable:
    if variable.labels:
        return variable
    if not found:
        raise InputError(f"no site has a value in column {variable.name!r}")
    aliases = {a: level for a, level in variable.aliases.items() if variable.key(level) in found}
    return structs.replace(variable, levels=in_natural_order(found), aliases=aliases)


def _warn_about_labels(variable: Variable, run: Run) -> None:
    labels = [canonical(label) for label in variable.labels]
    suspects = [label for label in labels if label in MISSING_LOOKALIKES]
    words = [label for label in labels if not re.match(r"[<>≤≥\[(+-]? ?[0-9]", label)]
    if len(words) <= 2 <= sum(map(is_number, labels)):
        suspects += [word for word in words if word not in suspects]
    if suspects and not variable.edges:
        run.warn(
            f"In {variable.name!r}, {listing(suspects)} counted as a level, but looks like a "
            "mark for a missing value. If it is one, name it with --missing."
        )
    by_digits: dict[str, list[str]] = {}
    for label in variable.labels:
        if label.replace(",", "").replace(".", "").isdecimal():
            by_digits.setdefault(canonical(label.replace(",", ".").lstrip("0") or "0"), []).append(
                label
            )
    twins = [label for group in by_digits.values() if len(group) > 1 for label in group]
    if twins:
        run.warn(
            f"In {variable.name!r}, {listing(twins)} counted as separate levels, but some spell "
            "the same number. If they are the same, join them with aliases in a study file."
        )

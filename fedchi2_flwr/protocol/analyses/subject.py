"""From a study to a question: which tables, over which levels."""

import re
from dataclasses import dataclass, replace
from itertools import combinations

from msgspec import structs

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.analyses.run import Run, Steps
from fedchi2_flwr.protocol.labels import (
    MISSING_LOOKALIKES,
    canonical,
    in_natural_order,
    is_number,
    words,
)
from fedchi2_flwr.protocol.question import Block, Question, Variable
from fedchi2_flwr.protocol.rounds.discovery import Discovery
from fedchi2_flwr.protocol.study import Study
from fedchi2_flwr.stats.results import Marginal
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.text import listing

_MOST_COLUMNS_IN_PAIRS = 500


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
            blocks=()
            if self.undeclared
            else tuple(Question.block_of(self.variables, *pair) for pair in self.pairs),
            variables=self.variables,
            missing=study.missing,
            # A refusal would show that one record is there, which epsilon has to hide.
            drop_undeclared=study.drop_undeclared or bool(study.epsilon),
        )


def subject_of(study: Study) -> Subject:
    """Check that the study says what to count."""
    if study.shape is not None:
        _check_shape(study, study.shape)
        return Subject(study)
    names, pairs = _columns(study)
    if len({canonical(name) for name in names}) < len(names):
        raise InputError("the study must name different columns, but names one twice")
    variables = [study.variable(name) for name in names]
    if study.text:
        if phrases := [term for term in study.vocabulary if len(words(term)) != 1]:
            raise InputError(
                f"each term must be one word, but the vocabulary has {listing(phrases)}"
            )
        variables[0] = Variable(study.text, vocabulary=study.vocabulary)
    subject = Subject(study, tuple(variables), tuple(pairs))
    for setting in ("marginals", "expected", "epsilon"):
        if subject.undeclared and getattr(study, setting):
            raise InputError(
                f"with {setting}, levels must be declared in a study file, and those of "
                f"{listing(variable.name for variable in subject.undeclared)} are not"
            )
    return subject


def _check_shape(study: Study, shape: tuple[int, ...]) -> None:
    if study.x or study.y or study.columns or study.text:
        raise InputError("give either a shape or column names, not both")
    wanted = {"test": 2, "screen": 3, "select": 3}.get(study.analysis, 1)
    if len(shape) != wanted:
        raise InputError(f"analysis {study.analysis!r} needs {wanted}-D counts, not {shape}")
    if min(shape[-2:]) < 2:
        sides = "two levels" if wanted == 1 else "two rows and two columns"
        raise InputError(f"a test needs at least {sides}, and the counts have the shape {shape}")


def _columns(study: Study) -> tuple[list[str], list[tuple[int | None, int]]]:
    """Return the columns to read, and which of them make the rows and columns of each table."""
    if study.analysis == "test":
        if not study.x or not study.y:
            raise InputError(
                "name two columns with x and y, or give the shape of the sites' tables"
            )
        return [study.x, study.y], [(0, 1)]
    if study.analysis not in ("screen", "select"):
        if not study.x or study.y:
            raise InputError(f"analysis {study.analysis!r} takes one column, named with x")
        return [study.x], [(None, 0)]
    features = [*filter(None, [study.text]), *study.columns]
    if study.x:
        raise InputError(f"analysis {study.analysis!r} takes columns and y, and not x")
    if study.y and features:
        return [*features, study.y], [(place, len(features)) for place in range(len(features))]
    if study.analysis == "select" or study.text or len(features) < 2:
        raise InputError("name the columns, and with y the label to test them against")
    if len(features) > _MOST_COLUMNS_IN_PAIRS:
        raise InputError(f"all pairs are screened for at most {_MOST_COLUMNS_IN_PAIRS} columns")
    return features, list(combinations(range(len(features)), 2))


def settle(subject: Subject, run: Run) -> Steps[Question]:
    """Discover the levels that are not declared."""
    if subject.undeclared:
        study = run.study
        request = Discovery(
            question=subject.question(),
            purpose=study.method_for_policy,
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
    texts = [label for label in labels if not re.match(r"[<>≤≥\[(+-]? ?[0-9]", label)]
    if len(texts) <= 2 <= sum(map(is_number, labels)):
        suspects += [text for text in texts if text not in suspects]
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

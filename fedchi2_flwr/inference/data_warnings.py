"""Warnings about the sites' data, from the pooled labels and from the checks on the data.

They are worked out on the analyst's side, from what the run has already opened.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

from fedchi2_flwr.errors import InputError, TooFewRecordsError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.releases.data_checks import CheckResults, Coding
from fedchi2_flwr.results.base import Result
from fedchi2_flwr.study import lookalikes
from fedchi2_flwr.study.data_issues import IssueKind
from fedchi2_flwr.study.derivations import inputs_of
from fedchi2_flwr.study.labels import as_written, canonical, is_exact
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.subgroups import meant_as_list
from fedchi2_flwr.study.variables import Variable

# A level that no site has beside another is a group only with this many records.
_FEWEST_IN_A_GROUP = 10

_LOOKS_MISSING = Template(
    "looks-missing",
    "In {column!r}, {labels:list} counted as a level, but looks like a mark for a missing value. "
    "If it is one, name it with --missing.",
)
_GROUP_LOOKS_MISSING = Template(
    "group-looks-missing",
    "In {column!r}, {labels:list} counted as a group of its own, but may stand for a missing "
    "value. If so, name it with --missing; if not, declare the column's levels in a study file.",
)
_SAME_NUMBER = Template(
    "same-number",
    "In {column!r}, {labels:list} counted as separate levels, but some spell the same number. If "
    "they are the same, join them with aliases in a study file.",
)
_SAME_LETTERS = Template(
    "same-letters",
    "In {column!r}, {labels:list} counted as separate levels, but some differ only in accents. If "
    "they are the same, join them with aliases in a study file.",
)
_SIMILAR_CLASSES = Template(
    "similar-classes",
    "In {column!r}, {labels:list} counted as separate classes. If some are one class in two "
    "spellings, the result is wrong: give it one name at every client.",
)
_CODED_APART = Template(
    "coded-apart",
    "In {column!r}, the sites fall into groups that share no level: {groups:groups}. If they use "
    "different codes for the same thing, the result is wrong: join the codes with aliases in a "
    "study file, or with a site's mapping.",
)
_NOBODY_HAS = Template(
    "value-not-found",
    "No record has {value!r} in {column!r}, which the subgroup names. Check its spelling.",
)
_NOBODY_HAS_EITHER = Template(
    "value-with-or-not-found",
    "No record has {value!r} in {column!r}, which the subgroup names as one value. For several, "
    "write `in {listed}`, or `not in {listed}`.",
)
_NOBODY_MATCHES = Template(
    "compared-value-not-found",
    "No record has {value!r} in {column!r}, which a formula names. Check its spelling.",
)
_CODING_UNCHECKED = Template(
    "coding-unchecked",
    "Whether the sites code {columns:list} alike was not checked, since {reason}.",
    informs=True,
)
_SCALED_APART = Template(
    "scaled-apart",
    "In {column!r}, the numbers of some sites hardly overlap with those of others. If they use "
    "different units, the result is wrong: `fedchi2 check` shows each site its quartiles, and "
    "`factor` in a site's mapping converts its numbers. If a site writes 0 or another code for a "
    "missing value, list it under the column's `missing` in a study file. If the sites' "
    "populations do differ that much, give the column a `range` there that does not start at 0.",
)
_SCALE_UNCHECKED = Template(
    "scale-unchecked",
    "Whether the sites give {columns:list} in the same unit was not checked, since some site's "
    "policy or approval does not allow it. A narrow `range` in a study file catches a wrong unit "
    "too.",
    informs=True,
)


def refuse_twins(variable: Variable) -> None:
    """Refuse levels that were found in the data, if two of them almost surely are one."""
    if variable.verbatim:
        return
    if twins := lookalikes.twins([label for label in variable.labels if not is_exact(label)]):
        raise InputError(lookalikes.spelt_in_several_ways(variable.name, twins))


def refuse_mixed_classes(variable: Variable, spelt_out: Collection[str]) -> None:
    """Refuse named classes beside other levels that were found, unless the study spells those out.

    Nothing says whether one client's 0 is another's "cat", or even its "0": a `ClassLabel` may have
    given "0" any code.
    """
    known = set(map(variable.key, spelt_out))
    has_names = any(map(is_exact, variable.labels))
    if has_names and not all(is_exact(label) or label in known for label in variable.labels):
        raise InputError(
            f"in column {variable.name!r}, some classes are names, and others are numbers or were "
            "read by from_records, so they cannot be matched. Have every client pass names to "
            "from_labels, or every client numbers. A ClassLabel counts as names"
        )


def about_labels(variable: Variable) -> list[Notice]:
    """Warn of levels that look like a mark for a missing value, or like one another."""
    if variable.holds_numbers:
        return []
    suspects = [(_LOOKS_MISSING, _like_missing(variable))]
    if any(map(is_exact, variable.labels)):
        suspects.append((_SIMILAR_CLASSES, _similar_classes(variable.labels)))
    elif not variable.verbatim:
        suspects.append((_SAME_NUMBER, _with_same_number(variable.labels)))
        suspects.append((_SAME_LETTERS, _with_same_letters(variable.labels)))
    return [warning(column=variable.name, labels=labels) for warning, labels in suspects if labels]


def about_groups(variable: Variable) -> list[Notice]:
    """Warn of further levels, such as "unknown", in a grouping column that declares none."""
    if variable.holds_numbers:
        return []
    labels = [canonical(label) for label in variable.labels]
    warned_of = lookalikes.like_missing(labels)
    suspects = [label for label in lookalikes.like_no_answer(labels) if label not in warned_of]
    return [_GROUP_LOOKS_MISSING(column=variable.name, labels=suspects)] if suspects else []


def about_unlabelled(variable: Variable) -> list[Notice]:
    """Warn of -1 beside classes that are numbered from 0, where it usually marks no class."""
    labels = variable.labels
    negative = [label for label in labels if label.startswith("-")]
    if negative == ["-1"] and "0" in labels and "-1" not in _like_missing(variable):
        return [_GROUP_LOOKS_MISSING(column=variable.name, labels=negative)]
    return []


def about_checks(
    checks: CheckResults, question: Question, axes: Collection[int], result: Result
) -> Iterator[Notice]:
    """Yield what the checks on the data found, as far as it concerns one analysis.

    `axes` are the positions of that analysis's variables, and `result` is what it gave.
    """
    used = _names_used(question, axes)
    for kind, place in checks.issues:
        name = None if place is None else question.names[place]
        if name is None or canonical(name) in used:
            yield kind.notice(name)
    yield from _about_named_values(checks, question, used)
    yield from _about_scales(checks, question, used)

    all_coded = question.checks.coded if question.checks else ()
    coded = [place for place in all_coded if place in axes]
    if checks.coding is None:
        yield from _unchecked(question, coded, "some site's policy does not set check-coding")
        return
    totals = _level_totals(result)
    for place in coded:
        yield from _about_coding(question.variables[place], checks.coding[place], totals)
    too_large = [place for place in coded if checks.coding[place].groups is None]
    yield from _unchecked(question, too_large, "there are too many levels")


def naming_the_subgroup(
    error: TooFewRecordsError, question: Question, checks: CheckResults | None
) -> TooFewRecordsError:
    """Return the error to report, which blames no column if the subgroup may be empty."""
    records = checks.records if checks else None
    if not question.where or records:
        return error
    is_empty = f"no record meets the condition {' and '.join(map(str, question.where))}"
    if records == 0:
        return TooFewRecordsError(is_empty + question.advice_on_or)
    return TooFewRecordsError(
        f"either {is_empty}, or in that subgroup {error}{question.advice_on_or}"
    )


def _names_used(question: Question, axes: Collection[int]) -> set[str]:
    """Return the canonical names on which an analysis of the variables at `axes` rests."""
    variables = [question.variables[axis] for axis in axes]
    variables += [condition.variable for condition in question.conditions]
    variables += inputs_of(variables, question.definition)
    return {canonical(variable.name) for variable in variables}


def _about_named_values(
    checks: CheckResults, question: Question, used: set[str]
) -> Iterator[Notice]:
    for (condition, value), is_held in zip(question.named_values, checks.held, strict=True):
        name = condition.variable.name
        if not is_held and canonical(name) in used:
            if condition not in question.conditions:
                yield _NOBODY_MATCHES(column=name, value=value)
            elif listed := meant_as_list(value):
                yield _NOBODY_HAS_EITHER(column=name, value=value, listed=listed)
            else:
                yield _NOBODY_HAS(column=name, value=value)


def _about_scales(checks: CheckResults, question: Question, used: set[str]) -> list[Notice]:
    if checks.scaled_apart is not None:
        return [
            _SCALED_APART(column=name) for name in checks.scaled_apart if canonical(name) in used
        ]
    unchecked = [name for name in scale_check.columns(question) if canonical(name) in used]
    return [_SCALE_UNCHECKED(columns=unchecked)] if unchecked else []


def _like_missing(variable: Variable) -> list[str]:
    if any(map(is_exact, variable.labels)):
        # A study must name a class exactly to leave it out, so the warning does too.
        names = list(map(as_written, variable.labels))
        marks = lookalikes.like_missing(list(map(canonical, names)))
        return [name for name in names if canonical(name) in marks]
    suspects = lookalikes.like_missing([canonical(label) for label in variable.labels])
    return [label for label in suspects if label != canonical(variable.other or "")]


def _similar_classes(labels: Sequence[str]) -> list[str]:
    """Return the names that would be joined, refused or warned of in a file of records."""
    names = list(map(as_written, labels))
    keys = list(dict.fromkeys(map(canonical, names)))
    twins = lookalikes.twins(keys)
    similar = {*twins, *twins.values(), *_with_same_number(keys), *_with_same_letters(keys)}
    similar.update(canonical(group[0]) for group in lookalikes.alike(names, canonical))
    return sorted((name for name in names if canonical(name) in similar), key=canonical)


def _with_same_number(labels: Sequence[str]) -> list[str]:
    """Return labels such as 01 beside 1, or 1,5 beside 1.5."""

    def number(label: str) -> str:
        return canonical(label.replace(",", ".").lstrip("0") or "0")

    numerals = [label for label in labels if label.replace(",", "").replace(".", "").isdecimal()]
    alike = set(chain.from_iterable(lookalikes.alike(numerals, number)))
    return [label for label in labels if label in alike]


def _with_same_letters(labels: Sequence[str]) -> list[str]:
    """Return labels such as Zurich beside Zürich."""
    return list(chain.from_iterable(lookalikes.alike(labels, lookalikes.without_accents)))


def _level_totals(result: Result) -> dict[tuple[str, str], int]:
    """Return the records of each level by (column, level), with 0 for what is withheld."""
    totals = {}
    for finding in result.findings:
        for marginal in finding.marginals:
            for level, total in zip(marginal.levels, marginal.totals, strict=True):
                totals[marginal.name, level] = total or 0
    return totals


def _about_coding(
    variable: Variable, coding: Coding, totals: Mapping[tuple[str, str], int]
) -> Iterator[Notice]:
    if coding.spelt_in_several_ways:
        levels = [variable.labels[level] for level in coding.spelt_in_several_ways]
        yield IssueKind.MERGED_SPELLINGS.notice(variable.name, levels=levels)
    groups = []
    for group in coding.groups or ():
        labels = [as_written(variable.labels[level]) for level in group]
        if len(labels) > 1 or totals.get((variable.name, labels[0]), 0) >= _FEWEST_IN_A_GROUP:
            groups.append(labels)
    # If each site has a single level, as each phone has one owner, there is nothing to tell.
    if len(groups) > 1 and max(map(len, groups)) > 1:
        yield _CODED_APART(column=variable.name, groups=groups)


def _unchecked(question: Question, places: Sequence[int], reason: str) -> Iterator[Notice]:
    if places:
        names = [question.variables[place].name for place in places]
        yield _CODING_UNCHECKED(columns=names, reason=reason)

"""Completing and checking a study from local data, before a simulated run.

A real site's refusal reaches the analyst only as a flag in a masked sum. Here the data are the
caller's own, so the same checks run first, and their errors and notices may quote the data.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import PurePath

import numpy as np
from msgspec import structs

from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.notices import Notice, Template
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.reading.values import LabelledCode
from fedchi2_flwr.simulation import demo_data, local_files, virtual_sites
from fedchi2_flwr.site.counting import (
    advised_by,
    check_records,
    found_labels,
    testable_columns,
    wanted_by,
)
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.study.data_issues import DataIssue, IssueKind
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.origin import Origin
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.study_wide import Participation
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined

# Reads the wanted columns at every site.
SitesReader = Callable[[Wanted], Iterable[Records]]

_MOST_NOTICES_OF_A_KIND = 10
_MOST_FILES_NAMED = 3
_DEMO_PAIR = ("occupation", "native-country")

_COLUMNS_LEFT_OUT = Template(
    "columns-left-out",
    "Left out {columns:list}: absent at some site, or with too many values. Cut numbers at edges.",
)


def prepared(given: RawSettings, origin: Origin) -> tuple[Study, list[Notice]]:
    """Parse a study, and fill in what local data settle: columns, levels, the number of sites."""
    study = study_from(given)
    if origin.data == "sites":
        return study, []
    if origin.data == "demo":
        study = _with_demo_defaults(study)
    local_files.check_mappings(virtual_sites.sources(origin), origin.reading, origin.files)

    def read_all(wanted: Wanted) -> Iterable[Records]:
        file_count = 1 if origin.data == "demo" else len(origin.data)
        return (virtual_sites.whole_file(origin, index, wanted) for index in range(file_count))

    study, notices = with_default_columns(study, read_all, origin.site_column)
    clients = virtual_sites.natural_count(origin)
    plan = study.planned().plan
    with advised_by(plan):
        if origin.data != "demo" and plan.question.undeclared:
            study = _with_levels_in_stored_order(study, list(_sites(study, origin, clients or 0)))
        study = _with_pooled_levels(study, origin)
    if not clients:
        return study, notices
    asked_for = given.keywords.get("clients", clients)
    if asked_for != clients:
        raise InputError(f"--clients {asked_for} does not match the {clients} sites in the data")
    return study.for_clients(clients), notices


def with_default_columns(
    study: Study, read_all: SitesReader, site_column: str | None = None
) -> tuple[Study, list[Notice]]:
    """Give an analysis that names no columns all those that every site can test.

    The notices name the other columns. The data are read only if some analysis needs them.
    """
    passed_over: list[list[str]] = []

    @cache
    def testable_by_site() -> list[dict[str, bool]]:
        return _testable_by_site(study, read_all, site_column)

    def available(outcome: str | None) -> tuple[str, ...]:
        columns, others = _testable_everywhere(testable_by_site(), (outcome, site_column))
        passed_over.append(others)
        return tuple(columns)

    holds_text = cache(partial(_holds_text, study, read_all))
    analyses = tuple(
        analysis.with_default_columns(available).with_known_text(holds_text)
        for analysis in study.analyses
    )
    completed = structs.replace(study, analyses=analyses)
    notices = []
    for others in filter(None, passed_over):
        # A column can be in the study all the same: as a number, or through a formula.
        used = set(map(canonical, completed.planned().plan.question.names))
        if left_out := [name for name in others if canonical(name) not in used]:
            notices.append(_COLUMNS_LEFT_OUT(columns=left_out))
    return completed, notices


def with_ordered_levels(study: Study, loaded: Sequence[Records]) -> Study:
    """Declare the levels of each column that is an ordered category, in its order and spelling.

    Value labels are no such declaration by the caller, and only put the levels in order.
    """
    question = study.planned().plan.question
    declared = []
    for variable, order in _stored_orders(question, loaded):
        if any(isinstance(level, LabelledCode) for level in order):
            continue
        # Categories such as "a" and "A" would otherwise become one level.
        if len(set(map(canonical, order))) < len(order):
            variable = structs.replace(variable, verbatim=True)
        held = [TypedFrame(site, question).labels(variable).held(site.weights) for site in loaded]
        declared += _in_order(variable, order, held)
    if declared:
        study = _with_variables(study, declared)
    return _with_levels_in_stored_order(study, loaded)


def _with_levels_in_stored_order(study: Study, loaded: Sequence[Records]) -> Study:
    """Find the levels that discovery would, but keep the order in which the files store them."""
    question = study.planned().plan.question
    most_levels = study.common.counting.max_levels
    ordered = []
    for variable, order in _stored_orders(question, loaded):
        found = [found_labels(site, variable, question, most_levels) for site in loaded]
        orders = [site.column(variable.name).order for site in loaded]
        # Sites that may code the column in different ways are left to the coding check.
        if _all_equal(found) or _all_equal(orders):
            ordered += _in_order(variable, order, found)
    return _with_found_levels(study, ordered) if ordered else study


def _stored_orders(
    question: Question, loaded: Sequence[Records]
) -> Iterator[tuple[Variable, tuple[str, ...]]]:
    """Yield each column without declared levels that some site stores with an order."""
    for variable in question.undeclared:
        if not (variable.formula or variable.aliases):
            orders = [site.column(variable.name).order for site in loaded]
            if order := max(orders, key=len, default=()):
                yield variable, order


def check_simulation(study: Study, origin: Origin, clients: int) -> list[Notice]:
    """Refuse a simulation that is bound to fail, and return the notices on its data."""
    check_participation(clients, virtual_sites.leaving(origin, clients), study.common.participation)
    return check_sites(_sites(study, origin, clients), study)


def check_sites(loaded: Iterable[Records], study: Study) -> list[Notice]:
    """Raise what a site would. Return each data issue in full, once for all sites that have it."""
    plan = study.planned().plan
    files_with: dict[DataIssue, list[str]] = {}
    counted = 0
    for site in loaded:
        for issue in check_records(site, plan):
            files_with.setdefault(issue, []).append(PurePath(site.origin).name)
        counted += int(TypedFrame(site, plan.question).weights.sum())
    # The notices are exact, so they stay out of a differentially private result.
    if study.common.protection.epsilon:
        return []
    _refuse_empty_subgroup(plan.question, counted)
    notices_of: dict[IssueKind, list[Notice]] = {}
    for issue, files in files_with.items():
        notices_of.setdefault(issue.kind, []).append(issue.in_full(_files_in_words(files)))
    shown = []
    for notices in notices_of.values():
        shown += notices[:_MOST_NOTICES_OF_A_KIND]
    return shown


def check_participation(
    clients: int, leaving: Mapping[int, str], participation: Participation
) -> None:
    """Refuse a simulation in which too few clients would finish, given those that are `leaving`."""
    quorum = participation.quorum(clients)
    if not leaving.keys() <= set(range(clients)):
        raise InputError(f"dropped must list indices from 0 to {clients - 1}")
    if clients - len(leaving) < quorum.fewest:
        raise InputError(
            f"too many dropouts: {len(leaving)} of {clients} clients leave, but at least "
            f"{quorum.fewest} must finish (max_dropout={participation.max_dropout:.3g}, "
            f"min_clients={participation.min_clients})"
        )


def _refuse_empty_subgroup(question: Question, counted: int) -> None:
    """Name the conditions, where a later step could only find that some column has no values."""
    if counted or not question.where:
        return
    conditions = joined(list(map(str, question.where)))
    if len(question.where) > 1:
        raise InputError(
            f"no record meets the conditions {conditions} together{question.advice_on_or}"
        )
    raise InputError(f"no record meets the condition {conditions}{question.advice_on_or}")


def _all_equal(items: Sequence[object]) -> bool:
    return all(item == items[0] for item in items)


def _in_order(
    variable: Variable, order: Sequence[str], found_by_site: Iterable[Iterable[str]]
) -> list[Variable]:
    """Declare the labels that were found, or return nothing if one has no place in the order."""
    found = set[str]().union(*found_by_site)
    levels = tuple(str(level) for level in order if variable.key(level) in found)
    if not levels or sorted(map(variable.key, levels)) != sorted(found):
        return []
    return [structs.replace(variable, levels=levels)]


def _sites(study: Study, origin: Origin, clients: int) -> Iterable[Records]:
    """Return each site's records, or all records as one site if they are dealt out at random."""
    wanted = wanted_by(study.planned().plan.question)
    if origin.is_pooled:
        return [virtual_sites.pooled(origin, wanted)]
    return (virtual_sites.records(origin, wanted, client, clients) for client in range(clients))


def _files_in_words(files: list[str]) -> str:
    names = list(dict.fromkeys(files))
    if len(names) <= _MOST_FILES_NAMED:
        return joined(names)
    return f"{names[0]} and {len(names) - 1:,} others"


def _holds_text(study: Study, read_all: SitesReader, name: str) -> bool:
    """Say whether a column without a definition of its own kind has labels, and no number."""
    counting = study.common.counting
    variable = counting.variable(name)
    if variable.labels or variable.formula:
        return False
    question = Question(variables=(variable,), missing=counting.missing)
    has_labels = False
    for site in read_all(Wanted((name,), unbounded=(name,))):
        measured = TypedFrame(site, question).measured(structs.replace(variable, numeric=True))
        if not np.isnan(measured.exact).all():
            return False
        has_labels |= bool(measured.unread.is_present.any())
    return has_labels


def _testable_by_site(
    study: Study, read_all: SitesReader, site_column: str | None
) -> list[dict[str, bool]]:
    """Say of each site's columns whether the study could test them."""
    counting = study.common.counting
    if study.common.protection.epsilon:
        # The choice of columns must not depend on the records, so the declared ones are taken.
        return [{variable.name: True for variable in counting.variables}]
    # Of two definitions of one column, the first holds.
    by_name = {canonical(variable.name): variable for variable in reversed(counting.variables)}
    question = Question(variables=tuple(by_name.values()), missing=counting.missing)
    declared_names = [variable.name for variable in question.columns]
    # A column that has too many values for its bound makes the reader start again.
    numeric = [
        name
        for analysis in study.analyses
        for setting in ("numeric", "medians")
        for name in getattr(analysis, setting, ())
    ]
    unbounded = (*declared_names, *numeric, site_column or "")
    wanted = Wanted(unbounded=unbounded, chooses_columns=True)
    return [testable_columns(site, question, counting.max_levels) for site in read_all(wanted)]


def _testable_everywhere(
    sites: list[dict[str, bool]], excluded: Iterable[str | None]
) -> tuple[list[str], list[str]]:
    """Return the columns that every site can test, and the others. Neither has the `excluded`."""
    spellings = {}
    testable_keys = []
    for site in sites:
        spellings.update({canonical(name): name for name in site})
        testable_keys.append({canonical(name) for name, is_testable in site.items() if is_testable})
    for name in excluded:
        spellings.pop(canonical(name or ""), None)
    columns = []
    others = []
    for key, spelling in spellings.items():
        if all(key in keys for keys in testable_keys):
            columns.append(spelling)
        else:
            others.append(spelling)
    return columns, others


def _with_demo_defaults(study: Study) -> Study:
    """Name the demo's pair of columns where the study names none, and declare its public levels."""
    analyses = tuple(analysis.with_default_pair(*_DEMO_PAIR) for analysis in study.analyses)
    study = structs.replace(study, analyses=analyses)
    declared = []
    for name in demo_data.columns():
        variable = study.common.counting.variable(name)
        if not (variable.size or variable.aliases or variable.missing):
            declared.append(structs.replace(variable, levels=demo_data.levels(variable.name)))
    return _with_found_levels(study, declared)


def _with_pooled_levels(study: Study, origin: Origin) -> Study:
    """Dealing records out at random makes no real sites, so their levels are no secret."""
    question = study.planned().plan.question
    if not (origin.is_pooled and question.undeclared):
        return study
    records = virtual_sites.pooled(origin, wanted_by(question))
    _refuse_empty_subgroup(question, int(TypedFrame(records, question).weights.sum()))
    most_levels = study.common.counting.max_levels
    declared = [
        variable.with_levels(found_labels(records, variable, question, most_levels))
        for variable in question.undeclared
    ]
    return _with_found_levels(study, declared)


def _with_found_levels(study: Study, variables: Sequence[Variable]) -> Study:
    """Declare these variables, and note that their levels came from the data."""
    common = _with_variables(study, variables).common
    names = (*common.found_in_data, *(variable.name for variable in variables))
    return structs.replace(study, common=structs.replace(common, found_in_data=names))


def _with_variables(study: Study, variables: Sequence[Variable]) -> Study:
    """Put these variables before the study's own, so that they hold for its tables.

    Its own stay, since conditions and formulas go by those where levels came from the data.
    """
    common = study.common
    counting = structs.replace(common.counting, variables=(*variables, *common.counting.variables))
    return structs.replace(study, common=structs.replace(common, counting=counting))

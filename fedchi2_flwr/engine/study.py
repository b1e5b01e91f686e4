"""A study: its analyses and what they have in common. Flat settings are parsed here, once.

Settings come from three places. From the weakest to the strongest, they are the top level of a
study file, an entry of its list `analyses`, and the keywords or command-line options.
"""

import os
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Union

import msgspec
import numpy as np
from msgspec import structs

from fedchi2_flwr.analyses import ANALYSES
from fedchi2_flwr.analyses.analysis import Analysis
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.planning.builder import PlanBuilder
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.study.question import Table
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.settings import (
    Section,
    Setting,
    Settings,
    build,
    converted,
    declared,
    refuse_unknown,
)
from fedchi2_flwr.study.study_wide import StudyWideSettings
from fedchi2_flwr.study.toml_files import read_text, with_listed_variables

# msgspec needs the exact union and choices, which a type checker cannot compute.
if TYPE_CHECKING:
    AnyAnalysis = Analysis
    AnalysisName = str
else:
    AnyAnalysis = Union[ANALYSES]  # noqa: UP007
    AnalysisName = Literal[tuple(dict.fromkeys(kind.asked_as for kind in ANALYSES))]


class Choice(Settings, frozen=True):
    """Which analyses to run. On the command line, the command says so."""

    analysis: Annotated[AnalysisName, Setting(Section.COUNTING, "What to run.", option=False)] = (
        "test"
    )
    analyses: Annotated[
        tuple[dict[str, Any], ...],
        Setting(
            Section.COUNTING,
            "Several analyses that share their sums, each with its own settings.",
            option=False,
            in_run_config=False,
            keyword="Sequence[Mapping[str, Any]]",
        ),
    ] = ()


SETTINGS = declared(Choice, *ANALYSES, StudyWideSettings)
_SWITCHES = {kind.switch for kind in ANALYSES if kind.switch}


class ReleaseInUse(NamedTuple):
    """The place of a release in the plan, and those of its tables that one analysis asked for."""

    place: int
    tables: tuple[Table, ...]


class Planned(NamedTuple):
    """A plan, and for each analysis the releases that it concludes from."""

    plan: Plan
    uses: list[list[ReleaseInUse]]


def tables_in(uses: Iterable[ReleaseInUse]) -> tuple[Table, ...]:
    """Return the tables of all of one analysis's releases."""
    return tuple(table for use in uses for table in use.tables)


class Study(msgspec.Struct, frozen=True, dict=True):
    """Everything that an analyst asks for in one run, parsed and checked."""

    analyses: tuple[AnyAnalysis, ...]
    common: StudyWideSettings

    def planned(self) -> Planned:
        """Return the one plan that serves all the analyses, or raise InputError if none can."""
        return self._planned

    @cached_property
    def _planned(self) -> Planned:
        builder = PlanBuilder(self.common)
        wanted = [analysis.releases(builder) for analysis in self.analyses]
        plan, places = builder.finish([release for own in wanted for release in own])
        for variable in plan.question.definitions:
            variable.refuse_ambiguous_aliases()
        in_order = iter(places)
        uses = [[ReleaseInUse(next(in_order), each.tables) for each in own] for own in wanted]
        for analysis, own_uses in zip(self.analyses, uses, strict=True):
            analysis.check_tables(plan.question, tables_in(own_uses))
        return Planned(plan, uses)

    def for_clients(self, clients: int) -> "Study":
        """Return the study with its number of clients fixed."""
        participation = structs.replace(self.common.participation, clients=clients)
        return self._with_common(participation=participation)

    def with_analysis(self, place: int) -> "Study":
        """Return the study with only one of its analyses."""
        return structs.replace(self, analyses=(self.analyses[place],))

    def simulated(self) -> "Study":
        """Return the study with a fresh seed, unless it has its own.

        Virtual sites need no standard sketch, so their repeated runs can be independent.
        """
        if self.common.seed is not None:
            return self
        return self._with_common(seed=secrets.randbits(62))

    def without_ledger(self) -> "Study":
        """Return the study as it is sent off to run. The ledger stays with the analyst."""
        return self._with_common(error_rate=structs.replace(self.common.error_rate, ledger=None))

    def _with_common(self, **changes: Any) -> "Study":
        return structs.replace(self, common=structs.replace(self.common, **changes))


def study_from(given: RawSettings) -> Study:
    """Parse a user's settings into a study.

    Keywords must all apply. A study file may also hold settings for other analyses.
    """
    given.leave_origin_to_sites()
    settings = _top_level_settings(given)
    entries = _chosen_entries(given, settings)
    if settings.get("min_cell") is None and settings.get("epsilon") is None:
        usual = max(_kind(settings | entry).usual_min_cell for entry in entries)
        settings["min_cell"] = usual or None
    common = build(StudyWideSettings, settings)
    keywords = {name: settings[name] for name in given.keywords.keys() - {"analyses"}}
    analyses: list[Analysis] = []
    for number, entry in enumerate(entries, start=1):
        try:
            analyses.append(_analysis(settings, entry, keywords, common))
        except InputError as error:
            if len(entries) == 1:
                raise
            family = f"{keywords['analysis']!r} " if "analysis" in keywords else ""
            raise InputError(f"{error} (in {family}analysis {number} of {len(entries)})") from None
    if keywords.get("ledger"):
        _refuse_unsuited_to_a_ledger(analyses)
    return Study(tuple(analyses), common)


def _refuse_unsuited_to_a_ledger(analyses: Iterable[Analysis]) -> None:
    for analysis in analyses:
        if not analysis.suits_a_ledger:
            raise InputError(
                f"a ledger cannot take this run of analysis {analysis.name!r}; leave out the "
                "ledger, which is for χ² tests, single fits and screenings, with any method but "
                "'paper'"
            )


def _top_level_settings(given: RawSettings) -> dict[str, Any]:
    """Merge the file's top level and the keywords, with shorthands written out."""
    levels_in_file = given.from_file.pop("levels", None)
    levels = given.keywords.pop("levels", levels_in_file)
    settings = given.from_file | given.keywords
    refuse_unknown(settings, SETTINGS)
    settings = _expanded(settings)
    if levels is not None:
        settings["variables"] = _with_levels_of_x(settings, levels)
    return settings


def _chosen_entries(given: RawSettings, settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the own settings of each analysis to run.

    A keyword `analysis` picks the entries of its family. With no entry, one analysis runs on the
    top-level settings alone.
    """
    entries = [
        {name.replace("-", "_"): value for name, value in entry.items()}
        for entry in build(Choice, settings).analyses
    ]
    if "analysis" in given.keywords:
        files_family = given.from_file.get("analysis", "test")
        wanted = given.keywords["analysis"]
        entries = [entry for entry in entries if entry.get("analysis", files_family) == wanted]
    return entries or [{}]


def _analysis(
    shared: Mapping[str, Any],
    entry: dict[str, Any],
    keywords: Mapping[str, Any],
    common: StudyWideSettings,
) -> Analysis:
    """Parse one analysis, and refuse what was asked of it and it cannot do."""
    refuse_unknown(entry, SETTINGS)
    study_wide = entry.keys() & {*declared(StudyWideSettings), "analyses"}
    if study_wide:
        raise InputError(f"{min(study_wide)} holds for a whole study; set it outside `analyses`")
    explicit = {**_expanded(entry), **keywords}
    settings = {**shared, **explicit}
    kind = _kind(settings)
    _refuse_stray_settings(kind, settings, explicit)
    if common.protection.epsilon and not kind.takes_epsilon:
        raise InputError(f"epsilon does not apply to analysis {kind.name!r}")
    if common.protection.checks_cells and not kind.takes_min_cell:
        raise InputError(
            f"min_cell does not apply to analysis {kind.name!r}, which cannot hide small counts; "
            "it runs only at sites whose policy sets no min-cell"
        )
    return build(kind, settings)


def _refuse_stray_settings(
    kind: type[Analysis], settings: Mapping[str, Any], explicit: Collection[str]
) -> None:
    """Refuse a setting that the analysis does not take, if it was meant for that analysis.

    The `explicit` ones were. One at a file's top level may serve another analysis, unless it is a
    switch such as `strata`: a test that ignored it would answer another question.
    """
    for name in sorted(settings.keys() - declared(Choice, kind, StudyWideSettings).keys()):
        declaration = SETTINGS[name]
        value = converted(name, declaration.annotation, settings[name])
        is_set = value not in (declaration.default, "")
        is_meant = name in explicit or (name in _SWITCHES and kind.relates_columns)
        if is_set and is_meant and declaration.setting.stray == "refused":
            rule = f"{name} does not apply to analysis {kind.name!r}"
            if kind.switch:
                # The user never wrote that name, but chose the analysis by this setting.
                rule += f", which {kind.switch} asks for; leave out one of the two"
            raise InputError(rule)


def _kind(settings: Mapping[str, Any]) -> type[Analysis]:
    """Return the family's first variant whose switch is set, or else its plain analysis."""
    family = build(Choice, {"analysis": settings.get("analysis", "test")}).analysis
    kinds = [kind for kind in ANALYSES if kind.asked_as == family]
    for kind in kinds:
        if kind.switch and settings.get(kind.switch):
            return kind
    return next(kind for kind in kinds if not kind.switch)


def _expanded(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn the shorthands that users may write into the declared types."""
    settings = dict(with_listed_variables(settings))
    expected = settings.get("expected", {})
    if not isinstance(expected, Mapping):
        try:
            rows = np.atleast_2d(np.asarray(expected, float)).tolist()
        except (TypeError, ValueError):
            raise InputError("expected must be positive numbers, one for each level") from None
        settings["expected"] = {str(place): row for place, row in enumerate(rows)}
    for name in ("where", "strata", "interaction"):
        if isinstance(settings.get(name), str):
            settings[name] = [settings[name]]
    if isinstance(settings.get("reference"), list | tuple):
        settings["reference"] = _references(settings["reference"])
    if "times" in settings:
        settings["times"] = _times(settings["times"])
    vocabulary = settings.get("vocabulary")
    if isinstance(vocabulary, str | os.PathLike):
        settings["vocabulary"] = read_text(vocabulary).split()
    return settings


def _times(given: object) -> list[object]:
    """Turn one number, or text such as "90,180" as options and run configs have it, into a list."""
    if given is None:
        return []
    times: list[object] = []
    for item in np.atleast_1d(np.asarray(given, object)):
        if isinstance(item, str):
            times += [_time(piece.strip()) for piece in item.split(",")]
        else:
            times.append(item)
    return times


def _time(text: str) -> float:
    # Three years written as 1,095 would otherwise become the times 1 and 95.
    if re.match(r"0\d", text):
        raise InputError(f"`times` has {text!r}; commas part the times, so write 1095 for 1,095")
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"`times` are plain numbers in the unit of `time`, as in 90,180,365, unlike {text!r}"
        ) from None


def _references(listed: Sequence[object]) -> object:
    """Turn ["sex=F", "ward=B"] into levels by column. A single one may be a level with an "="."""
    if len(listed) <= 1:
        return listed[0] if listed else None
    levels: dict[str, str] = {}
    for item in listed:
        name, _, level = str(item).partition("=")
        if not (name and level) or name in levels:
            raise InputError(
                f"several references are written as COLUMN=LEVEL, one for each column, unlike "
                f"{item!r}"
            )
        levels[name] = level
    return levels


def _with_levels_of_x(settings: Mapping[str, Any], levels: object) -> list[Any]:
    """Declare the levels of x, as `fedchi2 fit --expected` gives them. Its aliases stay."""
    name = settings.get("x") or "x"
    variables = list(settings.get("variables", ()))
    definitions = (own for own in variables if isinstance(own, dict) and own.get("name") == name)
    # Of two definitions of a column, the first holds.
    return [{**next(definitions, {}), "name": name, "levels": levels}, *variables]

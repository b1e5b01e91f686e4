"""The run behind a result in words: who took part, what was left out, and what to beware of."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from fedchi2_flwr import small_counts
from fedchi2_flwr.render.document import Fact, TextTable
from fedchi2_flwr.render.markdown import markdown_list, markdown_table
from fedchi2_flwr.results import phrases
from fedchi2_flwr.results.definitions import derivation_sentences
from fedchi2_flwr.results.finding import Finding
from fedchi2_flwr.results.run_record import RunRecord
from fedchi2_flwr.text import joined

_SITES_SHOWN = 12


def is_stratified_by_column(run: RunRecord) -> bool:
    """Say whether the strata need naming. An analysis's own words cover strata by site alone."""
    return run.stratified_by not in ((), ("site",))


def scope_facts(run: RunRecord) -> Iterator[Fact]:
    """Name the strata, subgroup, formulas and ranges, without which the answer would be misread."""
    if is_stratified_by_column(run):
        yield Fact("strata", joined(run.stratified_by))
    if run.where:
        yield Fact("subgroup", joined(run.where))
    for definition in run.definitions:
        if definition.formula:
            yield Fact("derived", f"{definition.name} = {definition.formula}", is_prose=True)
        if definition.range:
            yield Fact("range", definition.range_in_brief)


def standing_alone(table: TextTable, run: RunRecord) -> TextTable:
    """Add the subgroup, formulas and ranges to the notes of a table that is saved by itself."""
    scope = []
    if run.where:
        scope.append(_subgroup_sentence(run))
    scope += derivation_sentences(run.definitions)
    altering = [each for each in run.definitions if each.outside in ("clip", "missing")]
    scope += [definition.range_in_full for definition in altering]
    return replace(table, notes=[*scope, *table.notes])


def markdown_with_warnings(table: TextTable, run: RunRecord) -> str:
    """Return a table that is saved by itself, followed by any warnings and notes of its run."""
    warnings = markdown_list("Warnings", without_quiet(run.warnings, run))
    notes = markdown_list("Notes", without_quiet(run.notes, run))
    return "\n".join(filter(None, [markdown_table(table), warnings, notes]))


def run_facts(run: RunRecord, verbose: bool) -> Iterator[Fact]:
    """State the protection and who took part and, if `verbose`, the traffic."""
    if run.epsilon is not None:
        yield Fact("privacy", f"ε = {run.epsilon:g}, δ = {run.delta:g}")
    if run.min_cell_rule:
        yield Fact("small counts", run.min_cell_rule.with_leaks, is_prose=True)
    elif run.min_cell:
        yield Fact("small counts", small_counts.promise_in_brief(run.min_cell), is_prose=True)
    if run.sites:
        sites = ", ".join(run.sites[:_SITES_SHOWN])
        if len(run.sites) > _SITES_SHOWN:
            sites += f" and {len(run.sites) - _SITES_SHOWN:,} more"
        yield Fact("sites", sites)
    yield from _data_release_facts(run, _SITES_SHOWN)
    if verbose or not run.sites or run.clients_finished < run.clients_started:
        yield Fact("clients", f"{run.clients_finished:,} of {run.clients_started:,} finished")
    if verbose:
        volume = f"{_size(run.bytes_up)} up and {_size(run.bytes_down)} down in all"
        yield Fact("traffic", f"{run.exchanges} exchanges, {volume}")
    if run.fleet:
        yield from run.fleet.facts()


def provenance_facts(run: RunRecord) -> Iterator[Fact]:
    """Say when the result was made, by which version, and from which sites."""
    if run.date:
        yield Fact("date", run.date)
    if run.version:
        yield Fact("version", f"fedchi2-flwr {run.version}")
    yield Fact("sites", ", ".join(run.sites) or f"{run.clients_started:,}, without names")
    yield from _data_release_facts(run, most_sites=run.clients_finished)


def _data_release_facts(run: RunRecord, most_sites: int) -> Iterator[Fact]:
    """Name the data releases, each with its sites unless all have the same or there are many."""
    sites_of: dict[str, list[str]] = {}
    for site, name in run.data_releases.items():
        sites_of.setdefault(name, []).append(site)
    phrases = []
    for name, sites in sorted(sites_of.items()):
        if len(sites) == run.clients_finished:
            phrases.append(f"{name} at every site")
        elif len(sites) > most_sites:
            phrases.append(f"{name} at {len(sites):,} sites")
        else:
            phrases.append(f"{name} at {joined(sites)}")
    if phrases:
        yield Fact("data release", "; ".join(phrases))


def quiet_texts(run: RunRecord) -> set[str]:
    """Return the warnings and notes that the short form leaves out.

    A result keeps the words that it was stored with, so notices are matched to them by position.
    A result of version 0.1 has warnings without notices, and then nothing is left out.
    """
    texts = [*run.warnings, *run.notes]
    if len(texts) != len(run.notices):
        return set()
    warnings_first = sorted(run.notices, key=lambda notice: notice.is_note)
    return {text for notice, text in zip(warnings_first, texts, strict=True) if notice.is_quiet}


def without_quiet(texts: Sequence[str], run: RunRecord) -> list[str]:
    """Return those of the run's warnings or notes that the short form shows."""
    quiet = quiet_texts(run)
    return [text for text in texts if text not in quiet]


def disclosure_lines(run: RunRecord) -> list[str]:
    """Return the disclosure without the lines that are shown as warnings anyway."""
    lines = run.disclosure.splitlines()
    others = [line for line in lines if line not in run.warnings]
    if others != lines:
        others.append("The warnings say what else this run may have revealed.")
    return others


def records_left_out(run: RunRecord, findings: Sequence[Finding], reason: str = "") -> str:
    """Say how many records were left out. `reason` completes "because they", if not as usual."""
    reason = reason or _usual_reason(run)
    if number := phrases.left_out(run.excluded, run.excluded_bounds):
        return f"Records left out because they {reason}: {number}."
    if any(phrases.left_out(finding.excluded, finding.excluded_bounds) for finding in findings):
        return f"Each test leaves out the records that {reason}. Its row has their number."
    return f"Records that {reason} were left out. Their number was not disclosed."


def all_exclusions(run: RunRecord, by_analysis: Sequence[str]) -> Iterator[str]:
    """Put what the analysis left out between the subgroup and the sites that dropped out."""
    if run.where:
        yield _subgroup_sentence(run)
    yield from (each.range_in_full for each in run.definitions if each.outside == "missing")
    yield from by_analysis
    if lost := run.clients_started - run.clients_finished:
        yield f"{lost:,} of {run.clients_started:,} sites dropped out, with all their records."


def _subgroup_sentence(run: RunRecord) -> str:
    return f"Only records with {joined(run.where)} were considered."


def _usual_reason(run: RunRecord) -> str:
    if run.epsilon or (run.study or {}).get("drop_undeclared"):
        return "lack a value, or have one outside the declared levels"
    return "lack a value"


def _size(byte_count: int) -> str:
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:,.1f} MB"
    return f"{byte_count / 1e3:.1f} kB"

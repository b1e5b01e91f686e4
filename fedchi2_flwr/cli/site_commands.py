"""`fedchi2 site`: everything that a site's operator does in a federation."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from fedchi2_flwr.cli import (
    budget_balance,
    data_commands,
    exposure_commands,
    members,
    needed_pins,
    study_list,
)
from fedchi2_flwr.cli.members import Folder, Name, Yes, bullets, say
from fedchi2_flwr.cli.options import given, options_for, takes
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.federation import approval_screen, comparisons, data_notices, first_release, twins
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.member import Member
from fedchi2_flwr.federation.repair import repair as repair_files
from fedchi2_flwr.federation.site_folder import (
    ABOUT_MIN_CELL,
    DEFAULT_MIN_CELL,
    POLICY,
    SETTINGS,
    Site,
)
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.notices import worded
from fedchi2_flwr.screen_sentences import Sentence, Statement
from fedchi2_flwr.site import counting
from fedchi2_flwr.site.judging import BudgetError
from fedchi2_flwr.site.memberships import ExposureError
from fedchi2_flwr.site.pins import PinError
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.settings import declared
from fedchi2_flwr.text import joined, listing

APPROVAL_DAYS = 90
_MOST_DAYS = 3650
# Advice to dismiss a data issue, with its column if it has one, quoted as Python does.
_CONFIRM = re.compile(
    r"""(?:pass )?--confirm ([a-z-]+)(?::('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))?"""
)

app = typer.Typer(no_args_is_help=True, help="Set up and run a site in a federation.")
StudyArgument = Annotated[str, typer.Argument(help="A study file, or an id from `site studies`.")]
AnalystOption = Annotated[str | None, typer.Option(help="Who asks, if the federation has several.")]


@app.command()
@takes(*options_for(declared(Reading).values()))
def init(
    folder: Folder,
    name: Name,
    data: Annotated[Path, typer.Option(help="The site's file of records.")],
    columns: Annotated[list[str], typer.Option(help="The columns that studies may use: A,B,C.")],
    **reading: Any,
) -> None:
    """Make the site's keys, a strict policy and its public card."""
    allowed_columns = given({"columns": columns})["columns"]
    site = Site.set_up(folder, name, data, allowed_columns, given(reading))
    say(f"Wrote {folder / POLICY}: studies need approval, and min-cell = {DEFAULT_MIN_CELL}.")
    say(ABOUT_MIN_CELL)
    members.show_card(site)


@app.command()
def join(folder: Folder, federation_file: Path, yes: Yes = False) -> None:
    """Show a federation file's members and fingerprint, and join it."""
    members.join(Site(folder), federation_file, yes)


@app.command()
def approve(
    folder: Folder,
    study: StudyArgument,
    yes: Yes = False,
    days: Annotated[float, typer.Option(help="How long the approval lasts.")] = APPROVAL_DAYS,
    analyst: AnalystOption = None,
    details: Annotated[
        bool, typer.Option("--details", help="Also show the settings, and each point in full.")
    ] = False,
) -> None:
    """Show what a study would reveal, and approve it."""
    if not 0 < days <= _MOST_DAYS:
        raise InputError(f"--days must be above 0 and at most {_MOST_DAYS}")
    site = Site(folder)
    terms = _terms(site, study, analyst)
    terms.check(site.roster())
    try:
        # Read first, so that the approval covers nothing that came after the screen.
        seen = first_release.seen_now(site, terms)
        other_checks = site.node().history(terms.plan, site.id).other_checks
        exposed_release = ApprovalGate(site, terms).exposed_release
        screen = approval_screen.sections(site, terms)
    except SiteError as error:
        if isinstance(error, PinError):
            say(*needed_pins.lines(site.node(approved=True).policy, terms.offer))
        verdict = f"For the study as it stands, an approval cannot override {folder / POLICY}"
        more = _for_the_operator_alone(site, terms, error)
        raise InputError(f"{error}.{more} {verdict}") from None
    say(f"Study {terms.id}, at {site.name}")
    if any(release.budget for release in terms.plan.possible_releases):
        screen[approval_screen.FOUND] += budget_balance.balance(site.node())
    screen[approval_screen.FOUND] += _about_file(site, terms)
    say(*approval_screen.lines(screen, details), "")
    if not details:
        say("For the settings, and each point in full, add --details. The approval is the same.")
    members.confirm(f"Approve it for {days:g} days?", yes)
    # Unlike the rest, twins only restrict. So a study that ran while the operator read counts too.
    twin_columns = twins.found(site, terms)
    until = site.approvals.approve(terms, days, other_checks, seen, exposed_release, twin_columns)
    say(f"Approved study {terms.id} until {until:%Y-%m-%d %H:%M} UTC.")


@app.command()
def revoke(folder: Folder, study: StudyArgument, analyst: AnalystOption = None) -> None:
    """Withdraw an approval, or decline a study that waits. The site sends nothing new for it."""
    site = Site(folder)
    terms = _terms(site, study, analyst)
    # Where approval is optional, a study that was never listed can run, and so can be revoked.
    if site.approvals.state(terms) is None and site.node().policy.require_approval:
        raise InputError(
            f"the site has no study {terms.id}; take an id from `fedchi2 site studies`"
        )
    site.approvals.revoke(terms)
    say(f"Revoked study {terms.id}.")
    others = [other.id for other in site.approved_on_a_column_of(terms)]
    if others:
        say(f"These share a column with it, and are still approved: {', '.join(others)}.")
        say("To revoke one, give its id.")


app.command()(exposure_commands.accept)


@app.command()
def studies(folder: Folder) -> None:
    """List the studies that wait for approval, and those approved now or before."""
    site = Site(folder)
    entries = list(site.approvals.entries().values())
    for line in study_list.lines(entries):
        say(line)
    if not entries:
        say("No study has been asked or approved yet.")
    # The list is of use even where the policy or the log is not.
    with suppress(SiteError):
        members.warn(*bullets(study_list.refused_by_policy(site, entries)))
        members.warn(*bullets(data_notices.about_approvals(site)))


app.command()(data_commands.status)
app.command()(data_commands.refresh)


@app.command()
def serve(folder: Folder) -> None:
    """Answer approved studies until stopped. No code from the federation is ever run."""
    # Flower is slow to import, and the other commands do without it.
    from fedchi2_flwr.flower.link import site_service

    site_service.serve(Site(folder), members.tell)


@app.command()
def diagnose(folder: Folder) -> None:
    """Say which step of connecting fails, and what to change. No record is read."""
    members.diagnose(Member(folder, "site"))


@app.command()
def repair(folder: Folder, yes: Yes = False) -> None:
    """Make a damaged log or file of approvals usable again. No approval or budget comes back."""

    def confirm(costs: Sequence[str]) -> None:
        say(*bullets(costs))
        members.confirm("Repair?", yes)

    if repair_files(Site(folder), confirm):
        say(f"Repaired. To see what waits for your approval, run `fedchi2 site studies {folder}`.")
    else:
        say("The log and the approvals are sound. Nothing was changed.")


@app.command()
def renew(folder: Folder) -> None:
    """Make new keys, and a new card for the coordinator."""
    members.renew(Site(folder))


def _for_the_operator_alone(site: Site, terms: StudyTerms, error: SiteError) -> str:
    """Say more of a refusal than its analyst may hear, who would learn of other studies."""
    if isinstance(error, BudgetError):
        return "".join(f" {statement.text}" for statement in budget_balance.balance(site.node()))
    if isinstance(error, ExposureError) and (names := comparisons.yet_to_accept(site, terms)):
        return f" Not yet accepted for: {joined(names)}."
    return ""


def _terms(site: Site, study: str, analyst: str | None) -> StudyTerms:
    """Find the study that the operator means, by its file or by its id."""
    if Path(study).exists():
        return _terms_in_file(site, study, analyst)
    entry = site.approvals.find(study)
    if entry is None:
        raise InputError(f"{study} is neither a file nor an id from `fedchi2 site studies`")
    return entry.terms


def _terms_in_file(site: Site, path: str, analyst: str | None) -> StudyTerms:
    study = study_from(RawSettings(path, {}))
    roster = site.roster()
    plan = study.planned().plan
    # The terms name the analyst, and a study file does not.
    analysts = [analyst] if analyst else list(roster.analysts)
    candidates = [
        StudyTerms.of(plan, study.common.participation, roster, name) for name in analysts
    ]
    if len(candidates) > 1:
        candidates = [terms for terms in candidates if site.approvals.state(terms)]
    if len(candidates) != 1:
        raise InputError(f"say who asks, with --analyst and one of {listing(roster.analysts)}")
    return candidates[0]


def _about_file(site: Site, terms: StudyTerms) -> list[Statement]:
    """Say whether the file fits, so that the operator hears of a fault before the analyst does."""
    settings = site.folder / SETTINGS
    found = [_for_a_site(statement, settings) for statement in _fit_of_file(site, terms)]
    named = set(re.findall(r"--([a-z-]+)", " ".join(statement.text for statement in found)))
    if keys := named & {name.replace("_", "-") for name in declared(Reading)}:
        found.append(Sentence.READING_SETTINGS(keys=listing(sorted(keys)), path=settings))
    with suppress(SiteError):
        found.extend(data_notices.for_study(site, terms))
    return found


def _for_a_site(statement: Statement, settings: Path) -> Statement:
    """Reword advice on options for reading a file, since a site keeps those in its `settings`."""

    def as_setting(option: re.Match[str]) -> str:
        issue, column = option.groups()
        entry = f"{issue}:{ast.literal_eval(column)}" if column else issue
        return f"put confirm = [{json.dumps(entry, ensure_ascii=False)}] in {settings}"

    return replace(statement, text=_CONFIRM.sub(as_setting, statement.text))


def _fit_of_file(site: Site, terms: StudyTerms) -> list[Statement]:
    plan = terms.plan
    releases = site.node().data_releases
    release = releases.current() if releases else None
    try:
        records = site.read(counting.wanted_by(plan.question), site.node())
        issues = counting.check_records(records, plan)
    except InputError as error:
        if release:
            return [Sentence.RELEASE_MISFIT(release=release, error=error)]
        return [Sentence.FILE_MISFIT(error=error)]
    source = f"Data release {release} of {records.origin}" if release else records.origin
    found = [Sentence.FILE_FITS(source=source, records=records.weights.sum())]
    found += [Sentence.FILE_ISSUE(issue=worded(issue.in_full(records.origin))) for issue in issues]
    return found

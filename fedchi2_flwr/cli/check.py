"""`fedchi2 check`: how a site's file is read, and what a study would get from it.

It runs offline and writes no log. Its output is for the site's own operator, and can show small
counts and rare labels.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedchi2_flwr.cli import column_summaries, needed_pins
from fedchi2_flwr.cli.members import bullets
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.federation.terms import refuse_stock_settings
from fedchi2_flwr.inference import data_warnings
from fedchi2_flwr.notices import worded
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.reading.records import Records, Wanted
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Offer, Request, Round
from fedchi2_flwr.results.files import check_writable, write_atomically
from fedchi2_flwr.simulation.preparation import with_default_columns
from fedchi2_flwr.site import advice, counting, first_draft, fresh_site, inspection, number_checks
from fedchi2_flwr.site.pins import PinError
from fedchi2_flwr.site.policy import DEFAULT, Policy, read_policy
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.study.data_issues import NONE_RANKED, RankedColumns
from fedchi2_flwr.study.formulas import ValueType
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.settings import build
from fedchi2_flwr.study.study_wide import Counting, Participation
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import listing, printable

_MOST_LEVELS_SHOWN = 40
# Any other setting describes a study.
_SETTINGS_OF_AN_OVERVIEW = {"missing", "max_levels"}


def check(path: Path, options: dict[str, Any]) -> None:
    """Describe a site's whole file or, if the options name a study, what it would disclose.

    Raises
    ------
    SiteError
        Where a deployed site would refuse the study. A study file that comes without a policy is
        judged only by whether the records fit it.
    """
    policy_file = options.pop("policy", None)
    study_file = options.pop("study", None)
    draft = options.pop("draft", None)
    policy = read_policy(policy_file) if policy_file else DEFAULT
    given = RawSettings(study_file, options)
    reading = given.take_reading_of(path)

    def load(wanted: Wanted) -> Records:
        return read(path, replace(wanted, own_columns=policy.columns or ()), reading)

    if not study_file and given.keywords.keys() <= _SETTINGS_OF_AN_OVERVIEW:
        records = load(Wanted())
        rules = build(Counting, given.keywords)
        _show(_overview(records, rules))
        if draft:
            _write_draft(Path(draft), records, rules.missing)
        if policy_file:
            _show(_about_policy(policy, records, from_file=True))
        return
    if draft:
        raise InputError("--draft describes the whole file, so name no columns and no study")
    study, _ = with_default_columns(study_from(given), lambda wanted: [load(wanted)])
    plan = study.planned().plan
    records = load(counting.wanted_by(plan.question))
    _show(_counted(records, plan))
    offer = _offer(policy, plan, study.common.participation)
    if policy.require_approval:
        # Only a federation has approvals.
        refuse_stock_settings(study.common.participation)
    if study_file and not policy_file and (refused := _refusal_by_default(offer)):
        _show(_without_policy(offer, records, refused))
        return
    _show(_disclosure(policy, offer, records, from_file=bool(policy_file)))
    _show(_about_policy(policy, records, from_file=bool(policy_file)))


def _offer(policy: Policy, plan: Plan, participation: Participation) -> Offer:
    """Imagine the server's offer. Unless the study says how many sites it has, there are enough."""
    # Twice what a release needs is enough even after the dropouts that a study may tolerate.
    needed = [2 * release.fewest_sites(plan.question) for release in plan.possible_releases]
    enough = max(policy.min_clients, participation.min_clients, *needed)
    sites = participation.clients or len(set(participation.participants)) or enough
    return Offer(
        plan=plan,
        quorum=participation.quorum(sites),
        allow_refusals=participation.allow_refusals,
        unsafe_sharing=bool(participation.unsafe_sharing),
    )


def _refusal_by_default(offer: Offer) -> SiteError | None:
    try:
        fresh_site.judge(DEFAULT, offer)
    except SiteError as error:
        return error
    return None


def _without_policy(offer: Offer, records: Records, refused: SiteError) -> Iterator[str]:
    """Say what a study reveals, if it is one that only a policy file can allow."""
    counting.check_records(records, offer.plan)
    yield from _section("The file fits. In this study:", advice.revealed(offer.plan, "server"))
    verdict = [
        "To see whether your site would take part, name its policy with --policy.",
        f"A node without a policy file would refuse: {refused}.",
    ]
    yield from _section("No policy was checked:", verdict)


def _disclosure(policy: Policy, offer: Offer, records: Records, from_file: bool) -> Iterator[str]:
    """Judge the study as a deployed site would, and say what it reveals."""
    plan = offer.plan
    yield ""
    if from_file:
        yield "In this study, under the site's policy:"
    else:
        yield "In this study, at a node without a policy file (name yours with --policy):"
    in_force = policy
    if policy.require_approval:
        yield "  It needs the operator's approval. With that:"
        in_force = policy.with_approval()
    try:
        fresh_site.judge(in_force, offer)
    except PinError:
        if from_file:
            yield from needed_pins.lines(in_force, offer)
        raise
    counting.check_records(records, plan)
    size = Round(plan, offer.quorum, Request()).layout.bytes
    yield from _indented(advice.revealed(plan, "server"))
    yield from _indented(advice.checked(in_force, plan, "server"))
    yield f"  In the first round the site uploads {size:,} masked bytes."
    yield "  The site would take part, unless its log of earlier answers rules that out."
    if from_file and not policy.safeguards.are_complete:
        yield "  That holds on stock Flower. A federation refuses any policy that is not format 2."
    guarantees = advice.guarantees(policy, offer)
    yield from _section("Guaranteed, against the analyst and a curious server:", guarantees)
    limits = [*advice.limits_of_trust(policy, plan), *advice.beyond_the_plan(plan)]
    yield from _section("Not guaranteed:", limits)


def _about_policy(policy: Policy, records: Records, from_file: bool) -> Iterator[str]:
    columns = [column.name for column in records.columns]
    whose = "this policy" if from_file else "a node without a policy file"
    yield from _section(f"Left open by {whose}:", advice.left_open(policy, columns))
    if not policy.safeguards.are_complete:
        yield ""
        yield "The same settings in format 2, whose defaults are stricter:"
        for line in advice.in_format_2(policy, columns).splitlines():
            yield f"  {line}".rstrip()


def _heading(records: Records) -> Iterator[str]:
    yield f"{records.origin}: {records.weights.sum():,} records"
    yield from _indented(records.notes)


def _overview(records: Records, rules: Counting) -> Iterator[str]:
    """Say what each column holds: numbers, dates, levels, or labels that must not be published."""
    yield from _heading(records)
    question = Question(missing=rules.missing)
    frame = TypedFrame(records, question)
    categorical: dict[str, Variable] = {}
    notes: list[str] = []
    types = {
        column.name: column_summaries.apparent_type(frame, column.name)
        for column in records.columns
    }
    unread: dict[str, ValueType] = {}
    for column in records.columns:
        description = None
        try:
            variable = Variable(column.name)
            counts = frame.labels(variable).counts(records.weights)
            missing = counts.pop("", 0)
            value_type = types[column.name]
            if value_type is ValueType.LABEL:
                value_type = column_summaries.type_in_own_notation(counts)
                if value_type is not ValueType.LABEL:
                    unread[column.name] = value_type
            if kind := column_summaries.kind_of_measurement(counts, value_type):
                if column.name in unread:
                    kind += " in a form that needs a mapping (see below)"
                description = f"{kind}, {len(counts):,} different, {missing:,} missing"
            labels = counting.releasable(frame, variable, rules.max_levels)
        except InputError as error:
            # The heading has named the file already.
            verdict = str(error).removeprefix(f"{records.origin}: ")
        else:
            verdict = f"{len(labels)} levels ({listing(sorted(labels))}), {missing:,} missing"
            categorical[canonical(variable.name)] = variable
            notes += _about_labels(variable, list(labels))
        # It is no fault that measurements are too many to be levels.
        yield f"  {column.name}: {description or verdict}"
    numeric = [Variable(name, numeric=True) for name in types if types[name] is ValueType.NUMBER]
    dates = [Variable(name) for name in types if types[name] is ValueType.DATE]
    yield from column_summaries.of_numbers(frame, numeric, "Numbers:")
    yield from column_summaries.of_dates(frame, dates)
    variables = tuple(categorical.values())
    yield from _noticed(records, Question(variables=variables, missing=rules.missing))
    yield from _section(
        "If a study reads these columns as numbers:", _about_numbers(frame, numeric)
    )
    yield from _section("To read these as numbers or dates:", _about_notation(frame, unread))
    yield from _section("About the labels:", notes)
    yield ""
    yield "Name columns with -x and -y, or pass --study, to see what a study would disclose."


def _about_numbers(frame: TypedFrame, columns: list[Variable]) -> Iterator[str]:
    """Say what a study would be refused for, or warned of, in each column of numbers."""
    origin = frame.records.origin
    for column in columns:
        try:
            for issue in number_checks.issues_of_numbers(frame, column):
                yield worded(issue.in_full("this file"))
        except InputError as error:
            yield f"In this file, {str(error).removeprefix(f'{origin}: ')}."


def _about_notation(frame: TypedFrame, types: dict[str, ValueType]) -> Iterator[str]:
    """Give the advice with which a study of numbers or dates would refuse each column."""
    records = frame.records
    for name, value_type in types.items():
        try:
            if value_type is ValueType.DATE:
                frame.refuse_unread(Variable(name), records.weights, "days")
            else:
                frame.refuse_unread(Variable(name, numeric=True), records.weights, "numbers")
        except InputError as error:
            yield f"In this file, {str(error).removeprefix(f'{records.origin}: ')}."


def _counted(records: Records, plan: Plan) -> Iterator[str]:
    """Say how a study would count the records."""
    question = plan.question
    yield from _heading(records)
    frame = TypedFrame(records, question)
    # These come first, since they show why a range or a code stops the study.
    yield from column_summaries.of_study(frame)
    for variable in question.named_variables:
        yield from _levels(frame, variable)
    yield from _noticed(records, question, plan.ranked_columns)


def _levels(frame: TypedFrame, variable: Variable) -> Iterator[str]:
    if variable.vocabulary:
        yield f"Column {variable.name!r}: text, searched for {len(variable.vocabulary):,} terms"
        return
    counts, left_out = _level_counts(frame, variable)
    yield ""
    title = f"Column {variable.name!r}"
    if variable.formula:
        title = f"Variable {variable.name!r} = {variable.formula}"
    if variable.numeric:
        yield f"{title}: {sum(counts.values()):,} numbers, {left_out:,} records left out"
        return
    yield f"{title}: {len(counts):,} levels, {left_out:,} records left out"
    for label, count in list(counts.items())[:_MOST_LEVELS_SHOWN]:
        yield f"  {count:>10,}  {label}"
    if len(counts) > _MOST_LEVELS_SHOWN:
        yield f"  and {len(counts) - _MOST_LEVELS_SHOWN:,} more"
    yield from _indented(_about_labels(variable, list(counts)))


def _level_counts(frame: TypedFrame, variable: Variable) -> tuple[dict[str, int], int]:
    """Count the subgroup's records at each level, declared or found, and those left out."""
    weights = frame.weights
    if not variable.labels:
        counts = dict(sorted(frame.labels(variable).counts(weights).items()))
        left_out = counts.pop("", 0)
        return counts, left_out
    codes = frame.counted_levels(variable)

    def count(code: int) -> int:
        return int(weights[codes == code].sum())

    counts = {label: count(code) for code, label in enumerate(variable.labels)}
    return counts, count(MISSING)


def _about_labels(variable: Variable, found: list[str]) -> Iterator[str]:
    """Say what the analyst would hear about this site's labels alone."""
    try:
        if found and not variable.size:
            variable = variable.with_levels(found)
            data_warnings.refuse_twins(variable)
        yield from map(worded, data_warnings.about_labels(variable))
    except InputError as error:
        yield f"{error}."


def _noticed(
    records: Records, question: Question, ranked: RankedColumns = NONE_RANKED
) -> list[str]:
    issues = inspection.report_issues(records, question, ranked=ranked).issues
    return _section("Noticed:", (worded(issue.in_full("this file")) for issue in issues))


def _write_draft(path: Path, records: Records, missing: tuple[str, ...]) -> None:
    if os.path.lexists(path):
        raise InputError(f"{path} exists; name a new file for the draft")
    check_writable(path)
    write_atomically(path, first_draft.study_file(records, missing))
    _show([f"Wrote a first draft of the study to {path}. Read it before you pass it on."])


def _section(heading: str, sentences: Iterable[str]) -> list[str]:
    """List sentences under a heading. Without any, the heading is left out too."""
    lines = bullets(sentences)
    return ["", heading, *lines] if lines else []


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _show(lines: Iterable[str]) -> None:
    """Print each line as it comes, so that what precedes a refusal is still shown."""
    for line in lines:
        print(printable(line), flush=True)

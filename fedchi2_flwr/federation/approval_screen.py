"""What an operator reads before approving a study.

The screen fits a page. It has everything that decides what is counted, and each kind of risk, in
the named sentences of `screen_sentences`. On request, each sentence is followed by its details, and
the settings come last. The approval is the same either way.

What a site finds has no natural limit, so without the details its lesser warnings are only counted.
Notes on the site's file follow them, and take none of their room.
"""

import textwrap
from collections.abc import Iterable, Iterator

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.federation import comparisons, screen_answers, screen_columns, screen_risks, twins
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.screen_sentences import Phrase, Sentence, Statement
from fedchi2_flwr.site import judging
from fedchi2_flwr.site.memberships import ExposureError
from fedchi2_flwr.site.policy import Policy
from fedchi2_flwr.text import joined, printable

WIDTH = 100
_MOST_TWINS_LISTED = 2
FOUND = "What this site found"
NOT_PROMISED = "What is not promised"
_SETTINGS = "Settings, for a statistician"
_MOST_LINES_FOUND = 8
# The findings that may be cut, the worst first. All others are always shown, since an approval
# accepts them, or the operator has to mend the file.
_WARNINGS = (
    Sentence.CLOSE_ANSWERS,
    Sentence.OWN_GROUP_FOUND,
    Sentence.EMPTY_COLUMNS,
    Sentence.MORE_CLOSE_ANSWERS,
    Sentence.UNKNOWN_RECORDS,
    Sentence.PARTLY_SEARCHED,
    Sentence.OTHER_QUESTIONS,
    Sentence.OTHER_SITES_MAY_ADD,
    Sentence.NO_NEWS,
)
_NOTES_ON_THE_FILE = (Sentence.FILE_ISSUE, Sentence.READING_SETTINGS)

# The statements under each heading.
Screen = dict[str, list[Statement]]


def sections(site: Site, terms: StudyTerms) -> Screen:
    """Describe a study to the operator of a site.

    Raises
    ------
    SiteError
        If the site's policy would refuse the study even with an approval.
    """
    plan = terms.plan
    gate = ApprovalGate(site, terms)
    gate.judge_as_if(approved=True)
    gate, about_twins = _with_twins(site, terms, gate)
    policy = gate.node.policy
    absent = sorted(site.roster().sites.keys() - set(terms.sites))
    asking = [Sentence.ASKS(analyst=terms.analyst, sites=joined(terms.sites))]
    if absent:
        asking.append(Sentence.ABSENT(sites=joined(absent)))
    return {
        "Who asks": asking,
        "Which columns and records": [*screen_columns.columns(plan), *screen_columns.records(plan)],
        "What the analyst gets, about all these sites together": [
            *screen_answers.learned_by_analyst(policy, plan),
            *screen_answers.learned_by_sites(terms),
        ],
        "What is promised": _each_once(screen_risks.promises(policy, plan)),
        FOUND: [
            *about_twins,
            *comparisons.sentences(site, terms, gate),
            *_about_the_past(site, terms, gate),
        ],
        NOT_PROMISED: _each_once(screen_risks.risks(policy, terms, has_absent=bool(absent))),
        _SETTINGS: list(_settings(policy, terms)),
    }


def lines(screen: Screen, details: bool, width: int = WIDTH) -> Iterator[str]:
    """Lay the screen out, with or without its `details`."""
    for heading, statements in screen.items():
        if not statements or (heading == _SETTINGS and not details):
            continue
        yield ""
        yield heading
        is_cut = heading == FOUND and not details
        for statement in _worst_findings(statements, width) if is_cut else statements:
            yield from _item(statement.text, 0, width)
            if details:
                for detail in statement.details:
                    yield from _item(detail, 2 if isinstance(detail, Phrase) else 1, width)


def _worst_findings(findings: list[Statement], width: int) -> list[Statement]:
    """Cut warnings until the rest fit, and count them. The worst one stays in any case."""
    notes = [each for each in findings if each.sentence in _NOTES_ON_THE_FILE]
    findings = [each for each in findings if each.sentence not in _NOTES_ON_THE_FILE]
    warnings = [place for place, each in enumerate(findings) if each.sentence in _WARNINGS]

    def rank(place: int) -> int:
        kind = findings[place].sentence
        # A second pair of close answers tells less than the first warning of another kind.
        is_a_repeat = any(each.sentence is kind for each in findings[:place])
        if is_a_repeat and kind is Sentence.CLOSE_ANSWERS:
            kind = Sentence.MORE_CLOSE_ANSWERS
        return _WARNINGS.index(kind)

    warnings.sort(key=rank)
    shown = findings
    cut: set[int] = set()
    for least in reversed(warnings[1:]):
        if sum(len(_item(each.text, 0, width)) for each in shown) <= _MOST_LINES_FOUND:
            break
        cut.add(least)
        shown = [each for place, each in enumerate(findings) if place not in cut]
        shown.append(Sentence.MORE_FINDINGS(points=len(cut)))
    return [*shown, *notes]


def _with_twins(
    site: Site, terms: StudyTerms, gate: ApprovalGate
) -> tuple[ApprovalGate, list[Statement]]:
    """Judge the study again if its columns have twins, and return the gate that knows of them."""
    pairs = sorted(twins.found(site, terms))
    if not pairs:
        return gate, []
    listed = [f"{own!r} and {other!r}" for own, other in pairs[:_MOST_TWINS_LISTED]]
    if more := pairs[_MOST_TWINS_LISTED:]:
        listed.append(f"{len(more)} more pair(s)")
    statement = Sentence.TWIN_COLUMNS(pairs="; ".join(listed))
    new_twins = [other for _, other in pairs]
    gate = ApprovalGate(site, terms, new_twins=new_twins)
    try:
        gate.judge_as_if(approved=True)
    except ExposureError as error:
        detail = f"{error}. {statement.text.removesuffix('.')}"
        if names := comparisons.yet_to_accept(site, terms, new_twins):
            detail += f". Not yet accepted for: {joined(names)}"
        raise SiteError(error.reason, detail) from None
    return gate, [statement]


def _item(text: str, depth: int, width: int) -> list[str]:
    # An analyst's text is escaped and indented, so that it cannot pass for a heading.
    indent = "  " * depth
    return textwrap.wrap(
        printable(text),
        width,
        initial_indent=f"{indent}- ",
        subsequent_indent=f"{indent}  ",
        # An operator may have to copy a setting such as repeated-ids.
        break_on_hyphens=False,
    )


def _each_once(statements: Iterable[Statement]) -> list[Statement]:
    """Merge those with the same words, since several analyses can run one kind of risk."""
    by_text: dict[str, Statement] = {}
    for statement in statements:
        first = by_text.setdefault(statement.text, statement)
        further = [detail for detail in statement.details if detail not in first.details]
        by_text[statement.text] = first.explained(*further)
    return list(by_text.values())


def _about_the_past(site: Site, terms: StudyTerms, gate: ApprovalGate) -> Iterator[Statement]:
    plan = terms.plan
    node = gate.node
    answered = node.history(plan, site.id).related_plans
    approved = {other.plan.digest for other in site.approved_on_a_column_of(terms)}
    related = (answered | approved) - {plan.digest}
    if related and not judging.is_within_budget(node.policy, plan):
        yield Sentence.OTHER_QUESTIONS(questions=len(related))
    if node.past().has_gap:
        yield Sentence.LOG_GAP()


def _settings(policy: Policy, terms: StudyTerms) -> Iterator[Statement]:
    """List every field of every release, so that no setting can escape the screen."""
    yield Sentence.COLLUDERS(sites=terms.colluders)
    plan = terms.plan
    for release in filter(None, [plan.discovery, *plan.releases]):
        own = release.settings
        if release in plan.programs:
            own = release.account(plan.question).settings
        settings = ", ".join(f"{key} = {value!r}" for key, value in own.items())
        yield Sentence.SETTINGS(release=release.name, settings=settings)
    if policy.checks_cells and plan.min_cell:
        needs = "the same min-cell"
        if judging.repeat_gap(policy, terms.offer):
            needs = f"the same sites and {needs}"
        yield Sentence.LATER_STUDIES(needs=needs)

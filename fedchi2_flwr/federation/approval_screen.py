"""What an operator reads before approving a study.

An approval covers the study's whole terms, so the screen shows every part of them. It says what
each party is meant to learn, and then, under "What to weigh", how more than that can get out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from fedchi2_flwr import small_counts
from fedchi2_flwr.federation import comparisons
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.notices import worded
from fedchi2_flwr.releases import assurances
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Kind, Release
from fedchi2_flwr.site import advice, judging
from fedchi2_flwr.site.policy import PERMISSIONS, Policy
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined, joined_clauses

_CHOOSES = "used to choose the records"
_OUTSIDE = {
    "stop": "stops the run",
    "clip": "is clipped to that range",
    "missing": "counts as missing",
}


class Detail(str):
    """A phrase that is listed under the sentence before it, which it completes."""

    __slots__ = ()


class ScreenSection(NamedTuple):
    """A heading of the screen, and the sentences that are listed under it."""

    heading: str
    sentences: list[str]


def sections(site: Site, terms: StudyTerms) -> list[ScreenSection]:
    """Describe a study to the operator of a site.

    Raises
    ------
    SiteError
        If the site's policy would refuse the study even with an approval.
    """
    plan = terms.plan
    gate = ApprovalGate(site, terms)
    gate.judge_as_if(approved=True)
    node = gate.node
    absent = sorted(site.roster().sites.keys() - set(terms.sites))
    answered = node.history(plan, site.id).related_plans
    approved = {other.plan.digest for other in site.approved_on_a_column_of(terms)}
    related = (answered | approved) - {plan.digest}
    cautions = [
        *_leaks(plan),
        *advice.beyond_the_plan(plan),
        *_other_runs(node.policy, terms, len(related), absent),
    ]
    if node.past().has_gap:
        cautions.append(
            "The site's log was repaired, and may lack an earlier answer. So the site cannot tell "
            "whether this study and an earlier one together show a small count or one site's part."
        )
    compared = list(comparisons.sentences(site, terms, gate))
    return [
        ScreenSection("Who asks", [terms.analyst]),
        ScreenSection("Who takes part", list(_participants(terms, absent))),
        ScreenSection("Which columns", list(_columns(plan))),
        ScreenSection("Which records", list(_records(plan))),
        ScreenSection(
            "What the analyst learns, about all these sites together",
            list(_learned_by_analyst(node.policy, plan)),
        ),
        ScreenSection("What other sites learn", list(_learned_by_sites(terms))),
        *([ScreenSection("What this site found", compared)] if compared else []),
        ScreenSection("What to weigh", cautions),
        ScreenSection("Settings, for a statistician", list(_settings(terms))),
    ]


def _participants(terms: StudyTerms, absent: Sequence[str]) -> Iterator[str]:
    yield f"{joined(terms.sites)}. No sum is opened without all of them."
    if absent:
        yield f"Left out: {joined(absent)}."


def _columns(plan: Plan) -> Iterator[str]:
    """Describe every definition: those that are counted, and then those that only serve others."""
    question = plan.question
    averaged = assurances.averaged(plan)
    choosing = {canonical(condition.variable.name) for condition in question.conditions}
    for variable in question.variables:
        sentence = _definition(question, variable, role=None, has_mean=variable in averaged)
        if canonical(variable.name) in choosing:
            sentence += f" It is also {_CHOOSES}."
        yield sentence
    serving = [(condition.variable, _CHOOSES) for condition in question.conditions]
    serving += [(source, "read by a formula") for source in question.derivations.inputs]
    # Definitions are compared as text, since to Python the level 1 equals the level True.
    shown = set(map(repr, question.variables))
    for variable, role in serving:
        if repr(variable) not in shown:
            shown.add(repr(variable))
            yield _definition(question, variable, role)


def _definition(
    question: Question, variable: Variable, role: str | None, has_mean: bool = False
) -> str:
    """`role` says what a variable is for, unless it is counted."""
    if variable.vocabulary:
        return f"{variable.name!r}: free text, searched for each of {_quoted(variable.vocabulary)}."
    parts = []
    if variable.formula:
        columns = _quoted([source.name for source in question.sources(variable)])
        parts.append(f"derived from the site's {columns}, by the formula {str(variable.formula)!r}")
    if variable.numeric:
        parts.append("numbers, for their mean and SD" if has_mean else "numbers")
    elif variable.labels:
        parts.append(f"the categories {_quoted(variable.labels)}")
    elif not role:
        parts.append("every value that occurs at any site is published as a category")
    if role:
        parts.append(role)
    parts += _recoding(variable)
    return f"{variable.name!r}: {'; '.join(parts)}."


def _recoding(variable: Variable) -> Iterator[str]:
    """Describe each setting that changes how a value is counted."""
    # Labels round an edge to 12 digits, and the rest could hide a cut aimed at one value.
    if any(float(f"{edge:.12g}") != edge for edge in variable.edges):
        yield f"cut at exactly {', '.join(map(repr, variable.edges))}"
    if variable.class_names:
        yield f"which stand for {_quoted(variable.intervals)}"
    for alias, target in variable.aliases.items():
        # An alias to the empty cell is a mark for missing values, and is listed with those.
        if variable.key(target):
            source = repr(alias) if alias else "an empty cell"
            yield f"{source} counts as {str(target)!r}"
    if variable.marks:
        marks = _quoted(sorted(variable.marks), "or")
        yield f"{marks} counts as missing"
    if variable.range:
        low, high = (repr(end).removesuffix(".0") for end in variable.range)
        yield f"a number outside {low} to {high} {_OUTSIDE[variable.outside]}"
    if variable.other is not None:
        yield f"any other value counts as {variable.other!r}"
    if variable.verbatim:
        yield "spelling must match exactly"
    if variable.scores:
        yield f"scored {', '.join(map(repr, variable.scores))}"


def _records(plan: Plan) -> Iterator[str]:
    question = plan.question
    which = "All in the site's file"
    if question.where:
        which = f"Only the subgroup with {joined(map(str, question.where))}"
    missing = "is empty"
    if question.missing:
        missing += f", or is {_quoted(question.missing, 'or')}"
    yield f"{which}. A value is missing if it {missing}, or if its definition above says so."
    if any(release.counts_missing for release in plan.releases):
        yield "A Table 1 leaves out records without a group, and counts its other missing values."
    if not all(release.counts_missing for release in plan.releases):
        yield "A test or model leaves out the records that lack one of its own variables."
    has_formulas = any(variable.formula for variable in question.definitions)
    if has_formulas:
        yield (
            "A formula's value is missing where it needs a missing input, or is undefined, as "
            "after a division by zero."
        )
    if question.drop_undeclared or question.is_private:
        yield "A value outside the categories counts as missing too, which can select a subgroup."


def _learned_by_analyst(policy: Policy, plan: Plan) -> Iterator[str]:
    question = plan.question
    releases = plan.possible_releases
    # A program with a fallback needs a sentence for each outcome, so it joins no group.
    grouped = [release for release in plan.programs if len(release.options) == 1]
    yield from advice.revealed(plan, "analyst", most_tables=None, skipped=grouped)
    kinds: dict[str, list[Release]] = defaultdict(list)
    for release in grouped:
        kinds[release.name].append(release)
    for of_one_kind in kinds.values():
        yield from _learned_of_programs(of_one_kind, question)
    for release in releases:
        if budget := release.budget:
            yield (
                f"Noise protects each record, with ε = {budget.epsilon:g} and δ = {budget.delta:g} "
                "in each run. Repeats average it away, unless the policy's total-epsilon stops "
                "them."
            )
    if any(_is_table_in_effect(release, question) for release in releases):
        yield "With these weights or scores, that can spell out cells of the pooled table."
    elif any(release.permissions(question).intersection(PERMISSIONS) for release in releases):
        yield "The analyst chose how the counts are weighed, and may have aimed at single cells."
    yield "If some site's records do not fit: the kind of fault and its column, but not the site."
    yield from advice.checked(policy, plan, "analyst")


def _learned_of_programs(releases: Sequence[Release], question: Question) -> Iterator[str]:
    """Describe programs of one kind, with each fact once, and say which ones it holds for."""
    subjects = [
        release.account(question).subject or _titles(release, question) for release in releases
    ]
    holders: dict[str, list[str]] = defaultdict(list)
    for number, release in enumerate(releases, start=1):
        for fact in release.reveals(question):
            holders[worded(fact)].append(str(number))
    if len(releases) == 1:
        yield from _listed(f"For {subjects[0]}, the analyst learns", holders)
        return
    numbered = [f"({number}) {subject}" for number, subject in enumerate(subjects, start=1)]
    yield from _listed(f"The study has {len(releases)} analyses of one kind", numbered)
    facts = [
        fact if len(numbers) == len(releases) else f"{fact} (only for {joined(numbers)})"
        for fact, numbers in holders.items()
    ]
    yield from _listed("For each of those, the analyst learns", facts)


def _titles(release: Release, question: Question) -> str:
    return _quoted([advice.title(question, table) for table in release.tables])


def _listed(opening: str, phrases: Iterable[str]) -> Iterator[str]:
    yield f"{opening}:"
    yield from map(Detail, phrases)


def _is_table_in_effect(release: Release, question: Question) -> bool:
    """Say whether a release that claims to hide the table reveals as much as the table would."""
    if release.kind is Kind.TABLE or release.budget:
        return False
    return release.counts_as(question) == "table"


def _learned_by_sites(terms: StudyTerms) -> Iterator[str]:
    plan = terms.plan
    facts = ["the study"]
    if plan.discovery:
        facts += map(worded, plan.discovery.reveals(plan.question))
    facts += map(worded, plan.tells_sites())
    if plan.question.checks:
        facts.append("what the checks on the data show")
    if plan.programs:
        yield from _listed("All learn", dict.fromkeys(facts))
    else:
        yield f"All learn {joined_clauses(dict.fromkeys(facts))}."
    if answers := assurances.overheard_by_sites(plan):
        yield (
            "If an analysis ends while another still needs a sum, all sites also learn all that "
            f"the analyst learns of it. That can hold for {answers}."
        )
    if plan.needs_keepers:
        yield from _learned_by_keepers(terms)


def _learned_by_keepers(terms: StudyTerms) -> Iterator[str]:
    plan = terms.plan
    if plan.programs:
        answers = assurances.known_to_keepers(plan)
        keepers = joined(terms.keepers)
        yield f"The keepers, {keepers}, always learn all that the analyst learns of {answers}."
    if assurances.table_releases(plan):
        yield from _learned_of_tables(terms)
    rest = "the third site's own" if len(terms.sites) == 3 else "the sum of all other sites"
    sums = assurances.sealed_sums(plan, "the pooled table")
    if plan.programs:
        yield from _listed("Two keepers together could work out", sums)
        yield f"If those two then subtract their own parts, they have {rest}."
    else:
        yield f"Two keepers together could work out {sums[0]}, and so {rest}."


def _learned_of_tables(terms: StudyTerms) -> Iterator[str]:
    learned = "the counts that the analyst learns"
    if terms.plan.min_cell:
        learned += "; and which rows and columns are empty, small or nearly all in one cell"
    yield f"The keepers, {joined(terms.keepers)}, also learn {learned}."
    if terms.plan.min_cell:
        # The last keeper compares the other two's tags, and so gives the verdicts.
        yield f"{terms.keepers[-1]} also learns how many small counts each row has."
        if assurances.checks_total(terms.plan):
            yield small_counts.KEEPERS_ON_TOTALS
        if assurances.hides_single_cells(terms.plan):
            yield small_counts.KEEPERS_ON_CELLS
        if assurances.averaged(terms.plan):
            yield small_counts.KEEPERS_ON_MEANS


def _leaks(plan: Plan) -> Iterator[str]:
    """Say how small counts and single records can show in this study."""
    question = plan.question
    if plan.min_cell:
        yield from assurances.promise_in_full(plan)
        yield small_counts.RECORDS_LEFT_OUT
    elif not question.is_private:
        yield "Small pooled counts can be revealed, and a small table follows from its statistic."
        yield from (leak.explanation for leak in assurances.leaks_of_programs(plan))
        if assurances.averaged(plan):
            yield small_counts.UNGUARDED_MEANS
        yield small_counts.SUBTRACTION.explanation
        yield (
            "A site that helps the analyst, or at which the analyst works, can subtract its own "
            "counts."
        )
    if question.where:
        yield "A subgroup can be one person, or differ from another study's records by one."


def _other_runs(
    policy: Policy, terms: StudyTerms, related: int, absent: Sequence[str]
) -> Iterator[str]:
    """Say how the study bears on earlier and later ones. `related` counts those on its columns."""
    if policy.total_epsilon is not None and judging.counts_as_private(policy, terms.plan):
        yield (
            "The study can be repeated without a new approval, until this site's noisy answers "
            f"have spent ε = {policy.total_epsilon:g} in all. That bounds what they show of one "
            "record, however they are combined."
        )
        return
    if policy.freezes_data:
        yield (
            "The study can be repeated any number of times. From its first answer on, this site "
            "uses a frozen copy of its records. A refresh that changes these columns ends the "
            "approval."
        )
    else:
        yield (
            "The study can be repeated any number of times without a new approval. If a site's "
            "file changes between two runs, the change shows, even if it is one record."
        )
    if related:
        yield (
            f"This site has answered or approved {related} other question(s) on these columns. "
            "Together, the answers can reveal small counts that each alone withholds."
        )
    if absent:
        yield "Compared with a study of all sites, it shows how many records the others hold."
    if policy.checks_cells and terms.plan.min_cell:
        needs = "the same min-cell"
        if judging.repeat_gap(policy, terms.offer):
            needs = f"the same sites and {needs}"
        yield f"Later studies on these columns will need {needs}, unless a change is accepted."


def _settings(terms: StudyTerms) -> Iterator[str]:
    """List every field of every release, so that no setting can escape the screen."""
    yield f"Up to {terms.colluders} colluding site(s) assumed."
    plan = terms.plan
    for release in filter(None, [plan.discovery, *plan.releases]):
        own = (
            release.account(plan.question).settings
            if release in plan.programs
            else release.settings
        )
        settings = ", ".join(f"{key} = {value!r}" for key, value in own.items())
        yield f"{release.name}({settings})"


def _quoted(values: Sequence[str], conjunction: str = "and") -> str:
    *others, last = map(repr, values or [""])
    if not others:
        return last
    return f"{', '.join(others)} {conjunction} {last}"

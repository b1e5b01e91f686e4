"""The lines of `fedchi2 site studies`, by which an operator tells a study from its amendments."""

from collections.abc import Iterator, Sequence

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.federation.approval_gate import ApprovalGate
from fedchi2_flwr.federation.approvals import Approval
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined, listing

# A study is compared with this many before it, so that a long list stays quick.
_LOOK_BACK = 50


def lines(entries: Sequence[Approval]) -> Iterator[str]:
    """Yield one line for each study. An amendment ends with what it changes."""
    studies = [entry.terms for entry in entries]
    for place, entry in enumerate(entries):
        line = _line_about(entry)
        if amended := _amended(entry.terms, studies[max(place - _LOOK_BACK, 0) : place]):
            changes = list(_changes(entry.terms, amended)) or ["other analyses or settings"]
            line += f". Against {amended.id}: {'; '.join(changes)}"
        yield line


def refused_by_policy(site: Site, entries: Sequence[Approval]) -> Iterator[str]:
    """Name the approved studies that the policy, the budget or later answers do not let run."""
    # A policy or a log that cannot be read is no fault of each study.
    site.node().past()
    for entry in entries:
        if entry.state == "approved":
            try:
                ApprovalGate(site, entry.terms).judge_as_if(approved=True)
            except SiteError as error:
                yield f"Study {entry.terms.id} is approved, but cannot run: {error}."


def _line_about(entry: Approval) -> str:
    terms = entry.terms
    plan = terms.plan
    question = plan.question
    when = f"until {entry.until:%Y-%m-%d}" if entry.until else f"since {entry.since:%Y-%m-%d}"
    columns = listing(variable.name for variable in question.named_variables)
    # A derived variable can have any name, which must not hide what it reads.
    derived = (variable for variable in question.definitions if variable.formula is not None)
    read = dict.fromkeys(source.name for each in derived for source in question.sources(each))
    if read:
        columns += f" (formulas read {listing(read, None)})"
    if question.where:
        columns += f", where {joined(map(str, question.where))}"
    methods = ", ".join(dict.fromkeys(release.counts_as(question) for release in plan.releases))
    if epsilon := _epsilon(terms):
        methods += f" with noise, ε = {epsilon:g}"
    about = f"{terms.analyst}, {len(terms.sites)} sites, {methods}"
    return f"{terms.id}  {entry.state:<8}  {when}  {about}: {columns}"


def _epsilon(terms: StudyTerms) -> float:
    budgets = (release.budget for release in terms.plan.possible_releases)
    return sum(budget.epsilon for budget in budgets if budget)


def _variables(terms: StudyTerms) -> dict[str, Variable]:
    return {variable.name: variable for variable in terms.plan.question.definitions}


def _amended(terms: StudyTerms, earlier: Sequence[StudyTerms]) -> StudyTerms | None:
    """Return the earlier study that is most like this one, if they share most variables."""
    names = _variables(terms).keys()
    alike = []
    for other in earlier:
        theirs = _variables(other).keys()
        if 2 * len(names & theirs) > len(names | theirs):
            alike.append(other)
    return min(alike, key=lambda other: len(list(_changes(terms, other))), default=None)


def _changes(terms: StudyTerms, before: StudyTerms) -> Iterator[str]:
    new, old = _variables(terms), _variables(before)
    if added := [name for name in new if name not in old]:
        yield f"adds {listing(added)}"
    if dropped := [name for name in old if name not in new]:
        yield f"drops {listing(dropped)}"
    if redefined := [name for name in new if name in old and new[name] != old[name]]:
        yield f"redefines {listing(redefined)}"
    if terms.plan.question.where != before.plan.question.where:
        yield "another subgroup"
    if terms.plan.min_cell != before.plan.min_cell:
        yield "another min-cell"
    if _epsilon(terms) != _epsilon(before):
        yield "other noise"
    if joining := sorted(set(terms.sites) - set(before.sites)):
        yield f"with {joined(joining)}"
    if leaving := sorted(set(before.sites) - set(terms.sites)):
        yield f"without {joined(leaving)}"
    if terms.analyst != before.analyst:
        yield "another analyst"

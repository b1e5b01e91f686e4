"""The part of the approval screen that says what the analyst and the other sites are to learn."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from fedchi2_flwr.federation.screen_columns import quoted
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.notices import Notice, worded
from fedchi2_flwr.releases import assurances, data_checks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Release
from fedchi2_flwr.screen_sentences import PLAIN_FACTS, Phrase, Sentence, Statement
from fedchi2_flwr.site import advice, judging
from fedchi2_flwr.site.policy import Policy
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.text import joined, joined_clauses

_MOST_ROWS_NAMED = 3


def learned_by_analyst(policy: Policy, plan: Plan) -> Iterator[Statement]:
    """Say what each analysis opens, and what the checks and a fault add to that."""
    question = plan.question
    if plan.discovery:
        yield Sentence.LEVELS(names=quoted([variable.name for variable in question.undeclared]))
    for alike in _by_kind(plan):
        yield from _answers(alike, plan)
    allowed = judging.allowed_checks(policy, question)
    if checked := data_checks.reveals(question, most_columns=None, allowed=allowed):
        in_full = advice.checked(policy, plan, "analyst")
        sentence = Sentence.CHECKS_OF_THE_FILE if question.where else Sentence.CHECKS
        yield sentence(facts=_in_plain_words(checked)).explained(*in_full)
    yield Sentence.FAULT()


def learned_by_sites(terms: StudyTerms) -> Iterator[Statement]:
    """Say what every site learns, and what the keepers are meant to."""
    plan = terms.plan
    told = list(dict.fromkeys(map(worded, plan.tells_sites())))
    details = _listed("All learn", told) if told else []
    if answers := assurances.overheard_by_sites(plan):
        details.append(
            "If an analysis ends while another still needs a sum, all sites also learn all that "
            f"the analyst learns of it. That can hold for {answers}."
        )
    if details:
        yield Sentence.SITES_LEARN_ANSWER().explained(*details)
    else:
        yield Sentence.SITES_LEARN_STUDY()
    if plan.needs_keepers:
        yield Sentence.KEEPERS(keepers=", ".join(terms.keepers)).explained(*_of_keepers(plan))


def _of_keepers(plan: Plan) -> Iterator[str]:
    if plan.programs:
        answers = assurances.known_to_keepers(plan)
        yield f"They always learn all that the analyst learns of {answers}."
    if assurances.table_releases(plan):
        yield "Of each table, they learn the counts that the analyst learns."


def _by_kind(plan: Plan) -> list[list[Release]]:
    """Group the programs of one kind, so that what they open is said once."""
    groups: dict[str | int, list[Release]] = defaultdict(list)
    for number, release in enumerate(plan.releases):
        # A program with a fallback needs a sentence for each outcome, so it joins no group.
        can_join = release in plan.programs and len(release.options) == 1
        groups[release.name if can_join else number].append(release)
    return list(groups.values())


def _answers(alike: Sequence[Release], plan: Plan) -> Iterator[Statement]:
    question = plan.question
    subjects = [_subject(release, plan) for release in alike]
    if len(alike) > 1:
        subjects = [f"({number}) {subject}" for number, subject in enumerate(subjects, start=1)]
    facts = [advice.opened_by(release.options[0], question) for release in alike]
    every_fact = [fact for own in facts for fact in own]
    answer = Sentence.ANSWER(subject=joined_clauses(subjects), facts=_in_plain_words(every_fact))
    yield answer.explained(*_listed("In full", _with_their_holders(facts)))
    for option in alike[0].options[1:]:
        instead = advice.opened_by(option, question)
        fallback = Sentence.FALLBACK(facts=_in_plain_words(instead))
        yield fallback.explained(*_listed("In full", map(worded, instead)))


def _with_their_holders(facts: Sequence[Sequence[Notice]]) -> Iterator[str]:
    """Word the facts of several analyses once each, and say which ones they hold for."""
    holders: dict[str, list[str]] = defaultdict(list)
    for number, own in enumerate(facts, start=1):
        for fact in dict.fromkeys(map(worded, own)):
            holders[fact].append(str(number))
    for fact, numbers in holders.items():
        yield fact if len(numbers) == len(facts) else f"{fact} (only for {joined(numbers)})"


def _subject(release: Release, plan: Plan) -> str:
    question = plan.question
    if release in plan.programs:
        return release.account(question).subject
    if release.counts_missing:
        return _table_1(release, question)
    return quoted([advice.title(question, table) for table in release.tables])


def _table_1(release: Release, question: Question) -> str:
    """Name each column once, and not the table that it makes with the groups."""
    rows_by_group: dict[str, list[str]] = defaultdict(list)
    for table in release.tables:
        *rows, group = (question.variables[place].name for place in table)
        rows_by_group[group] += rows
    return joined_clauses(_rows_by(group, rows, question) for group, rows in rows_by_group.items())


def _rows_by(group: str, rows: Sequence[str], question: Question) -> str:
    if question.definition(group).is_whole_cohort:
        if not rows:
            return "the records as one group"
        has_all = len(rows) > _MOST_ROWS_NAMED and set(rows) == set(question.names)
        columns = "all the columns" if has_all else quoted(rows)
        return f"a Table 1 of {columns}, with the records as one group"
    if not rows:
        return f"the groups of {group!r}"
    if len(rows) > _MOST_ROWS_NAMED and {group, *rows} == set(question.names):
        return f"a Table 1 by {group!r} of all the other columns"
    return f"a Table 1 by {group!r} of {quoted(rows)}"


def _in_plain_words(facts: Iterable[Notice]) -> str:
    return "; ".join(dict.fromkeys(PLAIN_FACTS.get(fact.code) or worded(fact) for fact in facts))


def _listed(opening: str, phrases: Iterable[str]) -> list[str]:
    return [f"{opening}:", *map(Phrase, phrases)]

"""The parts of the approval screen that say what is promised, and what is not."""

from collections.abc import Iterator

from fedchi2_flwr import small_counts
from fedchi2_flwr.federation.terms import StudyTerms
from fedchi2_flwr.releases import assurances
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.release import Kind, Release
from fedchi2_flwr.screen_sentences import Phrase, Sentence, Statement
from fedchi2_flwr.site import advice, judging
from fedchi2_flwr.site.policy import PERMISSIONS, Policy
from fedchi2_flwr.study.question import Question

_ORDER = {sentence: place for place, sentence in enumerate(Sentence)}


def promises(policy: Policy, plan: Plan) -> Iterator[Statement]:
    """Say what this site's software and policy ensure."""
    yield Sentence.MASKED()
    if plan.min_cell:
        yield from assurances.promises_on_screen(plan)
    budgets = [release.budget for release in plan.possible_releases if release.budget]
    if budgets:
        epsilon = sum(budget.epsilon for budget in budgets)
        yield Sentence.NOISE(epsilon=epsilon, delta=sum(budget.delta for budget in budgets))
    if judging.is_within_budget(policy, plan):
        yield Sentence.BUDGET(total=policy.total_epsilon)
    elif policy.freezes_data:
        yield Sentence.FROZEN()
        if _always_needs_approval(policy, plan):
            yield Sentence.REFRESH_ENDS()


def _always_needs_approval(policy: Policy, plan: Plan) -> bool:
    return policy.require_approval or bool(advice.unpinned(policy, plan.question.names))


def risks(policy: Policy, terms: StudyTerms, has_absent: bool) -> list[Statement]:
    """Say how more can get out than is meant to. Every screen has the risks in the same order."""
    plan = terms.plan
    found = [*_through_answers(plan), *advice.risks(plan), *_through_keepers(terms)]
    if len(terms.sites) == 3:
        found.append(Sentence.THIRD_SITE())
    if plan.question.is_private:
        found.append(Sentence.NOISY_SMALL_COUNTS())
        found.append(Sentence.NOISY_OWN_COUNTS())
        found.append(Sentence.NOISE_COLLUDERS(sites=max(terms.colluders, 1)))
    if not judging.is_within_budget(policy, plan):
        if plan.question.is_private:
            found.append(Sentence.NOISE_REPEATS())
        if not policy.freezes_data:
            found.append(Sentence.LIVE_FILE())
        elif not _always_needs_approval(policy, plan):
            found.append(Sentence.REFRESH_UNASKED())
        if has_absent:
            found.append(Sentence.ABSENT_RECORDS())
    return sorted(found, key=lambda statement: _ORDER[statement.sentence])


def _through_answers(plan: Plan) -> Iterator[Statement]:
    question = plan.question
    if plan.min_cell:
        for leak in assurances.leaks(plan):
            yield from leak.on_screen()
        yield Sentence.RECORDS_LEFT_OUT().explained(
            "For example, a Table 1 of 100 records, beside a test of the 98 that are complete, "
            "shows that 2 are not."
        )
    elif not question.is_private:
        yield Sentence.NO_CHECK()
        for leak in (*assurances.leaks_of_programs(plan), small_counts.SUBTRACTION):
            yield from leak.on_screen()
        if assurances.averaged(plan):
            yield Sentence.UNGUARDED_MEANS()
        yield Sentence.DATA_CHECKS()
        yield Sentence.INSIDER()
    if question.where:
        yield Sentence.SMALL_SUBGROUP()

    releases = plan.possible_releases
    if any(_is_table_in_effect(release, question) for release in releases):
        yield Sentence.CHOSEN_WEIGHTS().explained(
            "These weights or scores show as much as the pooled table would."
        )
    elif any(release.permissions(question).intersection(PERMISSIONS) for release in releases):
        yield Sentence.CHOSEN_WEIGHTS()


def _is_table_in_effect(release: Release, question: Question) -> bool:
    """Say whether a release that claims to hide the table reveals as much as the table would."""
    if release.kind is Kind.TABLE or release.budget:
        return False
    return release.counts_as(question) == "table"


def _through_keepers(terms: StudyTerms) -> Iterator[Statement]:
    plan = terms.plan
    if not plan.needs_keepers:
        return
    if plan.min_cell and assurances.table_releases(plan):
        yield Sentence.KEEPER_VERDICTS().explained(*_verdicts(terms))
    rest = "the third site's own" if len(terms.sites) == 3 else "the sum of all other sites"
    yield Sentence.TWO_KEEPERS().explained(
        "They could work out:",
        *map(Phrase, assurances.sealed_sums(plan, "the pooled table")),
        f"If those two then subtract their own parts, they have {rest}.",
    )


def _verdicts(terms: StudyTerms) -> Iterator[str]:
    plan = terms.plan
    yield "The keepers learn which rows and columns are empty, small or nearly all in one cell."
    # The last keeper compares the other two's tags, and so gives the verdicts.
    yield f"The last keeper, {terms.keepers[-1]}, also learns how many small counts each row has."
    if assurances.checks_total(plan):
        yield small_counts.KEEPERS_ON_TOTALS
    if assurances.hides_single_cells(plan):
        yield small_counts.KEEPERS_ON_CELLS
    if assurances.averaged(plan):
        yield small_counts.KEEPERS_ON_MEANS

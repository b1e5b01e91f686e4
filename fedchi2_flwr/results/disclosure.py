"""Who learned what, in plain words. It follows from the plan alone."""

from collections.abc import Iterable, Iterator, Sequence

from fedchi2_flwr import small_counts
from fedchi2_flwr.notices import Notice, brief, worded
from fedchi2_flwr.releases import assurances, data_checks
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.results.run_record import MinCellRule
from fedchi2_flwr.text import joined, joined_clauses


def summary_of(plan: Plan, levels: Sequence[Iterable[str]]) -> str:
    """Say in one sentence what the server learned. `levels` are those that discovery found."""
    revealed = [*_revealed_by_discovery(plan), *plan.settled(levels).reveals()]
    facts = [brief(fact) or worded(fact) for fact in revealed]
    if plan.question.checks:
        facts.append("checks on the data")
    return f"The server learned {joined(dict.fromkeys(facts))}."


def disclosure_of(plan: Plan, levels: Sequence[Iterable[str]], keepers: int) -> str:
    """Say in full what the server, the keepers and the other clients learned, a line for each."""
    settled = plan.settled(levels)
    discovered = _revealed_by_discovery(plan)
    # What a program reveals has commas of its own.
    join = joined_clauses if plan.programs else joined
    revealed = join(map(worded, [*discovered, *settled.reveals()]))
    lines = [
        f"The server learned {revealed}. It also knows which clients took part. It received each "
        "client's values only under masks."
    ]
    if checked := data_checks.reveals(plan.question):
        lines.append(
            f"From the checks on the data it learned, unless a site's policy withheld it, "
            f"{joined(map(worded, checked))}."
        )
    budgets = [release.budget for release in settled.possible_releases if release.budget]
    if budgets:
        epsilon = sum(budget.epsilon for budget in budgets)
        delta = sum(budget.delta for budget in budgets)
        lines.append(
            f"All of that is (ε = {epsilon:g}, δ = {delta:g})-differentially private for adding "
            "or removing one record. Repeating the study spends the budget again."
        )
    if keepers:
        lines.append(" ".join(_about_keepers(settled, keepers)))
    clients = "The other clients" if keepers else "The clients"
    told = map(worded, [*discovered, *settled.tells_sites()])
    facts = join(["what was asked", "how many clients took part", *told])
    lines.append(f"{clients} learned {facts}.")
    if answers := assurances.overheard_by_sites(settled):
        lines[-1] += (
            " If an analysis ended while another still needed a sum, they also learned all that "
            f"the server learned of it. That can hold for {answers}."
        )
    return "\n".join(lines)


def min_cell_rule_of(plan: Plan) -> MinCellRule | None:
    """Say what `min_cell` does in a plan with programs. In any other, it does the usual."""
    if not (plan.min_cell and plan.programs):
        return None
    return MinCellRule(assurances.promise(plan), assurances.promise_in_brief(plan))


def _revealed_by_discovery(plan: Plan) -> tuple[Notice, ...]:
    return plan.discovery.reveals(plan.question) if plan.discovery else ()


def _about_keepers(plan: Plan, keepers: int) -> Iterator[str]:
    if plan.programs:
        answers = assurances.known_to_keepers(plan)
        yield f"The keepers learned all that the server learned of {answers}."
    if plan.programs and assurances.table_releases(plan):
        yield "The following holds for the other analyses."
    if assurances.table_releases(plan):
        yield _learned_by_keepers(plan, keepers)
    sums = assurances.open_to_two_keepers(plan, "the pooled counts")
    yield (
        "The server with any one keeper learns nothing more. Two keepers together could learn "
        f"{sums}, and so the sum of all other clients."
    )


def _learned_by_keepers(plan: Plan, keepers: int) -> str:
    if not plan.min_cell:
        return (
            f"The {keepers} keepers learned the totals that the server saw, but not the statistic."
        )
    checkers = "They" if keepers == 3 else "Three of them"
    learned = (
        f"The {keepers} keepers learned what the server saw, but no statistic. {checkers} "
        "also learned which rows and columns are empty, failed the check or lie nearly "
        "all in one cell. One learned how many small counts each row has."
    )
    if assurances.checks_total(plan):
        learned += f" {small_counts.KEEPERS_ON_TOTALS}"
    if assurances.hides_single_cells(plan):
        learned += f" {small_counts.KEEPERS_ON_CELLS}"
    if assurances.averaged(plan):
        learned += f" {small_counts.KEEPERS_ON_MEANS}"
    return learned

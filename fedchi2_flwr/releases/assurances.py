"""What a plan promises about small counts and about its keepers, and what it cannot promise.

A plan has releases of two sorts. Most open tables, or a statistic beside their marginals, and the
words of `small_counts` hold for all of those. A *program* opens only what the keepers calculate, so
each gives its own `ProgramAccount`. The approval screen, `fedchi2 check` and a result take their
sentences from here, so each says just what holds for the releases that the plan has.
"""

from collections.abc import Iterator

from fedchi2_flwr import small_counts
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.protections.calculated_sum import CalculatedSum
from fedchi2_flwr.releases.release import ProgramAccount, Release
from fedchi2_flwr.screen_sentences import Statement
from fedchi2_flwr.small_counts import Leak
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.text import joined, joined_clauses


def table_releases(plan: Plan) -> list[Release]:
    """Return the releases that are no programs."""
    programs = plan.programs
    return [release for release in plan.releases if release not in programs]


def averaged(plan: Plan) -> list[Variable]:
    """Return the numeric variables whose exact mean and SD are opened."""
    places = {
        axis for release in table_releases(plan) for table in release.tables for axis in table
    }
    variables = (plan.question.variables[place] for place in sorted(places))
    return [variable for variable in variables if variable.numeric]


def hides_single_cells(plan: Plan) -> bool:
    """Say whether the keepers check some table cell by cell."""
    return any(release.hides_single_cells for release in plan.releases)


def checks_total(plan: Plan) -> bool:
    """Say whether the keepers compare the number of all records with that of each table."""
    checks = plan.question.checks
    has_strata = any(len(table) > 2 for release in plan.releases for table in release.tables)
    is_asked = bool(plan.min_cell and checks and checks.records)
    return is_asked and not any(map(leaves_records_out, plan.releases)) and not has_strata


def leaves_records_out(release: Release) -> bool:
    """Say whether it is a program that can open the number of just some of a study's records.

    A Table 1's medians guard their missing values, as its other rows do.
    """
    return isinstance(release.compose(), CalculatedSum) and not release.counts_missing


def promise(plan: Plan) -> str:
    """Say what the plan's `min_cell` does. Never show this without the leaks."""
    return " ".join(_promises(plan))


def promise_in_brief(plan: Plan) -> str:
    """Say what `min_cell` does, and name every leak in one further sentence."""
    if not plan.programs:
        return small_counts.promise_in_brief(plan.min_cell)
    phrases = joined(leak.phrase for leak in leaks(plan))
    return f"{promise(plan)} Such a count can still show through {phrases}."


def promises_on_screen(plan: Plan) -> Iterator[Statement]:
    """Say what `min_cell` does for each analysis, with a program's whole rule as a detail."""
    if table_releases(plan):
        yield small_counts.promise_on_screen(plan.min_cell)
    for account in _accounts(plan):
        if account.promise == account.headline.text:
            yield account.headline
        else:
            yield account.headline.explained(account.promise)


def leaks(plan: Plan) -> list[Leak]:
    """Return the ways in which a small count can show despite the plan's `min_cell`."""
    general = [small_counts.DATA_CHECKS, small_counts.SUBTRACTION, small_counts.COLLUSION]
    if table_releases(plan):
        general = list(small_counts.LEAKS)
        if not averaged(plan):
            general.remove(small_counts.MEANS)
    return list(dict.fromkeys([*leaks_of_programs(plan), *general]))


def leaks_of_programs(plan: Plan) -> list[Leak]:
    """Return the ways in which the programs' answers can show a small count or one record."""
    return list(dict.fromkeys(leak for account in _accounts(plan) for leak in account.leaks))


def known_to_keepers(plan: Plan) -> str:
    """Name the programs' answers, all of which their keepers learn too."""
    return joined_clauses(dict.fromkeys(account.answer for account in _accounts(plan)))


def overheard_by_sites(plan: Plan) -> str:
    """Name the answers that can reach every site, if there are any."""
    answers = (release.account(plan.question).answer for release in plan.overheard_programs)
    return joined_clauses(dict.fromkeys(answers))


def open_to_two_keepers(plan: Plan, of_tables: str) -> str:
    """Name all of `sealed_sums` in one phrase."""
    return joined_clauses(sealed_sums(plan, of_tables))


def sealed_sums(plan: Plan, of_tables: str) -> list[str]:
    """List what two keepers together could learn. `of_tables` is that for the other releases."""
    sums = [of_tables] if table_releases(plan) else []
    sums += [account.sealed for account in _accounts(plan)]
    return list(dict.fromkeys(sums))


def _promises(plan: Plan) -> list[str]:
    """Say what `min_cell` does, once for each kind of analysis."""
    sentences = [small_counts.promise(plan.min_cell)] if table_releases(plan) else []
    sentences += [account.promise for account in _accounts(plan)]
    return list(dict.fromkeys(sentences))


def _accounts(plan: Plan) -> list[ProgramAccount]:
    return [release.account(plan.question) for release in plan.programs]

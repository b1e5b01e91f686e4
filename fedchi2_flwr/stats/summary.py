"""Results as plain text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from fedchi2_flwr.text import printable

if TYPE_CHECKING:
    from fedchi2_flwr.stats.results import BatchResult, Chi2Result, Finding, Result

_WIDTH = 96
_ROWS_SHOWN = 20
_TITLES = {
    "test": "χ² test of independence",
    "stratified": "Cochran–Mantel–Haenszel test, stratified by site",
    "fit": "χ² goodness of fit",
    "heterogeneity": "χ² test of site × class",
    "screen": "χ² screening",
    "select": "χ² feature selection",
}
_RULES = {"bh": "Benjamini–Hochberg", "holm": "Holm", "saffron": "SAFFRON"}
BATCH_COLUMNS = ("", "statistic", "dof", "p-value", "adjusted", "")


def title(result: Result, names: Sequence[str] = ()) -> str:
    subject = " × ".join(printable(name) for name in names if name)
    return _TITLES[result.analysis] + (f": {subject}" if subject else "")


def pvalue(value: float) -> str:
    return "< 1e-300" if value < 1e-300 else f"{value:.4g}"


def test_facts(result: Chi2Result) -> list[tuple[str, str]]:
    """Return the result as labelled values, for the terminal and the report alike."""
    statistic = f"{result.statistic:.4f}"
    if result.interval:
        low, high = result.interval
        statistic = (
            f"{result.statistic:.1f} (estimate; {result.confidence:.0%} interval "
            f"{low:.1f} to {high:.1f})"
        )
    if result.correction:
        statistic += " (with Yates' correction)"
    facts = [
        ("statistic", statistic),
        ("p-value", _pvalue_in_full(result)),
        ("dof", str(result.dof)),
        ("records", f"{result.n:,}"),
    ]
    if result.cramers_v is not None:
        facts.append(("Cramér's V", f"{result.cramers_v:.4f}"))
    if result.odds_ratio is not None:
        facts.append(("odds ratio", f"{result.odds_ratio:.4f} (Mantel–Haenszel)"))
    if step := result.online:
        verdict = "rejected" if step.rejected else "not rejected"
        facts.append(("SAFFRON", f"{verdict} at level {step.level:.3g}, as test {step.number:,}"))
    if result.table:
        if g := result.table.divergences["log-likelihood"]:
            facts.append(
                ("G-test", f"{g.statistic:.4f}, asymptotic p {pvalue(g.pvalue_asymptotic)}")
            )
        if result.table.fisher_pvalue is not None:
            how = "simulated" if result.table.fisher_simulated else "exact"
            facts.append(("Fisher's test", f"p {pvalue(result.table.fisher_pvalue)} ({how})"))
    size = f", encoding size {result.encoding_size}" if result.encoding_size else ""
    return [*facts, ("method", result.method + size)]


def run_facts(result: Result) -> list[tuple[str, str]]:
    traffic = f"{_size(result.bytes_up)} up and {_size(result.bytes_down)} down in all"
    facts = [
        ("clients", f"{result.clients_finished:,} of {result.clients_started:,} finished"),
        ("traffic", f"{result.exchanges} exchanges, {traffic}"),
    ]
    if result.epsilon is not None:
        facts.insert(0, ("privacy", f"ε = {result.epsilon:g}, δ = {result.delta:g}"))
    return facts


def of_test(result: Chi2Result) -> str:
    heading = title(result, [marginal.name for marginal in result.marginals])
    return "\n".join([heading, *_aligned(test_facts(result) + run_facts(result)), *_notes(result)])


def batch_conclusion(result: BatchResult) -> str:
    count = len(result.tests)
    if result.analysis == "select":
        return f"Selected the {len(result.selected):,} best of {count:,} features."
    rejected = sum(test.rejected for test in result.tests)
    rule = _RULES[result.adjust]
    sentence = f"{rejected:,} of {count:,} hypotheses are rejected at {result.alpha:g} ({rule})."
    if result.analysis == "fit":
        return f"The best fit is {ranked(result)[0].name!r}. {sentence}"
    return sentence


def ranked(result: BatchResult) -> list[Finding]:
    """Return the tests with the most interesting first."""
    if result.analysis == "select":
        return [result.tests[place] for place in result.selected]
    if result.analysis == "fit":
        return sorted(result.tests, key=lambda test: test.statistic)
    return sorted(result.tests, key=lambda test: (not test.rejected, test.pvalue, -test.statistic))


def batch_row(test: Finding) -> tuple[str, ...]:
    flags = {
        "rejected": test.rejected,
        "simulated": test.pvalue_method in ("monte-carlo", "bootstrap"),
        "unreliable": not test.reliable,
        "untested": not test.dof,
    }
    adjusted = "" if test.pvalue_adjusted is None else pvalue(test.pvalue_adjusted)
    numbers = f"{test.statistic:.4f}", str(test.dof), pvalue(test.pvalue), adjusted
    return printable(test.name), *numbers, ", ".join(flag for flag, holds in flags.items() if holds)


def of_batch(result: BatchResult) -> str:
    tests = ranked(result)
    rows = [BATCH_COLUMNS, *map(batch_row, tests[:_ROWS_SHOWN])]
    width = max(len(row[0]) for row in rows)
    lines = [
        "  {:<{w}} {:>13} {:>6} {:>11} {:>11}  {}".format(*row, w=width).rstrip() for row in rows
    ]
    if len(tests) > _ROWS_SHOWN:
        lines.append(f"  and {len(tests) - _ROWS_SHOWN:,} more, which --output writes to a file")
    facts = _aligned([("method", result.method), *run_facts(result)])
    return "\n".join(
        [title(result), batch_conclusion(result), "", *lines, "", *facts, *_notes(result)]
    )


def _pvalue_in_full(result: Chi2Result) -> str:
    simulation = result.simulation
    if simulation is None:
        return f"{pvalue(result.pvalue)} (asymptotic)"
    notes = [f"{simulation.draws:,} simulated tables"]
    if result.pvalue <= simulation.floor:
        notes.append("the least they can give")
    else:
        notes.append(f"± {simulation.standard_error:.2g}, floor {simulation.floor:.2g}")
    if result.pvalue_asymptotic is not None:
        notes.append(f"asymptotic {pvalue(result.pvalue_asymptotic)}")
    return f"{pvalue(result.pvalue)} ({'; '.join(notes)})"


def _aligned(facts: Sequence[tuple[str, str]]) -> list[str]:
    return [f"  {label:<15}{value}" for label, value in facts]


def disclosure(result: Result) -> list[str]:
    """Return the disclosure without the lines that the warnings show."""
    lines = result.disclosure.splitlines()
    rest = [line for line in lines if line not in result.warnings]
    return (
        rest if rest == lines else [*rest, "The warnings say what else this run may have revealed."]
    )


def _notes(result: Result) -> list[str]:
    lines = []
    for heading, notes in (
        ("Warnings", result.warnings),
        ("Disclosure", disclosure(result)),
    ):
        if notes:
            lines += ["", heading]
        for note in notes:
            lines += textwrap.wrap(
                printable(note), _WIDTH, initial_indent="  - ", subsequent_indent="    "
            )
    return lines


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

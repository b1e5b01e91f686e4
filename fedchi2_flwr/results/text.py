"""Results in words, for the terminal and for the report."""

import math
import textwrap
from collections.abc import Sequence

from fedchi2_flwr.results.fields import LONE_LEVEL, ManyTests, OneTest, Result
from fedchi2_flwr.results.finding import Estimate, Finding, Marginal
from fedchi2_flwr.text import printable

_WIDTH = 96
_ROWS_SHOWN = 20
_LEVELS_SHOWN = 12
_LEVEL = 0.05
WITHHELD = "withheld"
_RULES = {"bh": "Benjamini–Hochberg", "holm": "Holm", "saffron": "SAFFRON"}
_BATCH_COLUMNS = ("", "statistic", "dof", "p-value", "adjusted", "records", "left out", "")
_BATCH_WIDTHS = (13, 6, 11, 11, 10, 9)


def title(result: Result) -> str:
    subject = printable(result.findings[0].name) if isinstance(result, OneTest) else ""
    return printable(result.words.title) + (f": {subject}" if subject else "")


def pvalue(value: float) -> str:
    if math.isnan(value):
        return WITHHELD
    return "< 1e-300" if value < 1e-300 else f"{value:.4g}"


def test_facts(result: OneTest) -> list[tuple[str, str]]:
    """Return the result as labelled values, for the terminal and the report alike."""
    if math.isnan(result.statistic):
        records = _records(result.n, result.excluded) if result.n else WITHHELD
        return [("statistic", WITHHELD), ("records", records), ("method", result.method)]
    statistic, *effects = (_estimate(e, result.confidence) for e in result.findings[0].estimates)
    merged = result.min_cell and result.reference_dof > result.dof
    unmerged = f" (the p-value uses the {result.reference_dof} before merging)" if merged else ""
    facts = [
        statistic,
        ("p-value", _pvalue_in_full(result)),
        ("dof", f"{result.dof}{unmerged}"),
        ("records", _records(result.n, result.excluded)),
        *effects,
    ]
    if step := result.online:
        verdict = "rejected" if step.rejected else "not rejected"
        facts.append(("SAFFRON", f"{verdict} at level {step.level:.3g}, as test {step.number:,}"))
    if result.table:
        if g := result.table.divergences.get("log-likelihood"):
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
    if result.sites:
        everyone = result.clients_finished == result.clients_started
        facts[:everyone] = [("sites", printable(", ".join(result.sites)))]
    if result.min_cell:
        facts.insert(
            0, ("small counts", f"no cell or total from 1 to {result.min_cell - 1} was opened")
        )
    if result.epsilon is not None:
        facts.insert(0, ("privacy", f"ε = {result.epsilon:g}, δ = {result.delta:g}"))
    return facts


def of_test(result: OneTest) -> str:
    return "\n".join([*_test_lines(result), *_aligned(run_facts(result)), *_notes(result)])


def of_batch(result: ManyTests) -> str:
    return "\n".join([*_batch_lines(result), *_aligned(run_facts(result)), *_notes(result)])


def of_study(result: Result, parts: Sequence[OneTest | ManyTests]) -> str:
    lines = []
    for part in parts:
        body = _batch_lines(part) if isinstance(part, ManyTests) else _test_lines(part)
        lines += [*body, *_remarks(part), ""]
    lines += [title(result), *_aligned(run_facts(result))]
    return "\n".join([*lines, *_bullets("Disclosure", disclosure(result))])


def test_conclusion(result: OneTest) -> str:
    if math.isnan(result.pvalue):
        return "There is no test, because too much of the table is withheld."
    words, names = result.words, [m.name for m in result.marginals if m.name]
    claim = words.claim.replace("{subject}", " and ".join(names) or words.unnamed_subject)
    strength = "evidence" if result.pvalue <= _LEVEL else "no clear evidence"
    shown = pvalue(result.pvalue)
    at_floor = result.simulation and result.pvalue <= result.simulation.floor
    relation = "" if shown.startswith("<") else "≤ " if at_floor else "= "
    sentence = (
        f"At the {_LEVEL:.0%} level, {result.n:,} records from {result.clients_finished:,} sites "
        f"give {strength} that {claim} (p {relation}{shown})."
    )
    unreliable = " The p-value of method 'paper' is not reliable."
    return sentence + (unreliable if result.method == "paper" else "")


def batch_conclusion(result: ManyTests) -> str:
    count, ranking = len(result.tests), result.words.ranking
    if ranking == "selection":
        return f"Selected the {len(result.selected):,} best of {count:,} features."
    rejected = sum(test.rejected for test in result.tests)
    rule = _RULES[result.adjust]
    sentence = f"{rejected:,} of {count:,} hypotheses are rejected at {result.alpha:g} ({rule})."
    if ranking == "closeness" and result.tests[0].dof:
        return f"The best fit is {ranked(result)[0].name!r}. {sentence}"
    return sentence


def ranked(result: ManyTests) -> list[Finding]:
    """Return the tests with the most interesting first."""
    if result.words.ranking == "selection":
        return [result.tests[place] for place in result.selected]
    if result.words.ranking == "closeness":
        return sorted(result.tests, key=lambda test: test.statistic)
    shown = [test for test in result.tests if not math.isnan(test.pvalue)]
    shown.sort(key=lambda test: (not test.rejected, test.pvalue, -test.statistic))
    return shown + [test for test in result.tests if math.isnan(test.pvalue)]


def batch_rows(tests: Sequence[Finding]) -> list[tuple[str, ...]]:
    """Return the headings and a row for each test. Records are shown beside those left out."""
    rows = [_BATCH_COLUMNS, *map(_batch_row, tests)]
    if any(test.excluded is not None for test in tests):
        return rows
    return [(*row[:-3], row[-1]) for row in rows]


def _batch_row(test: Finding) -> tuple[str, ...]:
    flags = {
        "rejected": test.rejected,
        "simulated": test.pvalue_method in ("monte-carlo", "bootstrap"),
        "unreliable": not test.reliable and test.dof > 0,
        "untested": not test.dof,
        "rows merged": bool(test.merged_rows),
    }
    adjusted = "" if test.pvalue_adjusted is None else pvalue(test.pvalue_adjusted)
    statistic = WITHHELD if math.isnan(test.statistic) else f"{test.statistic:.4f}"
    numbers: tuple[str, ...] = statistic, str(test.dof), pvalue(test.pvalue), adjusted
    numbers += f"{test.n:,}" * bool(test.n), "" if test.excluded is None else f"{test.excluded:,}"
    return printable(test.name), *numbers, ", ".join(flag for flag, holds in flags.items() if holds)


def _test_lines(result: OneTest) -> list[str]:
    return [title(result), *_aligned(test_facts(result))]


def _counted(marginals: Sequence[Marginal]) -> list[str]:
    """List each variable's levels with their totals. Of many levels, the largest come first."""
    lines = []
    for marginal in (marginal for marginal in marginals if marginal.name and marginal.levels):
        levels = list(zip(marginal.levels, marginal.totals, strict=True))
        if more := max(len(levels) - _LEVELS_SHOWN, 0):
            levels = sorted(levels, key=lambda level: -(level[1] or 0))[:_LEVELS_SHOWN]
        shown = ", ".join(
            LONE_LEVEL if n == 1 else f"{label} ({WITHHELD if n is None else f'{n:,}'})"
            for label, n in levels
        )
        lines.append(f"{marginal.name}: {shown}" + f" and {more:,} more" * bool(more))
    return _bullets("Counted", lines)


def _records(n: int, excluded: int | None) -> str:
    return f"{n:,}" if excluded is None else f"{n:,} ({excluded:,} left out)"


def _batch_lines(result: ManyTests) -> list[str]:
    tests = ranked(result)
    rows = batch_rows(tests[:_ROWS_SHOWN])
    width = max(len(row[0]) for row in rows)
    lines = [
        f"  {name:<{width}} {' '.join(map(str.rjust, numbers, _BATCH_WIDTHS))}  {flags}".rstrip()
        for name, *numbers, flags in rows
    ]
    if len(tests) > _ROWS_SHOWN:
        lines.append(f"  and {len(tests) - _ROWS_SHOWN:,} more, which --output writes to a file")
    method = _aligned([("method", result.method)])
    return [title(result), batch_conclusion(result), "", *lines, "", *method]


def _estimate(estimate: Estimate, confidence: float | None) -> tuple[str, str]:
    shown = f"{estimate.value:.4f}"
    if estimate.interval:
        low, high = estimate.interval
        shown = (
            f"{estimate.value:.1f} (estimate; {confidence:.0%} interval {low:.1f} to {high:.1f})"
        )
    return estimate.label, shown + (f" ({estimate.note})" if estimate.note else "")


def _pvalue_in_full(result: OneTest) -> str:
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


def _notes(result: OneTest | ManyTests) -> list[str]:
    return [*_remarks(result), *_bullets("Disclosure", disclosure(result))]


def _remarks(result: OneTest | ManyTests) -> list[str]:
    shown = ranked(result)[:_ROWS_SHOWN] if isinstance(result, ManyTests) else result.findings
    # A variable's totals can differ between tables, so a batch lists those of its first.
    marginals: dict[str, Marginal] = {}
    for marginal in (marginal for finding in shown for marginal in finding.marginals):
        marginals.setdefault(marginal.name, marginal)
    return [
        *_counted(list(marginals.values())),
        *_bullets("Warnings", result.warnings),
        *_bullets("Notes", result.notes),
    ]


def _bullets(heading: str, notes: Sequence[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, initial_indent="  - ", subsequent_indent="    ")
    lines = [line for note in notes for line in wrapper.wrap(printable(note))]
    return ["", heading, *lines] if lines else []


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"

"""`fedchi2 demo`: three methods in one run, beside SciPy's answer on the pooled records."""

import sys
from typing import Any

from fedchi2_flwr.cli.running import Outputs, simulate
from fedchi2_flwr.flower.prepared_study import PreparedStudy
from fedchi2_flwr.flower.run_config import DEMO
from fedchi2_flwr.render import terminal
from fedchi2_flwr.render.document import TableRow, TextTable
from fedchi2_flwr.results import phrases
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.simulation.centralized import centralized, described
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.text import printable

CLIENTS = 100
# The methods that are compared, and what the server sees in each.
_SEEN = {
    "paper": "the marginals, and a sketch that often gives the table away",
    "sketch": "the marginals, a record count and one number",
    "exact": "the marginals and one number",
}
# With any of these options the demo runs a single method, and shows its whole result.
_FOR_ONE_RESULT = {"method", "epsilon", "min_cell", "fleet", "json", "output", "report"}


def demo(options: dict[str, Any]) -> None:
    """Run on the bundled data. `options` holds only those that the user gave."""
    compares = _FOR_ONE_RESULT.isdisjoint(options) and options.get("pvalue") != "monte-carlo"
    defaults = {**DEMO, "engine": "flower", "clients": CLIENTS}
    if "epsilon" in options or "min_cell" in options:
        # Leave the choice of a method to the protection.
        defaults["method"] = "auto"
    options = defaults | options
    outputs = Outputs.take_from(options, ())
    print(
        f"Demo: UCI Adult on {options['clients']} virtual clients, {options['dropout']:.0%} "
        "dropping out.",
        file=sys.stderr,
    )
    if compares:
        _compare_methods(options, outputs)
        return
    result, prepared = simulate(RawSettings(None, options), "demo", outputs)
    answers = centralized(prepared.study, prepared.origin, result.clients_started, result.fleet)
    outputs.write(result, f"\n\n{described(answers)}", centralized=answers)


def _compare_methods(options: dict[str, Any], outputs: Outputs) -> None:
    del options["method"]
    options |= {"pvalue": "asymptotic", "analyses": [{"method": method} for method in _SEEN]}
    result, prepared = simulate(RawSettings(None, options), "demo", outputs)
    print(_comparison(result, prepared))
    if outputs.verbose:
        print(f"\n{result.to_text(verbose=True)}")


def _comparison(result: AnyResult, prepared: PreparedStudy) -> str:
    answers = centralized(prepared.study.with_analysis(-1), prepared.origin, result.clients_started)
    pooled = answers.get("finishers", answers["all clients"])

    def row(name: str, statistic: float, pvalue: float) -> TableRow:
        error = statistic / pooled["statistic"] - 1
        return TableRow(name, [f"{statistic:.4f}", f"{error:+.2%}", phrases.pvalue(pvalue)])

    rows = [row("centralized", pooled["statistic"], pooled["pvalue"])]
    for method, finding in zip(_SEEN, result.findings, strict=True):
        rows.append(row(method, finding.statistic, finding.pvalue))
    caption = (
        f"{result.findings[0].name}: {pooled['n']:,} records from the {result.clients_finished} "
        f"of {result.clients_started} clients that finished"
    )
    numbers = terminal.aligned_rows(TextTable(caption, ["", "χ²", "error", "p-value"], rows))
    seen = ["the server saw", "every record", *_SEEN.values()]
    return "\n".join(
        [
            printable(caption),
            "",
            *(f"{line}  {remark}" for line, remark in zip(numbers, seen, strict=True)),
            "",
            "The centralized answer is SciPy's. All four p-values are asymptotic; on so sparse a",
            "table, `fedchi2 test` would simulate its own. That of `paper` is not valid.",
        ]
    )

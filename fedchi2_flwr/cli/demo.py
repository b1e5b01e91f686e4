"""`fedchi2 demo`: three methods in one run, beside SciPy's answer on the pooled records."""

import sys
from typing import Any

from fedchi2_flwr.cli.running import Outputs, simulate
from fedchi2_flwr.flower.jobs import Job
from fedchi2_flwr.flower.run_config import DEMO
from fedchi2_flwr.results import terminal, text
from fedchi2_flwr.results.grids import Grid, Line
from fedchi2_flwr.results.types import AnyResult
from fedchi2_flwr.simulation.centralized import centralized, described
from fedchi2_flwr.study.given import Given

CLIENTS = 100
_SEEN = {
    "paper": "the marginals, and a sketch that often gives the table away",
    "sketch": "the marginals, a record count and one number",
    "exact": "the marginals and one number",
}
_FOR_ONE_RESULT = {"method", "epsilon", "min_cell", "json", "output", "report"}


def demo(options: dict[str, Any]) -> None:
    compares = not _FOR_ONE_RESULT & options.keys() and options.get("pvalue") != "monte-carlo"
    method = {"method": "auto"} if options.keys() & {"epsilon", "min_cell"} else {}
    options = {**DEMO, **method, "engine": "flower", "clients": CLIENTS, **options}
    outputs = Outputs.take_from(options, ())
    print(
        f"Demo: UCI Adult on {options['clients']} virtual clients, {options['dropout']:.0%} "
        "dropping out.",
        file=sys.stderr,
    )
    if compares:
        del options["method"]
        options |= {"pvalue": "asymptotic", "analyses": [{"method": name} for name in _SEEN]}
    result, job = simulate(Given(None, options), "demo", outputs)
    if compares:
        print(_comparison(result, job) + f"\n\n{result.to_text(True)}" * outputs.verbose)
    else:
        answers = centralized(job.study, job.origin, result.clients_started)
        outputs.write(result, f"\n\n{described(answers)}", centralized=answers)


def _comparison(result: AnyResult, job: Job) -> str:
    answers = centralized(job.study.with_analysis(-1), job.origin, result.clients_started)
    scipy, findings = answers.get("finishers", answers["all clients"]), result.findings
    rows = [("centralized", scipy["statistic"], scipy["pvalue"], "every record")]
    rows += (
        (name, found.statistic, found.pvalue, seen)
        for (name, seen), found in zip(_SEEN.items(), findings, strict=True)
    )
    lines = [
        Line([name, f"{value:.4f}", f"{value / scipy['statistic'] - 1:+.2%}", text.pvalue(p)])
        for name, value, p, _ in rows
    ]
    caption = (
        f"{findings[0].name}: {scipy['n']:,} records from the {result.clients_finished} of "
        f"{result.clients_started} clients that finished"
    )
    _, heading, *table = terminal.table(Grid(caption, ["", "χ²", "error", "p-value"], lines))
    seen = ["the server saw", *(row[-1] for row in rows)]
    return "\n".join(
        [
            heading,
            "",
            *map("  ".join, zip(table, seen, strict=True)),
            "",
            "The centralized answer is SciPy's. All four p-values are asymptotic; on so sparse a",
            "table, `fedchi2 test` would simulate its own. That of `paper` is not valid.",
        ]
    )

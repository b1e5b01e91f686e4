"""A result as one self-contained HTML page, without scripts or outside resources."""

import os
from collections.abc import Iterable
from pathlib import Path

from fedchi2_flwr.cli import charts
from fedchi2_flwr.cli.charts import escape
from fedchi2_flwr.data.output import write_atomically
from fedchi2_flwr.stats import summary
from fedchi2_flwr.stats.results import BatchResult, Chi2Result, Result

LEVEL = 0.05
_MOST_ROWS, _MOST_BARS = 500, 15
_STYLE = """
body{font:16px/1.5 system-ui,sans-serif;color:#1c2733}
body{max-width:52rem;margin:2rem auto;padding:0 1rem}
h1{font-size:1.5rem;margin-bottom:.5rem} h2{font-size:1.1rem;margin:1.6rem 0 .4rem}
h3{font-size:1rem;margin:0} p{margin:.4rem 0} h1,h3,th,li,p{overflow-wrap:anywhere}
.conclusion{font-size:1.15rem;background:#eef4fa;border-left:4px solid #2b6ca3;padding:.7rem 1rem}
table{border-collapse:collapse} th{text-align:left;font-weight:400;color:#52606d}
th,td{padding:.1rem .9rem .1rem 0} .number{text-align:right;white-space:nowrap}
.wide{width:50%} .bar{height:.8rem;min-width:1px;background:#6aa3cf}
.pair{display:grid;grid-template-columns:repeat(auto-fit,minmax(18rem,1fr));gap:1.5rem}
.pair table{width:100%} .scroll{overflow-x:auto} .heat th{white-space:nowrap}
.heat td,.heat th{padding:.3rem .7rem;text-align:center}
.heat .upright{writing-mode:vertical-rl;text-align:right}
.tests tr:first-child{color:#52606d;border-bottom:1px solid #9aa5b1}
.warnings{background:#fff6e5;border-left:4px solid #d98e04;padding:.6rem 1rem .6rem 2rem}
svg text{font-size:13px;fill:#52606d} .null{fill:#c5dbee} .tail{fill:#e8a598}
.axis{stroke:#9aa5b1} .mark{stroke:#b3321e;stroke-width:2} svg .marked{fill:#b3321e}
"""


def write_report(result: Result, path: str | os.PathLike[str]) -> None:
    """Write the result as one HTML page that needs no other file and runs no script."""
    write_atomically(Path(path), _page(result))


def _page(result: Result) -> str:
    if not isinstance(result, Chi2Result | BatchResult):
        raise TypeError("a report needs a Chi2Result or a BatchResult")
    title, sections = _test(result) if isinstance(result, Chi2Result) else _batch(result)
    if result.warnings:
        sections.insert(2, f'<ul class="warnings">{_items(result.warnings)}</ul>')
    sections += [
        f"<h2>Participation</h2>{_facts(summary.run_facts(result))}",
        f"<h2>Disclosure</h2><ul>{_items(summary.disclosure(result))}</ul>",
    ]
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; """
        f"""style-src 'unsafe-inline'"><title>{escape(title)}</title><style>{_STYLE}</style>"""
        f"</head><body><h1>{escape(title)}</h1>{''.join(sections)}</body></html>\n"
    )


def _test(result: Chi2Result) -> tuple[str, list[str]]:
    null = f"χ² with {result.reference_dof:,} degree(s) of freedom"
    if result.simulation:
        null = f"the middle 98% of {result.simulation.draws:,} simulated tables"
    if result.reference_dof != result.dof and result.interval:
        null += ". The value drawn is the sketch's squared norm, from which the statistic is scaled"
    marginals = "".join(charts.marginal_bars(m) for m in result.marginals if m.levels)
    sections = [
        f'<p class="conclusion">{escape(_conclusion(result))}</p>',
        _facts(summary.test_facts(result)),
        f"<h2>The statistic under the null hypothesis</h2><p>Shaded: {null}.</p>",
        charts.null_distribution(result),
        f'<h2>Marginals</h2><div class="pair">{marginals}</div>' if marginals else "",
    ]
    if result.table:
        sections += [
            "<h2>Standardised residuals</h2><p>Red cells hold more records than independence "
            "predicts, and blue cells fewer. Values beyond ±2 stand out.</p>",
            charts.heat_map(result.table, *result.marginals),
        ]
    return summary.title(result, [marginal.name for marginal in result.marginals]), sections


def _batch(result: BatchResult) -> tuple[str, list[str]]:
    tests = summary.ranked(result)
    rows = [summary.BATCH_COLUMNS, *map(summary.batch_row, tests[:_MOST_ROWS])]
    body = "".join(
        f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows
    )
    top = tests[:_MOST_BARS]
    return summary.title(result), [
        f'<p class="conclusion">{escape(summary.batch_conclusion(result))}</p>',
        _facts([("method", result.method)]),
        f"<h2>Statistics of the first {len(top):,}</h2>",
        charts.bars([test.name for test in top], [test.statistic for test in top], ",.1f"),
        f"<h2>{len(rows) - 1:,} of {len(result.tests):,} tests</h2>",
        f'<table class="tests">{body}</table>',
    ]


def _conclusion(result: Chi2Result) -> str:
    names = [marginal.name for marginal in result.marginals if marginal.name]
    subject = " and ".join(names)
    claim = {
        "test": f"{subject or 'the two variables'} are related",
        "stratified": f"{subject or 'the two variables'} are related within the sites",
        "heterogeneity": f"the sites differ in {subject or 'their class shares'}",
        "fit": f"{subject or 'the variable'} departs from the expected distribution",
    }[result.analysis]
    strength = "evidence" if result.pvalue <= LEVEL else "no clear evidence"
    shown = summary.pvalue(result.pvalue)
    at_floor = result.simulation and result.pvalue <= result.simulation.floor
    relation = "" if shown.startswith("<") else "≤ " if at_floor else "= "
    sentence = (
        f"At the {LEVEL:.0%} level, {result.n:,} records from {result.clients_finished:,} sites "
        f"give {strength} that {claim} (p {relation}{shown})."
    )
    unreliable = " The p-value of method 'paper' is not reliable."
    return sentence + (unreliable if result.method == "paper" else "")


def _facts(facts: Iterable[tuple[str, str]]) -> str:
    rows = (f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>" for name, value in facts)
    return f"<table>{''.join(rows)}</table>"


def _items(lines: Iterable[str]) -> str:
    return "".join(f"<li>{escape(line)}</li>" for line in lines)

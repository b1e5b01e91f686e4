"""A fresh result of every kind, and every form in which a result is shown."""

from functools import cache
from pathlib import Path

from fedchi2_flwr import chi2_contingency, chisquare, compare_sites, run_study, write_report
from fedchi2_flwr.results.files import write_result
from tests.support.patients import by_site, patients
from tests.support.tables import random_tables

LEVELS = {
    "arm": ["A", "B", "C"],
    "died": ["no", "yes"],
    "sex": ["f", "m"],
    "ward": ["east", "north", "west"],
}
PAIR = {"x": "arm", "y": "died"}
SQUARE = {"x": "sex", "y": "died"}
SCREEN = {"analysis": "screen", "y": "died", "columns": ["arm", "sex", "ward"]}
TABLE1 = {"analysis": "table1", "y": "arm", "columns": ["ward", "bmi"], "numeric": ["bmi"]}
FIT = {"analysis": "fit", "x": "ward"}
PRIVATE = {"epsilon": 2, "simulations": 99, "variables": LEVELS}


def study(size=400, **settings):
    return run_study(by_site(patients(size=size, arms="ABC")), seed=1, **settings)


def suppressed(min_cell, **settings):
    return study(min_cell=min_cell, variables=LEVELS, **settings)


SAMPLES = {
    "test": lambda: study(**PAIR, where="age > 30"),
    "table": lambda: study(**PAIR, method="table"),
    "simulated": lambda: study(40, **PAIR, method="table", simulations=199),
    "trend": lambda: study(**PAIR, trend=True, variables=LEVELS),
    "strata": lambda: study(**SQUARE, strata="ward", method="table"),
    "by-site": lambda: study(**SQUARE, stratify_by_site=True),
    "arrays": lambda: chi2_contingency(random_tables(4), dropped=[0]),
    "sketch": lambda: chi2_contingency(random_tables(3), "sketch", encoding_size=5),
    "sites": lambda: compare_sites([[20, 30], [25, 20], [40, 10]]),
    "fits": lambda: chisquare([[20, 30, 9]] * 3, {"even": [1, 1, 1], "skewed": [2, 3, 1]}),
    "screen": lambda: study(**SCREEN, method="table"),
    "selection": lambda: study(**SCREEN | {"analysis": "select"}, k=2),
    "private": lambda: study(**PAIR, **PRIVATE),
    "private-screen": lambda: study(**SCREEN, **PRIVATE),
    "suppressed": lambda: suppressed(40, x="ward", y="died", method="table"),
    "suppressed-screen": lambda: suppressed(40, **SCREEN, method="table"),
    "withheld": lambda: suppressed(100, **PAIR),
    "withheld-screen": lambda: suppressed(75, **SCREEN),
    "withheld-strata": lambda: suppressed(100, **SQUARE, strata="ward"),
    "table1": lambda: study(**TABLE1, min_cell=0, adjust="holm"),
    "suppressed-table1": lambda: suppressed(30, **TABLE1),
    "withheld-table1": lambda: study(200, **TABLE1, min_cell=100),
    "study": lambda: study(analyses=[PAIR, SCREEN, FIT]),
    "study-with-table1": lambda: suppressed(60, analyses=[TABLE1, SQUARE, SCREEN]),
}


@cache
def sample(name):
    return SAMPLES[name]()


def renderings(result):
    """Return everything that a user can see of a result, other than its JSON."""
    shown = {
        "text": str(result),
        "verbose": result.to_text(verbose=True),
        "notebook": result._repr_html_(),
        "frame": result.to_frame().to_csv(),
    }
    write_report(result, "report.html")
    write_result(result, Path("sheet.csv"))
    write_result(result, Path("table.md"))
    files = ["report.html", "sheet.csv", "table.md"]
    return shown | {name: Path(name).read_text("utf-8") for name in files}

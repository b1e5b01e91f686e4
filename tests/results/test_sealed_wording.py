"""A result says which test was withheld, and how far its numbers were rounded."""

import math

import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import result_from_json, run_study
from fedchi2_flwr.results.coefficients import Coefficient, as_ratio


def site(columns, counts):
    rows = [cell for cell, n in counts.items() for _ in range(n)]
    return pd.DataFrame(rows, columns=columns)


def test_a_withheld_comparison_names_its_column_and_its_advice_works():
    table = [[30, 12], [25, 20], [41, 9]]
    sites = [
        site(["ill", "age"], {("no", 50): a, ("yes", 50): 2, ("yes", 30): b - 2}) for a, b in table
    ]
    sites[1]["age"] = sites[2]["age"] = 50
    study = {"analysis": "heterogeneity", "x": "ill", "min_cell": 5}
    study["variables"] = {"ill": {"levels": ["no", "yes"]}}
    withheld = run_study(sites, where="age >= 40", **study)
    assert withheld.heading.endswith(": ill")
    warnings = " ".join(withheld.warnings)
    assert "no statistic for ill, since some site has from 1 to 4" in warnings
    assert "widen any subgroup" in warnings
    assert "Merge" not in warnings
    assert "we could not test ill with Pearson" in withheld.to_html()

    widened = result_from_json(run_study(sites, **study).to_json())
    rounded = math.floor(stats.chi2_contingency(table).statistic * 8) / 8
    assert f" {rounded * 10 // 1 / 10:.1f} (rounded down in steps of 1/8)" in str(widened)
    assert "For ill, the statistic was rounded down in steps of 1/8" in widened.to_html()


def test_breslow_and_days_test_is_printed_to_its_step_or_named_if_left_out():
    def by_site(last):
        cells = [("a", "no"), ("a", "yes"), ("b", "no"), ("b", "yes")]
        tables = [[30, 20, 22, 31], [25, 28, 20, 40], last]
        sites = [site(["arm", "died"], dict(zip(cells, table, strict=True))) for table in tables]
        variables = {"arm": {"levels": ["a", "b"]}, "died": {"levels": ["no", "yes"]}}
        return run_study(
            sites, x="arm", y="died", stratify_by_site=True, min_cell=5, variables=variables
        )

    result = by_site([40, 21, 30, 33])
    assert str(result).count("rounded down in steps of 1/") == 2
    assert "within site, the Breslow–Day statistic was rounded down" in result.to_html()
    sparse = by_site([400, 1, 1, 0])
    assert "left out for arm × died within site" in " ".join(sparse.notes)


@pytest.mark.parametrize(
    ("estimate", "se", "text"),
    [(-0.8737, 0.6406, "0.42 (0.12 to 1.46)"), (1.2103, 0.5840, "3.4 (1.1 to 10.5)")],
)
def test_an_interval_has_one_number_of_decimals(estimate, se, text):
    low, high = stats.norm(estimate, se).interval(0.95)
    numbers = {"estimate": estimate, "se": se, "low": low, "high": high, "pvalue": 0.1}
    assert as_ratio(Coefficient(name="x", level=None, **numbers)) == text

"""No choice of the analyst's changes the size of a site's noise, so no two runs cancel it."""

import random

import numpy as np
import pytest

from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.stats import mantel_haenszel
from tests.support.federation import levels, records
from tests.support.protocols import totals_seen

TABLES = np.array([[[24, 8], [10, 17]], [[19, 10], [8, 23]], [[31, 10], [9, 12]]])
RULES = 'methods = ["stratified"]\nsubgroups = true\n'


def with_one_ward(table):
    header, *rows = records(table).splitlines()
    return "\n".join([f"{header},ward", *(f"{row},a" for row in rows), ""])


def opened(sites, totals, **settings):
    """Return the words of the last sum of a test by site."""
    sites.run(stratify_by_site=True, checks=False, effects=False, **settings)
    return totals[-1].plain


def test_noise_at_two_sizes(deploy):
    """One study asks for the same sums twice, the second time beside an empty stratum."""
    sites = deploy(list(map(with_one_ward, TABLES)), RULES)
    plain, in_wards = sites.run(
        analyses=[{}, {"strata": ["ward"]}],
        x="x",
        y="y",
        stratify_by_site=True,
        effects=False,
        variables={**levels((2, 2)), "ward": ["a", "b"]},
    ).results
    assert in_wards.statistic == pytest.approx(plain.statistic, rel=1e-8)


def test_empty_strata_and_levels_and_a_transposition_show_nothing_new(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    sites = deploy(list(map(with_one_ward, TABLES)), RULES)
    square = levels((2, 2))
    sums = opened(sites, totals, variables=square)[-4:]
    exact = TABLES[:, 0, 0].sum() - mantel_haenszel.expected(TABLES.sum(2), TABLES.sum(1))[0, 0]
    assert 0 < abs(sums[0] / 2**33 - exact) < 0.01

    wards = {**square, "ward": ["a", "b", "c", "d"]}
    # Each of the three sites may round its last bit the other way.
    same = pytest.approx(sums, abs=3)
    assert opened(sites, totals, variables=wards, strata=["ward"])[-4:] == same
    assert opened(sites, totals, variables=square, x="y", y="x")[-4:] == same
    # With an empty third row, the sums are d for two cells, and then the triangle of V.
    padded = opened(sites, totals, variables=levels((3, 2)))[-5:]
    assert padded[[0, 2]] == pytest.approx(sums[:2], abs=3)


def test_a_site_that_adds_nothing_does_not_change_the_others_noise(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    one_row = np.array([[5, 5], [0, 0]])
    three = deploy(list(map(records, TABLES)), RULES)
    four = deploy(list(map(records, [*TABLES, one_row])), RULES)
    first = opened(three, totals, variables=levels((2, 2)))[-4:]
    for site in three.numbers:
        four.key_path(site).write_bytes(three.key_path(site).read_bytes())
    assert opened(four, totals, variables=levels((2, 2)))[-4:] == pytest.approx(first, abs=3)


def test_the_rough_term_does_not_show_the_fine_terms_noise(deploy, monkeypatch):
    """Sites that add nothing but their number or their records decide which of the two is sent."""
    totals = totals_seen(monkeypatch)
    small, large = (
        deploy([*map(records, TABLES), records(np.array([[count, count], [0, 0]]))], RULES)
        for count in (5, 50)
    )
    keys = random.Random(0)
    misses = []
    for _ in range(4):
        for site in small.numbers:
            key = keys.randbytes(32)
            small.key_path(site).write_bytes(key)
            large.key_path(site).write_bytes(key)
        spreads = []
        for sites in (small, large):
            result = sites.run(stratify_by_site=True, checks=False, variables=levels((2, 2)))
            assert (result.homogeneity is None) == (sites is small)
            spreads.append(totals[-1].plain[-5] / 2**33)
        rough, fine = spreads
        exact = mantel_haenszel.odds_terms(TABLES, result.odds_ratio).spread
        # With one draw at the sizes 0.15 and 0.001, this would be exact.
        misses.append(abs((150 * fine - rough) / 149 / exact - 1))
    assert max(misses) > 1e-4


def test_a_comparison_of_sites_has_other_draws_at_each_resolution(deploy, monkeypatch):
    draws = []
    uniform = Blur.uniform

    def recorded(blur, shape):
        values = uniform(blur, shape)
        draws.extend(values.ravel().tolist())
        return values

    monkeypatch.setattr(Blur, "uniform", recorded)
    sites = deploy(list(map(records, TABLES)), 'methods = ["heterogeneity"]')
    # The first two round to the same step.
    for resolution in (0.01, 0.011, 0.1):
        sites.run(analysis="heterogeneity", x="x", resolution=resolution, variables=levels((2, 2)))
    assert (len(draws), len(set(draws))) == (9, 6)

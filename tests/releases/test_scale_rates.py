"""How often the check of scale warns, on simulated columns. `pytest -s` prints the rates."""

import numpy as np
import pytest

from fedchi2_flwr.releases import scale_check
from fedchi2_flwr.site import number_checks
from fedchi2_flwr.site.distribution import Distribution

STUDIES = 100


def normal(mean, sd, decimals=0):
    return lambda rng, n: rng.normal(mean, sd, n).round(decimals)


def skewed(median, sigma):
    return lambda rng, n: (median * rng.lognormal(0, sigma, n)).round(2)


def stay(median):
    return lambda rng, n: np.ceil(median * rng.lognormal(0, 0.8, n))


def converted(draw, factor, offset=0):
    """Return three sites, of which the last uses another unit."""
    return [draw, draw, lambda rng, n: factor * draw(rng, n) + offset]


def rate(populations, records, sites):
    """Return the share of studies that are warned. The sites take the populations in turn."""
    rng = np.random.default_rng(0)
    warned = 0
    for _ in range(STUDIES):
        total = np.zeros(scale_check.BANDS, bool)
        for site in range(sites):
            numbers = populations[site % len(populations)](rng, records).astype(float)
            bulk = number_checks.bulk_of(Distribution.of(numbers, np.ones(records, np.int64)))
            total |= scale_check.bands_out_of_reach(bulk)
        warned += scale_check.are_apart(total)
    return warned / STUDIES


# Each with the least rate at 80 records a site.
OTHER_UNITS = {
    "creatinine in µmol/L": (converted(skewed(1, 0.3), 88.4), 0.95),
    "HbA1c in mmol/mol": (converted(normal(7, 1, 1), 10.929, -23.5), 0.95),
    "oxygen in kPa": (converted(normal(90, 15), 1 / 7.5), 0.95),
    "calcium in mmol/L": (converted(normal(9.4, 0.5, 1), 0.25), 0.95),
    "Fahrenheit": (converted(normal(37, 0.7, 1), 1.8, 32), 0.95),
    "inches": (converted(normal(170, 10), 1 / 2.54), 0.95),
    "bilirubin in µmol/L": (converted(skewed(0.8, 0.7), 17.1), 0.95),
    "age in months": (converted(lambda rng, n: rng.integers(18, 90, n), 12), 0.95),
    "stay in hours": (converted(stay(5), 24), 0.9),
    "pounds": (converted(normal(78, 15), 2.2046), 0.5),
    "urea in mmol/L": (converted(skewed(15, 0.45), 0.357), 0),
    "CRP in mg/dL": (converted(skewed(8, 1.2), 0.1), 0),
}
HONEST = {
    "mean ages of 45 and 75": [normal(45, 12), normal(75, 8)],
    "threefold costs": [skewed(3000, 1), skewed(9000, 1)],
    "threefold stays": [stay(3), stay(9)],
    "CRP": [skewed(8, 1.5)],
    "a change": [normal(2, 2, 1)],
    "doses": [lambda rng, n: rng.choice([5, 10, 20, 40, 100], n)],
    "counts, rare or common": [
        lambda rng, n: rng.poisson(0.1, n),
        lambda rng, n: rng.poisson(3, n),
    ],
    "costs, half of them 0": [lambda rng, n: skewed(500, 1.2)(rng, n) * (rng.random(n) < 0.5)],
}


@pytest.mark.parametrize("case", OTHER_UNITS)
def test_another_unit_is_mostly_found(case):
    populations, least = OTHER_UNITS[case]
    rates = {records: rate(populations, records, sites=3) for records in (20, 80, 1000)}
    print(case, rates)
    assert rates[80] >= least


@pytest.mark.parametrize("case", HONEST)
@pytest.mark.slow
def test_honest_sites_seldom_alarm(case):
    designs = (20, 4), (20, 50), (80, 50), (5000, 4)
    rates = {design: rate(HONEST[case], *design) for design in designs}
    print(case, rates)
    # The true rates are at most about 2%, so 5% leaves room for chance.
    assert max(rates.values()) <= 0.05

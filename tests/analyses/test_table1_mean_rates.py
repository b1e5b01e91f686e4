"""How often honest columns lose their means, and how much the rounding costs. Run with -s."""

import os

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.oneway import anova_oneway

from fedchi2_flwr import table1
from tests.support.fitting_counts import SHORT_LISTS, opened_of, rivals_of

pytestmark = [pytest.mark.slow, pytest.mark.rates]

SHAPES = {
    "ages": lambda rng, size: rng.normal(60, 12, size).round(),
    "BMI": lambda rng, size: rng.lognormal(3.3, 0.18, size).round(1),
    "stays": lambda rng, size: np.ceil(rng.lognormal(1.4, 0.8, size)),
    "costs": lambda rng, size: rng.lognormal(8, 1, size).round(2),
    "very skewed costs": lambda rng, size: rng.lognormal(8, 1.5, size).round(2),
    "counts, 74% zeros": lambda rng, size: rng.poisson(2, size) * (rng.random(size) < 0.3),
    "scores from 0 to 10": lambda rng, size: rng.binomial(10, rng.beta(3, 3, size)),
    "children": lambda rng, size: rng.poisson(1.5, size),
}
COLUMNS = 10


def described(shape, size, sites, groups=10, missing=0):
    """Return many columns of one shape, in groups of this size, and their rows of a Table 1."""
    rng = np.random.default_rng(size + sites)
    names = [f"x{number}" for number in range(COLUMNS)]
    frame = pd.DataFrame(SHAPES[shape](rng, (groups * size, COLUMNS)), columns=names, dtype=float)
    frame[: groups * missing] = np.nan
    frame["arm"] = np.arange(len(frame)) % groups
    parts = [part for _, part in frame.groupby(rng.integers(sites, size=len(frame)))]
    result = table1(parts, y="arm", columns=names, numeric=names)
    return frame, result.rows


@pytest.mark.parametrize("shape", SHAPES)
def test_honest_columns_keep_their_means(shape):
    withheld = {}
    for size, sites in (10, 3), (30, 3), (100, 4), (100, 25):
        _, rows = described(shape, size, sites)
        withheld[size, sites] = sum(row.mean.count(None) for row in rows)
    print(shape, withheld)
    assert withheld[100, 4] <= (6 if shape == "very skewed costs" else 0)
    assert withheld[100, 25] == 0


@pytest.mark.parametrize("shape", ["ages", "scores from 0 to 10", "children"])
def test_short_lists_are_rounded_only_a_little(shape):
    for size, sites in (20, 3), (30, 3), (100, 4), (100, 25), (500, 4):
        _, rows = described(shape, size, sites, groups=5)
        bounds = [own for row in rows for own in row.mean_bounds or () if own]
        widths = [most - least for least, most in bounds if least < most]
        withheld = sum(row.mean.count(None) for row in rows)
        sds = [own for row in rows for own in row.sd_bounds or () if own and own[0] < own[1]]
        sd_width = np.median([most - least for least, most in sds] or [0])
        medians = np.round([np.median(widths or [0]), sd_width], 3)
        print(shape, size, sites, len(widths), withheld, medians)
        if size >= 100:
            assert np.median(widths or [0]) < 0.05
            assert sd_width < 0.4
        if shape == "ages" and size >= 30:
            assert not widths


@pytest.mark.parametrize("size", [100, 500])
def test_short_lists_keep_a_useful_p_value(size):
    frame, _ = described("children", size, 4, groups=2)
    names = list(frame.columns[:COLUMNS])
    # The arms then differ by about three standard errors.
    frame.loc[frame.index[frame["arm"] == 1][: round(5.2 * size**0.5)], names] += 1
    rows = table1([frame[site::5] for site in range(5)], y="arm", columns=names, numeric=names).rows
    exact = [anova_oneway([own for _, own in frame.groupby("arm")[name]]).pvalue for name in names]
    reported = np.array([row.pvalue for row in rows])
    print(size, np.median(exact).round(4), np.median(reported).round(4))
    assert (reported >= np.array(exact) - 1e-9).all()
    assert np.median(reported) < 0.05


def test_hardly_any_rounded_group_has_a_pinned_count():
    """Set ROUNDED_TABLES to try so many tables."""
    rounded, pinned = 0, []
    for seed in range(int(os.environ.get("ROUNDED_TABLES", "3"))):
        rng = np.random.default_rng(seed)
        k, sites = (5, 3, 4, 2, 11)[seed % 5], rng.choice([3, 4, 8])
        sizes = [14, 25, 60, 150] * 3
        frame = pd.DataFrame({"arm": np.repeat(np.arange(len(sizes)), sizes)})
        counts = {}
        for name, values in SHORT_LISTS.items():
            weights = rng.dirichlet([0.1, *[rng.choice([0.5, 1.5])] * len(values)], len(sizes))
            counts[name] = rng.multinomial(sizes, weights)
            groups = [rng.permutation(np.repeat([np.nan, *values], own)) for own in counts[name]]
            frame[name] = np.concatenate(groups)
        parts = [frame[site::sites] for site in range(sites)]
        names = list(SHORT_LISTS)
        for row in table1(parts, y="arm", columns=names, numeric=names, min_cell=k).rows:
            for group, own in enumerate(counts[row.name]):
                places = np.flatnonzero((own > 0) & (own < k))
                if row.mean[group] is None or not len(places):
                    continue
                rounded += 1
                values, opened = SHORT_LISTS[row.name], opened_of(row, group)
                rivals = (rivals_of(values, own, place, opened, k) for place in places)
                if any(next(found, None) is None for found in rivals):
                    pinned.append((seed, row.name, own.tolist()))
    print(rounded, len(pinned), pinned)
    assert len(pinned) < rounded / 200


@pytest.mark.parametrize("shape", ["ages", "costs"])
@pytest.mark.parametrize(("size", "sites"), [(20, 3), (100, 4), (400, 4)])
def test_rounded_means_stay_close_and_their_p_values_err_high(shape, size, sites):
    frame, rows = described(shape, size, sites, groups=2, missing=2)
    mean_errors, sd_errors, widths = [], [], []
    for row in rows:
        if row.pvalue is None:
            continue
        groups = [part.dropna() for _, part in frame.groupby("arm")[row.name]]
        assert row.pvalue_low <= anova_oneway(groups).pvalue <= row.pvalue
        for group, mean, sd in zip(groups, row.mean, row.sd, strict=True):
            mean_errors.append(abs(mean - group.mean()) / group.sem())
            sd_errors.append(abs(sd / group.std() - 1))
        widths.append(row.pvalue - row.pvalue_low)
    print(
        shape,
        size,
        len(widths),
        [np.percentile(own or [0], [50, 100]).round(4) for own in (mean_errors, sd_errors, widths)],
    )
    assert max(mean_errors, default=0) < 0.5

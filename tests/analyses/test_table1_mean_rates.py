"""How often honest columns lose their means, and how much the rounding costs. Run with -s."""

import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.oneway import anova_oneway

from fedchi2_flwr import table1

pytestmark = pytest.mark.slow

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
        print(shape, size, sites, len(widths), withheld, np.median(widths or [0]).round(3))
        if size >= 100:
            assert np.median(widths or [0]) < 0.05
        if shape == "ages" and size >= 30:
            assert not widths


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

"""Cox's model against statsmodels and R on the pooled records, on paper, and in the long run."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.special import digamma, gammaln, polygamma, softmax
from statsmodels.duration.hazard_regression import PHReg

from fedchi2_flwr import survival
from fedchi2_flwr.releases.summands.model.risk_sets import RiskSets
from tests.support.cox_models import awkward_follow_up, cox_in_clear, followed_up

AGE_AND_SEX = {"columns": ["age", "sex"], "numeric": ["age"]}
# For each seed of `awkward_follow_up`, with each row repeated `count` times, from survival 3.5-3:
#   fit <- coxph(Surv(time, died) ~ factor(ward) + sex + age + lab + strata(site), timefix = FALSE)
#   cox.zph(fit, transform = "identity")$table[, "chisq"]
# Where the settings have interactions, the formula has them too.
COX_ZPH = [
    [2.7362, 7.2167, 5.8761, 10.9896, 25.5611],
    [0.6840, 0.0693, 1.6399, 0.0444, 0.5127, 0.2721, 4.3784],
    [4.0653, 1.8961, 0.1028, 0.1807, 12.6685],
    [7.8156, 0.3240, 1.2447, 3.2624, 12.4344],
    [3.8335, 0.2864, 0.1289, 0.1000, 4.3678],
    [1.0427, 0.0278, 0.1423, 0.5165, 1.0786, 0.0500, 3.4817],
    [14.8303, 1.9047, 1.4351, 0.0553, 21.8549],
    [5.2082, 1.0214, 3.2804, 0.9798, 8.1156],
    [0.6577, 0.0959, 2.1951, 1.4059, 6.1219],
    [0.8192, 8.9108, 0.3542, 0.0727, 13.8208, 8.5927, 24.4718],
]


def assert_agrees(model, estimates, errors):
    """The promise: within 0.01 standard errors, and the errors within 0.5%."""
    ours = np.array([(each.estimate, each.se) for each in model.coefficients])
    assert (ours[:, 0] - estimates) / errors == pytest.approx(0, abs=0.01)
    assert ours[:, 1] == pytest.approx(errors, rel=0.005)


def hazards_statistics(model):
    tests = *model.proportional_hazards, model.proportional_hazards_overall
    return [test.statistic for test in tests]


def to_its_precision(statistics):
    return pytest.approx(statistics, rel=0.005, abs=0.005)


def pooled_fit(frame, settings):
    """Return statsmodels' estimates and covariance. It needs the columns scaled."""
    frame = frame.loc[frame.index.repeat(frame["count"])]
    wards = [frame.ward == 1, frame.ward == 2]
    columns = [*wards, frame.sex, frame.age, frame.lab]
    if "interaction" in settings:
        columns += [*(ward * frame.sex for ward in wards), frame.sex * frame.age]
    columns = np.array(columns, float).T
    spreads = columns.std(axis=0)
    scaled = (columns - columns.mean(axis=0)) / spreads
    time, died, site = (frame[name].to_numpy() for name in ("time", "died", "site"))
    fit = PHReg(time, scaled, died, strata=site, ties="efron").fit()
    return fit.params / spreads, fit.cov_params() / np.outer(spreads, spreads)


def test_matched_pairs_give_the_hazard_ratio_that_is_worked_out_on_paper():
    """Each site has a man and a woman. At times 1, 2 and 3 she dies first, and at time 6 he does.

    So the likelihood is p³ (1 - p), and the hazard ratio p / (1 - p) is 3. Each pair has the
    information 3/16, so the variance is 4/3. The residuals are 1/4, 1/4, 1/4 and -3/4, and the
    times lie -2, -1, 0 and 3 from their mean. So u = -3, S = 14 · 3/16, and χ² = 24/7.
    """
    first = pd.DataFrame({"site": range(4), "time": [1, 2, 3, 6], "sex": [1, 1, 1, 0], "died": 1})
    second = first.assign(time=9, sex=1 - first.sex, died=0)
    model = cox_in_clear(pd.concat([first, second]), columns=["sex"])
    assert_agrees(model, math.log(3), math.sqrt(4 / 3))
    assert hazards_statistics(model) == to_its_precision([24 / 7, 24 / 7])


def test_tied_events_follow_efrons_rule_on_paper():
    """Two die at once, a woman and a man, and one more man is at risk.

    With her risk r, Efron's likelihood is r / ((r + 2) (r + 3) / 2), which is greatest at r = √6.
    Breslow's would give 2. The information is 2r / (r + 2)² + 3r / (r + 3)² at each of three sites.
    """
    one_site = pd.DataFrame({"time": [0.3, 0.1 + 0.2, 1], "sex": [1, 0, 0], "died": [1, 1, 0]})
    frame = pd.concat([one_site.assign(site=site) for site in range(3)])
    r = math.sqrt(6)
    information = 3 * (2 * r / (r + 2) ** 2 + 3 * r / (r + 3) ** 2)
    assert_agrees(cox_in_clear(frame, columns=["sex"]), math.log(r), information**-0.5)


@pytest.mark.parametrize("seed", range(len(COX_ZPH)))
def test_awkward_records_give_the_pooled_model_and_rs_test_of_proportional_hazards(seed):
    frame, settings = awkward_follow_up(seed)
    model = cox_in_clear(frame, min_cell=3 if seed in (3, 8) else None, **settings)
    estimates, covariance = pooled_fit(frame, settings)
    assert_agrees(model, estimates, np.sqrt(np.diag(covariance)))
    wald = estimates[:2] @ np.linalg.solve(covariance[:2, :2], estimates[:2])
    assert model.tests[0].statistic == pytest.approx(wald, rel=0.005, abs=0.03)
    assert hazards_statistics(model) == to_its_precision(COX_ZPH[seed])


@pytest.mark.slow
def test_so_does_a_file_of_counts_under_seal():
    frame, settings = awkward_follow_up(6)
    sites = [own for _, own in frame.groupby("site")]
    model = survival(sites, time="time", y="died", weight="count", **settings).model
    estimates, covariance = pooled_fit(frame, settings)
    assert_agrees(model, estimates, np.sqrt(np.diag(covariance)))
    assert hazards_statistics(model) == to_its_precision(COX_ZPH[6])


@pytest.mark.slow
def test_the_lung_data_over_their_18_sites_under_min_cell(public_data):
    """R: cox.zph(coxph(Surv(time, status) ~ age + sex + strata(inst), lung), "identity")."""
    sites = [own for _, own in pd.read_csv(public_data / "lung.csv").groupby("inst")]
    model = survival(sites, time="time", y="status", x="sex", min_cell=5, **AGE_AND_SEX).model
    assert_agrees(model, [0.019205, -0.492352], np.array([0.009873, 0.181563]))
    assert hazards_statistics(model) == to_its_precision([0.025258, 3.359821, 3.376971])
    assert (model.n, model.events, model.sites_with_records) == (227, 164, 18)


def test_a_billion_tied_events_give_efrons_sums_in_closed_form():
    """With d of n at risk dying and equal risks, the turns' denominators are n - d + 1, …, n."""
    d, others = 1e9, 5.0
    dying = np.array([1.0, 0.0])
    sets = RiskSets(np.ones(2), dying, np.array([d, others]), dying[None], np.zeros(1))
    ends = np.array([others + 1, others + d + 1])
    (inverses,), (squares,) = np.diff(digamma(ends)), -np.diff(polygamma(1, ends))
    assert sets.deviance == pytest.approx(2 * np.diff(gammaln(ends))[0], rel=1e-9)
    # In a turn with the denominator m, the mean of x is 1 - 5 / m.
    assert sets.score(np.ones(1)) == pytest.approx(others * inverses, rel=1e-7)
    information = others * inverses - others**2 * squares
    assert sets.information(np.ones(1)) == pytest.approx(information, rel=1e-7)


def test_risks_that_differ_by_more_than_a_float_can_hold_keep_their_digits():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40) + np.repeat([3000, 900, 300, 0], 10)
    sets = RiskSets(np.arange(40.0), np.ones(40), np.ones(40), x[None], np.ones(1))
    score = information = 0
    for at_risk in (x[first:] for first in range(40)):
        mean = softmax(at_risk) @ at_risk
        score += at_risk[0] - mean
        information += softmax(at_risk) @ np.square(at_risk - mean)
    assert sets.score(np.ones(40)) == pytest.approx(score)
    assert sets.information(np.ones(40)) == pytest.approx(information)


def test_a_sites_upload_does_not_grow_with_its_records():
    def uploads(n):
        rounds = []
        cox_in_clear(followed_up(n, sites=3), rounds=rounds, min_cell=5, **AGE_AND_SEX)
        return {(total.plain.size, total.sealed.size) for total in rounds}

    assert uploads(300) == uploads(9000)


def test_nothing_that_is_opened_depends_on_the_times_unit_or_origin(monkeypatch):
    # The even numbers that hide the sites' coins are opened too, and are new in each run.
    monkeypatch.setattr("secrets.randbits", lambda bits: 0)

    def opened(frame):
        rounds = []
        cox_in_clear(frame, rounds=rounds, min_cell=5, **AGE_AND_SEX)
        return rounds[-1].openings

    frame = followed_up(sites=3)
    assert opened(frame) == opened(frame.assign(time=frame.time * 86_400 + 1e7))
    # Only the last stage, with the test of proportional hazards, depends on more than their order.
    *steps, last = opened(frame.assign(time=np.sqrt(frame.time)))
    *usual_steps, usual_last = opened(frame)
    assert steps == usual_steps
    assert last != usual_last


@pytest.mark.slow
@pytest.mark.rates
def test_intervals_cover_the_truth_and_the_test_of_proportional_hazards_keeps_its_size():
    """Chance moves the share of 1,200 intervals by 0.6%, and that of 600 overall tests by 0.9%.

    In 3,000 such studies, R's own tests reject 5.3%, 5.7% and overall 5.9%.
    """
    covered, of_terms, overall = [], [], []
    for seed in range(600):
        frame = followed_up(300, seed, sites=3)
        model = cox_in_clear(frame.assign(time=frame.time // 7), **AGE_AND_SEX)
        pairs = zip(model.coefficients, (0.03, 0.5), strict=True)
        covered += [each.low < truth < each.high for each, truth in pairs]
        of_terms += [test.pvalue < 0.05 for test in model.proportional_hazards]
        overall.append(model.proportional_hazards_overall.pvalue < 0.05)
    assert 0.93 <= np.mean(covered) <= 0.97
    assert 0.035 <= np.mean(of_terms) <= 0.065
    assert 0.03 <= np.mean(overall) <= 0.07

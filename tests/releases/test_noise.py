import numpy as np
import pytest
from msgspec.structs import replace
from scipy import optimize, stats

from fedchi2_flwr import FedChi2Strategy, InputError, chi2_contingency, chisquare, run_study, screen
from fedchi2_flwr.errors import RefusalError
from fedchi2_flwr.reading.reader import read
from fedchi2_flwr.releases.catalog import NoisyCells, NoisyStableSketch
from fedchi2_flwr.releases.protections.noisy import budget as noise
from fedchi2_flwr.releases.protections.noisy.noisy_counts import NoisyValues
from fedchi2_flwr.releases.summands.stable_projection import ProjectionValues
from fedchi2_flwr.research import paper_matrix, record_view, run_unmasked
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.site.counting import RecordSource
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable
from fedchi2_flwr.wire import messages as m
from tests.support.grids import editing, grid_of
from tests.support.rounds import opened_by, round_for
from tests.support.tables import random_tables, spread

BUDGET, QUORUM = noise.Budget(1, 1e-6), Quorum(started=9, fewest=6, colluders=1)


class Zeros:
    def for_one_round(self):
        return self

    def tables(self, question, tables):
        return [np.zeros(question.shape, int)]


@pytest.mark.parametrize(("epsilon", "delta"), [(1, 1e-6), (0.1, 1e-9), (8, 1e-4)])
def test_the_noise_is_at_least_the_analytic_gaussian_mechanisms(epsilon, delta):
    def excess(sigma):
        a, b = 1 / (2 * sigma), epsilon * sigma
        return stats.norm.cdf(a - b) - np.exp(epsilon) * stats.norm.cdf(-a - b) - delta

    least = optimize.brentq(excess, 0.01, 1000)
    assert least < noise.gaussian_sigma(epsilon, delta) < 1.15 * least


@pytest.mark.parametrize("epsilon", [1e-3, 1e3, 1e6])
@pytest.mark.parametrize("delta", [1e-30, 0.1])
@pytest.mark.slow
def test_the_extremes_of_the_budget_give_a_result(epsilon, delta):
    result = chi2_contingency(random_tables(3), epsilon=epsilon, delta=delta, simulations=99)
    # Three clients add a share each, sized so that two would do, to each of 20 cells.
    deviation = noise.gaussian_sigma(epsilon, delta) * np.sqrt(3 / 2)
    assert result.notices[0].values["deviation"] == pytest.approx(deviation)
    assert result.n == pytest.approx(random_tables(3).sum(), abs=1 + 7 * deviation * np.sqrt(20))
    assert 0.01 <= result.pvalue <= 1


@pytest.mark.parametrize("tables", [1, 4])
def test_the_fewest_honest_finishers_add_all_the_noise_that_a_batch_needs(tables):
    release = NoisyCells(tables=((),), privacy=BUDGET)
    current = round_for(release, (tables, 40, 100 // tables), QUORUM)
    (noisy,) = opened_by(current, [Zeros()] * 5).values(NoisyValues)
    needed = noise.gaussian_sigma(1, 1e-6) * np.sqrt(tables)
    assert noisy.values.std() == pytest.approx(needed, rel=0.07)
    assert noisy.variance == pytest.approx(needed**2)
    assert opened_by(current, [Zeros()]).plain.std() > 3.7


def test_the_server_sees_only_noisy_counts_whatever_the_seed():
    tables = random_tables(3, (12, 12))
    first, second = (record_view(tables, epsilon=1, seed=0, simulations=99) for _ in range(2))
    assert first.result.exchanges == 4
    assert first.result.marginals != second.result.marginals
    assert first.result.pvalue_method == "bootstrap"
    assert "(ε = 1, δ = 1e-06)-differentially private" in first.result.disclosure


def test_a_client_does_not_unmask_for_fewer_finishers_than_its_noise_assumes():
    shrink = editing(m.Unmask, lambda step: replace(step, clients=5))
    with pytest.raises(RefusalError, match="at least 6 clients"):
        FedChi2Strategy(shape=(4, 5), epsilon=1, clients=9).start(
            grid_of(random_tables(9), [shrink])
        )


@pytest.mark.parametrize("shape", [(4, 5), (6,)])
@pytest.mark.slow
def test_pvalues_are_uniform_under_the_null_when_noise_dominates(shape):
    rng, analysis = np.random.default_rng(0), "test" if len(shape) == 2 else "fit"
    options = {"analysis": analysis, "epsilon": 0.5, "simulations": 399}
    pvalues = [run_unmasked(rng.poisson(15, (3, *shape)), **options).pvalue for _ in range(300)]
    # The noise comes from the operating system, so the bound is loose enough never to fail by luck.
    assert stats.kstest(pvalues, "uniform").statistic < 0.2


@pytest.mark.parametrize(("used", "records"), [(1, 200), (2, 300), (3, 500)])
@pytest.mark.slow
def test_the_level_holds_when_most_declared_levels_are_empty(used, records):
    rng, shares = (
        np.random.default_rng(0),
        np.pad(np.full((used, used), 1 / used**2), (0, 10 - used)),
    )
    nulls = rng.multinomial(records, shares.ravel(), 200).reshape(-1, 10, 10)
    pvalues = np.array(
        [run_unmasked(spread(null), epsilon=1, simulations=199).pvalue for null in nulls]
    )
    assert np.mean(pvalues <= 0.05) < 0.14


@pytest.mark.parametrize("extra", ["unknown", "2.5", "1,5", "1.000.000", ""])
def test_one_record_changes_one_count_however_it_is_spelt(extra):
    variables = Variable("x", edges=(2,)), Variable("y", ("u", "v"))
    question = Question(variables=variables, drop_undeclared=True)

    def table(values):
        site = {"x": values, "y": ["u"] * len(values)}
        return RecordSource(lambda wanted: read(site, wanted, Reading())).tables(
            question, [(0, 1)]
        )[0]

    values = ["1,5", "2,5"] * 50
    assert table(values)[:, 0].tolist() == [50, 50]
    assert np.abs(table([*values, extra]) - table(values)).sum() <= 1


def test_every_analysis_finds_a_strong_effect():
    table = np.full((3, 3), 200) + 300 * np.eye(3, dtype=int)
    assert chi2_contingency(spread(table), epsilon=1).pvalue < 0.001
    assert chisquare(spread(table[0]), epsilon=1).pvalue < 0.001
    assert screen(spread([table, np.full((3, 3), 300)]), epsilon=1).tests[0].rejected


def test_levels_must_be_declared_and_strangers_are_dropped_in_silence():
    site = {"x": ["a", "b", "stranger", "a", "b", "Stranger"] * 100, "y": ["u", "v"] * 300}
    with pytest.raises(InputError, match="levels must be declared"):
        run_study([site] * 3, x="x", y="y", epsilon=1)
    levels = {"x": ["a", "b"], "y": ["u", "v"]}
    result = run_study([site] * 3, x="x", y="y", epsilon=1, variables=levels)
    assert result.n == pytest.approx(1200, abs=80)
    assert "stranger" not in result.to_json()


@pytest.mark.parametrize(
    "options",
    [
        {"epsilon": 0},
        {"epsilon": -1},
        {"epsilon": 1, "delta": 0},
        {"epsilon": 1, "method": "exact"},
        {"epsilon": 1, "method": "sketch"},
        {"epsilon": 1, "pvalue": "asymptotic"},
        {"epsilon": 1, "stratify_by_site": True},
    ],
)
def test_privacy_is_never_ignored(options):
    with pytest.raises(InputError, match=r"epsilon|delta"):
        chi2_contingency(random_tables(3), **options)


def test_paper_adds_the_noise_of_appendix_e_to_clipped_vectors():
    def encoding(budget):
        release = NoisyStableSketch(tables=((),), size=100, seed=0, privacy=budget, clip=2.0)
        announced = (np.full(20, 10**6, "<i8").tobytes(),)
        current = round_for(release, (10, 10), QUORUM, number=1, announced=announced, clients=9)
        return opened_by(current, [Zeros()]).values(ProjectionValues)[0].sketches[0]

    encodings = [encoding(BUDGET) for _ in range(40)]
    matrix = paper_matrix(100, 100, 0)
    printed = np.sqrt(2 * np.log(1.25 / 1e-6) * 2.0**2 / (5 * (1 / 100) ** 2))
    assert (encodings / np.linalg.norm(matrix, axis=1)).std() == pytest.approx(printed, rel=0.1)
    clipped = matrix @ np.full(100, -0.2)
    assert encoding(noise.Budget(1e4, 1e-6)) == pytest.approx(clipped, abs=5)
    result = chi2_contingency(random_tables(3), "paper", 10, epsilon=1)
    assert "marginals with noise added" in result.disclosure

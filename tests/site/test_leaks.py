"""Ways in which a site's data could get out. Each test makes the attempt, and fails on it.

Training and custom sums exist only under stock Flower, and simulations have no sites, so their
tests do not take `deploy`.
"""

import itertools
import random
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from statsmodels.stats.contingency_tables import StratifiedTable

from fedchi2_flwr import (
    FedChi2Error,
    HWFedAvg,
    InputError,
    LocalGrid,
    ProtocolError,
    SecureFedAvg,
    SecureSumWorkflow,
    chi2_contingency,
    chisquare,
    contribute,
    run_study,
    secure_sum_mod,
    with_averaging,
    write_report,
)
from fedchi2_flwr.releases.summands import drift_sums
from fedchi2_flwr.research import record_view, run_unmasked
from fedchi2_flwr.secagg.graph import Quorum, choose_sharing
from fedchi2_flwr.stats.mantel_haenszel import odds_terms
from fedchi2_flwr.training import weighing
from fedchi2_flwr.training.averaging import Averaging
from tests.support.federation import Federation, levels, pinning, recording, records
from tests.support.protocols import (
    RESULT,
    Stock,
    StockFormat1,
    in_both_formats,
    only_in_format_1,
    only_on,
    totals_seen,
)

TABLES = np.random.default_rng(0).poisson(9, (7, 4, 5))
FILES = [records(table) for table in TABLES]
LEVELS = levels((4, 5))
PINNED = "missing = []\n" + pinning((4, 5))
NEEDS_ALL_SITES = "a federation's study never goes on without a site that refuses"


def patients(site):
    rows = (f"P{site}{number:04},{('flu', 'hiv')[number % 2]},ward\n" for number in range(40))
    return "id,diagnosis,ward\n" + "".join(rows)


@in_both_formats
def test_naming_a_patient_and_a_guess_as_columns_tells_nothing(deploy):
    files = [patients(site) for site in range(3)]
    rules = "require-privacy = true\ntotal-epsilon = 2\n"
    sites = deploy(files, rules)
    if sites.format == 2:
        # Format 2 refuses an unlisted column before it reads the file. Here it is to read it.
        sites = deploy(files, rules + "columns = ['P00003', 'hiv', 'flu']")

    def guess(diagnosis):
        variables = {"P00003": ["a", "b"], diagnosis: ["a", "b"]}
        outcome = sites.outcome(x="P00003", y=diagnosis, variables=variables, epsilon=1)
        return outcome.replace(diagnosis, "the guess")

    assert guess("hiv") == guess("flu")
    assert len(sites.log(0, "spent")) == 2


@in_both_formats
def test_missing_marks_do_not_decide_whether_a_number_is_ambiguous(deploy):
    files = ["x;y\n3,141;c0\n2,5;c1\n", "x;y\n1;c0\n9;c1\n", "x;y\n1;c1\n9;c0\n", "x;y\n1;c1\n"]
    rules = """
        columns = ['x', 'y']
        missing = ['1,5', '2,5', '3,5']
        variables = { x = { edges = [5] }, y = ['c0', 'c1'] }
    """
    sites = deploy(files, rules)
    variables = {"x": {"edges": [5]}, "y": ["c0", "c1"]}

    def finishers(guess, **settings):
        others = [value for value in ("1,5", "2,5", "3,5") if value != guess]
        return sites.run(variables=variables, missing=others, **settings).clients_finished

    assert finishers("2,5") == finishers("1,5") == 4
    if not sites.has_approvals:
        assert finishers("2,5", allow_refusals=True) == finishers("1,5", allow_refusals=True) == 4


@in_both_formats
@pytest.mark.parametrize("rules", ["max-levels = 2\ndiscovery = false", None])
@pytest.mark.parametrize("guesses", [2, 3000])
def test_guessed_ids_as_a_vocabulary_are_refused(deploy, rules, guesses):
    files = [patients(site) for site in range(3)]
    sites = deploy(files, rules)
    if sites.format == 2:
        sites = deploy(files, f"text = true\n{rules or ''}")
    outcome = sites.outcome(
        analysis="screen",
        text="id",
        vocabulary=[f"P{number:05}" for number in range(guesses)],
        y="diagnosis",
        variables={"diagnosis": ["flu", "hiv"]},
    )
    assert "identifier" in outcome or "as many terms" in outcome


@only_on(StockFormat1, because=NEEDS_ALL_SITES)
def test_a_site_that_needs_more_company_is_really_left_out(deploy):
    sites = deploy(FILES, ["min-clients = 7", "columns = []", "columns = []", *[None] * 4])
    result = sites.run(variables=LEVELS, allow_refusals=True, max_dropout=0.45)
    assert (result.n, result.clients_finished) == (TABLES[3:].sum(), 4)
    assert not sites.log(0, "released")


def stratified_candidates(view, near, row, column, sizes):
    """Count the triples of 2×2 tables of these sizes whose sums are `near` the server's view."""

    @cache
    def splits(total):
        first, second = np.indices(np.add(sizes[:2], 1)).reshape(2, -1)
        parts = np.c_[first, second, total - first - second]
        return parts[(parts[:, 2] >= 0) & (parts[:, 2] <= sizes[2])]

    # The variance and the expected count follow from the marginals, so those are tried first.
    n, rows, columns, count = np.array(sizes), splits(row), splits(column), 0
    of_rows, of_columns = rows * (n - rows) / (n * n * (n - 1)), (columns * (n - columns)).T * 1.0
    pairs = []
    for start in range(0, len(rows), 32):
        variance = of_rows[start : start + 32] @ of_columns
        hits = np.flatnonzero((variance >= view[1] - near[1]) & (variance <= view[1] + near[1]))
        pairs.append(start * len(columns) + hits)
    first, second = np.divmod(np.concatenate(pairs), len(columns))
    corners = view[0] + (rows[first] / n * columns[second]).sum(axis=1)
    fits = np.abs(corners - np.rint(corners)) <= near[0]
    for i, j, corner in zip(first[fits], second[fits], corners[fits], strict=True):
        a, r, c = splits(round(corner)), rows[i], columns[j]
        a = a[((a <= np.minimum(r, c)) & (a >= r + c - n)).all(axis=1)]
        odds = np.c_[a * (n - r - c + a) @ (1 / n), (r - a) * (c - a) @ (1 / n)]
        for own in a[(np.abs(odds - view[2:4]) <= near[2:4]).all(axis=1)]:
            stack = np.c_[own, r - own, c - own, n - r - c + own].reshape(3, 2, 2)
            count += bool(abs(odds_terms(stack, view[2] / view[3]).spread - view[4]) <= near[4])
    return count


@pytest.mark.slow
def test_the_stratified_sums_leave_a_thousand_candidates_for_the_sites_tables(deploy, monkeypatch):
    tables = np.array([[[24, 8], [10, 17]], [[19, 10], [8, 23]], [[31, 10], [9, 12]]])
    totals = totals_seen(monkeypatch)
    sites = deploy(list(map(records, tables)), 'methods = ["stratified"]')
    # The keys are seeded, so that both protocols meet the same noise in every run of the test.
    keys = random.Random(0)
    results = []
    for _ in range(30):
        for site in sites.numbers:
            sites.key_path(site).write_bytes(keys.randbytes(32))
        results.append(sites.run(stratify_by_site=True, variables=levels((2, 2)), checks=False))
    last_rounds = [total.plain for total in totals[1::2]]
    views = np.array([plain[-9:] for plain in last_rounds]) / 2.0**33
    assert not views[:, 5:].any()
    reference = StratifiedTable(list(tables.astype(float)))
    for result in results:
        expected = reference.test_null_odds(correction=True).statistic
        assert result.statistic == pytest.approx(expected, rel=0.002, abs=0.001)
        assert result.odds_ratio == pytest.approx(reference.oddsratio_pooled, rel=0.002)
    # The noise is measured, not taken from the code: a candidate must be as near as a rerun can be.
    near = np.ptp(views, axis=0) / 2 + 2.0**-31
    row, _, column, _ = last_rounds[0][-13:-9]
    n, count = tables.sum(), 0
    for sizes in itertools.combinations(range(8, 80), 2):
        if count < 1000 and (last := n - sum(sizes)) > sizes[1]:
            # The three sites can hold the three tables in any order.
            count += 6 * stratified_candidates(views[0], near, row, column, (*sizes, last))
    assert count >= 1000


@only_in_format_1
def test_sketches_with_many_seeds_stop_before_they_give_the_table(deploy):
    sites = deploy(FILES[:3], PINNED)
    settings = {"method": "sketch", "encoding_size": 1, "variables": LEVELS}
    outcomes = [sites.outcome(**settings, seed=seed) for seed in range(30)]
    # The table has 12 degrees of freedom. A sketch that was opened before can be opened again.
    assert outcomes.count(RESULT) == 3
    assert sites.outcome(**settings, seed=0) == RESULT


def test_in_format_2_not_even_one_sketch_has_the_analysts_own_seed(deploy):
    sites = deploy(FILES[:3], PINNED, approving=False)
    outcome = sites.outcome(method="sketch", encoding_size=1, variables=LEVELS, seed=1)
    assert sites.unless_approved("free-seeds") in outcome


def test_false_marginals_open_garbage_and_no_cell(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    rows = TABLES[:3].sum(axis=(0, 2))
    columns = TABLES[:3].sum(axis=(0, 1))
    for side in (rows, columns):
        side[:2] += [-20, 20]
    assert rows.sum() == columns.sum() == TABLES[:3].sum()
    sites = deploy(FILES[:3], "known-marginals = true\n" + PINNED)
    for _ in range(4):
        with pytest.raises(InputError, match="known marginals"):
            sites.run(method="sketch", variables=LEVELS, marginals=(rows, columns))
    norms = [abs(total.squares[0][drift_sums.OUTPUTS]) / 2.0**127 for total in totals]
    assert np.ptp(norms) > 1e-4


@only_on(StockFormat1, because=NEEDS_ALL_SITES)
def test_false_marginals_cannot_dodge_the_check_by_a_dropout(deploy):
    sites = deploy(FILES[:4], [None, None, None, "columns = []"])
    marginals = TABLES[:4].sum(axis=(0, 2)), TABLES[:4].sum(axis=(0, 1))
    settings = {"method": "sketch", "variables": LEVELS, "marginals": marginals}
    assert "at least 4 clients" in sites.outcome(**settings, allow_refusals=True)


def trainer(counts, aggregation):
    app = ClientApp()

    @app.train()
    def train(message, context):
        metrics = MetricRecord({"num-examples": int(sum(counts[context.node_id]))})
        reply = {"arrays": ArrayRecord([np.ones(2)]), "metrics": metrics}
        return Message(RecordDict(reply), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(RecordDict({"m": MetricRecord({"num-examples": 1})}), reply_to=message)

    return with_averaging(app, lambda context: counts[context.node_id], aggregation)


def train(strategy, grid):
    return strategy.start(grid, ArrayRecord([np.zeros(2)]), num_rounds=1)


def failure_of(action):
    with pytest.raises(FedChi2Error) as caught:
        action()
    return str(caught.value)


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
def test_a_bound_does_not_show_which_client_passed_it(aggregation):
    def attempt(large):
        counts = [[900 if node == large else 9, 1] for node in range(4)]
        strategy = SecureFedAvg(aggregation=aggregation, bound=100)
        return failure_of(lambda: train(strategy, LocalGrid(trainer(counts, aggregation), 4)))

    assert attempt(large=1) == attempt(large=2)


def test_nor_does_a_custom_sum_or_the_known_marginals_of_paper():
    def custom_sum(large):
        app = ClientApp()

        @app.query("beds", mods=[secure_sum_mod])
        def beds(message, context):
            contribute([900 if context.node_id in large else 9])
            return Message(RecordDict(), reply_to=message)

        workflow = SecureSumWorkflow(clients=5, allow_refusals=True)
        return failure_of(lambda: workflow.sum(LocalGrid(app, 5), "query.beds", length=1, bound=99))

    def paper(large):
        tables = [np.full((2, 2), 90 if node == large else 9) for node in range(4)]
        return failure_of(lambda: chi2_contingency(tables, "paper", marginals=([99] * 2, [99] * 2)))

    assert custom_sum([1]) == custom_sum([2, 3])
    assert paper(1) == paper(2)


def test_the_total_weight_leaves_a_thousand_candidates_for_the_class_counts(monkeypatch):
    counts, totals = np.array([[33, 14], [22, 29], [18, 37]]), recording(monkeypatch, "total")
    # A client who helps the server can tell it the factor that hides the total.
    monkeypatch.setattr(weighing, "common_factor", lambda _: 1.0)
    for _ in range(30):
        train(HWFedAvg(fraction_evaluate=0), LocalGrid(trainer(counts, "masked"), 3))
    plan = Averaging(shapes={"0": (2,)}, clients=3)
    weights = np.array(
        [plan.check(t.plain.view(np.int64)[-plan.length :])[0] for t in totals[1::2]]
    )
    pooled = counts.sum(axis=0)
    splits = [
        np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)])
        for n in pooled
    ]
    # A third of the splits is enough to find a thousand.
    first, second = splits[0][::3, None], splits[1][None]
    size = np.maximum(first + second, 1)
    concentration = (pooled[0] * first**2 + pooled[1] * second**2) / pooled.sum() / size**2
    candidates = ((first + second) / np.maximum(concentration, 1e-9)).sum(axis=2)
    assert (np.abs(candidates - weights[0]) <= np.ptp(weights) / 2 + 1e-8).sum() >= 1000


def test_the_papers_sketch_depends_on_the_pooled_table_alone():
    tables = np.random.default_rng(0).poisson(9, (6, 2, 2))
    moved = tables.copy()
    moved[:2] += [[[3, -3], [0, 1]], [[-3, 3], [0, -1]]]
    first, second = (record_view(t, method="paper", seed=0).values for t in (tables, moved))
    assert np.array_equal(first, second)


def test_nor_do_two_keepers_get_the_rounding_errors_of_a_sketch(monkeypatch):
    # Without masks, the sealed total is exactly what two keepers would see.
    seen = totals_seen(monkeypatch)
    options = {"method": "sketch", "seed": 0, "encoding_size": 5}
    statistics = [run_unmasked(TABLES[:3], **options).statistic for _ in range(5)]
    assert len({total.sealed.tobytes() for total in seen if total.squares}) == 5
    assert np.ptp(statistics) < 1e-4


@only_on(StockFormat1, Stock, because=NEEDS_ALL_SITES)
def test_a_stricter_site_refuses_before_the_first_round(deploy):
    sites = deploy(FILES[:4], ["finest-resolution = 0.01", None, None, None])
    result = sites.run(method="sketch", variables=LEVELS, allow_refusals=True)
    assert sum(result.marginals[0].totals) == result.n == TABLES[1:4].sum()


@in_both_formats
def test_a_tiny_expected_share_counts_as_asking_for_the_table(deploy):
    fit = {"analysis": "fit", "x": "x", "variables": LEVELS, "expected": [1e-9, 1, 1, 1]}
    assert "does not allow method 'table'" in deploy(FILES[:3]).outcome(**fit)


def test_the_disclosure_says_that_a_tiny_expected_share_shows_a_count():
    histograms = TABLES[:3].reshape(3, -1) * 100
    assert "shows its level's count" in chisquare(histograms, [1e-9, *[1] * 19]).disclosure


def test_a_study_is_not_answered_again_without_one_site(deploy):
    sites = deploy(FILES)
    assert sites.outcome() == RESULT
    assert "would show too much" in sites.outcome(absent=[6])
    assert "would show too much" in sites.outcome(absent=[5, 6], x="y", y="x")
    assert sites.outcome() == sites.outcome(absent=[4, 5, 6]) == RESULT


@pytest.mark.parametrize(
    ("aggregation", "strategy"),
    [
        ("clear", FedAvg),
        ("clear", lambda: SecureFedAvg(aggregation="clear")),
        ("paillier", lambda: SecureFedAvg(aggregation="paillier", fraction_evaluate=0)),
    ],
)
def test_training_obeys_the_policy_and_is_logged(aggregation, strategy):
    client = trainer([[5, 5]] * 3, aggregation)
    sites = Federation(FILES[:3], "require-privacy = true", client)
    with suppress(ProtocolError):
        assert not train(strategy(), sites.grid()).train_metrics_clientapp
    assert "requires differential privacy" in sites.log()[-1]["reason"]
    assert "released" not in [entry["event"] for entry in sites.log()]
    trained = train(strategy(), Federation(FILES[:3], None, client).grid())
    assert any(array.any() for array in trained.arrays.to_numpy_ndarrays())
    assert "released" in [entry["event"] for entry in sites.log()]


def test_a_report_does_not_quote_a_label_that_one_record_has():
    site = {"x": ["1", "2"] * 20, "y": ["u", "u", "v", "v"] * 10}
    rare = {"x": [*site["x"], "kuru"], "y": [*site["y"], "u"]}
    result = run_study([site, site, rare], x="x", y="y", method="table")
    write_report(result, "report.html")
    assert "only one record" in str(result)
    assert "kuru" not in str(result) + Path("report.html").read_text()


def test_the_threshold_of_the_complete_graph_is_above_the_colluders():
    quorum = Quorum.of(10, 1 / 3, 1 / 3, 3)
    assert choose_sharing(7, 0, quorum.colluders).threshold > quorum.colluders == 4


@in_both_formats
@pytest.mark.parametrize("method", ["exact", "sketch", "table", "auto"])
@pytest.mark.parametrize("last_site", ["methods = ['exact', 'sketch', 'table']", "columns = []"])
def test_no_secret_outlives_a_run_and_every_site_logs_it(deploy, method, last_site):
    sites = deploy(FILES[:5], [*["methods = ['exact', 'sketch', 'table']"] * 4, last_site])
    outcome = sites.outcome(method=method)
    # After a refusal at a federation's setup no channel exists on which to close the study. The
    # other sites then hold a fresh key, from which no mask was derived, until their time runs out.
    if outcome == RESULT or not sites.has_approvals:
        assert not sites.keeping_secrets()
    assert [sites.log(site, "asked")[0]["columns"] for site in sites.numbers] == [["x", "y"]] * 5


def test_no_paillier_secret_outlives_a_run():
    grid = LocalGrid(trainer([[5, 5]] * 3, "paillier"), 3)
    train(SecureFedAvg(aggregation="paillier"), grid)
    assert [list(context.state) for context in grid._contexts.values()] == [["fedchi2.model"]] * 3


@in_both_formats
@pytest.mark.parametrize(
    "study", [{"stratify_by_site": True}, {"analysis": "heterogeneity", "x": "x", "resolution": 1}]
)
@pytest.mark.slow
def test_repeating_a_study_does_not_average_a_sites_noise_away(deploy, study):
    files = [records(table) for table in TABLES[:3, :2, :2] * 3]
    sites = deploy(files, "methods = ['stratified', 'heterogeneity']")

    def statistic():
        return sites.run(variables=levels((2, 2)), **study).statistic

    first = statistic()
    assert [statistic() for _ in range(3)] == [first] * 3
    assert sites.key_path(0).stat().st_mode & 0o077 == 0

    def statistic_with_new_keys():
        for site in sites.numbers:
            sites.key_path(site).unlink()
        return statistic()

    assert any(statistic_with_new_keys() != first for _ in range(30))

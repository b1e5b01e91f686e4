"""What was accepted is still accepted, and what was refused still raises InputError."""

from functools import partial

import pytest

import fedchi2_flwr as api
from tests.release_0_1.keywords import DEFAULTS, FEW, TAKERS, VALUES
from tests.release_0_1.workspace import HISTOGRAMS, NOTES, SITES, STACKS, fedchi2, recorded

ACCEPTED = recorded("keywords")
BAD_SETTINGS = [
    {"methd": "exact"},
    {"method": "fast"},
    {"pvalue": "exact"},
    {"adjust": "bonferroni"},
    {"encoding_size": 0},
    {"encoding_size": 65_537},
    {"encoding_size": "many"},
    {"upload_budget": 0},
    {"error": 1},
    {"confidence": 95},
    {"resolution": 0},
    {"resolution": 2},
    {"correction": "yes"},
    {"simulations": 10},
    {"alpha": 0},
    {"seed": -1},
    {"max_levels": 1},
    {"epsilon": 0},
    {"delta": 1},
    {"clip": 0},
    {"k": 2},
    {"columns": ["a"]},
    {"expected": [1, 2]},
    {"x": "a", "y": "b"},
    {"marginals": ([1, 2, 3], [1, 1, 1, 1])},
    {"method": "paper", "encoding_size": 1},
    {"method": "paper", "pvalue": "monte-carlo"},
    {"method": "exact", "epsilon": 1},
    {"pvalue": "asymptotic", "epsilon": 1},
    {"stratify_by_site": True, "epsilon": 1},
    {"stratify_by_site": True, "method": "table"},
    {"variables": {"a": ["x", "X"]}},
    {"variables": {"a": {"edges": [2, 1]}}},
    {"min_clients": 2},
    {"max_dropout": 0.5},
    {"colluding": 0.5},
    {"keepers": [0, 1]},
    {"timeout": 0},
]
BAD_CALLS = {
    "two clients": partial(api.chi2_contingency, FEW[:2]),
    "one table": partial(api.chi2_contingency, FEW[0]),
    "no tables": partial(api.chi2_contingency, 3),
    "negative counts": partial(api.chi2_contingency, -FEW),
    "fractional counts": partial(api.chi2_contingency, FEW + 0.5),
    "no records": partial(api.chi2_contingency, 0 * FEW),
    "one row": partial(api.chi2_contingency, FEW[:, :1]),
    "unequal shapes": partial(api.chi2_contingency, [*FEW, FEW[0].T]),
    "unknown dropout": partial(api.chi2_contingency, FEW, dropped=[9]),
    "too many dropouts": partial(api.chi2_contingency, FEW, dropped=[0]),
    "too few shares": partial(api.chisquare, HISTOGRAMS, [1, 2]),
    "a share of zero": partial(api.chisquare, HISTOGRAMS, [0, 1, 1, 1]),
    "sketched fit": partial(api.chisquare, HISTOGRAMS, method="sketch"),
    "private comparison": partial(api.compare_sites, HISTOGRAMS, epsilon=1),
    "comparison by table": partial(api.compare_sites, HISTOGRAMS, method="table"),
    "stratified screening": partial(api.screen, STACKS, stratify_by_site=True),
    "one path": partial(api.run_study, SITES[0], x="sex", y="cough"),
    "absent files": partial(api.run_study, ["a.csv", "b.csv", "c.csv"], x="sex", y="cough"),
    "absent column": partial(api.run_study, NOTES, x="ward", y="bed"),
    "bad decimal mark": partial(api.run_study, NOTES, x="ward", y="shift", decimal=";"),
    "nothing to count": api.FedChi2Strategy,
    "absent study": partial(api.FedChi2Strategy, "absent.toml"),
    "unknown analysis": partial(api.FedChi2Strategy, analysis="anova", x="a"),
    "one column twice": partial(api.FedChi2Strategy, x="a", y="A"),
    "epsilon without levels": partial(api.FedChi2Strategy, x="a", y="b", epsilon=1),
    "text without terms": partial(api.FedChi2Strategy, analysis="select", text="a", y="b"),
    "unknown reading": partial(api.FedChi2Client.from_records, NOTES[0], delimiter=","),
    "a study's setting for a sum": partial(api.SecureSumWorkflow, method="exact"),
    "unknown aggregation": partial(api.SecureFedAvg, aggregation="open"),
    "short key": partial(api.HWFedAvg, key_bits=512),
    "unknown favour": partial(api.homogeneity_weights, HISTOGRAMS, "large"),
    "selector without sites": partial(api.FedChi2Selector(1).fit, FEW[0], [0, 1, 0]),
    "alpha above one": partial(api.Saffron, alpha=2),
    "not a result": partial(api.result_from_json, "{}"),
    "unknown format": partial(api.result_from_json, '{"format": 999, "kind": "test"}'),
}


@pytest.mark.parametrize("taker", ACCEPTED)
def test_settings_are_accepted(taker):
    for name in ACCEPTED[taker]["values"]:
        TAKERS[taker](**{name: VALUES[name]})


@pytest.mark.parametrize("taker", ACCEPTED)
def test_defaults_can_be_spelled_out(taker):
    TAKERS[taker](**{name: DEFAULTS[name] for name in ACCEPTED[taker]["defaults"]})


@pytest.mark.parametrize("kind", [api.SecureFedAvg, api.HWFedAvg, api.NWFedAvg])
def test_training_takes_the_arguments_of_fedavg(kind):
    strategy = kind(0.5, 0.25, min_train_nodes=4)
    assert (strategy.fraction_train, strategy.fraction_evaluate) == (0.5, 0.25)
    assert (strategy.min_train_nodes, strategy.aggregation) == (4, "masked")


@pytest.mark.parametrize("settings", BAD_SETTINGS, ids=str)
def test_a_bad_setting_is_refused(settings):
    with pytest.raises(api.InputError):
        api.chi2_contingency(FEW, **settings)
    with pytest.raises(api.InputError):
        api.FedChi2Strategy(shape=(3, 4), **settings)


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_refused(name):
    with pytest.raises(api.InputError):
        BAD_CALLS[name]()


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize(
    "line",
    [
        "test SITES -x smoking",
        "test SITES -x smoking -y height",
        "test SITES -x smoking -y cough --method fast",
        "test sites/east.csv -x smoking -y cough",
        "select SITES -y cough -k 50",
        "report absent.json page.html",
    ],
)
def test_bad_input_exits_with_2(line):
    finished = fedchi2(line)
    assert (finished.returncode, finished.stdout) == (2, "")

"""Every analysis and method, as a call that returns JSON values."""

import csv
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

import fedchi2_flwr as api
from fedchi2_flwr import research
from tests.release_0_1 import comparison
from tests.release_0_1.workspace import (
    HISTOGRAMS,
    MARGINALS,
    NOTES,
    SITES,
    SPARSE,
    SQUARES,
    STACKS,
    TABLES,
    grid_of,
    lines_of,
    output_of,
)


@dataclass(frozen=True)
class Case:
    run: Callable[[], object]
    close: Callable[[str, float, float], bool] = comparison.within_keepers_noise
    random: tuple[str, ...] = ()


def call(function, *arguments, **settings):
    return lambda: json.loads(function(*arguments, **settings).to_json())


def command(line):
    return lambda: json.loads(output_of(f"{line} --json"))


def study(name, sites=SITES):
    return call(api.run_study, sites, f"studies/{name}.toml")


def stratified(run, *changed):
    return Case(run, close=comparison.within_stratified_rounding, random=changed)


def private(run, *more):
    noisy = ("statistic", "tested", "pvalue", "pvalue_adjusted", "rejected", "n", "totals")
    return Case(run, random=(*noisy, "draws", "standard_error", "percentiles", *more))


def strategy_from_file():
    stages = []
    strategy = api.FedChi2Strategy("studies/arrays.toml", progress=stages.append)
    strategy.start(grid_of(TABLES))
    # The release ended before these two exchanges.
    stages = [stage for stage in stages if stage.stage not in ("cut", "resolve")]
    federation = ("clients", "min_clients", "max_dropout", "colluding", "allow_refusals", "timeout")
    return {
        "result": strategy.result.to_dict(),
        "num_rounds": strategy.num_rounds,
        "federation": {name: getattr(strategy.federation, name) for name in federation},
        "progress": {n: getattr(stages[-1], n) for n in ("exchange", "stage", "replies", "asked")},
    }


def selector():
    X = np.arange(360).reshape(120, 3) ** 2 % 11 % 3
    y = (X[:, 1] + (np.arange(120) % 5 == 0)) % 2
    fitted = api.FedChi2Selector(k=2).fit(X, y, sites=np.arange(120) % 3)
    return {
        "result": fitted.result_.to_dict(),
        "statistic": fitted.scores_.tolist(),
        "pvalue": fitted.pvalues_.tolist(),
        "support": api.FedChi2Selector.from_result(fitted.result_).get_support().tolist(),
    }


def ledger():
    lines = ("test SITES -x smoking -y cough", "screen SITES -y cough --columns sex,smoking")
    results, path = [], Path("new.jsonl")
    for line in lines:
        results.append(command(f"{line} --alpha 0.1 --ledger new.jsonl")())
        # Release 0.1 wrote no fingerprints, and so counted smoking × cough twice.
        path.write_text(re.sub(r', "fingerprint": {.*?}', "", path.read_text()))
    return {"results": results, "entries": lines_of("new.jsonl")}


def saffron():
    stream = api.Saffron(0.1, 0.02, 0.4)
    steps = map(stream.test, (0.001, 0.7, 0.02, 0.004))
    return [[step.number, step.pvalue, step.level, step.rejected] for step in steps]


def view(method):
    seen = research.record_view(TABLES, method=method, encoding_size=4, seed=1)
    return {"result": seen.result.to_dict(), "values": seen.values.tolist()}


def inner_loops():
    masked = np.zeros(3, np.uint64)
    research.add_mask(masked, bytes(range(32)))
    return {
        "sketch": research.sketch(TABLES[0], *map(np.array, MARGINALS), 4, 1).tolist(),
        "paper_matrix": research.paper_matrix(3, 2, 1).tolist(),
        "mask": masked.tolist(),
    }


def training(kind, aggregation):
    app = ClientApp()

    def metrics(node):
        return MetricRecord({"num-examples": int(HISTOGRAMS[node].sum()), "loss": 1 + node / 4})

    @app.train()
    def train(message, context):
        (model,) = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([model / 2 + TABLES[context.node_id, 1] / 7])
        content = RecordDict({"arrays": arrays, "metrics": metrics(context.node_id)})
        return Message(content, reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        return Message(RecordDict({"metrics": metrics(context.node_id)}), reply_to=message)

    wrapped = api.with_averaging(app, lambda context: HISTOGRAMS[context.node_id], aggregation)
    result = kind(aggregation=aggregation).start(
        api.LocalGrid(wrapped, 4), ArrayRecord([np.zeros(4)]), num_rounds=2
    )
    return {
        "arrays": [array.tolist() for array in result.arrays.to_numpy_ndarrays()],
        "train": dict(result.train_metrics_clientapp[2]),
        "evaluate": dict(result.evaluate_metrics_clientapp[2]),
    }


def custom_sum():
    app = ClientApp()

    @app.query("beds", mods=[api.secure_sum_mod])
    def beds(message, context):
        api.contribute([100 + context.node_id, -7])
        return Message(RecordDict(), reply_to=message)

    total = api.SecureSumWorkflow().sum(
        api.LocalGrid(app, 5), "query.beds", length=2, bound=1000, nodes=[0, 1, 3, 4]
    )
    return {"values": total.values.tolist(), "clients": list(total.clients)}


def spreadsheet(line):
    """Return the header and rows of a command's CSV file."""
    output_of(f"{line} --output result.csv")
    text = Path("result.csv").read_bytes().decode()
    reader = csv.DictReader(text.removeprefix("\ufeff").splitlines())
    rows = [{name: _number_or_text(cell) for name, cell in row.items()} for row in reader]
    return {"byte_order_mark": text[0] == "\ufeff", "header": reader.fieldnames, "rows": rows}


def _number_or_text(cell):
    for kind in (int, float):
        with suppress(ValueError):
            return kind(cell)
    return cell


arrays = partial(call, api.chi2_contingency)
records = partial(call, api.run_study, SITES)
# The odds ratio of a 2×2 table has gained an interval, which takes a round and opens more sums.
WITH_INTERVAL = "disclosure", "exchanges"
SKETCHED = {"encoding_size": 4, "seed": 1}
SIMULATED = {"simulations": 199, "seed": 1}
# A keeper that drops out changes the disclosure and the exchanges.
# After dropouts, the released sketch ignored that the marginals had moved.
DRIFTED = "pvalue", "pvalue_asymptotic", "tested", "interval", "confidence", "simulation"
DROPOUT = {"dropped": [5], "keepers": [0, 1, 2]}
SHARES = {"flat": [1, 1, 1, 1], "steep": [4, 3, 2, 1]}
TEXT = "notes.csv --site-column site --text note --vocabulary terms.txt -y ward"
PAIR = "test SITES -x smoking -y cough"
WIDE = "test SITES -x smoking -y blood --pvalue asymptotic --encoding-size 4 --seed 1"
RARE = "test sites/west.csv --clients 3 -x blood -y smoking --simulations 199 --seed 1"
BLOOD = "fit SITES -x blood --expected"
DEMO = "demo --engine local --clients 10 --seed 1 --simulations 99"

PYTHON = {
    "auto": Case(arrays(TABLES)),
    "auto over budget": Case(arrays(TABLES, upload_budget=100, **SKETCHED)),
    "exact": Case(arrays(TABLES, "exact", resolution=1e-6)),
    "sketch": Case(arrays(TABLES, "sketch", **SKETCHED)),
    "table": Case(arrays(TABLES, "table", **SIMULATED)),
    "paper": Case(arrays(TABLES, "paper", **SKETCHED)),
    "Yates": Case(arrays(SQUARES)),
    "no Yates": Case(arrays(SQUARES, correction=False)),
    "sparse": Case(arrays(SPARSE, **SIMULATED)),
    "sparse, asymptotic": Case(arrays(SPARSE, pvalue="asymptotic")),
    "exact, dropout": Case(arrays(TABLES, "exact", **DROPOUT)),
    "sketch, dropout": Case(arrays(TABLES, "sketch", **SKETCHED, **DROPOUT), random=DRIFTED),
    "paper, dropout": Case(arrays(TABLES, "paper", **SKETCHED, **DROPOUT)),
    "sketch, marginals": Case(arrays(TABLES, "sketch", marginals=MARGINALS, **SKETCHED)),
    "paper, marginals": Case(arrays(TABLES, "paper", marginals=MARGINALS, **SKETCHED)),
    "idle settings": Case(arrays(TABLES, "exact", marginals=MARGINALS, alpha=0.1, k=None)),
    "stratified": stratified(arrays(TABLES, stratify_by_site=True)),
    "stratified 2x2": stratified(arrays(SQUARES, stratify_by_site=True), *WITH_INTERVAL),
    "epsilon": private(arrays(TABLES, epsilon=1, **SIMULATED)),
    "screen": Case(call(api.screen, STACKS, **SIMULATED)),
    "screen, holm": Case(call(api.screen, STACKS, adjust="holm", method="sketch", **SKETCHED)),
    "selector": Case(selector),
    "fit": Case(call(api.chisquare, HISTOGRAMS)),
    "fit, many": Case(call(api.chisquare, HISTOGRAMS, SHARES, **SIMULATED)),
    "fit, table": Case(call(api.chisquare, HISTOGRAMS, [2, 3, 3, 2], method="table")),
    "fit, epsilon": private(call(api.chisquare, HISTOGRAMS, epsilon=1, **SIMULATED)),
    "compare": Case(call(api.compare_sites, HISTOGRAMS, correction=False)),
    "compare, dropout": Case(call(api.compare_sites, HISTOGRAMS, **DROPOUT)),
    "records": Case(records(x="smoking", y="cough")),
    "records, weighted": Case(call(api.run_study, NOTES, x="shift", y="ward", weight="times")),
    "records, select": Case(records(analysis="select", y="cough", columns=["sex", "blood"], k=1)),
    "saffron": Case(saffron),
    "weights": Case(lambda: api.homogeneity_weights(HISTOGRAMS).tolist()),
    "custom sum": Case(custom_sum),
    "SecureFedAvg, clear": Case(partial(training, api.SecureFedAvg, "clear")),
    "SecureFedAvg, masked": Case(partial(training, api.SecureFedAvg, "masked")),
    "HWFedAvg, clear": Case(partial(training, api.HWFedAvg, "clear")),
    "HWFedAvg, masked": Case(
        partial(training, api.HWFedAvg, "masked"), close=comparison.within_weight_rounding
    ),
    "NWFedAvg, clear": Case(partial(training, api.NWFedAvg, "clear")),
    "unmasked": Case(call(research.run_unmasked, TABLES)),
    "unmasked sketch": Case(
        call(research.run_unmasked, TABLES, [5], method="sketch", **SKETCHED), random=DRIFTED
    ),
    "view of exact": Case(partial(view, "exact"), random=("values",)),
    "view of table": Case(partial(view, "table")),
    "view of paper": Case(partial(view, "paper")),
    "inner loops": Case(inner_loops),
}
COMMANDS = {
    "auto": Case(command(PAIR)),
    "exact": Case(command(f"{WIDE} --method exact")),
    "sketch": Case(command(f"{WIDE} --method sketch")),
    "table": Case(command("test SITES -x sex -y cough --method table")),
    "paper": Case(command(f"{WIDE} --method paper")),
    "Yates": Case(command("test SITES -x sex -y cough")),
    "no Yates": Case(command("test SITES -x sex -y cough --no-correction")),
    "sparse": Case(command(RARE)),
    # This seed drops site 3.
    "dropout": Case(command(f"{PAIR} --dropout 0.25 --seed 0 --keepers 0 --keepers 1 --keepers 2")),
    "dealt": Case(command("test sites/east.csv -x sex -y cough --clients 4 --skew 2 --seed 1")),
    "stratified": stratified(command(f"{PAIR} --stratify-by-site")),
    "epsilon": private(command("test SITES --study studies/declared.toml --epsilon 2")),
    "screen": Case(command("screen SITES --pvalue asymptotic")),
    "screen, holm": Case(command("screen SITES -y cough --columns smoking,sex --adjust holm")),
    "select": Case(command("select SITES -y cough -k 2")),
    "select, text": Case(command(f"select {TEXT} -k 2")),
    "fit": Case(command(f"{BLOOD} O=0.44,A=0.42,B=0.10,AB=0.04")),
    "fit, many": Case(command(f"{BLOOD} shares.csv --pvalue asymptotic")),
    "fit, table": Case(command("fit SITES -x smoking --method table")),
    "compare": Case(command("compare SITES -x smoking")),
    "ledger": Case(ledger, random=("time",)),
    # The demo cannot name its keepers, so one of them may be among the dropouts.
    "demo": Case(command(DEMO), random=("disclosure", "exchanges", *DRIFTED)),
    "demo, exact": Case(command(f"{DEMO} --method exact --dropout 0 --pvalue asymptotic")),
}
STUDIES = {
    "declared": Case(study("declared")),
    "sketch": Case(study("sketch")),
    "private": private(study("private"), "interval", "pvalue_asymptotic", "cramers_v"),
    "stratified": stratified(study("stratified"), *WITH_INTERVAL),
    "screen": Case(study("screen")),
    "select": Case(study("select", NOTES)),
    "fit": Case(study("fit")),
    "heterogeneity": Case(study("heterogeneity")),
    "arrays": Case(strategy_from_file),
}
CASES = {"python": PYTHON, "commands": COMMANDS, "studies": STUDIES}

SPREADSHEETS = {
    "test": PAIR,
    "screen": "screen SITES -y cough --columns smoking,sex",
    "select": f"select {TEXT} -k 2",
}
STORED_RESULTS = {
    "simulated": RARE,
    "online": f"{PAIR} --ledger ledger.jsonl",
    "sketch": f"{WIDE} --method sketch",
    "table": "test SITES -x sex -y cough --method table --ledger ledger.jsonl",
    "paper": f"{WIDE} --method paper",
    "private": "test SITES --study studies/declared.toml --epsilon 2",
    "stratified": "test SITES -x sex -y cough --stratify-by-site",
    "fit": f"{BLOOD} O=0.44,A=0.42,B=0.10,AB=0.04",
    "fits": f"{BLOOD} shares.csv --pvalue asymptotic",
    "compare": "compare SITES -x smoking",
    "screen": "screen SITES -y cough --columns smoking,sex --ledger ledger.jsonl",
    "select": f"select {TEXT} -k 2",
}
NEXT_IN_LEDGER = f"{PAIR} --ledger ledger.jsonl"

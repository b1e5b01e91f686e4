"""Every setting with a value, and every function that takes settings as keywords."""

import numpy as np

import fedchi2_flwr as api
from fedchi2_flwr import research
from tests.release_0_1.workspace import HISTOGRAMS, NOTES, STACKS, TABLES

FEW = TABLES[:3]
# Callers pass these on from a configuration of their own, so they must stay harmless.
DEFAULTS = {
    **dict.fromkeys(["x", "y", "text", "shape", "error", "marginals", "simulations", "k"]),
    **dict.fromkeys(["epsilon", "clip", "seed", "clients", "unsafe_sharing", "progress"]),
    **dict.fromkeys(["separator", "encoding", "decimal", "header_row", "sheet", "weight"]),
    **dict.fromkeys(["columns", "vocabulary", "variables", "missing", "keepers", "dropped"], ()),
    **dict.fromkeys(["drop_undeclared", "stratify_by_site", "allow_refusals", "pad_rows"], False),
    **dict.fromkeys(["method", "pvalue"], "auto"),
    "expected": {},
}
# Each is tried alone, since many are accepted where they have no effect.
VALUES = {
    "analysis": "test",
    "x": "shift",
    "y": "ward",
    "expected": [1, 2, 2, 1],
    "shape": (3, 4),
    "variables": {"ward": ["=acute", "day"]},
    "missing": ["?"],
    "drop_undeclared": True,
    "max_levels": 20,
    "method": "exact",
    "upload_budget": 10_000,
    "encoding_size": 8,
    "error": 0.5,
    "confidence": 0.9,
    "marginals": (FEW.sum(axis=(0, 2)), FEW.sum(axis=(0, 1))),
    "resolution": 0.01,
    "correction": False,
    "pvalue": "asymptotic",
    "simulations": 99,
    "stratify_by_site": True,
    "k": 1,
    "adjust": "holm",
    "alpha": 0.1,
    "epsilon": 1,
    "delta": 1e-5,
    "clip": 2,
    "seed": np.int64(1),
    "clients": 3,
    "min_clients": 3,
    "max_dropout": 0.1,
    "colluding": 0.1,
    "keepers": range(3),
    "allow_refusals": True,
    "timeout": 30,
    "unsafe_sharing": (2, 2),
    "progress": lambda _: None,
    "separator": ",",
    "encoding": "utf-8",
    "decimal": ".",
    "header_row": 1,
    "sheet": "records",
    "pad_rows": True,
    "weight": "times",
}


def _select(**settings):
    X = np.arange(120).reshape(60, 2) // 3 % 2
    return api.FedChi2Selector(1, settings=settings).fit(X, X[:, 0], sites=np.arange(60) % 3)


TAKERS = {
    "chi2_contingency": lambda **s: api.chi2_contingency(FEW, **s),
    "chisquare": lambda **s: api.chisquare(HISTOGRAMS[:3], **s),
    "compare_sites": lambda **s: api.compare_sites(HISTOGRAMS[:3], **s),
    "screen": lambda **s: api.screen(STACKS[:3, :1], **s),
    "run_study": lambda **s: api.run_study(NOTES, **{"x": "shift", "y": "ward", **s}),
    "FedChi2Selector": _select,
    "FedChi2Strategy": lambda **s: api.FedChi2Strategy(
        **({} if s.keys() & {"x", "y"} else {"shape": (3, 4)}) | s
    ),
    "SecureSumWorkflow": api.SecureSumWorkflow,
    "from_records": lambda **s: api.FedChi2Client.from_records(NOTES[0], **s),
    "run_unmasked": lambda **s: research.run_unmasked(FEW, **s),
    "record_view": lambda **s: research.record_view(FEW, **s),
}

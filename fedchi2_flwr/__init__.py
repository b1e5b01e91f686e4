"""Secure federated χ² tests on Flower.

Names load on first use, so that a client, which starts afresh for every message, never pays for
SciPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedchi2_flwr.version import VERSION

if TYPE_CHECKING:
    from fedchi2_flwr.api import (
        chi2_contingency,
        chisquare,
        compare_sites,
        regress,
        run_study,
        screen,
        survival,
        table1,
    )
    from fedchi2_flwr.errors import FedChi2Error, InputError, ProtocolError
    from fedchi2_flwr.flower.client import FedChi2Client, with_fedchi2
    from fedchi2_flwr.flower.fleet import Fleet
    from fedchi2_flwr.flower.handover import contribute
    from fedchi2_flwr.flower.link.analyst import Federation
    from fedchi2_flwr.flower.local_grid import LocalGrid
    from fedchi2_flwr.flower.mod import secure_sum_mod
    from fedchi2_flwr.flower.strategy import FedChi2Strategy
    from fedchi2_flwr.flower.workflow import SecureSumWorkflow
    from fedchi2_flwr.results.files import write_report
    from fedchi2_flwr.results.kinds import (
        BatchResult,
        Chi2Result,
        RegressionResult,
        StudyResult,
        SurvivalResult,
        Table1Result,
        result_from_json,
    )
    from fedchi2_flwr.results.ledger import Saffron
    from fedchi2_flwr.selector import FedChi2Selector
    from fedchi2_flwr.stats.weights import homogeneity_weights
    from fedchi2_flwr.training.strategies import HWFedAvg, NWFedAvg, SecureAggregation, SecureFedAvg
    from fedchi2_flwr.training.wrapping import with_averaging

__version__ = VERSION

__all__ = [
    "BatchResult",
    "Chi2Result",
    "FedChi2Client",
    "FedChi2Error",
    "FedChi2Selector",
    "FedChi2Strategy",
    "Federation",
    "Fleet",
    "HWFedAvg",
    "InputError",
    "LocalGrid",
    "NWFedAvg",
    "ProtocolError",
    "RegressionResult",
    "Saffron",
    "SecureAggregation",
    "SecureFedAvg",
    "SecureSumWorkflow",
    "StudyResult",
    "SurvivalResult",
    "Table1Result",
    "chi2_contingency",
    "chisquare",
    "compare_sites",
    "contribute",
    "homogeneity_weights",
    "regress",
    "result_from_json",
    "run_study",
    "screen",
    "secure_sum_mod",
    "survival",
    "table1",
    "with_averaging",
    "with_fedchi2",
    "write_report",
]

# The module of each public name. The imports above say the same to type checkers.
_HOMES = {
    "api": (
        "chi2_contingency",
        "chisquare",
        "compare_sites",
        "regress",
        "run_study",
        "screen",
        "survival",
        "table1",
    ),
    "errors": ("FedChi2Error", "InputError", "ProtocolError"),
    "flower.client": ("FedChi2Client", "with_fedchi2"),
    "flower.fleet": ("Fleet",),
    "flower.handover": ("contribute",),
    "flower.link.analyst": ("Federation",),
    "flower.local_grid": ("LocalGrid",),
    "flower.mod": ("secure_sum_mod",),
    "flower.strategy": ("FedChi2Strategy",),
    "flower.workflow": ("SecureSumWorkflow",),
    "results.files": ("write_report",),
    "results.ledger": ("Saffron",),
    "results.kinds": (
        "BatchResult",
        "Chi2Result",
        "RegressionResult",
        "StudyResult",
        "SurvivalResult",
        "Table1Result",
        "result_from_json",
    ),
    "selector": ("FedChi2Selector",),
    "stats.weights": ("homogeneity_weights",),
    "training.strategies": ("HWFedAvg", "NWFedAvg", "SecureAggregation", "SecureFedAvg"),
    "training.wrapping": ("with_averaging",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]

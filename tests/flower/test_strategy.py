"""The kind of result that a strategy gives, to a type checker and when it runs."""

import re
import subprocess
import sys
from pathlib import Path
from typing import Generic, TypeVar

import pytest
from flwr.clientapp import ClientApp

from fedchi2_flwr import (
    BatchResult,
    Chi2Result,
    FedChi2Client,
    FedChi2Strategy,
    LocalGrid,
    StudyResult,
    Table1Result,
    with_fedchi2,
)
from tests.support import ROOT

RECORDS = {"a": ["no", "yes"] * 30, "b": ["no", "no", "yes"] * 20}

PROGRAM = """\
from typing import Any, assert_type
from flwr.server.strategy import Strategy
from flwr.serverapp import Grid
from fedchi2_flwr import BatchResult, Chi2Result, FedChi2Strategy, StudyResult, Table1Result
from fedchi2_flwr import RegressionResult, SurvivalResult
Models = RegressionResult | SurvivalResult
EveryKind = Chi2Result | BatchResult | Table1Result | Models | StudyResult

class Unnamed(FedChi2Strategy):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)

    def start(self, grid: Grid) -> Any:
        return super().start(grid).tests

class Inheriting(FedChi2Strategy): ...
class Named(FedChi2Strategy[Chi2Result]): ...

def main(grid: Grid) -> None:
    assert_type(FedChi2Strategy(x="a", y="b").start(grid), Chi2Result)
    assert_type(FedChi2Strategy(analysis="heterogeneity").result, Chi2Result)
    assert_type(FedChi2Strategy(analysis="select", k=2).start(grid), BatchResult)
    assert_type(FedChi2Strategy(analysis="table1").start(grid), Table1Result)
    assert_type(FedChi2Strategy(analysis="fit").start(grid), Chi2Result | BatchResult)
    assert_type(FedChi2Strategy("s.toml").start(grid), EveryKind)
    assert_type(FedChi2Strategy(analyses=[]).start(grid), EveryKind)
    assert_type(Named(x="a", y="b").start(grid), Chi2Result)
    assert_type(Inheriting(analysis="screen"), Inheriting)
    Inheriting("s.toml").start(grid).pvalue
    bare: FedChi2Strategy = FedChi2Strategy("s.toml")
    bare.start(grid).pvalue
    flowers: Strategy = Unnamed(x="a", y="b")
    FedChi2Strategy(x="a", y="b").start(grid).p_value  # wrong
    FedChi2Strategy(resolutoin=0.1)  # wrong
"""


@pytest.mark.slow
def test_mypy_infers_the_result_and_leaves_subclasses_alone():
    program = Path("program.py").resolve()
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-pretty", program]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    wrong = [str(n) for n, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")]
    assert re.findall(r"program.py:(\d+): error", report) == wrong, report


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"x": "a", "y": "b"}, Chi2Result),
        ({"analysis": "heterogeneity", "x": "a"}, Chi2Result),
        ({"analysis": "screen", "columns": ["a"], "y": "b"}, BatchResult),
        ({"analysis": "select", "columns": ["a"], "y": "b", "k": 1}, BatchResult),
        ({"analysis": "table1", "columns": ["a"], "y": "b"}, Table1Result),
        ({"x": "a", "y": "b", "analyses": [{"method": "exact"}, {"method": "table"}]}, StudyResult),
    ],
)
def test_the_result_is_of_the_annotated_kind(settings, kind):
    app = with_fedchi2(ClientApp(), lambda context: FedChi2Client.from_records(RECORDS))
    assert type(FedChi2Strategy(clients=3, **settings).start(LocalGrid(app, 3))) is kind


def test_a_generic_subclass_may_list_its_bases_in_either_order():
    T = TypeVar("T")

    class First(Generic[T], FedChi2Strategy): ...

    class Last(FedChi2Strategy, Generic[T]): ...

    for kind in (First, Last):
        assert kind[int](x="a", y="b").num_rounds == FedChi2Strategy(x="a", y="b").num_rounds

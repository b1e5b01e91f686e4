"""Each setting is declared once, and everything else follows from that."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from fedchi2_flwr.analyses import ANALYSES
from fedchi2_flwr.cli.main import app
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.origin import Reading
from fedchi2_flwr.study.settings import declared, parse
from tests.support import ROOT


def test_keywords_run_config_and_reference_are_up_to_date():
    for path, content in runpy.run_path(str(ROOT / "scripts" / "generate.py"))[
        "generated"
    ]().items():
        assert path.read_text("utf-8") == content, "run `make generated`"


@pytest.mark.parametrize("kind", ANALYSES)
def test_analyses_that_take_a_setting_agree_on_it(kind):
    for name, own in declared(kind).items():
        shared = declared(*ANALYSES)[name]
        assert (own.annotation, own.default) == (shared.annotation, shared.default)


@pytest.mark.parametrize("kind", ANALYSES)
def test_a_command_has_its_analysis_options(kind):
    name = next(
        other.command for other in ANALYSES if other.asked_as == kind.asked_as and not other.switch
    )
    helps = {
        option.name: getattr(option, "help", "")
        for option in typer.main.get_command(app).commands[name].params
    }
    for setting in declared(kind).values():
        if setting.setting.option is not False:
            assert helps[setting.name].startswith(setting.setting.help)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("hidden_rows", "hide", "hidden_rows: 'hide' is not allowed; choose from count, skip"),
        ("confirm", ["totals", "ids"], "confirm[1]: 'ids' is not allowed; choose from weights, "),
        ("confirm", ["totals", 3], "confirm[1]: expected str, got int"),
        ("hidden_rows", 3, "hidden_rows: expected str | null, got int"),
    ],
)
def test_a_wrong_value_is_named_with_its_place_and_any_choices(name, value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse(Reading, {name: value})


def test_mypy_knows_the_keywords_and_the_results():
    Path("program.py").write_text(
        "from fedchi2_flwr import chi2_contingency, run_study\n"
        "fine: float = run_study([], x='a', y='b', resolution=0.1).pvalue\n"
        "also: int = len(run_study([], analysis='screen', adjust='holm').tests)\n"
        "chi2_contingency([], resolutoin=0.1)\n"
        "chi2_contingency([], resolution='fine')\n"
        "chi2_contingency([]).p_value\n"
    )
    command = [sys.executable, "-m", "mypy", "--no-pretty", Path("program.py").resolve()]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"program.py:(\d+): error", report) == ["4", "5", "6"], report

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
from fedchi2_flwr.study.settings import declared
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
        other.command for other in ANALYSES if other.family == kind.family and not other.switch
    )
    helps = {
        option.name: getattr(option, "help", "")
        for option in typer.main.get_command(app).commands[name].params
    }
    for setting in declared(kind).values():
        if setting.setting.option is not False:
            assert helps[setting.name].startswith(setting.setting.help)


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

"""The list of a site's studies."""

from pathlib import Path

from tests.data_issues.support import TABLE
from tests.support.consortium import Consortium


def test_a_derived_variable_does_not_hide_its_columns(cli):
    Consortium([TABLE] * 3)
    Path("study.toml").write_text(
        'x = "first"\ny = "y"\nmin-cell = 5\n'
        '[variables.y]\nlevels = ["c0", "c1"]\n[variables.first]\nformula = "x == \'r0\'"\n'
    )
    assert cli("site", "approve", "Chur", "study.toml", "--yes").returncode == 0
    line = cli("site", "studies", "Chur").stdout
    assert line.endswith("'first', 'y' (formulas read 'x')\n")


def test_an_amendment_says_what_it_changes_and_a_refused_study_is_marked(cli):
    Consortium([TABLE] * 3)
    study = 'x = "x"\ny = "y"\nmin-cell = 5\n[variables]\ny = ["c0", "c1"]\n'
    for levels in ('["r0", "r1", "r2"]', '["r2", "r1", "r0"]'):
        Path("study.toml").write_text(f"{study}x = {levels}\n")
        assert cli("site", "approve", "Chur", "study.toml", "--yes").returncode == 0
    first, second = cli("site", "studies", "Chur").stdout.splitlines()
    assert second.endswith(f"Against {first.split()[0]}: redefines 'x'")

    policy = Path("Chur/policy.toml")
    policy.write_text(policy.read_text().replace("min-cell = 5", "min-cell = 7"))
    assert cli("site", "studies", "Chur").stderr.count("is approved, but cannot run") == 2

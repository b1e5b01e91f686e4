"""A deployed site's policy, log and offline check."""

import pytest

from fedchi2_flwr import ProtocolError
from fedchi2_flwr.wire import messages as m
from tests.support import sites as bundled_app
from tests.support.federation import levels, records
from tests.support.protocols import RESULT, Stock, StockFormat1, in_both_formats, only_on
from tests.support.tables import random_tables, scipy_test, site_files

TABLES = random_tables(4, (3, 4))
FILES = [records(table) for table in TABLES]
LEVELS = levels((3, 4))


def at_first_site(rules):
    return [rules, None, None, None]


@in_both_formats
def test_a_site_logs_what_it_was_asked_and_released(deploy):
    sites = deploy(FILES)
    expected = scipy_test(TABLES.sum(axis=0)).statistic
    assert sites.run().statistic == pytest.approx(expected, abs=1e-4)
    steps = [entry.get("round") or entry.get("what") or entry["event"] for entry in sites.log()]
    if sites.has_approvals:
        # No site can leave a federation's sum, so the upload itself is the answer.
        each_sum = ["answered", "masked values"]
        first, last = ["received", "Plan"], ["keeper's square", "keeper's cut"]
    else:
        each_sum = ["masked values", "answered", "shares"]
        # The roles are drawn, and only a and b make a lookup.
        steps = [step for step in steps if step != "keeper's lookup"]
        first, last = ["Plan"], ["keeper's terms", "keeper's rounding"]
    assert steps == [*first, "Discovery", *each_sum, "SealedCells", *each_sum, *last]
    assert [entry["columns"] for entry in sites.log(0, "asked")] == [["x", "y"]] * 3
    before = sites.log_path(0).read_bytes()
    sites.run()
    assert sites.log_path(0).read_bytes().startswith(before)


@in_both_formats
@pytest.mark.parametrize(
    ("rules", "settings", "reason"),
    [
        (None, {"method": "table"}, "does not allow method 'table'"),
        (None, {"method": "paper"}, "does not allow method 'paper'"),
        ("methods = ['table']", {}, "does not allow method 'auto'"),
        ("columns = ['X']", {}, "does not allow column 'y'"),
        ("min-clients = 5", {}, "at least 5 clients"),
        ("max-levels = 50", {}, "at most 50 levels"),
        ("discovery = false", {}, "does not allow discovering"),
        ("[variables]\ny = ['c0', 'c1']", {}, "its own definition of column 'y'"),
        (None, {"stratify_by_site": True}, "does not allow method 'stratified'"),
        ("require-privacy = true", {}, "requires differential privacy"),
        (None, {"epsilon": 1000, "variables": LEVELS}, "does not allow method 'table'"),
        ("min-clients = 2", {}, "policy file is missing or invalid"),
        ("colums = ['y']", {}, "policy file is missing or invalid"),
    ],
)
def test_a_refusal_comes_before_anything_is_uploaded(deploy, rules, settings, reason):
    sites = deploy(FILES, at_first_site(rules))
    assert reason in sites.outcome(**settings)
    assert not sites.uploaders()
    assert sites.log()[-1]["event"] == "refused"


@in_both_formats
@pytest.mark.parametrize(
    ("rules", "settings", "reason"),
    [
        ("missing = ['?']", {"missing": ["r0"]}, "these marks for missing values"),
        (None, {"drop_undeclared": True}, "does not allow drop_undeclared"),
    ],
)
def test_so_does_the_refusal_of_what_an_operator_could_approve(deploy, rules, settings, reason):
    sites = deploy(FILES, at_first_site(rules), approving=False)
    assert sites.unless_approved(reason) in sites.outcome(**settings)
    assert not sites.uploaders()
    assert sites.log()[-1]["event"] == "refused"


@in_both_formats
@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ("finest-resolution = 0.01", "no resolution finer"),
        ("methods = ['sketch']", "does not allow method 'exact'"),
    ],
)
def test_the_policy_judges_every_round_and_not_only_the_first(deploy, rules, reason):
    assert reason in deploy(FILES, at_first_site(rules)).outcome()


@in_both_formats
def test_an_operator_can_allow_the_pooled_table(deploy):
    result = deploy(FILES, "methods = ['table']").run(method="table")
    assert result.table.counts == tuple(map(tuple, TABLES.sum(axis=0)))


@in_both_formats
def test_a_site_can_pin_its_levels_require_privacy_and_cap_the_total(deploy):
    strict = f"require-privacy = true\ntotal-epsilon = 2.5\n[variables]\ny = {LEVELS['y']}"
    sites = deploy(FILES, [strict, *["total-epsilon = 100"] * 3])
    for _ in range(2):
        assert sites.run(epsilon=1, variables=LEVELS).epsilon == 1
    assert "too little of its privacy budget" in sites.outcome(epsilon=1, variables=LEVELS)
    assert 0 not in sites.uploaders()
    assert sites.outcome(epsilon=0.5, variables=LEVELS) == RESULT
    assert [entry["epsilon"] for entry in sites.log(0, "spent")] == [1, 1, 0.5]


@in_both_formats
def test_fits_that_determine_the_histogram_count_as_the_table(deploy):
    sites = deploy(FILES)
    if sites.format == 2:
        sites = deploy(FILES, "expected-shares = true")
    fit = {"analysis": "fit", "x": "x", "variables": LEVELS}
    assert sites.run(expected=[1, 2, 3], **fit).n == TABLES.sum()
    assert "not allow method 'table'" in sites.outcome(expected=[[1, 2, 3], [3, 2, 1]], **fit)


@only_on(StockFormat1, Stock, because="a federation's study names its sites, and needs them all")
def test_the_analyst_can_go_on_without_a_site_that_refuses(deploy):
    result = deploy(FILES, at_first_site("columns = []")).run(allow_refusals=True)
    assert result.n == TABLES[1:].sum()
    assert any("node 0 refused: the site's policy" in warning for warning in result.warnings)


@in_both_formats
@pytest.mark.parametrize(
    ("content", "settings", "reason"),
    [
        ("x,y\nr0,secret\n", {"variables": {"y": LEVELS["y"]}}, "not among"),
        ("x,secret_y\nr0,c0\n", {}, "lack a column"),
        ("x,y\nr0,c0\nr0,c0,secret\n", {}, "could not be read"),
        ("x,y\n" + "".join(f"secret{i},c0\n" for i in range(40)), {}, "identifier"),
    ],
    ids=["undeclared", "no-column", "unreadable", "identifier"],
)
def test_a_reason_reaches_the_analyst_and_the_data_stay_at_the_site(
    deploy, content, settings, reason
):
    sites = deploy([*FILES[:3], content])
    outcome = sites.outcome(**settings)
    assert reason in outcome
    file_name = sites.data_path(3).name
    for private in ("secret", file_name):
        assert private.encode() not in sites.received() + outcome.encode()
    assert sites.label(3) not in outcome
    assert file_name in sites.log(3, "refused")[0]["detail"]


@pytest.mark.parametrize("data", ["site1.csv", "demo"])
def test_the_server_cannot_choose_a_sites_data(data):
    """A federation has no such case, since its sites take no run config."""
    grid = bundled_app.deployed(data=data)
    with pytest.raises(ProtocolError, match="only from its own data"):
        bundled_app.run(grid)
    assert not grid.steps(m.Masked)


@in_both_formats
def test_a_site_that_cannot_log_releases_nothing(deploy):
    sites = deploy(FILES)
    sites.log_path(0).mkdir()
    outcome = sites.outcome()
    assert f"{sites.label(0)} refused: the site cannot" in outcome
    assert "its log" in outcome
    assert not sites.uploaders()


def test_check_shows_the_reading_and_the_disclosure(cli, tmp_path):
    path = site_files(TABLES)[0]
    assert "colour: 3 levels ('r0', 'r1', 'r2'), 0 missing" in cli("check", path).stdout
    finished = cli("check", path, *bundled_app.COLUMNS)
    assert finished.returncode == 0
    assert f"{TABLES[0, 1].sum()}  r1" in finished.stdout
    assert "the server learns the pooled marginals; and the statistic" in finished.stdout
    refused = cli("check", path, *bundled_app.COLUMNS, "--method", "table")
    assert (refused.returncode, "does not allow method 'table'" in refused.stderr) == (2, True)
    assert not list(tmp_path.glob("*.jsonl"))

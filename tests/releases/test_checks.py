"""The checks on the data: what they find, what they show, and who decides."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

from fedchi2_flwr import InputError, result_from_json, run_study
from fedchi2_flwr.federation import approval_screen
from fedchi2_flwr.releases import coding_check
from tests.data_issues.support import TABLE, codes, columns, study
from tests.support.consortium import OPEN_POLICY, Consortium
from tests.support.federation import Federation, records

CLEAN = records(TABLE)
LEAKS = CLEAN + "r0,\n,c1\n"
APART = CLEAN.replace("c0", "u").replace("c1", "v")
FORMAT_2 = 'format = 2\ncolumns = ["x", "y"]\n'


@given(st.lists(st.sets(st.integers(0, 39), max_size=5), min_size=1, max_size=15))
def test_the_groups_are_the_connected_components(sites):
    together = np.zeros((40, 40), bool)
    for site in sites:
        together[np.ix_(list(site), list(site))] = True
    count, component = connected_components(together)
    expected = [np.flatnonzero(component == c).tolist() for c in range(count)]
    assert sorted(
        coding_check.groups(sum(coding_check.connections(site, 40) for site in sites))
    ) == sorted(expected)


@pytest.mark.parametrize("sites", [[{0, 1, 2, 3}] * 3, [{0, 1}, {1, 2}, {2, 3}]])
def test_the_sum_is_uniform_whichever_way_the_sites_connect_a_group(sites):
    totals = np.vstack([sum(coding_check.connections(s, 4) for s in sites) for _ in range(2000)])
    assert not totals.sum(axis=1).any()
    for bits in (totals & np.uint64(1), totals >> np.uint64(63)):
        patterns = np.bincount(bits[:, :3].astype(int) @ [1, 2, 4], minlength=8)
        assert np.abs(patterns - 1000).max() < 200


@pytest.mark.parametrize(
    ("odd", "code"),
    [
        (APART, "coded-apart"),
        (CLEAN.replace("r0", "R0"), "merged-spellings"),
        (CLEAN.replace("r0", "R0", 3), "merged-spellings"),
        ("x,y\n", "empty-site"),
        ("x,y\nr0,c0\n,c1\nr1,c0\n,c1\n", "merged-cells"),
        (
            "x,y,id\n" + "".join(f"{row},{i // 3}\n" for i, row in enumerate(CLEAN.split()[1:])),
            "repeated-ids",
        ),
    ],
)
def test_every_engine_gives_the_same_notices(odd, code):
    stock, federation = Federation([odd, CLEAN, CLEAN]), Consortium([TABLE] * 3, OPEN_POLICY)
    with open("Aarau.csv", "w") as file:
        file.write(odd)
    local = study("data0.csv", "data1.csv", "data2.csv")
    remote = stock.run(), federation.run(variables={})
    assert [codes(result) for result in (local, *remote)] == [{code}] * 3
    assert remote[0].warnings == remote[1].warnings
    assert not any(name in remote[0].to_json() for name in ("data0", "R0", "'id'"))
    if code != "coded-apart" and odd != CLEAN.replace("r0", "R0"):
        for log in (stock.log(0), federation.log("Aarau")):
            assert [entry["code"] for entry in log if entry["event"] == "noticed"] == [code]


def test_a_refusal_names_its_cause_but_no_site():
    counts = "x,y,Tote\n" + "".join(f"r{i},c{j},{n}\n" for (i, j), n in np.ndenumerate(TABLE))
    sites = Federation([CLEAN, counts, CLEAN])
    assert "at some site, the file looks like counts" in (outcome := sites.outcome())
    assert "Tote" not in outcome
    assert "--weight 'Tote'" in next(e for e in sites.log(1) if e["event"] == "refused")["detail"]


def test_the_checks_cost_no_exchange_and_can_be_switched_off():
    sites = Federation([LEAKS, APART, CLEAN])
    on, off = sites.run(), sites.run(checks=False)
    assert (on.exchanges, off.excluded, codes(off)) == (off.exchanges, None, set())
    assert "checks on the data" in on.disclosure
    assert "checks on the data" not in off.disclosure


def test_the_approval_screen_shows_the_checks_and_each_columns_marks():
    sites = Consortium([TABLE] * 3, OPEN_POLICY)
    x = {"edges": [5], "labels": ["low", "high"], "missing": [-9], "aliases": {"": 1, "?": ""}}
    terms = sites.approve(variables={"x": x})
    text = str(approval_screen.sections(sites.sites["Aarau"], terms)).replace("\\", "")
    for phrase in ("stand for '< 5' and '≥ 5'", "'?' counts as missing", "an empty cell counts"):
        assert phrase in text
    assert "the number of records, with those left out" in text
    assert "share no level of 'y'" in text


def test_each_test_of_a_batch_has_its_levels_and_exclusions():
    site = columns("abc") | {"z": [None] * 7 + ["p", "q"] * 56}
    result = run_study([site] * 3, analysis="screen", y="y", columns=["x", "z"])
    assert [(test.n, test.excluded) for test in result.tests] == [(357, 0), (336, 21)]
    assert result.tests[0].marginals[0].totals == tuple(3 * TABLE.sum(axis=1))
    assert "z: p (168), q (168)" in str(result)
    assert result_from_json(result.to_json()) == result


def test_sites_come_by_name_or_from_one_table():
    frames = {name: pd.DataFrame(columns("abc")) for name in ("North", "East", "West")}
    pooled = pd.concat(frame.assign(site=name) for name, frame in frames.items())
    pooled.to_csv("all.csv")
    named = run_study(frames, x="x", y="y")
    assert (named.sites, named.n) == (("North", "East", "West"), 3 * TABLE.sum())
    for source in (pooled, "all.csv", pooled.to_dict("list")):
        split = run_study(source, x="x", y="y", site_column="site")
        assert (split.sites, split.marginals) == (("East", "North", "West"), named.marginals)
    with pytest.raises(InputError, match="East has no column 'y'"):
        run_study(frames | {"East": {"x": []}}, x="x", y="y")
    with pytest.raises(InputError, match="site_column"):
        run_study(pooled, x="x", y="y")


def test_no_check_shows_a_rare_record_to_which_the_policy_objects():
    ages = "x,y\n" + "".join(f"{age},c{age % 2}\n" for age in [*range(20, 80)] * 2)
    study = {"variables": {"x": {"edges": [50]}, "y": ["c0", "c1"]}}
    for policy, signs in (("", {"maybe-missing"}), ("check-coding = false", set())):
        sites = Federation([ages + "-1,c0\n" * 2, ages, ages], FORMAT_2 + policy)
        assert codes(sites.run(**study)) - {"coding-unchecked", "scale-unchecked"} == signs
    named = Federation([ages + "-999,c0\n", *[ages] * 3]).outcome(allow_refusals=True, **study)
    assert named.startswith("at some site")
    sites = Federation([LEAKS] * 3, FORMAT_2 + "count-excluded = false")
    assert "empty cells" in sites.outcome(variables={"y": {"aliases": {"": "c0"}}})
    one = Federation([CLEAN.replace("r0", "r1") + "R0,c0\n", CLEAN, CLEAN])
    assert "merged-spellings" not in codes(one.run(variables={"x": {"aliases": {"r2": "r0"}}}))

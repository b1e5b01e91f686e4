"""Every byte of whole runs, for fixed secrets. A changed message needs a new PROTOCOL_VERSION.

If `drawn` changes too, the code may only be drawing its randomness in another order. That is no
change of protocol, and the vectors can be written again with `python -m tests.wire.generate`.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import chi2_contingency

from fedchi2_flwr.federation import signing
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.federation_messages import SIGNED
from tests.wire import other_releases, runs, uploads
from tests.wire.generate import maps, stored
from tests.wire.recording import Recorder
from tests.wire.refusals import REFUSALS

AMPLE = np.array(runs.AMPLE)
SPARSE = np.array(runs.SPARSE)


def as_stored(value):
    return json.loads(json.dumps(value))


def with_second_and_last_row_merged(table):
    return [table[0], table[2], table[1] + table[3]]


@pytest.mark.parametrize("name", runs.RUNS)
def test_a_run_has_not_changed(name):
    found = as_stored(runs.recorded(name, Path()))
    pinned = stored(name)
    for exchange, expected in zip(found["exchanges"], pinned["exchanges"], strict=False):
        assert exchange == expected
    assert found == pinned


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("stock-table", AMPLE[:3].sum(axis=0)),
        ("stock-exact-dropout", AMPLE.sum(axis=0) - AMPLE[2]),
        ("stock-table-min-cell", with_second_and_last_row_merged(SPARSE[:3].sum(axis=0))),
        ("stock-exact-min-cell", with_second_and_last_row_merged(SPARSE.sum(axis=0))),
        ("stock-two-rounds", AMPLE[:3].sum(axis=2)),
        ("federation-exact", AMPLE[:3].sum(axis=0)),
        ("federation-exact-min-cell", with_second_and_last_row_merged(SPARSE.sum(axis=0))),
        ("federation-two-rounds", AMPLE[:3].sum(axis=2)),
    ],
)
def test_a_run_gives_scipys_statistic(name, table):
    expected = chi2_contingency(table, correction=False).statistic
    resolution = runs.RUNS[name].settings.get("resolution", 1e-4)
    assert stored(name)["statistic"] == pytest.approx(expected, abs=resolution)


def test_the_releases_in_clear_have_not_changed():
    assert as_stored(uploads.recorded()) == stored("uploads")


@pytest.mark.parametrize("case", other_releases.CASES, ids=lambda case: case.about)
def test_another_release_has_not_changed(case):
    (pinned,) = (entry for entry in stored("other-releases") if entry["about"] == case.about)
    found = as_stored(other_releases.recorded(case))
    if case.is_approximate:
        for field in "plain", "sealed", "outputs":
            numbers = list(map(int, found["rounds"][-1].pop(field, [])))
            expected = list(map(int, pinned["rounds"][-1].pop(field, [])))
            assert numbers == pytest.approx(expected, rel=1e-9)
    assert found == pinned


def last_round_of(about):
    (entry,) = (entry for entry in stored("other-releases") if entry["about"] == about)
    return entry["rounds"][-1]


def test_the_formulas_count_the_records_that_were_worked_out_on_paper():
    # Each record has a power of two as its count. The question has seven names.
    cells = last_round_of("formulas, ranges and conditions")["plain"][17 + 7 :]
    assert list(map(int, cells)) == [1, 32, 0, 2 + 4, 0, 0]


def test_the_scale_leaves_down_the_bands_that_both_large_sites_reach():
    # They reach from 2.7 to 13.7 and from 4.5 to 14.6. Band 52 begins at 4, and band 55 at 11.3.
    flags = last_round_of("the checks on the data, with a scale")["plain"][-128:]
    assert [band for band, flag in enumerate(flags) if flag == "0"] == list(range(52, 56))


def test_of_three_groups_with_few_numbers_only_the_one_without_a_rare_number_is_opened():
    # The flag of the groups' sizes comes first.
    assert last_round_of("a Table 1 with three different numbers")["checked"][2:5] == [1, 0, 1]


def test_no_release_has_changed_its_name_or_its_fields():
    # A site refuses a release that it does not know, so adding one needs no new version.
    pinned = stored("maps")
    found = maps()
    assert {name: found.get(name) for name in pinned} == pinned


def test_the_messages_to_refuse_have_not_changed():
    vectors = {name: stored(name) for name in runs.RUNS}
    assert [refusal.vector(vectors) for refusal in REFUSALS] == stored("refusals")


@pytest.mark.parametrize("place", range(len(REFUSALS)), ids=[refusal.why for refusal in REFUSALS])
def test_a_site_refuses(place):
    case = stored("refusals")[place]
    name = case["run"]
    site = case["site"]
    is_stock = name in runs.STOCK_RUNS
    recorder = Recorder(name)
    sites = (runs.StockSites if is_stock else runs.FederationSites)(name, Path(), recorder)
    with recorder.installed():
        for exchange in stored(name)["exchanges"][: case["instead_of"]]:
            if exchange["site"] == site:
                assert sites.answer(site, exchange["sent"])["reply"] == exchange["reply"]
        reply = sites.answer(site, case["sent"])["reply"]

    if is_stock:
        refused = m.REPLIES.decode(runs.as_envelope(reply).step)
    else:
        context = hashlib.sha256(bytes.fromhex(case["sent"])).digest()
        card = sites.analyst.roster.sites[site]
        refused = signing.verified(SIGNED.decode(bytes.fromhex(reply)), card, context, m.Refused)
    assert REFUSALS[place].words in refused.reason

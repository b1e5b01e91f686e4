"""The limits, names and cases on the approval screen, details included, are those of a run."""

import io
import itertools
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedchi2_flwr import InputError
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.screen_sentences import Phrase, Sentence
from tests.support.counted_patients import levels_of, patients_with
from tests.support.cox_models import followed_up
from tests.support.federation import levels, records
from tests.support.patients import as_files
from tests.support.protocols import Federated
from tests.support.releases import operate
from tests.support.tables import spread

pytestmark = pytest.mark.slow

RULES = 'min-cell = 7\nmethods = ["exact", "table"]\n'
PRIVATE = 'methods = ["table", "paper", "private"]\ntotal-epsilon = 10\n'
TEST = {"x": "x", "y": "y", "variables": levels((2, 2)), "min_cell": 7}
TABLE = [[30, 20], [25, 40]]


def sites_with(files, rules=RULES):
    return Federated(Path(f"sites{len(list(Path().iterdir()))}"), files, rules)


def sites_sharing(table, rules=RULES, count=3):
    return sites_with(list(map(records, spread(table, count))), rules)


def statement(sites, sentence, **study):
    statements = itertools.chain(*sites.screen_sections(**study).values())
    (found,) = (each for each in statements if each.sentence is sentence)
    return found


def changed(study, settings):
    return {key: value for key, value in (study | settings).items() if value is not None}


def has_an_answer(sites, study):
    try:
        result = sites.run(**study)
    except InputError:
        return False
    return not math.isnan(result.findings[0].pvalue)


@pytest.mark.parametrize(
    ("sentence", "settings"),
    [
        (Sentence.SMALL_CELLS, {}),
        (Sentence.TREND_WITHHELD, {"trend": True}),
        (Sentence.MODEL_REFUSED, {"analysis": "regression", "x": None, "columns": ["x"]}),
    ],
    ids=["test", "trend", "model"],
)
def test_the_largest_count_that_is_withheld(sentence, settings):
    study = changed(TEST, settings)
    for count in 6, 7:
        sites = sites_sharing([[30, count], [25, 40]])
        assert "1 to 6" in statement(sites, sentence, **study).text
        assert has_an_answer(sites, study) == (count == 7)
    assert set(re.findall(r"\b1 to (\d+)", sites.approval_screen(**study))) == {"6"}


def test_the_most_events_that_coxs_model_refuses():
    study = {"analysis": "survival", "time": "time", "y": "died", "columns": ["sex"], "min_cell": 7}
    study["variables"] = {"died": [0, 1], "sex": [0, 1]}
    frame = followed_up(150, sites=3)
    died = frame.index[(frame.sex == 1) & (frame.died == 1)]
    frame.loc[died[6:], "died"] = 0
    sites = sites_with([own.to_csv(index=False) for _, own in frame.groupby("site")])
    assert "1 to 6 records or events" in statement(sites, Sentence.COX_REFUSED, **study).text
    assert sites.run(**study).model.obstruction == "small_counts"


def test_the_largest_total_that_is_withheld():
    """The table is so large that only its totals are opened, and its small cells do not count."""
    for total in 6, 7:
        table = np.full((8, 8), 3)
        table[0] = np.arange(8) < total
        sites = sites_sharing(table)
        study = TEST | {"variables": levels(table.shape)}
        assert "1 to 6" in statement(sites, Sentence.SMALL_CELLS, **study).text
        rows, _ = sites.run(**study).marginals
        assert (total in rows.totals) == (total == 7)


@pytest.mark.parametrize(("size", "compared"), [(6, 3), (7, 4)])
def test_the_largest_site_that_is_left_out(size, compared):
    counts = [[40, 30], [25, 45], [33, 33], [size, 0]]
    sites = sites_with([records(np.array([own])) for own in counts])
    study = {"analysis": "heterogeneity", "x": "y", "variables": {"y": ["c0", "c1"]}, "min_cell": 7}
    assert "1 to 6 records" in statement(sites, Sentence.SMALL_SITE_LEFT_OUT, **study).text
    expected = stats.chi2_contingency(counts[:compared])
    result = sites.run(**study)
    assert result.dof == expected.dof
    assert result.statistic == pytest.approx(expected.statistic, abs=0.5)


def test_a_comparison_narrows_down_the_sites_own_counts():
    """The analyst knows that each site has 70 records, and tries every split of the class."""
    firsts = (20, 35, 52)
    sites = sites_with([records(np.array([[own, 70 - own]])) for own in firsts])
    study = {"analysis": "heterogeneity", "x": "y", "variables": {"y": ["c0", "c1"]}, "min_cell": 7}
    statement(sites, Sentence.SITES_NARROWED, **study)
    result = sites.run(**study)

    total = sum(firsts)
    splits = [
        own for own in itertools.combinations_with_replacement(range(71), 3) if sum(own) == total
    ]
    share = total / 210
    statistics = ((np.array(splits) - 70 * share) ** 2).sum(axis=1) / (70 * share * (1 - share))
    fitting = np.array(splits)[abs(statistics - result.statistic) <= result.resolution]
    assert list(firsts) in fitting.tolist()
    assert len(fitting) <= 10 < len(splits) / 50


@pytest.mark.parametrize(
    "settings",
    [{"method": "table"}, {"method": "paper"}, {"analyses": [{}, {"x": "y", "y": "x"}]}],
    ids=["table", "two rounds", "two analyses"],
)
def test_a_run_spends_the_epsilon_and_delta_that_are_stated(settings):
    sites = sites_sharing(TABLE, PRIVATE)
    study = TEST | {"min_cell": 0, "epsilon": 0.5} | settings
    stated = re.findall(r"= (\S+)", statement(sites, Sentence.NOISE, **study).text)
    sites.run(**study)
    past = sites.consortium.sites["Site0"].node().past()
    assert list(map(float, stated)) == pytest.approx([past.epsilon, past.delta])


def test_the_noise_in_an_answer_suffices_for_the_stated_epsilon():
    """Balle and Wang's theorem 8 gives the δ of Gaussian noise, which must not be larger."""
    table = np.vstack([[0, 0], np.full((13, 2), 60)])
    names = [f"x{number}" for number in range(16)]
    sites = sites_with(as_files(patients_with(dict.fromkeys(names, table))), PRIVATE)
    variables = {"arm": ["A", "B"], **dict.fromkeys(names, levels_of(table))}
    study = {"analysis": "table1", "y": "arm", "columns": names, "variables": variables}
    assert "ε = 1 and δ = 1e-06" in statement(sites, Sentence.NOISE, **study, epsilon=1).text
    counts = np.array([row.counts for row in sites.run(**study, epsilon=1).rows])
    # A record is in one cell of each column. The SD's own error is 4%, and its margin over 25%.
    sigma = counts.std() / math.sqrt(len(names))
    normal = stats.norm.cdf
    assert normal(0.5 / sigma - sigma) - math.e * normal(-0.5 / sigma - sigma) < 1e-6


def test_other_questions_are_those_on_a_shared_column_whether_answered_or_approved():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.choice(["no", "yes"], (300, 5)), columns=list("abcde"))
    sites = sites_with(as_files(frame.assign(site=frame.index % 3)))

    def pair(x, y):
        return {"x": x, "y": y, "variables": dict.fromkeys((x, y), ("no", "yes")), "min_cell": 7}

    sites.run(**pair("a", "b"))
    sites.run(**pair("d", "e"))
    assert "other question" not in sites.approval_screen(**pair("a", "b"))
    # A revoked approval does not call back its answer.
    approvals = sites.consortium.sites["Site0"].approvals
    for entry in list(approvals.entries().values()):
        approvals.revoke(entry.terms)
    sites.consortium.approve(**pair("c", "b"))
    assert "2 other" in statement(sites, Sentence.OTHER_QUESTIONS, **pair("a", "c")).text


@pytest.mark.parametrize(
    "settings",
    [
        {"trend": True},
        {"strata": ["z"]},
        {"stratify_by_site": True},
        {"analysis": "table1", "x": None, "columns": ["x"]},
        {"analysis": "regression", "x": None, "columns": ["x"]},
    ],
    ids=["trend", "strata", "sites", "Table 1", "model"],
)
def test_the_sites_are_said_to_learn_more_just_when_a_request_tells_them_more(
    settings, monkeypatch
):
    requests = []
    begin = Round.__init__

    def watched(self, plan, quorum, request):
        requests.append(request)
        begin(self, plan, quorum, request)

    monkeypatch.setattr(Round, "__init__", watched)
    study = changed(TEST, settings) | {"variables": levels((2, 2)) | {"z": ["even", "odd"]}}
    files = [
        pd.read_csv(io.StringIO(records(own)))
        .assign(z=lambda frame: np.where(frame.index % 2, "odd", "even"))
        .to_csv(index=False)
        for own in spread(TABLE)
    ]
    sites = sites_with(files)
    screen = sites.approval_screen(**study)
    sites.run(**study)
    are_told_more = set(requests) != {Request()}
    assert (Sentence.SITES_LEARN_ANSWER().text in screen) == are_told_more
    assert (Sentence.SITES_LEARN_STUDY().text in screen) != are_told_more


def test_reruns_use_the_frozen_copy_until_a_refresh_ends_the_approval(cli):
    sites = sites_sharing(TABLE)
    statement(sites, Sentence.FROZEN, **TEST)
    statement(sites, Sentence.REFRESH_ENDS, **TEST)
    first = sites.run(**TEST)
    (frozen,) = {entry["data_release"] for entry in sites.log(0) if "data_release" in entry}
    assert first.data_releases["Site0"] == frozen

    sites.approving = False
    sites.data_path(0).write_text(sites.data_path(0).read_text() + "r0,c0\n" * 9)
    assert sites.run(**TEST).n == first.n
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    assert "must approve" in sites.outcome(**TEST)
    sites.approving = True
    assert sites.run(**TEST).n == first.n + 9


def test_reruns_keep_the_frozen_copy_when_the_policy_drops_min_cell():
    sites = sites_sharing(TABLE)
    first = sites.run(**TEST)
    sites.approving = False
    sites.data_path(0).write_text(sites.data_path(0).read_text() + "r0,c0\n")
    policy = sites.policy_path(0)
    policy.write_text(policy.read_text().replace("min-cell = 7\n", ""))
    assert sites.run(**TEST).n == first.n
    statement(sites, Sentence.FROZEN, **TEST)

    policy.write_text(policy.read_text() + "frozen-data = false\n")
    statement(sites, Sentence.LIVE_FILE, **TEST)
    assert sites.run(**TEST).n == first.n + 1


def test_a_refresh_of_the_subgroups_column_ends_the_approval(cli):
    frames = [pd.read_csv(io.StringIO(records(own))).assign(age=70) for own in spread(TABLE)]
    sites = sites_with([frame.to_csv(index=False) for frame in frames])
    study = TEST | {"where": "age > 65"}
    statement(sites, Sentence.REFRESH_ENDS, **study)
    sites.run(**study)

    sites.approving = False
    frames[0].assign(age=60).to_csv(sites.data_path(0), index=False)
    assert operate(cli, sites, "refresh", "--yes")[0] == 0
    assert "must approve" in sites.outcome(**study)


def test_a_group_that_one_site_has_shows_its_counts():
    tables = np.array([[[20, 11], [15, 9]], [[12, 0], [30, 0]], [[25, 0], [14, 0]]])
    sites = sites_with(list(map(records, tables)))
    study = TEST | {"method": "table"}
    statement(sites, Sentence.OWN_GROUP, **study)
    assert np.array_equal(np.array(sites.run(**study).table.counts)[:, 1], tables[0, :, 1])


def test_the_keeper_who_is_said_to_learn_most_gives_the_verdicts():
    sites = sites_sharing(TABLE, count=5)
    study = TEST | {"method": "table"}
    details = " ".join(statement(sites, Sentence.KEEPER_VERDICTS, **study).details)
    sites.run(**study)
    steps = {
        sites.label(site): [entry["what"] for entry in sites.log(site, "released")]
        for site in sites.numbers
    }
    (judge,) = (name for name, own in steps.items() if "keeper's judge" in own)
    assert f"The last keeper, {judge}," in details


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "table"}, {"trend": True}, {"stratify_by_site": True}],
    ids=str,
)
def test_the_facts_in_full_are_those_that_the_result_discloses(settings):
    sites = sites_sharing(TABLE)
    details = statement(sites, Sentence.ANSWER, **TEST, **settings).details
    facts = [detail for detail in details if isinstance(detail, Phrase)]
    disclosure = sites.run(**TEST, **settings).disclosure
    assert facts
    assert [fact for fact in facts if fact not in disclosure] == []

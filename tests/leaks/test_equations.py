"""Answers that give a hidden count or value by an equation: the site tells, or hides both."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.site import audit
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.findings import found
from tests.support.patients import as_files
from tests.support.protocols import Federated, Stock, only_on

RULES = 'min-cell = 5\nmethods = ["exact", "table"]\nsubgroups = true\n'
NO_YES = ["no", "yes"]
STAGES = ["I", "II", "III", "IV"]
BOXES = [f"stage_{stage}" for stage in STAGES]
CONDITIONS = ["diabetes", "copd", "asthma", "gout", "hiv"]
DAYS = ["preop", "postop", "icu", "stay"]
VARIABLES = {"stage": STAGES, "sex": ["f", "m"], "arm": ["a", "b"], "nyha": [1, 2, 3, 4]}
VARIABLES |= dict.fromkeys(["died", "palliative", "metastatic", "clot", *BOXES], NO_YES)
VARIABLES |= {name: [0, 1] for name in CONDITIONS}
VARIABLES |= {name: {"numeric": True} for name in (*DAYS, "illnesses", "sbp", "score", "rehab")}

with_an_operator = only_on(Federated, because="stock Flower has no approvals")
without_an_operator = only_on(Stock, because="an operator is told instead")
slow = pytest.mark.slow


def cohort():
    """240 survivors and then 120 deaths. Two died in stage I, and the first site has one."""
    random = np.random.default_rng(0)
    size = 360
    frame = pd.DataFrame({"stage": np.repeat(STAGES * 2, [80, 60, 50, 50, 2, 38, 39, 41])})
    frame["died"] = np.repeat(NO_YES, [240, 120])
    frame["site"] = frame.index % 3
    died = frame.died == "yes"
    frame["sex"] = random.choice(["f", "m"], size)
    frame["arm"] = random.choice(["a", "b"], size)
    frame["age"] = random.integers(40, 100, size)
    frame["sbp"] = random.normal(130, 15, size).round()
    for box, stage in zip(BOXES, STAGES, strict=True):
        frame[box] = np.where(frame.stage == stage, "yes", "no")
    frame["metastatic"] = frame.stage_IV
    frame["palliative"] = np.where(died, frame.stage_IV, random.choice(NO_YES, size))
    for condition in CONDITIONS:
        frame[condition] = random.integers(2, size=size)
    frame["hiv"] = (frame.index == 240).astype(int)
    frame["illnesses"] = frame[CONDITIONS].sum(axis=1)
    frame["preop"] = random.integers(1, 9, size)
    frame["postop"] = random.integers(2, 25, size)
    frame["icu"] = np.where(died, random.integers(12, size=size), 17 * (frame.index == 0))
    frame["stay"] = frame.preop + frame.postop + frame.icu
    frame["nyha"] = np.repeat([1, 2, 3, 4], 90)
    frame["clot"] = np.where(frame.index.isin([*range(0, 270, 4), 270]), "yes", "no")
    frame["score"] = np.where(frame.index == 240, 13, frame.index // 3 % 8)
    frame.loc[240, "age"] = 80
    frame["rehab"] = np.where(frame.age < 70, random.integers(25, size=size), 0)
    frame.loc[240, "rehab"] = 19
    return frame


COHORT = cohort()
FILES = as_files(COHORT)


def declared(*names, **others):
    return {name: VARIABLES[name] for name in names} | others


def table1(*columns, y="died", where=(), **others):
    study = {"analysis": "table1", "y": y, "columns": list(columns), "where": list(where)}
    return study | {"variables": declared(*columns, y, **others)}


def model(y, *columns, **settings):
    study = {"analysis": "regression", "y": y, "columns": list(columns), "min_cell": 5}
    return study | {"variables": declared(y, *columns)} | settings


def is_shown(row):
    return any(row.mean or ()) or bool(row.bounds and np.array(row.bounds)[..., 0].any())


def approve(sites, study):
    """A study that is approved is compared like one that has run, and takes less time."""
    terms = sites.consortium.analyst().terms(study_from(RawSettings(None, dict(study))))
    sites.consortium.sites["Site0"].approvals.approve(terms, days=1)


@pytest.mark.parametrize(
    ("hidden", "others"),
    [
        ("icu", ["preop", "postop", "stay"]),
        pytest.param("hiv", [*CONDITIONS[:-1], "illnesses"], marks=slow),
        pytest.param("stage_I", BOXES[1:], marks=slow),
        pytest.param("stage", ["palliative"], marks=slow),
    ],
    ids=["parts of a total", "a count of conditions", "tick boxes", "in one group"],
)
def test_a_sum_of_rows_of_one_table_1(deploy, hidden, others):
    sites = deploy(FILES, RULES)
    study = table1(hidden, *others, "sbp")
    if sites.has_approvals:
        said = found(sites, **study)
        assert all(repr(name) in said for name in (hidden, *others))
        assert "'sbp'" not in said
        return
    *related, sbp = map(is_shown, sites.run(**study).rows)
    assert sbp
    assert not related[0]
    # The others would give it, unless the row has more than two categories.
    assert hidden == "stage" or not all(related[1:])


@with_an_operator
def test_a_sum_of_rows_of_several_studies(deploy):
    sites = deploy(FILES, RULES)
    for name in DAYS[:-1]:
        approve(sites, table1(name))
    assert all(repr(name) in found(sites, **table1("stay")) for name in DAYS)


@slow
@without_an_operator
def test_the_last_part_of_a_sum_is_withheld(deploy):
    sites = deploy(FILES, RULES)
    sites.run(**table1("icu", "preop"))
    sites.run(**table1("postop"))
    assert not is_shown(sites.run(**table1("stay")).rows[0])


def in_subgroups(column, y, *conditions):
    return [table1(column, y=y, where=where.split(", ")) for where in conditions]


def found_after(sites, *studies):
    """Return what the first site finds in the last study, once it has approved the others."""
    *earlier, last = studies
    for study in earlier:
        approve(sites, study)
    return found(sites, **last)


SEXES = "sex == f", "sex == m"


@with_an_operator
@pytest.mark.parametrize(
    ("column", "halves"),
    [("stage", SEXES), ("icu", SEXES), ("stage", [f"died == yes, {sex}" for sex in SEXES])],
    ids=["a count", "a mean", "in one group"],
)
def test_women_and_men_give_the_total(deploy, column, halves):
    whole, (women, men) = table1(column), in_subgroups(column, "arm", *halves)
    for studies in ((whole, women, men), (women, men, whole)):
        assert f"that another hides: {column!r}" in found_after(deploy(FILES, RULES), *studies)


@with_an_operator
@pytest.mark.parametrize("same_cover", [True, False])
def test_women_and_men_in_the_same_groups(deploy, same_cover):
    frame = COHORT.assign(sex=np.where(COHORT.index // 3 % 2, "m", "f"))
    if not same_cover:
        # The one death in stage I is a woman's, and so stage III must cover it in her table.
        frame.loc[frame.stage == "IV", "sex"] = "m"
    studies = table1("stage"), *in_subgroups("stage", "died", *SEXES)
    # The site cannot know whether the others have many men who died in stage I.
    said = found_after(deploy(as_files(frame), RULES), *studies)
    assert "Where 'stage' is 'I' and 'died' is 'yes', only 1 of" in said
    assert "that another hides" not in said


@with_an_operator
@pytest.mark.parametrize("bands", [2, 3])
@pytest.mark.parametrize("in_the_first", [1, 6])
def test_a_count_that_is_small_in_one_subgroup_alone(deploy, bands, in_the_first):
    frame = COHORT.assign(age=COHORT.index // 6 % bands, copd=COHORT.index // 3 % 2)
    cell = frame.query("site == 0 and age == 0 and copd == 1 and died == 'yes'").index
    frame.loc[cell[in_the_first:], "copd"] = 0
    parts = in_subgroups("copd", "died", *(f"age == {band}" for band in range(bands)))
    said = found_after(deploy(as_files(frame), RULES), table1("copd"), *parts)
    assert ("'copd'" in said) == (in_the_first == 1)


@with_an_operator
def test_women_and_men_with_merged_categories_give_the_cover(deploy):
    # Both sexes have a death in stage I at this site, so that only the merging opens the cover.
    frame = COHORT.assign(sex=np.where(COHORT.index // 3 % 2, "m", "f"))
    frame.loc[243, "stage"] = "I"
    merged = {"levels": ["I", "III", "IV"], "aliases": {"II": "I"}}
    halves = [table1("stage", where=[sex], stage=merged) for sex in SEXES]
    said = found_after(deploy(as_files(frame), RULES), table1("stage"), *halves)
    assert "that another hides: 'stage'" in said


@with_an_operator
@pytest.mark.parametrize("here", [(10, 4, 1), (10, 1, 4), (0, 1), (4, 1)], ids=str)
def test_a_count_that_is_small_here_may_be_open_in_the_pooled_table(deploy, here):
    """The other sites have many in each band of age but the last, which the rest then give."""
    bands = range(len(here))
    rows = [
        (site, band, died, stage)
        for site, band, died, stage in product(range(3), bands, NO_YES, STAGES)
        for _ in range(
            12 if (died, stage) != ("yes", "I") else 7 * (band != bands[-1]) if site else here[band]
        )
    ]
    frame = pd.DataFrame(rows, columns=["site", "age", "died", "stage"])
    # One half gives the other, which need not be asked for.
    asked = bands if len(bands) > 2 else bands[:1]
    parts = in_subgroups("stage", "died", *(f"age == {band}" for band in asked))
    assert "'stage'" in found_after(deploy(as_files(frame), RULES), table1("stage"), *parts)


@with_an_operator
@pytest.mark.parametrize("lacking", [[240], [240, 243]], ids=["in one half", "in both"])
def test_halves_give_a_small_number_of_missing_values(deploy, lacking):
    frame = COHORT.assign(sex=np.where(COHORT.index // 3 % 2, "m", "f"))
    frame["arm"] = np.where(COHORT.index // 6 % 2, "a", "b")
    frame.loc[lacking, "arm"] = None
    studies = table1("arm"), *in_subgroups("arm", "died", *SEXES)
    said = found_after(deploy(as_files(frame), RULES), *studies)
    assert "Where 'arm' is missing and 'died' is 'yes', only 1 of" in said


@slow
@without_an_operator
@pytest.mark.parametrize("y", ["arm", "died"])
def test_the_men_are_withheld_only_if_they_complete_a_total_in_other_groups(deploy, y):
    sites = deploy(FILES, RULES + '[variables]\nsex = ["f", "m"]')
    sites.run(**table1("stage"))
    shown = []
    for study in in_subgroups("stage", y, *SEXES):
        study["variables"] |= declared("sex")
        shown.append(is_shown(sites.run(**study).rows[0]))
    assert shown == [True, y == "died"]


@with_an_operator
@pytest.mark.parametrize(
    ("between", "is_named"),
    [([0] * 9 + [19], True), ([3, 4, 5, 6, 900], True), ([0, 3, 4, 9, 19], False)],
    ids=["all but one alike", "one far out", "ordinary"],
)
def test_nested_means_with_a_handful_of_records_between(deploy, between, is_named):
    frame = COHORT.assign(age=60, rehab=COHORT.postop)
    older = frame.query("site == 0 and died == 'yes'").index[: len(between)]
    frame.loc[older, ["age", "rehab"]] = [[90, days] for days in between]
    studies = table1("rehab"), table1("rehab", where=["age < 85"])
    assert ("'rehab'" in found_after(deploy(as_files(frame), RULES), *studies)) == is_named


@slow
@pytest.mark.parametrize("is_usual", [True, False], ids=["a rare event", "unlike the rest"])
def test_a_handful_of_zeros_between_is_vetoed_only_if_unusual(deploy, is_usual):
    frame = COHORT.assign(age=60, rehab=COHORT.postop * (COHORT.diabetes if is_usual else 1))
    older = frame.query("died == 'yes'").index[:30]
    frame.loc[older, ["age", "rehab"]] = [[90, 19], *[[90, 0]] * 29]
    sites = deploy(as_files(frame), RULES + "[variables]\nage = { edges = [70] }")
    sites.run(**table1("rehab"))
    younger = table1("rehab", where=["age < 70"], age={"edges": [70]})
    if sites.has_approvals:
        assert "'rehab'" in found(sites, **younger)
    else:
        assert is_shown(sites.run(**younger).rows[0]) == is_usual


@with_an_operator
@pytest.mark.parametrize(
    "columns", [["stage", "metastatic"], ["stage", "palliative"], DAYS], ids=" ".join
)
def test_a_site_without_the_small_count_names_what_a_small_site_could_not(deploy, columns):
    frame = COHORT.assign(icu=COHORT.postop % 12 * (COHORT.died == "yes"))
    frame["stay"] = frame.preop + frame.postop + frame.icu
    said = found(deploy(as_files(frame), RULES), site=2, **table1(*columns))
    assert all(repr(name) in said for name in columns)
    assert "another's" in said


@with_an_operator
def test_a_category_that_cannot_occur_raises_nothing_by_itself(deploy):
    unused = {"stage": ["0", *STAGES]}
    studies = table1("stage", y="arm", **unused), table1("stage", "sbp", y="sex", **unused)
    frame = COHORT.assign(stage=np.array(STAGES)[COHORT.index // 3 % 4])
    assert found_after(deploy(as_files(frame), RULES), *studies) == ""


@with_an_operator
def test_the_screen_says_when_it_searched_a_group_in_pieces(deploy):
    numbers = np.random.default_rng(0).integers(100, size=(len(COHORT), 25))
    extra = pd.DataFrame(numbers).add_prefix("x")
    study = table1("sbp", **{name: {"numeric": True} for name in extra}) | {"columns": list(extra)}
    del study["variables"]["sbp"]
    # Its 50 sums are fewer than the site's 120 records, and more than its 40 deaths.
    assert "to search them all" in found(deploy(as_files(COHORT.join(extra)), RULES), **study)


@with_an_operator
def test_a_study_that_opens_no_new_sum_is_not_told_of_pieces(deploy, monkeypatch):
    sites = deploy(FILES, RULES)
    monkeypatch.setattr(audit, "_MOST_VECTORS", 6)
    earlier = table1("sex", "sbp", "preop", "postop", "score")
    assert "to search them all" not in found_after(sites, earlier, model("died", "sex"))
    assert "to search them all" in found(sites, **model("died", "arm"))


@with_an_operator
def test_the_screen_says_when_it_searched_in_pieces(deploy, monkeypatch):
    sites = deploy(FILES, RULES)
    study = table1("preop", "sbp", "score", "rehab", "illnesses", "postop", "icu", "stay")
    assert "add up" in found(sites, **study)
    assert "to search them all" not in found(sites, **study)
    monkeypatch.setattr(audit, "_MOST_VECTORS", 12)
    assert "add up" not in found(sites, **study)
    assert "to search them all" in found(sites, **study)


MERGED = {
    "levels": ["none", "some"],
    "aliases": {"1": "none", "2": "some", "3": "some", "4": "some"},
}
STRATIFIED = {"x": "arm", "y": "sex", "strata": ["stage"], "method": "table", "min_cell": 5}
BY_STAGE = table1("stage")
SECOND_STUDIES = {
    "merged groups": (table1("clot", y="nyha"), table1("clot", y="nyha", nyha=MERGED)),
    "the cover as a subgroup": (BY_STAGE, table1("sex", where=["stage == IV"])),
    "the small count's row as a subgroup": (BY_STAGE, table1("sex", y="arm", where=["stage == I"])),
    "all but the cover": (BY_STAGE, table1("stage", where=["stage != IV"])),
    "a related column's subgroup": (BY_STAGE, table1("sex", where=["metastatic == yes"])),
    "the cover marked as missing": (
        BY_STAGE,
        table1("stage", stage={"levels": STAGES[:-1], "missing": ["IV"]}),
    ),
    "a model's errors": (BY_STAGE, model("sbp", "stage", family="linear")),
    "a model's events": (BY_STAGE, model("stage", "sex", outcome="IV")),
    "a model of a related column": (BY_STAGE, model("metastatic", "sex")),
    "strata": (BY_STAGE, STRATIFIED | {"variables": declared("arm", "sex", "stage")}),
    "a score's categories and its mean": (
        table1("score", score={"edges": list(range(1, 9))}),
        table1("score"),
    ),
    "means in nested subgroups": (table1("rehab"), table1("rehab", where=["age < 70"])),
}


@with_an_operator
@pytest.mark.parametrize("case", SECOND_STUDIES)
def test_two_studies_in_either_order(deploy, case):
    studies = SECOND_STUDIES[case]
    (hidden,) = studies[0]["columns"]
    for first, second in (studies, studies[::-1]):
        sites = deploy(FILES, RULES)
        approve(sites, first)
        said = found(sites, **second)
        assert "that another hides" in said
        assert repr(hidden) in said


@slow
@without_an_operator
@pytest.mark.parametrize("is_model_first", [True, False])
def test_a_table_gives_way_to_an_earlier_model_but_not_the_reverse(deploy, is_model_first):
    """The second is a limit that docs/reference/comparisons.md states."""
    sites = deploy(FILES, RULES)
    table, of_the_cover = SECOND_STUDIES["a model's events"]
    if is_model_first:
        sites.run(**of_the_cover)
    assert is_shown(sites.run(**table).rows[0]) != is_model_first
    assert sites.run(**of_the_cover).events == (COHORT.stage == "IV").sum()


@without_an_operator
def test_a_mean_is_withheld_if_the_rest_of_an_earlier_subgroup_would_be(deploy):
    # Only a pinned column may make a second subgroup.
    sites = deploy(FILES, RULES + "[variables]\nage = { edges = [70] }")
    assert all(sites.run(**table1("rehab", "sbp")).rows[0].mean)
    younger = table1("rehab", "sbp", where=["age < 70"])
    younger["variables"]["age"] = {"edges": [70]}
    rehab, sbp = sites.run(**younger).rows
    assert not is_shown(rehab)
    assert sbp.mean == pytest.approx(COHORT[COHORT.age < 70].groupby("died").sbp.mean().tolist())


@with_an_operator
@pytest.mark.parametrize(
    "second",
    [
        table1("stage", "sex"),
        table1("sex", where=["arm == a"]),
        model("died", "stage", "sex"),
        model("sbp", "sex", family="linear"),
    ],
    ids=["a repeat", "a subgroup", "a model that checks the table", "a model of other columns"],
)
def test_studies_that_undo_nothing(deploy, second):
    sites = deploy(FILES, RULES)
    approve(sites, table1("stage", "sbp"))
    assert found(sites, **second) == ""


@with_an_operator
def test_a_subgroup_that_has_all_of_one_site(deploy):
    children = COHORT.assign(age=np.where(COHORT.site == 0, 9, COHORT.age))
    sites = deploy(as_files(children), RULES)
    study = table1("sex", where=["age < 18"])
    assert "every record is in the subgroup" in found(sites, **study)


@with_an_operator
def test_a_column_that_only_one_site_records(deploy):
    frame = COHORT.assign(sex=COHORT.sex.where(COHORT.site == 1))
    sites = deploy(as_files(frame), RULES)
    study = table1("sex", "sbp")
    assert "This site has no value of 'sex'." in found(sites, **study)
    assert found(sites, site=1, **study) == ""
    assert "column that only one site has" in sites.approval_screen(1, **study)
    assert np.array_equal(sites.run(**study).rows[0].counts, pd.crosstab(frame.sex, frame.died))

"""Curves, medians and Cox's model, beside a site's other answers."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import run_study
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.federation.approval_screen import FOUND
from fedchi2_flwr.study.raw_settings import RawSettings
from tests.support.findings import found, shown
from tests.support.patients import as_files, by_site
from tests.support.protocols import RESULT, Federated, Stock, only_on
from tests.support.releases import operate

DEFAULT = 'min-cell = 5\nmethods = ["exact", "table"]\n'
UNASKED = DEFAULT + "subgroups = true\n"
LEVELS = {"died": ["no", "yes"], "arm": ["a", "b"], "sex": ["f", "m"]}
# With all its columns pinned, a study needs no approval in a federation either.
PINNED = (
    UNASKED + "variables = { died = ['no', 'yes'], arm = ['a', 'b'], sex = ['f', 'm'], "
    "days = { numeric = true }, crp = { numeric = true } }\n"
)
LATE = {"late": {"formula": "days", "edges": [92]}}

with_an_operator = only_on(Federated, because="stock Flower has no approvals")
without_an_operator = only_on(Stock, because="in a federation, unpinned columns need an approval")
slow = pytest.mark.slow


def patients():
    """Each site has 24 deaths in each arm on each of four days. Site 0 has one more, on day 91."""
    cells = pd.MultiIndex.from_product(
        [range(3), ["a", "b"], ["f", "m"], [30, 80, 150, 400], ["no", "yes"], range(12)],
        names=["site", "arm", "sex", "days", "died", "copy"],
    )
    frame = cells.to_frame(index=False).drop(columns="copy")
    frame.loc[len(frame)] = [0, "a", "f", 91, "yes"]
    return frame.assign(crp=np.random.default_rng(0).integers(1, 60, len(frame)).astype(float))


FRAME = patients()
FILES = as_files(FRAME)
# Two patients of arm a lack a value, and 30 of arm b.
LACKING = FRAME.assign(crp=FRAME.crp.mask(FRAME.index.isin([0, 100, *range(200, 400, 7)])))


def curves(*times, x="arm", **settings):
    study = {"analysis": "survival", "time": "days", "y": "died", "x": x, "times": list(times)}
    return study | {"min_cell": 5, "variables": LEVELS} | settings


def table1(y="arm", **settings):
    return {"analysis": "table1", "y": y, "variables": LEVELS} | settings


def together(*studies):
    shared = ("variables", "min_cell")
    entries = [{key: study[key] for key in study if key not in shared} for study in studies]
    variables = {name: own for study in studies for name, own in study["variables"].items()}
    return {"analyses": entries, "min_cell": 5, "variables": variables}


def approve(sites, study):
    """Approve a study at the first site. It is then compared with, although it has not run."""
    terms = sites.consortium.analyst().terms(study_from(RawSettings(None, study)))
    sites.consortium.sites["Site0"].approvals.approve(terms, days=1)


BANDS = table1(columns=["late"], variables=LEVELS | LATE)


@slow
def test_without_an_operator_curves_keep_their_first_times(deploy):
    sites = deploy(FILES, PINNED, approving=False)
    first = sites.run(**curves(90, 180))
    for other in (curves(91, 180), curves(90), curves()):
        assert sites.unless_approved("keeps to the first times") in sites.outcome(**other)
    assert not sites.uploaders()
    assert sites.run(**curves(90, 180, confidence=0.9, resolution=0.001)).n == first.n


def test_nor_can_one_study_have_two_sets_of_times(deploy):
    sites = deploy(FILES, PINNED, approving=False)
    outcome = sites.outcome(**together(curves(90), curves(91)))
    assert sites.unless_approved("keeps to the first times") in outcome


@without_an_operator
def test_a_copy_of_the_time_is_no_fresh_start(deploy):
    sites = deploy(FILES, UNASKED)
    shifted = curves(90, time="t", variables=LEVELS | {"t": {"formula": "days - 1"}})
    assert "keeps to the first times" in sites.outcome(**together(curves(90), shifted))


@without_an_operator
@pytest.mark.parametrize(
    ("first", "second"),
    [
        (None, together(BANDS, curves(90))),
        (BANDS, curves(90)),
        pytest.param(curves(90), BANDS, marks=slow),
    ],
)
def test_the_time_is_in_curves_or_in_categories(deploy, first, second):
    sites = deploy(FILES, UNASKED)
    if first:
        sites.run(**first)
    assert "in survival curves or in categories, but not in both" in sites.outcome(**second)


@without_an_operator
def test_other_groups_need_pins(deploy):
    sites = deploy(FILES, UNASKED)
    outcome = sites.outcome(**together(curves(90), curves(90, x=None)))
    assert "keeps to the first groups and event of curves of 'days'" in outcome
    medians = together(table1(medians=["crp"]), table1("", medians=["crp"]))
    outcome = sites.outcome(**medians, where="crp is present")
    assert "keeps to the first groups of medians of 'crp'" in outcome


@slow
@without_an_operator
def test_and_pins_are_advice_that_works(deploy):
    sites = deploy(FILES, UNASKED + "variables = { arm = ['a', 'b'], sex = ['f', 'm'] }")
    assert sites.outcome(**together(curves(90), curves(90, x="sex"))) == RESULT


@pytest.mark.parametrize(
    ("rules", "study", "refusal"),
    [
        (DEFAULT, curves(90), "survival curves can show"),
        (DEFAULT, table1(medians=["crp"]), "medians need an approval"),
        (UNASKED + "columns = ['died', 'arm']", curves(90), "does not allow column 'days'"),
        (UNASKED + "variables = { days = { edges = [90] } }", curves(91), "own definition"),
        (UNASKED + "variables = { crp = { edges = [9] } }", table1(medians=["crp"]), "own defin"),
        (UNASKED.replace('"exact", ', ""), curves(90), "does not allow method 'exact'"),
        (UNASKED.replace(', "table"', ""), table1(medians=["crp"]), "not allow method 'table'"),
        (UNASKED, curves(90, min_cell=3), "set min_cell to 5"),
        (UNASKED, curves(90, columns=["arm"]), "a model within sites needs"),
    ],
)
@without_an_operator
def test_the_policy_binds_them(deploy, rules, study, refusal):
    assert refusal in deploy(FILES, rules).outcome(**study)


@slow
def test_a_mean_in_other_groups_would_give_the_missing_values_that_medians_hide(deploy):
    sites = deploy(as_files(LACKING), PINNED, approving=False)
    (row,) = sites.run(**table1(medians=["crp"])).rows
    assert row.missing_bounds[0] == (1, 4)
    (row,) = sites.run(**table1("sex", numeric=["crp"])).rows
    assert row.n == (None, None)


@with_an_operator
@pytest.mark.parametrize(
    ("study", "words"),
    [
        (curves(91, 180), "among the events after time 90 and up to 91, only 1 of this site's"),
        (curves(), "depending on which round times are chosen"),
        (BANDS, "among the events after time 90 and up to 180, only 1 of this site's"),
        (table1(columns=["sex"], where="days > 95"), "only 1 of this site's"),
    ],
)
def test_the_operator_is_told_of_one_event_between_two_times(deploy, study, words):
    sites = deploy(FILES, DEFAULT)
    approve(sites, curves(90, 180))
    finding = found(sites, **study)
    assert words in finding
    assert "the survival curves of 'days' by 'arm', approved as" in finding


@with_an_operator
def test_and_of_a_skipped_step_that_other_groups_give(deploy):
    sites = deploy(FILES, DEFAULT)
    finding = found(sites, **together(curves(85, 100), curves(85, 100, x=None)))
    assert "mong the events after time 85 and up to 100, only 1" in finding
    assert "because one's groups add up to a step that the other can skip" in finding
    assert "divide the follow-up" not in finding


@with_an_operator
def test_of_several_small_steps_the_one_between_the_two_times_is_named(deploy):
    early = pd.DataFrame([[0, "a", "f", 5, "yes", 1.0]], columns=FRAME.columns)
    sites = deploy(as_files(pd.concat([early, FRAME])), DEFAULT)
    approve(sites, curves(10, 90))
    assert "after time 90 and up to 91, only 1" in found(sites, **curves(10, 91))


@with_an_operator
@pytest.mark.parametrize("subgroup", [{}, {"where": "days != 5"}], ids=["all", "all but one"])
def test_the_narrowest_step_comes_first_and_the_details_have_all(deploy, subgroup):
    days = [5, 182, 183, 600, 720, 800]
    deaths = pd.DataFrame([[0, "a", "f", day, "yes", 1.0] for day in days], columns=FRAME.columns)
    sites = deploy(as_files(pd.concat([deaths, FRAME])), DEFAULT)
    approve(sites, curves(180, 540, 730))
    findings = sites.screen_sections(0, **curves(183, 548, 700, **subgroup))[FOUND]
    _, (first, *_) = shown(findings)
    assert "'arm' is 'a', among the events after time 180 and up to 183, only 2" in first
    in_full = " ".join(shown(findings, details=True)[1])
    for step in ("548 and up to 700", "700 and up to 730", "730"):
        assert f"and 1 where 'arm' is 'a', among the events after time {step}" in in_full


@with_an_operator
def test_complete_records_are_no_subgroup_of_the_sites_own(deploy):
    sites = deploy(FILES, DEFAULT)
    complete = ["days is present", "died is present"]
    assert found(sites, **curves(100, where=complete)) == ""
    finding = found(sites, **curves(100, where=[*complete, "crp < 99"]))
    assert "every record is in the subgroup" in finding


@with_an_operator
def test_but_a_value_that_other_sites_may_lack_is(deploy):
    sites = deploy(FILES, DEFAULT)
    sign = "every record is in the subgroup"
    assert sign in found(sites, **curves(100, where="crp is present"))
    ours = LEVELS | {"days": {"range": [0, 400], "outside": "missing"}}
    assert sign in found(sites, **curves(100, where="days is present", variables=ours))


@with_an_operator
def test_no_curves_run_unasked_before_approved_ones_that_the_operator_took_to_be_alone(deploy):
    sites = deploy(FILES, PINNED, approving=False)
    approve(sites, curves(90))
    assert sites.outcome(**curves(91)).startswith("Site0 refused: study")


@slow
def test_a_refresh_with_many_new_events_and_one_of_them_in_a_step(deploy, cli):
    sites = deploy(FILES, UNASKED)
    sites.run(**curves(90, 180))
    own = FRAME[FRAME.site == 0]
    grown = pd.concat([own, own[(own.days == 30) | (own.days == 91)]])
    sites.data_path(0).write_text(as_files(grown)[0])
    status, said = operate(cli, sites, "refresh", "--yes")
    assert status == 0
    assert "would differ in only 1 record among the events after time 90 and up to 180" in said
    if sites.has_approvals:
        assert "because the data changed" in found(sites, **curves(90, 180))


@slow
@without_an_operator
def test_a_table_that_hides_a_count_gives_way_to_earlier_curves_of_its_column(deploy):
    # Two women died. The deaths by arm, less those of the men, would show that.
    spared = (FRAME.sex == "f") & ~FRAME.index.isin([12, 13])
    sites = deploy(as_files(FRAME.assign(died=FRAME.died.mask(spared, "no"))), UNASKED)
    sites.run(**curves(100))
    (row,) = sites.run(**table1("sex", columns=["died"])).rows
    assert not np.array(row.bounds)[..., 0].any()


@slow
def test_a_model_gives_bounds_if_it_lacks_a_few_of_one_curves_records():
    # In all, and with or without the event, it lacks many.
    study = curves(100, columns=["arm", "crp"], numeric=["crp"])
    result = run_study(by_site(LACKING), **study)
    least, most = result.model.n_bounds
    assert least <= LACKING.crp.count() <= most
    assert least < most


@with_an_operator
def test_a_model_checks_the_deaths_by_arm_itself_but_not_those_by_sex(deploy):
    is_spared = (FRAME.site == 0) & ((FRAME.arm == "a") | (FRAME.sex == "f")) & (FRAME.days != 91)
    sites = deploy(as_files(FRAME.assign(died=FRAME.died.mask(is_spared, "no"))), DEFAULT)
    survival = curves(100, columns=["arm"])
    assert found(sites, **together(table1(columns=["died"]), survival)) == ""
    finding = found(sites, **together(table1("sex", columns=["died"]), survival))
    assert "'died' is in both a table and a model" in finding


@with_an_operator
def test_but_not_where_many_events_lie_between_or_none(deploy):
    sites = deploy(FILES, DEFAULT)
    approve(sites, curves(100, 180))
    for study in (curves(50, 200), curves(101, 180), curves(100, 180, x="sex")):
        assert found(sites, **study) == ""


@with_an_operator
@pytest.mark.parametrize(
    "study",
    [table1(medians=["crp"]), curves(100), curves(100, columns=["arm", "crp"], numeric=["crp"])],
)
def test_each_is_compared_by_the_records_that_it_counts(deploy, study):
    sites = deploy(FILES, DEFAULT)
    approve(sites, study)
    finding = found(sites, **study | {"where": "days != 91"})
    assert "Only 1 of this site's records lies between the two, because of the subgroup" in finding


@with_an_operator
def test_medians_are_not_taken_for_sums(deploy):
    frame = FRAME.assign(total=FRAME.crp + FRAME.days, near=FRAME.crp.mask(FRAME.index == 0, 99))
    sites = deploy(as_files(frame), DEFAULT)
    columns = ["crp", "days", "total", "near"]
    assert "closely related" in found(sites, **table1(numeric=columns))
    assert found(sites, **table1(medians=columns)) == ""


@with_an_operator
def test_the_operator_is_told_that_other_groups_give_the_missing_values_of_medians(deploy):
    sites = deploy(as_files(LACKING), DEFAULT)
    approve(sites, table1(medians=["crp"]))
    assert "'crp' is in a second table" in found(sites, **table1("", medians=["crp"]))


@slow
@with_an_operator
def test_a_paper_runs_again_on_one_approval_and_the_site_finds_nothing(deploy):
    paper = together(
        table1(columns=["sex", "died"], medians=["days"]),
        curves(100, 180, columns=["arm"]),
    )
    sites = deploy(FILES, DEFAULT + "require-approval = true")
    assert found(sites, **paper) == ""
    first = sites.run(**paper)
    sites.approving = False
    assert sites.run(**paper).to_csv() == first.to_csv()
    assert first.results[1].model.coefficients
    assert found(sites, **paper) == ""

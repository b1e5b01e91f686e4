"""A model that cannot be fitted says why, and its advice works when it is followed."""

import shlex
from dataclasses import replace

import numpy as np
import pytest

from fedchi2_flwr import InputError, limits, regress, result_from_json, run_study
from fedchi2_flwr.inference import obstructions
from fedchi2_flwr.releases.summands.model import first_look, newton
from fedchi2_flwr.releases.summands.model.estimates import Obstruction
from fedchi2_flwr.site.counting import RecordSource
from tests.support.cohort import assert_agrees, by_site, cohort, pooled_fit

POOLED = cohort(records=300)
ROW = POOLED.index.to_numpy()
FLIPPED = {"control": "drug", "drug": "control"}
FRAME = POOLED.assign(
    rare_death=np.where(ROW < 3, "yes", "no"),
    rare_ward=POOLED.ward.mask(ROW < 3, "d"),
    fatal_ward=POOLED.ward.mask((ROW < 60) & (POOLED.dead == 1), "d"),
    nearly_arm=POOLED.arm.mask(ROW < 2, POOLED.arm.map(FLIPPED)),
    same_arm=POOLED.arm,
    wild_pressure=POOLED.pressure.mask(ROW == 0, 9000),
    sparse=POOLED.age.where(ROW < 2),
    region=np.where(POOLED.site == 0, "north", "south"),
    months=POOLED.age * 12,
)
SITES = by_site(FRAME)
D_AS_C = {"aliases": {"d": "c"}}
LINEAR = {"family": "linear", "y": "pressure"}

# For each obstruction: the settings that meet it, its words, and the changes that it advises.
CASES = {
    "small outcome": (
        {"y": "rare_death", "min_cell": 5},
        "fewer than 5 have the event 'rare_death' = 'yes'.* a commoner outcome",
        {"y": "died"},
    ),
    "small counts": (
        {"columns": ["arm", "rare_ward"], "min_cell": 5},
        "the table of 'rare_ward' against 'died' has a count from 1 to 4. Merge rare levels",
        {"variables": {"rare_ward": D_AS_C}},
    ),
    "few records": (
        {"columns": ["arm", "nearly_arm"], "min_cell": 5},
        "would rest on about 5 records or fewer.* Leave out one of two such columns",
        {"columns": ["arm"]},
    ),
    "few residuals": (
        LINEAR | {"y": "wild_pressure", "min_cell": 5},
        "Give 'wild_pressure' a `range` with `outside",
        {"variables": {"wild_pressure": {"range": [50, 250], "outside": "missing"}}},
    ),
    "too few records": (
        LINEAR | {"columns": ["sparse"], "numeric": ["sparse"]},
        "no more complete records than it has coefficients.* often missing",
        {"columns": ["arm"], "numeric": []},
    ),
    "constant outcome": (
        {"variables": {"died": ["no", "yes", "later"]}},
        "the event 'died' = 'later' does not vary.* Name another event with `outcome=...`",
        {"outcome": "yes"},
    ),
    "constant column": (
        {"columns": ["arm", "region"], "stratify_by_site": True},
        "no variation in 'region' among the complete records of any one site.* `stratify_by_site`",
        {"stratify_by_site": False},
    ),
    "empty reference": (
        {"variables": {"arm": ["none", "control", "drug"]}, "reference": "arm=none"},
        "the reference level of 'arm'. Choose another with `reference=...`",
        {"reference": "arm=drug"},
    ),
    "collinear": (
        {"columns": ["arm", "ward", "same_arm"]},
        r"\(collinearity\).* Leave out one of 'arm', 'same_arm'",
        {"columns": ["arm", "ward"]},
    ),
    "separation": (
        {"columns": ["arm", "fatal_ward"]},
        r"some values of 'fatal_ward' always or never go with the event 'died' = 'yes'.* Merge",
        {"variables": {"fatal_ward": D_AS_C}},
    ),
    "exact fit": (
        LINEAR | {"y": "months", "numeric": ["age"]},
        "its columns give 'months' exactly.* Leave out a column",
        {"numeric": []},
    ),
}
MODEL = {"y": "died", "columns": ["arm"]}


def test_every_obstruction_has_its_words():
    assert obstructions._REASONS.keys() == set(Obstruction)


@pytest.mark.parametrize("case", CASES)
def test_the_reason_is_given_and_its_advice_works(case):
    settings, message, advice = CASES[case]
    with pytest.raises(InputError, match=f"the model was not fitted: .*{message}"):
        regress(SITES, **MODEL | settings)
    assert regress(SITES, **MODEL | settings | advice).coefficients


def test_too_many_records_are_mended_by_a_subgroup(monkeypatch):
    monkeypatch.setattr(first_look, "_MOST_RECORDS", 100)
    with pytest.raises(InputError, match=f"over {limits.MAX_RECORDS_IN_A_MODEL:,} records.*where"):
        regress(SITES, **MODEL)
    assert regress(SITES, **MODEL, where="age > 68").coefficients


def test_steps_that_do_not_converge_give_no_estimate(monkeypatch):
    monkeypatch.setattr(newton, "MOST_STEPS", 1)
    with pytest.raises(InputError, match="its steps did not converge"):
        regress(SITES, **MODEL)


def change_after_the_first_sum(monkeypatch, change):
    complete = RecordSource.complete
    calls = []

    def changing(source, question, places):
        calls.append(places)
        records = complete(source, question, places)
        # Each of the three sites is read once to check it, and once for the first sum.
        return change(records) if len(calls) > 6 else records

    monkeypatch.setattr(RecordSource, "complete", changing)


def doubled(records):
    return replace(records, weights=records.weights * 2)


def with_one_column_reversed(records):
    place, values = min(records.values.items())
    return replace(records, values={**records.values, place: values[::-1]})


@pytest.mark.parametrize("change", [doubled, with_one_column_reversed])
def test_records_that_change_between_steps_give_no_estimate(monkeypatch, change):
    change_after_the_first_sum(monkeypatch, change)
    with pytest.raises(InputError, match=r"records changed.* Run the study again"):
        regress(SITES, **MODEL)


def test_but_their_order_may_change(monkeypatch):
    def backwards(records):
        values = {place: own[::-1] for place, own in records.values.items()}
        return replace(records, values=values, weights=records.weights[::-1])

    change_after_the_first_sum(monkeypatch, backwards)
    assert regress(SITES, **MODEL).n == len(POOLED)


def test_the_error_keeps_the_warning_that_points_to_the_cause():
    sites = by_site(POOLED.assign(arm=POOLED.arm.mask(ROW < 1, "?")))
    with pytest.raises(InputError, match=r"\(separation\).* mark for a missing value"):
        regress(sites, **MODEL)
    assert regress(sites, **MODEL, missing=["?"]).excluded == 1


def test_the_command_fails_and_prints_no_estimate(cli):
    FRAME.to_csv("all.csv", index=False)
    done = cli(*shlex.split("regress all.csv --site-column site -y died --columns fatal_ward"))
    assert (done.returncode, done.stdout) == (2, "")
    assert "(separation)" in done.stderr


def test_in_a_study_nothing_else_is_lost():
    analyses = [
        {"analysis": "regression", "columns": ["fatal_ward"]},
        {"analysis": "regression", "columns": ["arm"]},
        {"analysis": "table1", "columns": ["ward"]},
    ]
    study = run_study(SITES, y="died", analyses=analyses, min_cell=0)
    unfitted, fitted, table = study.results
    assert (unfitted.coefficients, unfitted.obstruction) == ((), "separation")
    assert_agrees(fitted, pooled_fit(FRAME, "dead ~ arm"))
    assert table.n == 300
    assert any("The model died ~ fatal_ward was not fitted" in text for text in study.warnings)
    for text in (str(study), study.to_html(), study.to_csv(), unfitted.to_markdown()):
        assert "(separation)" in text
    assert result_from_json(study.to_json()) == study

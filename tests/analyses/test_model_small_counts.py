"""What `min_cell` keeps a model from showing, and what it lets through."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError, regress, run_study
from tests.support.models import dealt, fitted_in_clear, patients
from tests.support.protocols import totals_seen

LEVELS = {"died": [0, 1], "sex": [0, 1]}
MODEL = {"y": "died", "variables": LEVELS, "min_cell": 5}
ONE = (np.arange(400) == 7) * 1
FOUR = (np.arange(400) < 4) * 1
# Each would show record 7, or the first four. `a` and `b` are numbers, and `twin` has levels.
AIMED = {
    "two columns that differ in one person": (["sex", "twin"], lambda f: {"twin": f.sex ^ ONE}),
    "two columns that differ in four": (["sex", "twin"], lambda f: {"twin": f.sex ^ FOUR}),
    "a level of one person": (["twin"], lambda f: {"twin": ONE}),
    "that level as a number": (["a"], lambda f: {"a": 3 + ONE}),
    "two numbers that differ in one person": (["age", "a"], lambda f: {"a": f.age + ONE}),
    "one vast number": (["a"], lambda f: {"a": f.lab + 500 * ONE}),
    "one person spread over two columns": (
        ["a", "b"],
        lambda f: {"a": ONE + f.lab / 20, "b": ONE - f.lab / 20},
    ),
}


@pytest.mark.parametrize("family", ["logistic", "linear"])
@pytest.mark.parametrize(("columns", "made"), AIMED.values(), ids=AIMED)
def test_under_min_cell_a_model_that_is_aimed_at_a_few_opens_no_step(
    monkeypatch, columns, made, family
):
    frame = patients()
    rounds = totals_seen(monkeypatch)
    with pytest.raises(InputError, match="not fitted: under min_cell"):
        regress(
            dealt(frame.assign(**made(frame))),
            y="died" if family == "logistic" else "stay",
            family=family,
            columns=columns,
            numeric=[name for name in columns if name in ("a", "b", "age")],
            variables=LEVELS | {"twin": [0, 1]},
            min_cell=5,
        )
    assert len(rounds) <= 2


def test_a_record_without_weight_cannot_carry_a_coefficient():
    frame = patients()
    frame = frame.assign(a=frame.lab + 2000 * ONE, years=np.where(ONE, 1e-15, 1))
    model = MODEL | {"columns": ["a"], "numeric": ["a"], "family": "poisson", "exposure": "years"}
    with pytest.raises(InputError, match="a coefficient of 'a' would rest on"):
        regress(dealt(frame), **model)


def from_cells(*sites):
    """Each site is a list of (x, y, records)."""
    rows = ([cell[:2] for cell in site for _ in range(cell[2])] for site in sites)
    return [pd.DataFrame(own, columns=["x", "y"]) for own in rows]


def with_one_cell_of(count, low, high):
    return from_cells(
        [(low, 0, 40), (low, 1, 20), (high, 0, 10), (high, 1, count)],
        [(low, 0, 40), (low, 1, 20), (high, 0, 10)],
        [(low, 0, 30), (low, 1, 15)],
    )


@pytest.mark.parametrize(
    "values", [(0, 1), (1, 2), (-1, 1), (0.6, 1.0), (-0.07, 0.99), (-0.0, 1e-9)], ids=str
)
@pytest.mark.parametrize("family", ["logistic", "linear"])
def test_a_number_with_two_values_is_checked_as_two_levels(values, family):
    def model(count):
        sites = with_one_cell_of(count, *values)
        if family == "linear":
            sites = [site.assign(y=np.take(values, site.y)) for site in sites]
        return regress(sites, y="y", numeric=["x"], family=family, min_cell=5)

    with pytest.raises(InputError, match="the table of 'x' against 'y' has a count from 1 to 4"):
        model(4)
    assert model(5).n == 190


def test_one_stray_third_value_does_not_hide_a_small_cell():
    sites = with_one_cell_of(1, 0, 1)
    sites[1].loc[0, "x"] = 2
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(sites, y="y", numeric=["x"], min_cell=5)


@pytest.mark.parametrize(("others", "is_fitted"), [(0, True), (1, False), (4, False), (5, True)])
def test_a_level_whose_scores_are_all_alike_but_for_a_few_is_refused(others, is_fitted):
    frame = patients()
    frame["score"] = np.where(frame.sex, 15, frame.index % 13 + 3)
    frame.loc[frame.index[frame.sex == 1][:others], "score"] = [7, 9, 10, 12, 14][:others]
    model = {"analysis": "regression", "y": "score", "columns": ["sex"], "family": "linear"}
    study = run_study(dealt(frame), analyses=[model, model | {"columns": ["ward"]}], min_cell=5)
    assert study.parts[0].obstruction == (None if is_fitted else "small_counts")


def test_a_level_that_is_read_as_a_number_does_not_hide_its_one_odd_score():
    frame = patients()
    frame["score"] = np.where(frame.sex, 15, frame.index % 13 + 3)
    frame.loc[frame.index[frame.sex == 1][0], "score"] = 7
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(dealt(frame), y="score", numeric=["sex"], family="linear", min_cell=5)


def test_an_outcome_that_is_read_as_a_number_does_not_hide_the_one_dose_beside_it():
    doses = [0] * 200 + [37, *range(10, 34)]
    frame = pd.DataFrame({"x": doses, "y": [1, 2] * 100 + [2] + [1] * 24})
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(dealt(frame), y="y", numeric=["x"], family="linear", min_cell=5)


def test_counts_of_0_and_1_are_told_apart_so_that_a_few_of_2_are_no_obstacle():
    counts = np.repeat([0, 1, 2, 0, 1, 2], [60, 40, 10, 60, 40, 2])
    frame = pd.DataFrame({"x": np.repeat([0, 1], [110, 102]), "y": counts})
    result = regress(dealt(frame), y="y", columns=["x"], family="poisson", min_cell=5)
    ratio = (44 / 102) / (60 / 110)
    assert result.coefficients[1].estimate == pytest.approx(np.log(ratio), abs=0.002)


@pytest.mark.parametrize("dose", [55, 65])
def test_doses_that_agree_modulo_one_prime_are_still_told_apart(dose):
    doses = np.repeat([0, dose, 150, 0, dose, 150], [30, 30, 3, 40, 40, 40])
    frame = pd.DataFrame({"x": doses, "y": np.repeat([1, 0], [63, 120])})
    assert regress(dealt(frame), y="y", numeric=["x"], min_cell=5).events == 63


@pytest.mark.parametrize("odd", [4, 2, -0.3])
def test_one_odd_score_is_found_though_it_agrees_modulo_one_prime(odd):
    frame = patients()
    frame["score"] = np.where(frame.sex, 15.0, frame.index % 13 + 3)
    frame.loc[frame.index[frame.sex == 1][0], "score"] = odd
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(dealt(frame), y="score", columns=["sex"], family="linear", min_cell=5)


@pytest.mark.parametrize(
    ("odd", "factor", "is_alone", "numeric"),
    [(158, 1, False, []), (15.143, 1, True, []), (158, 1, True, ["sex"]), (7, 143, False, [])],
)
def test_one_odd_score_is_found_though_it_agrees_modulo_both_primes(odd, factor, is_alone, numeric):
    frame = patients()
    frame["score"] = np.where(frame.sex, 15.0, frame.index % 13 + 3)
    person = frame.index[frame.sex == 1][0]
    frame.loc[person, "score"] = odd
    frame["score"] *= factor
    sites = [*dealt(frame.drop(person)), frame.loc[[person]]] if is_alone else dealt(frame)
    with pytest.raises(InputError, match="fewer than 5 differ" if factor > 1 else "all but a few"):
        regress(sites, y="score", columns=["sex"], numeric=numeric, family="linear", min_cell=5)


def test_a_small_cell_is_found_though_each_prime_confuses_one_of_its_numbers():
    sites = [site.assign(y=11 * site.y) for site in with_one_cell_of(2, 0, 13)]
    with pytest.raises(InputError, match="has a count from 1 to 4"):
        regress(sites, y="y", numeric=["x"], family="linear", min_cell=5)


def test_weeks_in_multiples_of_one_prime_are_fitted_beside_a_number_with_two_values():
    frame = pd.DataFrame({"x": [26, 52] * 20 + [4, 26, 52] * 20, "y": [1] * 40 + [0] * 60})
    result = regress(dealt(frame, 3), y="y", numeric=["x"], family="linear", min_cell=5)
    slope, _ = np.polyfit(frame.x, frame.y, 1)
    assert result.coefficients[1].estimate == pytest.approx(slope, abs=3e-5)


@pytest.mark.parametrize("usual", [0.3, 0.1234])
def test_changes_that_differ_by_rounding_errors_are_one_value(usual):
    frame = patients()
    after = frame.age + np.where(frame.sex, usual, frame.index % 13)
    frame["change"] = after - frame.age
    assert frame.change[frame.sex == 1].nunique() > 1
    model = {"y": "change", "columns": ["sex"], "family": "linear", "min_cell": 5}
    assert regress(dealt(frame), **model).n == 400
    frame.loc[frame.index[frame.sex == 1][0], "change"] = 7
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(dealt(frame), **model)


@pytest.mark.parametrize("dose", [1, 143])
def test_within_sites_one_odd_score_is_not_hidden_by_a_site_with_one_other_dose(dose):
    scores = np.arange(40) % 9 + 3
    doses = [0] * 40 + [dose] * 40
    sites = [
        *(pd.DataFrame({"x": doses, "y": [*scores, *[15] * 39, last]}) for last in (15, 7)),
        pd.DataFrame({"x": 2, "y": scores}),
    ]
    with pytest.raises(InputError, match="one value in all but a few"):
        regress(sites, y="y", numeric=["x"], family="linear", stratify_by_site=True, min_cell=5)


def test_a_number_with_many_values_may_have_each_of_them_once():
    frame = patients().assign(died=lambda own: (own.index < 6).astype(int))
    assert regress(dealt(frame, 40), numeric=["lab"], **MODEL).events == 6


def test_a_refusal_for_a_small_count_opens_not_even_the_number_of_records(monkeypatch):
    rounds = totals_seen(monkeypatch)
    with pytest.raises(InputError, match="from 1 to 4"):
        regress(with_one_cell_of(1, 0, 1), y="y", columns=["x"], min_cell=5)
    (opened,) = rounds[-1].openings
    assert (186).to_bytes(16, "little") not in opened


WITHIN_SITES = {"y": "y", "columns": ["x"], "stratify_by_site": True, "min_cell": 5}
UNTREATED = [(0, 0, 40), (0, 1, 20)]
BOTH_ARMS = [(0, 0, 30), (0, 1, 9), (1, 0, 25), (1, 1, 12)]


def test_sites_where_a_level_does_not_vary_do_not_pad_its_table():
    small = [(0, 0, 30), (0, 1, 1), (1, 0, 25), (1, 1, 12)]
    with pytest.raises(InputError, match="a level counts only where it varies"):
        regress(from_cells(small, small, UNTREATED), **WITHIN_SITES)
    assert regress(from_cells(small, BOTH_ARMS, UNTREATED), **WITHIN_SITES).n == 204


@pytest.mark.parametrize(
    "others", [UNTREATED, [(0, 0, 40), (1, 0, 20)], [(0, 0, 1), (1, 1, 1)], [*UNTREATED, (1, 1, 1)]]
)
def test_a_model_within_sites_is_never_one_sites_own(others):
    sites = from_cells(BOTH_ARMS, others, others)
    with pytest.raises(InputError, match="would be one site's own"):
        regress(sites, **WITHIN_SITES)
    assert regress(sites, **WITHIN_SITES | {"stratify_by_site": False}).coefficients


@pytest.mark.parametrize("reference", [None, {"a": 1}])
def test_two_records_are_not_fitted_by_themselves_under_any_reference(reference):
    cells = [(0, 0)] * 2 + [(1, 0)] * 10 + [(0, 1)] * 10
    frame = pd.DataFrame(cells, columns=["a", "b"])
    frame["y"] = np.random.default_rng(0).normal(140, 5, len(frame))
    with pytest.raises(InputError, match="would rest on about 5 records or fewer"):
        regress(
            dealt(frame, 3),
            y="y",
            columns=["a", "b"],
            family="linear",
            reference=reference,
            min_cell=5,
        )


def within_sites_beside_one_of(size, frame, family):
    """Fit `a` and `b`, with the first so many records as a site of their own."""
    model = {"y": "stay" if family == "linear" else "died", "family": family}
    if family == "poisson":
        model["exposure"] = "age"
    sites = [frame[:size], *dealt(frame[size:], 3)]
    return fitted_in_clear(sites, **MODEL | model, numeric=["a", "b"], stratify_by_site=True)


@pytest.mark.parametrize("family", ["linear", "logistic", "poisson"])
@pytest.mark.parametrize(("few", "size"), [(1, 8), (4, 12)])
def test_site_mates_do_not_pass_for_the_support_of_a_few_records(few, size, family):
    frame = patients(200).eval("a = lab")
    frame["b"] = frame.a + (frame.index < few)
    frame.loc[: size - 1, "died"] = np.arange(size) % 2
    with pytest.raises(InputError, match="a coefficient of 'a', 'b' would rest on about 5"):
        within_sites_beside_one_of(size, frame, family)


def test_nor_do_records_without_weight_pass_through_their_partners():
    """Fifty more records differ in `a` and `b`, but their exposure is next to nothing."""
    frame = patients(200).eval("a = lab")
    frame["b"] = frame.a + (frame.index < 4) + 0.3 * (frame.index >= 150)
    frame.loc[:11, "died"] = 1 - np.arange(12) % 2
    assert within_sites_beside_one_of(12, frame, "poisson").n == 200
    frame.loc[150:, ["age", "died"]] = 1e-6, 0
    with pytest.raises(InputError, match="a coefficient of 'a', 'b' would rest on about 5"):
        within_sites_beside_one_of(12, frame, "poisson")


@pytest.mark.parametrize(("few", "size"), [(1, 8), (2, 3), (2, 6), (2, 30)])
def test_within_a_small_site_no_combination_rests_on_one_or_two_records(few, size):
    """Each coefficient has ample support, but their sum is that of the records far out."""
    frame = patients(200).eval("a = lab").eval("b = age / 10")
    assert within_sites_beside_one_of(size, frame, "linear").n == 200
    frame.loc[: few - 1, ["a", "b"]] = 300
    with pytest.raises(InputError, match="a combination of coefficients would rest on"):
        within_sites_beside_one_of(size, frame, "linear")


def test_records_at_even_intervals_in_a_file_do_not_share_a_lot():
    frame = patients(1600)
    frame["dose"] = frame.lab.where(frame.index % 32 == 0, 0)
    assert (
        regress([frame[:800], frame[800:1200], frame[1200:]], numeric=["dose"], **MODEL).n == 1600
    )


def test_a_study_that_is_too_much_for_the_keepers_is_refused_before_it_starts():
    columns = [f"x{number}" for number in range(100)]
    models = [{"analysis": "regression", "numeric": columns[:size]} for size in (100, 99)]
    with pytest.raises(InputError, match="too much work for the keepers"):
        run_study(dealt(patients()), analyses=models, **MODEL)

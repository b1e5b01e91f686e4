"""Value labels in a column that is used as numbers, against pandas on the codes."""

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr import InputError, run_study

pyreadstat = pytest.importorskip("pyreadstat")


def labelled(numbers, code, label, others=None):
    """Write a site in which a quarter of v is the code. Return v, for three such sites."""
    rng = np.random.default_rng(0)
    v = rng.choice(numbers, 80).astype(float)
    v[:20] = code
    frame = pd.DataFrame({"v": v, "g": [1.0, 2] * 40, "c": rng.choice(["x", "y"], 80)})
    labels = {"v": {code: label, **(others or {})}, "g": {1: "control", 2: "treated"}}
    pyreadstat.write_sav(frame, "site.sav", variable_value_labels=labels)
    return pd.concat([frame.v] * 3)


def table1(v=None, column="v", **settings):
    variables = {"v": v} if v else {}
    return run_study(
        ["site.sav"] * 3,
        analysis="table1",
        y="g",
        columns=[column],
        variables=variables,
        **settings,
    )


def counts(result):
    return np.sum(result.rows[0].counts, axis=1).tolist()


def warnings_of(result):
    return [text for text in result.warnings if "code for a missing value" in text]


def test_a_censored_label_is_classed_and_compared_as_its_text():
    v = labelled(range(6, 40), 5, "<5")
    assert counts(table1({"edges": [5, 20]})) == [60, v.between(6, 19).sum(), (v >= 20).sum()]
    assert table1(column="c", where="v >= 5").n == 180
    with pytest.raises(InputError, match="an edge cuts through"):
        table1({"edges": [3, 20]})
    halved = table1({"numeric": True, "aliases": {"<5": 2.5}})
    assert halved.rows[0].overall_mean == pytest.approx(v.replace(5, 2.5).mean(), abs=0.05)


@pytest.mark.parametrize("label", ["90+", "90 or older", "90 ans et plus"])
def test_a_top_code_is_averaged_and_meets_an_edge_at_its_code(label):
    v = labelled(range(60, 90), 90, label)
    result = table1({"range": [0, 110]})
    assert result.rows[0].overall_mean == pytest.approx(v.mean())
    assert not warnings_of(result)
    assert counts(table1({"edges": [90]})) == [180, 60]
    assert table1(column="c", where="v >= 90").n == 60
    with pytest.raises(InputError, match="cannot be told"):
        table1(column="c", where="v > 90")


@pytest.mark.parametrize("label", ["under 18", "unter 18"])
def test_a_bottom_code_is_refused_only_at_its_code(label):
    v = labelled(range(19, 60), 18, label)
    assert table1(column="c", where="v < 30").n == (v < 30).sum()
    with pytest.raises(InputError, match=r"cannot be told.*aliases"):
        table1(column="c", where="v >= 18")
    with pytest.raises(InputError, match=r"an edge cuts through.*aliases"):
        table1({"edges": [18]})
    assert counts(table1({"edges": [18], "aliases": {label: 17}})) == [60, 180]
    assert table1({"aliases": {label: 17}}, column="c", where="v >= 18").n == 180


@pytest.mark.parametrize("labels", [["1 child", "2 children"], ["Stage 1", "Stage 2"]])
def test_labels_that_share_their_words_are_their_codes(labels):
    v = labelled(range(1, 5), 1, labels[0], {2: labels[1]})
    assert table1(column="c", where="v >= 1").n == len(v)
    result = table1({"edges": [1, 3], "other": "rest"})
    assert counts(result) == [(v < 3).sum(), (v >= 3).sum()]
    assert not warnings_of(result)


@pytest.mark.parametrize(
    "labels",
    [
        {8: "8 DK", 9: "9 DK/NA"},
        {6: "6 keine Angabe", 7: "7 keine Angabe"},
        {8: "8 sin datos", 9: "9 sin datos"},
        {6: "6 nie wiem", 1: "1 nie"},
        {6: "6 ne sait plus"},
        {5: "5 barn eller fler", 4: "4 barn"},
    ],
    ids=str,
)
def test_words_that_only_resemble_an_amount_are_not_trusted(labels):
    labelled(range(1, 6), *next(iter(labels.items())), labels)
    try:
        said = warnings_of(table1({"numeric": True}))
    except InputError as refusal:
        said = [str(refusal)]
    assert next(iter(labels.values())) in said[0]


@pytest.mark.parametrize(("limit", "left"), [("<5", 120), ("< 5.0", 120), ("40+", 180)])
def test_a_condition_names_a_limit_in_any_spelling(limit, left):
    site = pd.DataFrame({"v": ["<5", "< 5,0", "7", "40+"] * 20, "g": ["a"] * 40 + ["b"] * 40})
    for clipping in ({}, {"range": [0, 100], "outside": "clip"}):
        variables = {"v": {"edges": [6, 20], **clipping}, "w": {"formula": "v"}}
        for name in variables:
            study = {"x": "v", "y": "g", "variables": variables, "where": f"{name} != '{limit}'"}
            assert run_study([site] * 3, **study).n == left


def test_a_formula_passes_a_limit_on_as_it_is_written():
    site = pd.DataFrame({"v": ["3", "7", "30", "40+"] * 20, "g": ["a"] * 40 + ["b"] * 40})
    picked = {"formula": "w if g is present else 'none'"}
    variables = {"v": {"edges": [6, 20]}, "w": {"formula": "v"}, "f": picked}
    assert run_study([site] * 3, x="v", y="g", variables=variables, where="f != '40+'").n == 180


def test_confirming_one_column_leaves_the_guard_on_the_others():
    site = pd.DataFrame({"a": [*range(20, 99), 9999], "g": ["x", "y"] * 40})
    study = {"analysis": "table1", "y": "g", "columns": ["a", "b"], "numeric": ["a", "b"]}
    sites = [site.assign(b=site["a"])] * 3
    with pytest.raises(InputError, match=r'confirm=\["missing-codes:b"\]'):
        run_study(sites, **study, confirm=["missing-codes:a"])
    result = run_study(sites, **study, min_cell=0, confirm=["missing-codes:a", "missing-codes:'B'"])
    assert result.rows[1].overall_mean == pytest.approx(site["a"].mean())


@pytest.mark.parametrize(
    ("code", "label"),
    [(6, "weiß nicht"), (0, "0. Keine Angabe"), (6, "6 weiß nicht"), (0, "Would not recommend")],
)
def test_a_label_in_unknown_words_is_never_averaged_silently(code, label):
    v = labelled(range(1, 6), code, label)
    result = table1({"range": [0, 10]})
    assert result.rows[0].overall_mean == pytest.approx(v.mean())
    assert label in warnings_of(result)[0]
    for definition, settings, expected in [
        ({"missing": [code]}, {}, v[v != code]),
        ({"missing": [label]}, {}, v[v != code]),
        ({"aliases": {label: code}}, {}, v),
        ({}, {"confirm": ["missing-codes"]}, v),
    ]:
        result = table1({"numeric": True, **definition}, **settings)
        # With an alias, the mean is rounded.
        assert result.rows[0].overall_mean == pytest.approx(expected.mean(), abs=0.01)
        assert list(result.groups) == ["control", "treated"]
        assert not warnings_of(result)


def test_a_label_without_a_number_is_refused_if_its_code_stands_apart():
    v = labelled(range(18, 92), 99, "weiß nicht")
    with pytest.raises(InputError, match="the label 'weiß nicht'"):
        table1({"range": [0, 110]})
    result = table1({"range": [0, 110], "missing": [99]})
    assert result.rows[0].overall_mean == pytest.approx(v[v != 99].mean())


def test_a_category_can_mark_a_labelled_code_as_missing():
    v = labelled(range(1, 4), 4, "heavy")
    assert counts(table1({"missing": [4]})) == v[v != 4].value_counts().sort_index().tolist()
    assert sum(counts(table1(missing=["4"]))) == len(v)

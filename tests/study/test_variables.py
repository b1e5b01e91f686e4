from pathlib import Path

import numpy as np
import pytest

from fedchi2_flwr import InputError, run_study
from tests.support.tables import scipy_test

EMPTY = {"x": [], "y": []}


def site(**rows):
    pairs = [
        (x, y)
        for x, counts in rows.items()
        for y, n in zip("uv", counts, strict=True)
        for _ in range(n)
    ]
    return {"x": [x for x, _ in pairs], "y": [y for _, y in pairs]}


def study(*sites, **options):
    return run_study(
        [*sites, EMPTY, EMPTY][: max(3, len(sites))], x="x", y="y", correction=False, **options
    )


def test_sites_hold_different_levels():
    result = study(site(a=[10, 20], b=[15, 5]), site(b=[5, 10], c=[5, 25]))
    assert (result.statistic, result.dof) == pytest.approx((11.605726, 2), abs=1e-4)
    assert result.pvalue == pytest.approx(0.00301890, rel=1e-4)
    assert result.marginals[0].levels == ("a", "b", "c")


def test_marginals_use_the_same_rows_as_cells():
    result = study(
        site(a=[12, 8], b=[8, 12]),
        {"x": ["a", "a", "", None, "b"], "y": ["", " ", "u", "v", np.nan]},
    )
    assert (result.n, result.statistic, result.pvalue) == pytest.approx(
        (40, 1.6, 0.205903), abs=1e-6
    )


def test_na_is_a_label_unless_it_is_named_as_missing():
    countries = site(NA=[30, 10], ZA=[20, 20], BW=[10, 30])
    result = study(countries)
    assert (result.statistic, result.dof) == pytest.approx((20, 2), abs=1e-4)
    assert any("looks like a mark for a missing value" in warning for warning in result.warnings)
    assert study(countries, missing=["NA"]).n == 80


def test_sites_spell_levels_differently():
    sites = [
        site(**{one: [5, 1], yes: [2, 6], cafe: [3, 3]})
        for one, yes, cafe in [
            ("1.0", "Yes", "café"),
            ("1", "yes", "cafe\u0301"),
            ("+1.00", "yes ", "CAFÉ"),
        ]
    ]
    assert study(*sites).marginals[0].levels == ("1", "café", "yes")


def test_case_can_matter_and_merging_is_pointed_out():
    genotypes = site(AA=[20, 5], Aa=[10, 10], aa=[5, 20], B=[9, 9])
    assert any("'AA', 'Aa', 'aa' count as one" in warning for warning in study(genotypes).warnings)
    assert study(genotypes, variables={"x": {"verbatim": True}}).dof == 3


def test_leading_zeros_are_kept_and_pointed_out():
    result = study(site(**{"01": [9, 4], "2": [5, 9]}), site(**{"1": [9, 7]}))
    assert result.dof == 2
    assert any("spell the same number" in warning for warning in result.warnings)


def test_exponents_and_wide_digits_are_numbers_but_codes_are_not():
    result = study(site(**{"5e-01": [9, 4], "０．５": [1, 1], "2E10": [5, 9], "1.2e+03": [4, 4]}))
    assert result.marginals[0].levels == ("0.5", "1200", "2e10")


def test_a_word_among_numbers_is_pointed_out():
    result = study(site(**{"1": [9, 4], "2": [5, 9], "3+": [3, 3], "#DIV/0!": [2, 2]}))
    assert any("'#div/0!' counted as a level" in warning for warning in result.warnings)


def test_rows_of_totals_are_not_counted_as_a_level():
    with pytest.raises(InputError, match="rows of totals"):
        study(site(a=[9, 4], b=[5, 9], Total=[14, 13]))


def test_sites_without_usable_rows_take_part():
    Path("header.csv").write_text("x,y\n")
    Path("blank.csv").write_text("x,y\na,\nb,\n")
    result = study(site(a=[20, 10], b=[10, 20]), "header.csv", "blank.csv")
    assert (result.statistic, result.clients_finished) == pytest.approx((6.666667, 3))


def test_a_study_file_declares_levels_aliases_and_edges():
    Path("study.toml").write_text(
        'format = 1\nx = "sex"\ny = "age"\npvalue = "asymptotic"\nmin-clients = 3\n'
        '[variables.sex]\nlevels = ["Female", "Male"]\naliases = { f = "Female", 1 = "Male" }\n'
        "[variables.age]\nedges = [40, 60]\n"
    )
    records = {"sex": ["F", "female", "1.0", "MALE", "f"], "age": [39.9, 40, 60, 20, 75]}
    result = run_study([records] * 3, "study.toml")
    assert result.statistic == pytest.approx(scipy_test([[3, 3, 3], [3, 0, 3]]).statistic, abs=1e-4)
    assert [m.levels for m in result.marginals] == [
        ("Female", "Male"),
        ("< 40", "[40, 60)", "≥ 60"),
    ]
    assert result.exchanges == 7


def test_aliases_also_work_with_discovery():
    aliases = {"x": {"aliases": {"b2": "b", "absent": "nobody"}}}
    result = study(site(a=[9, 3], b=[2, 4]), site(b2=[1, 5]), variables=aliases)
    assert result.marginals[0].totals == (12, 12)


def test_undeclared_values_stop_the_study_unless_it_drops_them():
    records, levels = site(a=[9, 3], b=[2, 4], c=[1, 1]), {"x": ["a", "b"]}
    with pytest.raises(InputError, match="not among its levels: 'c'"):
        study(records, variables=levels)
    assert study(records, variables=levels, drop_undeclared=True).n == 18


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("format = 2", "format = 1"),
        ("x = ", "not valid TOML"),
        ("metod = 'exact'", "Did you mean 'method'"),
        ("[variables]\nx = ['a', 'A']", "differ only in spelling"),
        ("[variables.x]\nedges = [2, 1]", "increasing"),
        ("[variables.x]\nlevels = ['a', 'b']\naliases = { a = 'b' }", "alias 'a'"),
        ("[variables.x]\nlevel = ['a']", "unknown field level"),
        (f"[variables]\nx = ['{'a' * 129}']", "128 bytes"),
    ],
)
def test_a_bad_study_file_is_refused(text, message):
    Path("study.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        run_study([EMPTY] * 3, "study.toml", x="x", y="y")


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([f"patient {i}" for i in range(30)], "identifier"),
        ([f"p{i // 3}" for i in range(300)], "identifier"),
        (["ann@example.org", "bo@example.org"], "identifier"),
        ([f"c{i % 600}" for i in range(6000)], "more than 500"),
        (["a" * 129] * 9, "128 bytes"),
    ],
)
def test_labels_that_must_not_leave_a_site(labels, message):
    with pytest.raises(InputError, match=message):
        study({"x": labels, "y": ["u"] * len(labels)})


def test_a_single_test_refuses_a_variable_that_is_text():
    sites = [{"x": ["a b", "b"], "y": ["p", "q"]}] * 3
    with pytest.raises(InputError, match="only a screening"):
        run_study(sites, x="x", y="y", variables={"x": {"vocabulary": ["a", "b"]}})

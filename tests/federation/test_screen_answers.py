"""The analyst's process gets no more than the approval screen lists.

Each case has *twins*: two sets of records that agree in the listed facts, and in little else. If
anything more were opened, the analyst could tell the twins apart.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedchi2_flwr.releases import fault_flags
from fedchi2_flwr.screen_sentences import Sentence
from tests.support.patients import as_files
from tests.support.protocols import Federated, totals_seen

CHECKED = 'min-cell = 5\nmethods = ["exact", "table"]\n'
UNCHECKED = 'methods = ["exact", "table"]\n'
DISCOVERING = UNCHECKED + "discovery = true\n"
WORDS = ["ash", "birch", "cedar"]
TOTALS = "the row and column totals"
STATISTIC = "the test statistic"
SMALL = "whether a count is small"


def records(counts, columns=("x", "y"), seed=0, words=WORDS):
    """Return the records of a table, each at one of three sites unless an axis says which."""
    cells = np.repeat(list(np.ndindex(np.shape(counts))), np.ravel(counts), axis=0)
    frame = pd.DataFrame(np.take(words, cells), columns=columns)
    if "site" not in columns:
        frame["site"] = np.random.default_rng(seed).integers(3, size=len(frame))
    return frame


def twins(first, second, columns=("x", "y")):
    return records(first, columns), records(second, columns, seed=1)


def declared(frame):
    return {name: sorted(frame[name].unique()) for name in "xyz" if name in frame}


def with_numbers(frames):
    """Add columns whose n, sum and sum of squares agree in each group, and whose cubes do not."""
    for frame, own in zip(frames, ([21, 25, 26], [22, 23, 27]), strict=True):
        place = frame.groupby("y").cumcount()
        yield frame.assign(weight=np.array([*own, *range(10, 100)])[place])


def opened_of(frame, study, rules, monkeypatch):
    """Return the screen's statements, and every total that the analyst's process gets."""
    sites = Federated(Path(f"sites{len(list(Path().iterdir()))}"), as_files(frame), rules)
    statements = [each for part in sites.screen_sections(**study).values() for each in part]
    with monkeypatch.context() as patch:
        totals = totals_seen(patch)
        sites.run(**study)
    for total in totals:
        # A uniform word is this small once in 2^40 times.
        assert (total.sealed > 2**24).all()
    return statements, totals


def in_clear(total):
    # Two groups' sums and sums of squares come in limbs of 32 bits, with random carries.
    is_limb = total.checked > 2**24
    limbs = total.checked[is_limb].astype(object).reshape(2, -1, 2)
    places = range(0, 32 * limbs.shape[1], 32)
    sums = [sum(own << np.array(places, object)) % 2**places.stop for own in np.vstack(limbs.mT)]
    checked = [*total.checked[~is_limb], *sums]
    squares = [list(own) for own in total.squares]
    return total.plain.tolist(), checked, squares, total.openings, total.sequel


def said(statements, sentence):
    (text,) = (each.text for each in statements if each.sentence is sentence)
    return text.rpartition(": ")[2].removesuffix(".").split("; ")


TEST = {"x": "x", "y": "y"}
TABLE_1 = {"analysis": "table1", "y": "y", "columns": ["x", "weight"], "numeric": ["weight"]}
MIRRORED = twins([[20, 10], [10, 20]], [[10, 20], [20, 10]])
SHUFFLED = twins([[10, 20, 30], [30, 20, 10]], [[20, 10, 30], [20, 30, 10]])
STRATA = [[[20, 10], [9, 21]], [[15, 30], [12, 8]], [[7, 11], [25, 14]]]
OF_STRATA = [
    SMALL,
    TOTALS,
    STATISTIC,
    "whether the strata are few, sparse or small",
    "any common odds ratio, with its error and a test of it",
]
BY_SITE = [[20, 10], [12, 25], [30, 31]]
ANSWERS = {
    "statistic": (MIRRORED, TEST, ["which rows are withheld", TOTALS, STATISTIC]),
    "larger statistic": (SHUFFLED, TEST, ["which rows are withheld", TOTALS, STATISTIC]),
    "unchecked statistic": (
        SHUFFLED,
        TEST | {"method": "exact", "min_cell": 0},
        [TOTALS, STATISTIC],
    ),
    "table": (
        twins([[30, 2], [20, 9], [15, 15]], [[28, 3], [20, 9], [17, 14]]),
        TEST | {"method": "table"},
        ["which rows are withheld", "the table of counts, with those rows merged"],
    ),
    "Table 1": (
        tuple(with_numbers(twins([[30, 2], [20, 9], [15, 25]], [[30, 3], [20, 9], [15, 24]]))),
        TABLE_1,
        ["the groups' sizes", "their counts, with ranges for small ones", "their means and SDs"],
    ),
    "trend": (
        twins([[20, 10], [15, 15], [10, 20]], [[22, 8], [11, 19], [12, 18]]),
        TEST | {"trend": True},
        [SMALL, TOTALS, "the sum over all records of row score times column score"],
    ),
    "strata": (
        twins(STRATA, STRATA[::-1], ("z", "x", "y")),
        TEST | {"strata": ["z"]},
        [*OF_STRATA, "a range for the counts of single strata if they are few"],
    ),
    "sites as strata": (
        twins(STRATA, STRATA[::-1], ("site", "x", "y")),
        TEST | {"stratify_by_site": True},
        [*OF_STRATA, "a range for the counts of single sites if they are few"],
    ),
    "comparison of sites": (
        twins(BY_SITE, BY_SITE[::-1], ("site", "x")),
        {"analysis": "heterogeneity", "x": "x"},
        [
            SMALL,
            "how many sites are compared, and their class totals",
            STATISTIC,
            "a range for the counts of single sites if they are few and their sizes are known",
        ],
    ),
    "fit": (
        twins([10, 20, 30], [30, 10, 20], ("x",)),
        {"analysis": "fit", "x": "x"},
        ["which rows are withheld", "the number of records", STATISTIC],
    ),
}
QUICK = "statistic", "table", "Table 1"


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in QUICK else pytest.mark.slow) for case in ANSWERS],
)
def test_an_answer_opens_only_the_listed_facts(case, monkeypatch):
    frames, study, facts = ANSWERS[case]
    study = {"variables": declared(frames[0]), "min_cell": 5, "checks": False} | study
    rules = CHECKED if study["min_cell"] else UNCHECKED
    (statements, first), (_, second) = (opened_of(own, study, rules, monkeypatch) for own in frames)
    assert list(map(in_clear, first)) == list(map(in_clear, second))
    assert said(statements, Sentence.ANSWER) == facts
    assert not {Sentence.CHECKS, Sentence.LEVELS} & {each.sentence for each in statements}


def flags_and_counts(total):
    """Return what is in the clear, with -1 for each random word, which is a raised flag."""
    plain, *others = in_clear(total)
    return [word if abs(word) < 2**24 else -1 for word in plain], others


def test_the_checks_open_only_the_listed_facts(monkeypatch):
    """The twins leave out as many records, but of other levels and at other sites."""
    study = TEST | {"variables": declared(MIRRORED[0]), "min_cell": 5}
    views = []
    for site, frame in enumerate(MIRRORED):
        left_out = pd.DataFrame({"x": [WORDS[site]] * 6, "y": "", "site": site})
        statements, totals = opened_of(pd.concat([frame, left_out]), study, CHECKED, monkeypatch)
        views.append(list(map(flags_and_counts, totals)))
    assert views[0] == views[1]
    assert 66 in totals[0].checked
    assert said(statements, Sentence.CHECKS) == [
        "signs of a misread file",
        "the number of all records",
    ]


@pytest.mark.slow
def test_the_checks_tell_of_records_outside_the_subgroup(monkeypatch):
    """The twins have the same subgroup, and only the second has records outside it."""
    inside = MIRRORED[0].assign(z="ash")
    study = TEST | {"variables": declared(MIRRORED[0]), "where": "z != birch", "min_cell": 5}
    views = []
    for frame in inside, pd.concat([inside, inside.assign(z="birch")]):
        statements, totals = opened_of(frame, study, CHECKED, monkeypatch)
        views.append(list(map(flags_and_counts, totals)))
    assert views[0] != views[1]
    assert "whether anyone has a named value" in said(statements, Sentence.CHECKS_OF_THE_FILE)


@pytest.mark.slow
def test_finding_the_levels_opens_no_count_of_them(monkeypatch):
    study = TEST | {"min_cell": 5, "checks": False}
    views = []
    for frame in twins([[20, 10], [10, 20], [1, 0]], [[40, 30], [30, 9], [0, 25]]):
        statements, (discovery, _) = opened_of(frame, study, DISCOVERING, monkeypatch)
        views.append(flags_and_counts(discovery))
    assert views[0] == views[1]
    assert Sentence.LEVELS(names="'x' and 'y'") in statements


@pytest.mark.slow
def test_a_table_that_turns_out_too_large_opens_only_the_facts_listed_for_that(monkeypatch):
    """The twins' first two rows have the same totals in each stratum, and change places."""
    stack = np.random.default_rng(0).integers(5, 9, (2, 11, 10))
    stack[:, 1] = stack[:, 0, ::-1]
    words = [f"kind {letter}" for letter in "abcdefghijk"]
    study = TEST | {"strata": ["z"], "min_cell": 5, "checks": False}
    views = []
    for counts in stack, stack[:, [1, 0, *range(2, 11)]]:
        frame = records(counts, ("z", "x", "y"), words=words)
        statements, (_, total) = opened_of(frame, study, DISCOVERING, monkeypatch)
        views.append(in_clear(total))
    assert views[0] == views[1]
    assert set(stack.sum(axis=2).flat) <= set(total.checked)
    assert said(statements, Sentence.FALLBACK) == [
        "which rows are withheld",
        "each stratum's marginals, and so each column's table against the strata",
        STATISTIC,
    ]


@pytest.mark.slow
def test_a_fault_opens_only_its_kind_and_column(monkeypatch):
    """The twins have other tables, and another stray value at another site."""
    study = TEST | {"variables": declared(MIRRORED[0]), "method": "table"}
    opened = []
    raise_if_flagged = fault_flags.raise_if_flagged

    def watched(plain, *others):
        opened.append([word if abs(word) < 2**24 else -1 for word in plain.tolist()])
        raise_if_flagged(plain, *others)

    monkeypatch.setattr(fault_flags, "raise_if_flagged", watched)
    outcomes = []
    for site, frame in enumerate(MIRRORED):
        stray = pd.DataFrame({"x": [f"elm {site}"], "y": "ash", "site": site})
        sites = Federated(Path(f"sites{site}"), as_files(pd.concat([frame, stray])), UNCHECKED)
        outcomes.append(sites.outcome(**study))
    assert "(column 'x')" in outcomes[0] == outcomes[1]
    assert opened[0] == opened[-1]
    assert set(opened[0]) == {0, -1}

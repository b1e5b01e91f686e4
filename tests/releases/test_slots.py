"""Where each flag lies in an upload, and how long an upload is. Both are part of the protocol.

The expected numbers are worked out from the layouts in the docstrings of `fault_flags`,
`data_checks`, `coding_check` and `scale_check`.
"""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs

from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.errors import Fault, RecordsError, RefusalError
from fedchi2_flwr.notices import worded
from fedchi2_flwr.releases import fault_flags
from fedchi2_flwr.releases.data_checks import AllowedChecks, DataChecks
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.releases.slots import SLOTS
from fedchi2_flwr.secagg.graph import Quorum
from fedchi2_flwr.secagg.vectors import Layout
from fedchi2_flwr.study.data_issues import Bulk, DataIssue, DataReport, IssueKind
from fedchi2_flwr.study.question import Checks, Question
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.subgroups import Condition
from fedchi2_flwr.study.variables import Variable

FAULT_SLOTS = {
    Fault.UNREADABLE: 0,
    Fault.NO_COLUMN: 1,
    Fault.UNDECLARED: 2,
    Fault.UNRELEASABLE: 3,
    Fault.SECOND_HEADER: 4,
    Fault.UNNAMED_COUNTS: 5,
    Fault.SURVEY_WEIGHTS: 6,
    Fault.TOTALS: 7,
    Fault.MISSING_CODE: 8,
    Fault.TWO_SPELLINGS: 9,
    Fault.COUNTS: 10,
    Fault.UNEQUAL_TOTALS: 11,
    Fault.BOUND: 12,
    Fault.STALE: 13,
    Fault.OUT_OF_RANGE: 14,
    Fault.NOT_A_DATE: 15,
    Fault.NOT_COUNTS: 16,
}
FILE_SLOTS = {
    IssueKind.WEIGHTED: 0,
    IssueKind.HEADER_SKIPPED: 1,
    IssueKind.NO_RECORDS: 2,
    IssueKind.HIDDEN_ROWS: 3,
    IssueKind.REPEATED_IDS: 4,
    IssueKind.MAYBE_TOTALS: 5,
    IssueKind.MAYBE_COUNTS: 6,
    IssueKind.ODD_ROW: 7,
}
COLUMN_SLOTS = {
    IssueKind.MERGED_SPELLINGS: 0,
    IssueKind.MERGED_CELLS: 1,
    IssueKind.ERROR_CELLS: 2,
    IssueKind.MAYBE_MISSING: 3,
    IssueKind.LACKS_VALUES: 4,
    IssueKind.MARK_IS_CODE: 5,
    IssueKind.IMPLAUSIBLE: 6,
    IssueKind.ALL_ZERO: 7,
    IssueKind.LOOKS_MISSING: 8,
    IssueKind.UNDEFINED: 9,
    IssueKind.OUTSIDE_RANGE: 10,
    IssueKind.PERCENT_CELLS: 11,
    IssueKind.MOSTLY_OUTSIDE: 12,
}

# Three columns and two named values, so there are 8 + 13 · 3 + 2 = 49 flags. The coding of x takes
# words 52 to 63 and 64 to 72, and that of y words 73 to 80 and 81 to 84.
QUESTION = Question(
    variables=(Variable("x", ("a", "b", "c")), Variable("y", ("u", "v"))),
    where=(Condition(Variable("ward"), "in", ("A", "B")),),
    checks=Checks(records=True, coded=(0, 1)),
)
BLOCK = DataChecks(QUESTION, QUESTION.checks)
NOTHING = DataReport("site.csv", 0, [], {0: {}, 1: {}}, [False, False])


def nonzero(words):
    return np.flatnonzero(words).tolist()


def block_with(**facts):
    return BLOCK.contribute(replace(NOTHING, **facts))


def test_every_fault_and_data_issue_has_a_pinned_slot():
    once = {kind: (number, False) for kind, number in (FAULT_SLOTS | FILE_SLOTS).items()}
    per_column = {kind: (number, True) for kind, number in COLUMN_SLOTS.items()}
    assert once | per_column == SLOTS
    assert set(SLOTS) == {*Fault, *IssueKind}


@pytest.mark.parametrize("kind", IssueKind)
def test_a_warning_names_a_column_exactly_if_it_has_a_slot_for_each(kind):
    assert ("'cholesterol'" in worded(kind.notice("cholesterol"))) == (kind in COLUMN_SLOTS)


@pytest.mark.parametrize(("fault", "slot"), FAULT_SLOTS.items())
@pytest.mark.parametrize(
    ("column", "words"), [(None, []), ("x", [17]), ("Y", [18]), ("ward", [19])]
)
def test_a_fault_raises_its_own_flags_and_makes_all_values_random(fault, slot, column, words):
    upload = fault_flags.spoiled(RecordsError(fault, column=column), QUESTION, Layout(22, 2))
    assert nonzero(upload.plain) == [slot, *words, 20, 21]
    assert upload.sealed.all()
    with pytest.raises(RefusalError) as refusal:
        fault_flags.raise_if_flagged(upload.plain.view(np.int64), QUESTION)
    assert [named for named in Fault if named.value in str(refusal.value)] == [fault]
    assert ("(column 'ward')" in str(refusal.value)) == (column == "ward")


@pytest.mark.parametrize(("kind", "slot"), FILE_SLOTS.items())
def test_an_issue_of_the_file_raises_one_flag(kind, slot):
    words = block_with(issues=[DataIssue(kind)])
    assert nonzero(words) == [slot]
    assert BLOCK.opened(words, 3).issues == [(kind, None)]


@pytest.mark.parametrize(("kind", "slot"), COLUMN_SLOTS.items())
@pytest.mark.parametrize(("place", "column"), [(0, "x"), (1, "y"), (2, "ward")])
def test_an_issue_of_a_column_raises_that_columns_flag(kind, slot, place, column):
    words = block_with(issues=[DataIssue(kind, column)])
    assert nonzero(words) == [8 + 13 * place + slot]
    assert BLOCK.opened(words, 3).issues == [(kind, place)]


def test_named_values_and_the_number_of_records_follow_the_issues():
    words = block_with(records=120, held=[False, True])
    assert (len(words), nonzero(words), words[50]) == (85, [48, 50], 120)


def test_a_spelling_is_two_multiples_of_one_and_its_hash():
    words = block_with(spellings={0: {}, 1: {1: {"22K"}}})
    assert nonzero(words) == [77, 78, 79, 80]
    digest = hashlib.sha256(b"fedchi2/1/spelling/22K").hexdigest()
    hashed = int(digest[:16], 16)
    r, r_hashed, s, s_hashed = words[77:81].tolist()
    assert (r_hashed, s_hashed) == (r * hashed % 2**64, s * hashed % 2**64)


def test_the_matrix_of_groups_goes_row_by_row():
    words = block_with(spellings={0: {0: set(), 2: set()}, 1: {}})
    assert nonzero(words) == [64, 66, 67, 69, 70, 72]
    assert not words[64:73].reshape(3, 3).sum(axis=1).any()


# A fourth column moves the words after the issues by 13. Its scale takes words 98 and 99 to 226.
WITH_AGE = structs.replace(
    QUESTION, where=(*QUESTION.where, Condition(Variable("age"), ">", ("40",)))
)
BLOCK_WITH_AGE = DataChecks(WITH_AGE, WITH_AGE.checks)


def test_the_scales_end_the_block():
    # A constant 32 reaches from 16 to 64. Both are edges, and begin the bands 56 and 60.
    words = BLOCK_WITH_AGE.contribute(replace(NOTHING, bulks={"age": Bulk(32, 32, 50)}))
    assert nonzero(words) == [99 + band for band in range(128) if not 56 <= band <= 60]


@pytest.mark.parametrize(
    ("check", "randomised", "cleared"),
    [
        (0, [62, 63], [2]),
        (1, list(range(64, 98)), []),
        (2, [], list(range(7, 60))),
        (3, [60, 61], [12, 25, 38, 51]),
        (4, list(range(98, 227)), []),
    ],
    ids=AllowedChecks._fields,
)
def test_withholding_a_check_overwrites_just_its_words(check, randomised, cleared):
    words = np.ones(227, np.uint64)
    BLOCK_WITH_AGE.withhold(words, AllowedChecks(*(place != check for place in range(5))))
    assert (nonzero(words > 1), nonzero(words == 0)) == (randomised, cleared)


def test_a_site_with_ready_counts_withholds_all_but_the_issues():
    assert nonzero(BLOCK_WITH_AGE.contribute(None)) == list(range(60, 227))


@pytest.mark.parametrize(
    ("level_counts", "grouped"),
    [([256], [0]), ([257], []), ([256, 2], [1]), ([200, 150, 200], [0, 1])],
)
def test_groups_are_checked_for_the_smallest_variables_that_fit(level_counts, grouped):
    places = range(len(level_counts))
    variables = tuple(Variable(f"v{i}", tuple(range(level_counts[i]))) for i in places)
    checks = Checks(records=True, coded=tuple(places))
    block = DataChecks(Question(variables=variables, checks=checks), checks)
    squares = sum(level_counts[place] ** 2 for place in grouped)
    assert block.size == 8 + 13 * len(variables) + 3 + 4 * sum(level_counts) + squares
    coding = block.opened(np.zeros(block.size, np.uint64), 3).coding
    assert [place for place in places if coding[place].groups is not None] == grouped


@pytest.mark.parametrize(
    ("settings", "open_words", "sealed_values"),
    [
        # The fault flags, then the cells or the marginals of the 3 × 2 table, then the checks.
        ({"method": "table", "checks": False}, 19 + 6, 0),
        ({"method": "table"}, 19 + 6 + 70, 0),
        ({"method": "exact"}, 19 + 5 + 70, 6),
        ({"method": "table", "where": "ward in A,B"}, 20 + 6 + 85, 0),
        ({"method": "table", "where": "x != A1"}, 19 + 6 + 70, 0),
    ],
)
def test_the_length_of_an_upload(settings, open_words, sealed_values):
    # Declared levels have their coding checked only if they look like codes.
    columns = {"x": "x", "y": "y", "variables": {"x": ["A1", "B1", "C1"], "y": ["U1", "V1"]}}
    plan = study_from(RawSettings(None, columns | settings)).planned().plan
    assert Round(plan, Quorum(3, 3, 1), Request()).layout == Layout(open_words, sealed_values)

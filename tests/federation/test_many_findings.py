"""However much a site finds, its screen stays short, and hides nothing that approving accepts."""

from fedchi2_flwr.screen_sentences import Sentence
from tests.support.findings import shown


def test_findings_that_fit_are_all_shown():
    findings = [Sentence.OTHER_QUESTIONS(questions=count) for count in range(1, 5)]
    assert shown(findings) == (8, [each.text for each in findings])


def test_what_an_approval_accepts_is_never_cut_and_nor_is_the_worst_warning():
    accepted = [
        Sentence.OWN_EXPOSURE(),
        Sentence.EXPOSED_SITES(sites="Bern"),
        Sentence.ISOLATED_SITES(sites="Bern and Chur"),
        Sentence.TWIN_COLUMNS(pairs="'died30' and 'died'"),
        Sentence.OTHER_CHECKS(checks="min-cell = 3"),
        Sentence.OTHER_ORDER(names="'stage'"),
        Sentence.MERGED_BEFORE(names="'stage'"),
        Sentence.RELATED_COLUMNS(pairs="'metastatic' is closely related to 'stage'"),
        Sentence.REBUILT(),
        Sentence.ACCEPTED(),
        Sentence.ANSWERED_LIVE(),
    ]
    worst = Sentence.OWN_GROUP_FOUND(signs="all records are in the subgroup")
    lesser = [Sentence.PARTLY_SEARCHED(), Sentence.OTHER_QUESTIONS(questions=1)]
    _, items = shown([*lesser, worst, *accepted])
    assert items == [each.text for each in (worst, *accepted, Sentence.MORE_FINDINGS(points=2))]


def test_notes_on_the_file_come_last_and_take_no_room_from_warnings():
    note = Sentence.FILE_ISSUE(issue="'hb' has a value that may be a code. " * 12)
    warnings = [Sentence.OTHER_QUESTIONS(questions=count) for count in range(1, 5)]
    _, items = shown([note, *warnings])
    assert items == [each.text.strip() for each in (*warnings, note)]

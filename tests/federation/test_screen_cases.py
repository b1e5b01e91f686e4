"""A sentence is on the approval screen when its case holds, and not in a case that is like it."""

from pathlib import Path

import pytest

from fedchi2_flwr.screen_sentences import Sentence
from tests.support.protocols import Federated

RULES = 'methods = ["exact", "table", "private"]\ntotal-epsilon = 3\nrequire-approval = true\n'
FILES = ["x,y,age\n"] * 5
LEVELS = {"x": ["f", "m"], "y": ["no", "yes"]}
TABLE = {"x": "x", "y": "y", "method": "table", "variables": LEVELS}
CHECKED = TABLE | {"min_cell": 5}
NOISY = TABLE | {"epsilon": 1}
OF_THREE = TABLE | {"participants": ["Site0", "Site1", "Site2"]}


def of_age(outside):
    age = {"edges": [60], "range": [18, 99], "outside": outside}
    return TABLE | {"x": "age", "variables": LEVELS | {"age": age}}


# A statement, a study that has it, and one that has not.
CASES = [
    (Sentence.ASKS(analyst="Ada", sites="Site0, Site1, and Site2"), OF_THREE, TABLE),
    (Sentence.THIRD_SITE(), OF_THREE, TABLE),
    (Sentence.MASKED(), TABLE, None),
    (Sentence.FAULT(), TABLE, None),
    (Sentence.TWO_KEEPERS(), CHECKED, TABLE),
    (Sentence.KEEPER_VERDICTS(), CHECKED, TABLE | {"method": "exact"}),
    (Sentence.BUDGET(total=3), NOISY, TABLE),
    (Sentence.UNREADABLE_FILE(), NOISY, TABLE),
    (Sentence.NOISE_COLLUDERS(sites=2), NOISY | {"colluding": 0.3}, NOISY | {"colluding": 0.2}),
    (Sentence.COLLUDERS(sites=2), TABLE | {"colluding": 0.3}, TABLE | {"colluding": 0.2}),
    (Sentence.RANGE_STOPS(names="'age'"), of_age("stop"), of_age("clip")),
]


@pytest.mark.parametrize(
    ("statement", "study", "other"), CASES, ids=[case[0].sentence.name for case in CASES]
)
def test_case(statement, study, other):
    sites = Federated(Path("sites"), FILES, RULES)
    assert (statement.sentence, statement.text) in shown(sites, study)
    if other:
        assert (statement.sentence, statement.text) not in shown(sites, other)


def shown(sites, study):
    sections = sites.screen_sections(**study).values()
    return [(each.sentence, each.text) for section in sections for each in section]

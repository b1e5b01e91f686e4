"""A Table 1 at sites that require differential privacy."""

from pathlib import Path

import numpy as np

from fedchi2_flwr.stats.range_terms import UNIT
from tests.support.protocols import RESULT, Federated, totals_seen

RULES = "require-privacy = true\nmethods = ['private']\ntotal-epsilon = 2\n"
FILE = "arm,age,sex\n" + "".join(f"{'AB'[i % 2]},{40 + i % 31},{'FFM'[i % 3]}\n" for i in range(90))
VARIABLES = {"arm": ["A", "B"], "age": {"range": [18, 100], "outside": "clip"}, "sex": ["F", "M"]}
EXACT = {"analysis": "table1", "y": "arm", "columns": ["age", "sex"], "variables": VARIABLES}
STUDY = EXACT | {"epsilon": 1}


def test_the_whole_table_is_charged_once_until_the_budget_is_spent(deploy):
    sites = deploy([FILE] * 3, RULES)
    assert "requires differential privacy" in sites.outcome(**EXACT)
    result = sites.run(**STUDY)
    assert "(ε = 1, δ = 1e-06)-differentially private" in result.disclosure
    for site in sites.numbers:
        assert [(e["epsilon"], e["delta"]) for e in sites.log(site, "spent")] == [(1, 1e-6)]
    assert sites.outcome(**STUDY) == RESULT
    assert "too little of its privacy budget" in sites.outcome(**STUDY)
    assert len(sites.log(0, "spent")) == 2


def test_min_cell_allows_it_only_beside_the_word_private(deploy):
    rules = "min-cell = 5\ntotal-epsilon = 2\n"
    assert "does not name 'private'" in deploy([FILE] * 3, rules).outcome(**STUDY)
    assert deploy([FILE] * 3, rules + "methods = ['private']").outcome(**STUDY) == RESULT


def test_nothing_but_noisy_sums_leaves_whatever_one_record_holds(deploy, monkeypatch):
    totals = totals_seen(monkeypatch)
    odd = "A,999,X\nB,old,F\nC,1e300,\n,<5,M\nB,-99,Total\nA,1e999,f\n"
    seen = []
    for first in (FILE, FILE + odd, "arm,age,sex\nA,50,F\n"):
        sites = deploy([first, FILE, FILE], RULES)
        result = sites.run(**STUDY)
        assert result.excluded is None
        assert all(notice.code.endswith("swamped") for notice in result.notices)
        seen.append(sorted(sites.replies()))
        # Two groups have four numbers for age and three for sex. All before those are flags.
        flags, sums = np.split(totals[-1].plain, [-14])
        assert not flags.any()
        assert (sums % UNIT != 0).sum() >= 13
    assert seen[0] == seen[1] == seen[2]


def test_the_screen_says_what_is_opened_and_what_the_noise_does_not_cover():
    screen = Federated(Path("sites"), [FILE] * 3, RULES).approval_screen(**STUDY)
    assert "counts with noise added, those of missing values included" in screen
    assert "mean and SD of 'age' with noise added" in screen
    assert screen.count("ε = 1 and δ = 1e-06") == 1
    assert "until this site's noisy answers have spent ε = 2 in all" in screen
    assert "even if it is one record" not in screen
    assert "Small pooled counts can be revealed" not in screen
    assert "One malformed line stops the study. So can a number such as 1,234" in screen


def test_a_file_that_cannot_be_read_still_stops_the_study(deploy):
    for line in ("A,50,F,one too many\n", 'A,"1,234",F\n'):
        assert deploy([FILE + line, FILE, FILE], RULES).outcome(**STUDY) != RESULT

"""The keepers' verdicts on a Table 1 spelled the record of a group of one."""

import numpy as np
import pandas as pd

from fedchi2_flwr import table1
from fedchi2_flwr.secagg import range_check

LEVELS = {"arm": ["a", "b"], "hiv": ["no", "yes"], "stage": ["I", "II", "III"]}


def hits_of_each_question(monkeypatch, *records):
    """Return all that keeper c sees, if group b has these records. Keepers a and b see less."""
    seen = []
    judge = range_check.judge

    def watched(seal, checkers, number, probe, boxes):
        tags_of_a, tags_of_b = (
            np.frombuffer(range_check.open_box(seal, keeper, number, box), "S16")
            for keeper, box in zip(checkers, boxes, strict=False)
        )
        seen.append(np.bincount(np.sort(probe.all_groups), np.isin(tags_of_b, tags_of_a)).tolist())
        return judge(seal, checkers, number, probe, boxes)

    others = [("a", LEVELS["hiv"][i % 2], LEVELS["stage"][i % 3], i) for i in range(60)]
    rows = others + [("b", *record) for record in records]
    frame = pd.DataFrame(rows, columns=[*LEVELS, "visits"])
    sites = [frame[site::3] for site in range(3)]
    with monkeypatch.context() as patched:
        patched.setattr(range_check, "judge", watched)
        table1(sites, y="arm", columns=list(frame)[1:], numeric=["visits"], variables=LEVELS)
    assert len(seen) == 2
    return seen


def test_all_small_groups_look_alike_to_the_keepers(monkeypatch):
    first = hits_of_each_question(monkeypatch, ("yes", "I", 1))
    for records in (
        [("no", "III", 0)],
        [(None, None, None)],
        [("no", "I", 5), ("yes", "I", 900), ("yes", None, None), ("yes", "II", 5)],
    ):
        assert hits_of_each_question(monkeypatch, *records) == first

"""Pooled tables taken through a release in clear, for rules that the whole runs do not reach."""

import numpy as np

from fedchi2_flwr.releases.rounds import OFFERS, Request, Round
from fedchi2_flwr.secagg import range_check, squaring, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.site.counting import ArraySource
from fedchi2_flwr.wire import codec
from tests.wire.recording import described

CELLS = {"type": "CheckedCells", "min_cell": 5}
STATISTIC = {"type": "CheckedStatistic", "min_cell": 5, "resolution": 1e-4}
SEALED = {"type": "SealedCells", "resolution": 1e-4}

STACK = [[[9, 4, 6], [6, 7, 8], [5, 8, 7]], [[7, 2, 9], [5, 9, 5], [8, 8, 7]]]


def _large(changes, base=None):
    """Return a 7×7 table, which has 36 degrees of freedom, with some cells changed."""
    table = 20 + np.arange(49).reshape(7, 7) % 11 if base is None else base
    for place, count in changes.items():
        table[place] = count
    return table.tolist()


# What each shows, the release, the pooled counts, and any further fields of the question.
CASES = [
    ("nothing small", CELLS, [[9, 5], [0, 7], [6, 8]], {}),
    ("two failed rows hide each other", CELLS, [[9, 3], [8, 7], [2, 4], [6, 8]], {}),
    ("an empty row is never added", CELLS, [[9, 3], [8, 7], [6, 0], [0, 0]], {}),
    ("a small column loses the table", CELLS, [[9, 1], [8, 2], [6, 0]], {}),
    ("rare rows at their most", CELLS, [[4, 0], [9, 8], [4, 0], [6, 7]], {}),
    ("rare rows at their most, with a failed anchor", CELLS, [[4, 0], [9, 8], [4, 0], [2, 7]], {}),
    ("rare rows at their least", CELLS, [*[[1, 0]] * 5, [9, 8], [6, 7]], {}),
    ("a histogram", CELLS, [12, 3, 0, 9, 7], {}),
    ("layers are checked apart", CELLS, STACK, {}),
    ("one row is left, so there is no statistic", STATISTIC, [[9, 3], [8, 7]], {}),
    ("a stack under min_cell", STATISTIC, STACK, {}),
    ("a large table's small cell is spared", STATISTIC, _large({(2, 3): 1}), {}),
    ("a large table's rare row", STATISTIC, _large({2: [1, 0, 0, 2, 0, 0, 0], (4, 4): 1}), {}),
    ("a hollow large table", STATISTIC, _large({(2, 3): 1}, 30 * np.eye(7, dtype=int)), {}),
    ("a spared cell that is too heavy", STATISTIC, _large({2: [1, 0, 0, 2, 0, 3, 0]}), {}),
    ("an empty level", SEALED, [[9, 0, 4], [0, 0, 0], [6, 0, 7]], {}),
    ("a stack leaves out its last rows and columns", SEALED, STACK, {}),
    ("a stack with the same totals", SEALED, STACK, {"same_totals": True}),
]


def recorded():
    """Return the vector of each case."""
    return [_case(*case) for case in CASES]


def _case(about, release, counts, fields):
    plan = {
        "question": {"shape": list(np.shape(counts)), **fields},
        "releases": [{**release, "tables": [[]]}],
    }
    quorum = {"started": 3, "fewest": 3, "colluders": 0}
    offer = OFFERS.decode(codec.encode({"plan": plan, "quorum": quorum}))
    current = Round(offer.plan, offer.quorum, Request())
    values = current.contribute(ArraySource(lambda: counts))
    return {
        "about": about,
        "plan": plan,
        "counts": counts,
        "plain": values.plain.view(np.int64).tolist(),
        "sealed": values.sealed[0].tolist(),
        **kept_in_clear(current, values),
    }


def kept_in_clear(current, values):
    """Return what the keepers would find and open of a round's pooled values, before rounding."""
    plain = values.plain.view(np.int64)
    low_words = values.sealed[0]
    case = {}
    checked = np.zeros(0, np.int64)
    if current.suppression:
        verdicts = []
        for _ in range(range_check.PASSES):
            verdicts.append(current.suppression.probe(verdicts, low_words).verdict_in_clear())
        checked = range_check.in_clear(current.suppression, low_words)
        case["verdicts"] = [verdict.astype(int).tolist() for verdict in verdicts]
        case["checked"] = checked.tolist()
    if current.has_squares:
        (form,) = current.forms(plain, checked)
        reply, *_ = squaring.shares_in_clear([form], values.sealed)
        weighted = Vectors.from_bytes(reply.values, Layout(0, int(form.is_weighted.sum()))).sealed
        (outputs,) = squaring.by_form([form], wide.to_integers(weighted))
        case["forms"] = [described(form)]
        case["outputs"] = [str(output % 2**128) for output in outputs]
    return case

"""Neither the server nor any one keeper sees an event time, a histogram or a risk set.

Every row stands for a large and odd number of records, so each sealed count can be searched for.
Each search is also shown to find its counts in a run that is made to send them.
"""

from collections import defaultdict

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.common.serde import message_to_proto

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, secure_sum_mod
from fedchi2_flwr.releases.summands.ordered.curve_openings import PointOpenings
from fedchi2_flwr.secagg.calculator import lookup, ring
from tests.support.followed import followed
from tests.support.grids import RecordingGrid
from tests.support.protocols import totals_seen

SITES = 4
KEEPERS = (0, 1, 2)
UNIT = 10_000
RNG = np.random.default_rng(0)
# Only even multiples of the unit are times, so each can move without passing another.
FRAME = followed(RNG, 48, sites=SITES, scale=5).assign(
    time=lambda own: (2 * own.time.clip(upper=14) + 2) * UNIT,
    weight=RNG.integers(2**19, 2**20, 48) | 1,
)
STUDY = {
    "analysis": "survival",
    "time": "time",
    "y": "event",
    "x": "group",
    "times": [9.5 * UNIT, 19.5 * UNIT],
    "variables": {"event": [0, 1], "group": [0, 1]},
    "min_cell": 5,
}


class Views:
    """One study under real seal, and all that each party handled in it.

    Attributes
    ----------
    messages, totals
        The bytes that the server sent or got, and the sums that it made of them.
    numbers
        For each keeper, what it read from a box or from its memory, what it put together from two
        halves to multiply, and what its lookups gave.
    """

    def __init__(self, frame, monkeypatch, **settings):
        self.numbers = defaultdict(list)
        with monkeypatch.context() as patch:
            self.totals = totals_seen(patch)
            self._record(patch, ring, "from_bytes", lambda _, read: [read])
            self._record(patch, ring, "product", lambda given, _: given[1:])
            self._record(patch, lookup, "resolve", lambda _, words: [words << ring.FRACTION_BITS])
            grid = self._grid(frame)
            strategy = FedChi2Strategy(clients=SITES, keepers=KEEPERS, **STUDY | settings)
            self.result = strategy.start(grid)
        both_ways = grid.sent + grid.received
        self.sizes = [len(message_to_proto(own).content.SerializeToString()) for own in both_ways]
        self.messages = b"".join(message_to_proto(own).SerializeToString() for own in both_ways)

    def seen_by_server(self, values):
        """Return the values that occur as an integer or a float of 8 bytes, in either order."""
        sums = [np.append(total.plain.view(np.uint64), total.sealed) for total in self.totals]
        data = self.messages + np.concatenate(sums).tobytes()
        words = [np.frombuffer(data, "<u8", len(data) // 8 - 1, start) for start in range(8)]
        words = np.concatenate(words)
        values = np.array(sorted(values))
        forms = [values.astype(kind).view("<u8") for kind in ("<i8", ">i8", "<f8", ">f8")]
        return set(values[np.isin(forms, words[np.isin(words, forms)]).any(axis=0)].tolist())

    def seen_by_keeper(self, keeper, values):
        """Return the values that one of the keeper's numbers is nearest to, or its negative."""
        numbers = np.concatenate([np.ravel(own) for own in self.numbers[keeper]])
        assert len(numbers) > 1_000
        half = 2 ** (ring.FRACTION_BITS - 1)
        both = (ring.reduced(sign * numbers + half) >> ring.FRACTION_BITS for sign in (1, -1))
        return values & set().union(*both)

    def _record(self, patch, module, name, pick):
        function = getattr(module, name)

        def recorded(*given):
            returned = function(*given)
            self.numbers[self._node] += pick(given, returned)
            return returned

        patch.setattr(module, name, recorded)

    def _grid(self, frame):
        def client(context):
            own = frame[frame.site == context.node_id]
            return FedChi2Client.from_records(own, weight="weight").to_client()

        def note_the_node(message, context, call_next):
            self._node = context.node_id
            return call_next(message, context)

        return RecordingGrid(ClientApp(client, mods=[note_the_node, secure_sum_mod]), SITES)


def sealed_counts(frame):
    """Return the histograms' cells and the risk sets: by group or not, and by site or not."""
    cells, risk_sets = set(), set()
    for by in (["group"], ["site"], ["group", "site"], lambda _: 0):
        for _, own in frame.groupby(by):
            by_time = own.groupby("time").weight.sum()
            cells |= {*by_time, *own.groupby(["time", "event"]).weight.sum()}
            risk_sets |= set(by_time[::-1].cumsum())
    # The groups' sizes are opened, and so is their total.
    sizes = frame.groupby("group").weight.sum()
    opened = {*sizes, sizes.sum()}
    return cells - opened, risk_sets - opened


CELLS, RISK_SETS = sealed_counts(FRAME)


@pytest.mark.slow
@pytest.mark.parametrize("by_site", [False, True], ids=["pooled", "within sites"])
def test_no_party_sees_a_time_or_a_sealed_count(monkeypatch, by_site):
    views = Views(FRAME, monkeypatch, stratify_by_site=by_site)
    assert views.result.dof == 1
    medians = {curve.median for curve in views.result.curves}
    assert not views.seen_by_server(CELLS | RISK_SETS | set(FRAME.time.astype(int)) - medians)
    for keeper in KEEPERS:
        assert not views.seen_by_keeper(keeper, CELLS | RISK_SETS)

    # The same is opened if all other times move, and so every class has other counts.
    stays = FRAME.time.isin([*medians, FRAME.time.min()])
    moved = FRAME.assign(time=FRAME.time.where(stays, FRAME.time + UNIT))
    twin = Views(moved, monkeypatch, stratify_by_site=by_site)
    assert (moved.time != FRAME.time).sum() > 20
    assert twin.totals[-1].openings == views.totals[-1].openings
    assert twin.sizes == views.sizes


@pytest.mark.slow
def test_the_search_would_find_risk_sets_that_were_opened(monkeypatch):
    add_openings = PointOpenings.__init__

    def with_risk_sets(self, stage, sets, *others):
        add_openings(self, stage, sets, *others)
        stage.open(sets.at_risk, 1, limit=None)
        stage.open(sets.events, 1, limit=None)

    monkeypatch.setattr(PointOpenings, "__init__", with_risk_sets)
    # Sites in one process remember a plan's program, so this one gets a plan of its own.
    views = Views(FRAME, monkeypatch, times=[7.5 * UNIT], min_cell=0)
    for counts in (CELLS, RISK_SETS):
        assert len(views.seen_by_server(counts)) > 10
        assert max(len(views.seen_by_keeper(own, counts)) for own in KEEPERS) > 10
    # A time would be found too, as the study's own are.
    assert views.seen_by_server({int(7.5 * UNIT)})


@pytest.mark.slow
def test_the_search_would_find_risk_sets_that_were_multiplied_unmasked(monkeypatch):
    monkeypatch.setattr("fedchi2_flwr.secagg.calculator.workings._Turn.masks", _no_masks)
    views = Views(FRAME, monkeypatch, min_cell=0)
    # The third keeper only deals.
    assert sum(len(views.seen_by_keeper(own, RISK_SETS)) > 10 for own in KEEPERS) == 2


def _no_masks(turn, peer, product):
    return tuple(np.zeros(factor.shape, object) for factor in product.operands)

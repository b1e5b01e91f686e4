"""The server's side of masked averaging: one sum after another, on keys that are set up ahead.

Theory of operation
-------------------
Each mean is one secure sum (`secagg`), with that protocol's assumptions: the server follows it, and
learns the total and who is in it. A sum takes four exchanges, of which the first two only set up
keys. So a session sets up keys for a series of up to 64 sums, and each then takes two exchanges.
Every sum has pair keys and masks of its own. Ten rounds that train and evaluate on the same clients
are 20 sums, in 2 + 2 · 20 exchanges where they would take 80.

A new session starts when the clients change, a sum fails or the keys run out. `close` has the nodes
forget what is left. See "Training" in `docs/internals/protocol.md`, and "The secure sum" in
`docs/internals/security.md`.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from flwr.app import RecordDict
from flwr.serverapp import Grid

from fedchi2_flwr.engine.session import CLOSE_SECONDS, Session
from fedchi2_flwr.errors import DropoutError, FedChi2Error, ProtocolError
from fedchi2_flwr.flower.grid_transport import GridTransport
from fedchi2_flwr.releases.catalog import SumSeries
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.study_wide import Participation
from fedchi2_flwr.training import addressing
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Envelope
from fedchi2_flwr.wire.messages import Close

NOT_WRAPPED_HINT = "is the ClientApp wrapped in with_averaging?"

_MOST_SUMS = 64
# A sample serves to train and to evaluate, and perhaps to try again with a wider plan.
_SUMS_FOR_A_SAMPLE = 4


class NobodyAnswersError(DropoutError):
    """Not one node speaks the protocol."""


@dataclass
class _Series:
    """A session, and how far it has come in the sums that it has keys for."""

    session: Session
    plan: Plan
    sums_done: int = 0


class MaskedSums:
    """The masked sums of one run. No session sets up keys for more than `expected_sums`.

    Attributes
    ----------
    present
        The nodes that stayed to the end of the latest sum, or to its failure.
    included
        Those whose uploads are in it, if it got as far as unmasking.
    is_bound
        Whether that sum's masks were bound to what the nodes were sent.
    may_be_open
        Whether its clients were asked for their shares. A failure does not take those back.
    """

    def __init__(self, grid: Grid, participation: Participation, expected_sums: int) -> None:
        self.present: frozenset[int] = frozenset()
        self.included: frozenset[int] = frozenset()
        self.is_bound = False
        self.may_be_open = False
        self._grid = grid
        self._participation = participation
        self._expected_sums = expected_sums
        # The transport reads this dictionary, and sends a node its entry when it asks for an input.
        self._contents: dict[int, RecordDict] = {}
        self._transport = GridTransport(
            grid, addressing.MESSAGE_TYPE, self._contents, NOT_WRAPPED_HINT
        )
        self._series: _Series | None = None
        self._holding_secrets: set[int] = set()

    def add_up(
        self, contents: Mapping[int, RecordDict], length: int, needs_all: bool = False
    ) -> tuple[Counts, set[int]]:
        """Send each node its message. Return the sum of `length` words, and the nodes in it.

        With `needs_all`, a sum that lacks a node fails before anything is unmasked.
        """
        self.may_be_open = False
        if self._series is None or not self._series.session.can_go_on_with(contents):
            self._series = self._new_series(contents)
        series = self._series
        session = series.session
        request = Request(number=series.sums_done, length=length)
        current = Round(series.plan, session.quorum, request)
        self._contents.update(contents)
        self._holding_secrets |= contents.keys()
        unmaskings_before = session.unmaskings
        try:
            (opened,) = current.split(session.add_up(current, needs_all))
        except ProtocolError as error:
            self._series = None
            if session.bytes_up == 0:
                raise NobodyAnswersError(str(error)) from None
            raise
        finally:
            self._contents.clear()
            self.present = session.present
            self.included = frozenset(session.included)
            self.is_bound = session.is_bound
            self.may_be_open = session.unmaskings > unmaskings_before
            if session.bytes_up:
                # So the app is wrapped, whatever goes wrong in a later session.
                self._transport = replace(self._transport, setup_hint="")
        series.sums_done += 1
        return opened.plain, session.included

    def start_anew(self, participation: Participation) -> None:
        """Have the next sum set up new keys, and run on these terms."""
        self._participation = participation
        self._series = None

    def close(self) -> None:
        """Have the nodes forget the keys that no sum has used."""
        nodes = self._holding_secrets.intersection(self._grid.get_node_ids())
        self._series = None
        self._holding_secrets = set()
        if not nodes:
            return
        envelopes = dict.fromkeys(nodes, Envelope(codec.encode(Close())))
        timeout = min(self._participation.timeout, CLOSE_SECONDS)
        # The run has its outcome by now, and a failure here must not take its place.
        with suppress(FedChi2Error):
            list(self._transport.deliver("close", envelopes, timeout))

    def _new_series(self, contents: Mapping[int, RecordDict]) -> _Series:
        # The next round will draw another sample, so keys for many sums would be wasted on it.
        is_sample = len(contents) < len(list(self._grid.get_node_ids()))
        count = min(self._expected_sums, _SUMS_FOR_A_SAMPLE if is_sample else _MOST_SUMS)
        session = Session(self._transport, contents, self._participation)
        return _Series(session, Plan(releases=(SumSeries(count=count),)))

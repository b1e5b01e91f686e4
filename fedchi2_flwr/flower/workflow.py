"""Another app's own exact sums, over a Flower grid."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Unpack

import numpy as np
from flwr.app import RecordDict
from flwr.serverapp import Grid
from numpy.typing import NDArray

from fedchi2_flwr.engine.session import Reporter, Session
from fedchi2_flwr.flower import grid_transport, node_wait
from fedchi2_flwr.flower.fleet_grid import fleet_round
from fedchi2_flwr.keywords import ParticipationKeywords
from fedchi2_flwr.releases.catalog import CustomSum, Positive
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.releases.rounds import Request, Round
from fedchi2_flwr.secagg import fixedpoint
from fedchi2_flwr.study.settings import converted, parse
from fedchi2_flwr.study.study_wide import Participation


@dataclass(frozen=True, eq=False)
class SecureSum:
    """An exact sum, and the ids of the nodes whose values are in it."""

    values: NDArray[np.int64] = field(repr=False)
    clients: tuple[int, ...]


class SecureSumWorkflow:
    """Exact sums of whole numbers, of which the server sees only the total.

    Parameters
    ----------
    progress : callable, optional
        Called with an object that has `exchange`, `stage`, `replies` and `asked`.
    **federation
        `clients` (how many nodes to wait for), `min_clients`, `max_dropout`, `colluding`,
        `keepers`, `allow_refusals` and `timeout` (seconds per exchange).

    Raises
    ------
    InputError
        If a setting is unknown or out of range.

    References
    ----------
    Bell et al., "Secure Single-Server Aggregation with (Poly)Logarithmic Overhead".

    Examples
    --------
    >>> from flwr.app import Message, RecordDict
    >>> from flwr.clientapp import ClientApp
    >>> from fedchi2_flwr import LocalGrid, contribute, secure_sum_mod
    >>> app = ClientApp()
    >>> @app.query("beds", mods=[secure_sum_mod])
    ... def beds(message, context):
    ...     contribute([100 + context.node_id])
    ...     return Message(RecordDict(), reply_to=message)
    >>> workflow = SecureSumWorkflow(clients=3)
    >>> workflow.sum(LocalGrid(app, 3), "query.beds", length=1, bound=1000).values.tolist()
    [303]
    """

    def __init__(
        self, *, progress: Reporter | None = None, **federation: Unpack[ParticipationKeywords]
    ) -> None:
        self.federation = parse(Participation, federation)
        self.progress = progress

    def sum(
        self,
        grid: Grid,
        message_type: str,
        *,
        length: int,
        bound: int,
        content: RecordDict | None = None,
        nodes: Sequence[int] | None = None,
    ) -> SecureSum:
        """Add up what each node's handler for `message_type` passes to `contribute`.

        Parameters
        ----------
        grid : Grid
            The ServerApp's grid, or a `LocalGrid`.
        message_type : str
            Such as "query.beds". Its handler needs `secure_sum_mod`.
        length, bound : int
            Each node gives `length` whole numbers of magnitude up to `bound`.
        content : RecordDict, optional
            What the handler is sent.
        nodes : sequence of int, optional
            Who takes part. By default, all nodes.

        Returns
        -------
        SecureSum
            The exact `values`, and the `clients` whose numbers are in them.

        Raises
        ------
        InputError
            If the sum could pass 2^63.
        ProtocolError
            If too many nodes leave or refuse. A value past the bound is never clipped.
        """
        length = converted("length", Positive, length)
        bound = converted("bound", Positive, bound)
        if nodes is None:
            nodes = self.wait_for_nodes(grid)
        fixedpoint.check_integer_bound(bound, len(nodes))
        contents = dict.fromkeys(nodes, content) if content else None
        transport = grid_transport.GridTransport(grid, message_type, contents)
        session = Session(transport, nodes, self.federation, self.progress)
        plan = Plan(releases=(CustomSum(length=length, bound=bound),))
        only_round = Round(plan, session.quorum, Request())
        with session.closing_on_failure(), fleet_round(grid, "sum", nodes) as counted:
            total = session.add_up(only_round)
            (opened,) = only_round.split(total)
            counted.update(session.included)
        return SecureSum(opened.plain, tuple(sorted(session.included)))

    def wait_for_nodes(self, grid: Grid) -> list[int]:
        """Return the ids of the nodes, once `clients` of them have connected."""
        return node_wait.wait_for_nodes(grid, self.federation.clients, self.federation.timeout)

"""The server's side of a study, as a Flower strategy.

A study is a few secure sums, and each of them is one fit round:

1. `configure_fit` says what the clients are to add up next.
2. The session runs the secure sum, which takes several exchanges of messages.
3. `aggregate_fit` gets the total. From it the runner plans the next sum, or makes the result.

Flower 1.42's own loops make a single exchange between steps 1 and 3. So the strategy drives its
rounds itself: all of them in `start`, or one at a time in `fit_workflow`.
"""

import os
from dataclasses import dataclass, replace
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, Unpack, cast, overload

from flwr.app import Context
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar, Status
from flwr.server import ClientManager, LegacyContext, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy
from flwr.serverapp import Grid
from typing_extensions import TypeVar, override

from fedchi2_flwr.engine.finishing import finished, open_ledger
from fedchi2_flwr.engine.keeper_account import with_keepers
from fedchi2_flwr.engine.runner import Runner, gathered
from fedchi2_flwr.engine.session import Reporter, Session
from fedchi2_flwr.engine.study import Study, study_from
from fedchi2_flwr.errors import ProtocolError
from fedchi2_flwr.flower.fleet_grid import fleet_round
from fedchi2_flwr.flower.grid_transport import GridTransport
from fedchi2_flwr.flower.internals import GridClientProxy
from fedchi2_flwr.flower.node_wait import wait_for_nodes
from fedchi2_flwr.keywords import AnalysisKeywords, StrategyKeywords
from fedchi2_flwr.releases.rounds import Round, Total
from fedchi2_flwr.results.kinds import (
    AnyResult,
    BatchResult,
    Chi2Result,
    RegressionResult,
    SurvivalResult,
    Table1Result,
)
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.study.study_wide import Participation

# The kind of result. A subclass or an annotation that names none leaves it unchecked.
ResultT = TypeVar("ResultT", bound=AnyResult, covariant=True, default=Any)

if TYPE_CHECKING:

    class _Gives(Generic[ResultT]): ...

else:

    class _Gives:
        """Stands in for `Generic`, with which `class X(Generic[T], FedChi2Strategy)` would fail."""

        __class_getitem__ = classmethod(GenericAlias)


_NO_PARAMETERS = Parameters([], "")
_NEEDS_WORKFLOW = (
    "FedChi2Strategy runs only through the secure sum: call strategy.start(grid), or use "
    "DefaultWorkflow(fit_workflow=strategy.fit_workflow)"
)


@dataclass
class _RoundIns(FitIns):
    """The instructions of a round, which are the same for every client."""

    round: Round


@dataclass
class TotalRes(FitRes):
    """The one result of a round. No client has a result of its own."""

    round: Round
    total: Total


@dataclass(frozen=True)
class _Running:
    """A study that has begun: the session that runs its sums, and the runner that plans them."""

    grid: Grid
    session: Session
    runner: Runner


class FedChi2Strategy(Strategy, _Gives[ResultT]):
    """A federated χ² test, as a Flower strategy. Each instance runs once.

    A type checker infers the kind of result from `analysis`. A subclass can name it, as in
    `class Logged(FedChi2Strategy[Chi2Result])`.

    Parameters
    ----------
    study : str or path, optional
        A study file. Keywords win over it.
    progress : callable, optional
        Called as replies arrive; see `SecureSumWorkflow`.
    **settings
        `shape=(rows, columns)` for clients that supply arrays, or `x` and `y` for clients that
        supply records, and any other setting in `docs/reference.md`.

    Raises
    ------
    InputError
        If a setting is unknown, out of range, or does not go with another.

    See Also
    --------
    chi2_contingency : The same test in this process, with its formula and sources.

    Examples
    --------
    >>> from flwr.clientapp import ClientApp
    >>> from fedchi2_flwr import FedChi2Client, LocalGrid, with_fedchi2
    >>> app = with_fedchi2(ClientApp(), lambda context: FedChi2Client(lambda: [[8, 3], [4, 7]]))
    >>> FedChi2Strategy(shape=(2, 2), clients=3).start(LocalGrid(app, 3)).n
    66
    """

    _running: _Running | None = None
    _next_round: Round | None = None
    _result: AnyResult | None = None

    @overload
    def __init__(
        self: "FedChi2Strategy[Chi2Result]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["test", "heterogeneity"] = ...,
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[BatchResult]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["screen", "select"],
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[Table1Result]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["table1"],
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[RegressionResult]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["regression"],
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[SurvivalResult]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["survival"],
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[Chi2Result | BatchResult]",
        study: None = None,
        *,
        progress: Reporter | None = None,
        analysis: Literal["fit"],
        **settings: Unpack[AnalysisKeywords],
    ) -> None: ...
    @overload
    def __init__(
        self: "FedChi2Strategy[AnyResult]",
        study: str | os.PathLike[str] | None = None,
        *,
        progress: Reporter | None = None,
        **settings: Unpack[StrategyKeywords],
    ) -> None: ...
    def __init__(
        self,
        study: str | os.PathLike[str] | None = None,
        *,
        progress: Reporter | None = None,
        **settings: Unpack[StrategyKeywords],
    ) -> None:
        self._adopt(study_from(RawSettings(study, settings)), progress)

    @classmethod
    def of(cls, study: Study, progress: Reporter | None = None) -> Self:
        """Make a strategy for a study that is parsed already. It is not part of the public API."""
        strategy = cls.__new__(cls)
        strategy._adopt(study, progress)
        return strategy

    @property
    def num_rounds(self) -> int:
        """The most fit rounds that the study can take, for `ServerConfig`."""
        return self._most_rounds

    @property
    def federation(self) -> Participation:
        """The settings of who takes part: how many nodes, how many may leave, and the timeout."""
        return self._study.common.participation

    @property
    def result(self) -> ResultT:
        """What `start` returns. Under `fit_workflow`, read it after the last round."""
        if self._result is None:
            raise ProtocolError(
                f"there is no result yet; the study takes up to {self._most_rounds} rounds"
            )
        return cast(ResultT, self._result)

    def start(self, grid: Grid) -> ResultT:
        """Run the whole study on the grid's nodes.

        Returns
        -------
        Chi2Result, BatchResult, Table1Result, RegressionResult, SurvivalResult or StudyResult
            For one test, for a batch, for a Table 1, and for a study with several `analyses`.
            A type checker cannot see into a study file, so narrow its result with `isinstance`.

        Raises
        ------
        ProtocolError
            If a site refuses, or too many leave.
        """
        if self._running is not None:
            raise ProtocolError("this strategy has already run; make a new one")
        session = self._begin(grid)
        manager = SimpleClientManager()
        for node in session.nodes:
            manager.register(GridClientProxy(node, grid, grid.run.run_id))
        for server_round in range(1, self._most_rounds + 1):
            self._fit_round(server_round, manager)
        return self.result

    def fit_workflow(self, grid: Grid, context: Context) -> None:
        """Run one fit round, for `DefaultWorkflow(fit_workflow=strategy.fit_workflow)`."""
        if not isinstance(context, LegacyContext):
            raise TypeError("fit_workflow needs a LegacyContext; otherwise use start(grid)")
        if self._running is None:
            self._begin(grid)
        server_round = self._next_round.request.number + 1 if self._next_round else 0
        self._fit_round(server_round, context.client_manager)

    @override
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Address the next round's request to every client, or to none when the study is done."""
        if self._running is None:
            raise ProtocolError(_NEEDS_WORKFLOW)
        if self._next_round is None:
            return []
        instructions = _RoundIns(_NO_PARAMETERS, {}, self._next_round)
        return [(proxy, instructions) for proxy in client_manager.all().values()]

    @override
    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Take the round's total, which every result carries, and plan the next round."""
        summed = results[0][1] if results else None
        if self._running is None or not isinstance(summed, TotalRes):
            raise ProtocolError(_NEEDS_WORKFLOW)
        runner = self._running.runner
        runner.accept(summed.total)
        self._next_round = runner.round
        if runner.results:
            self._result = finished(_with_traffic(runner, self._running.session), self._study)
        return None, {}

    @override
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        """Return empty parameters. Given None, Flower would ask a client for its model."""
        return _NO_PARAMETERS

    @override
    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """Ask no client: a test has no model to evaluate."""
        return []

    @override
    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return None, {}

    @override
    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None

    def _adopt(self, study: Study, progress: Reporter | None) -> None:
        self._study = study
        self._progress = progress
        self._most_rounds = study.planned().plan.most_rounds

    def _begin(self, grid: Grid) -> Session:
        """Wait for the nodes, and plan the first round for them."""
        # A ledger that cannot be opened must stop the run before any site is asked.
        open_ledger(self._study)
        nodes = wait_for_nodes(grid, self.federation.clients, self.federation.timeout)
        session = Session(GridTransport(grid), nodes, self.federation, self._progress)
        runner = Runner(self._study, session.quorum)
        self._running = _Running(grid, session, runner)
        self._next_round = runner.round
        return session

    def _fit_round(self, server_round: int, manager: ClientManager) -> None:
        """Run one sum, and repeat it while the discovery of levels needs more room.

        The repeats stay within one fit round, because `num_rounds` is fixed before the run.
        """
        self._run_sum(server_round, manager)
        while self._next_round and self._next_round.request.growth:
            self._run_sum(server_round, manager)

    def _run_sum(self, server_round: int, manager: ClientManager) -> None:
        """Run the sum that `configure_fit` asks for, and give its total to `aggregate_fit`."""
        addressed = self.configure_fit(server_round, _NO_PARAMETERS, manager)
        if not addressed or self._running is None:
            return
        session = self._running.session
        _, instructions = addressed[0]
        if not isinstance(instructions, _RoundIns):
            raise ProtocolError("configure_fit must return the instructions of FedChi2Strategy")
        # A round that fails is never asked again.
        self._next_round = None
        on_fleet = fleet_round(self._running.grid, "sum", session.nodes, of=self._most_rounds)
        with session.closing_on_failure(), on_fleet as counted:
            summed = TotalRes(
                status=Status(Code.OK, ""),
                parameters=_NO_PARAMETERS,
                num_examples=0,
                metrics={},
                round=instructions.round,
                total=session.add_up(instructions.round),
            )
            finishers = [proxy for proxy, _ in addressed if proxy.node_id in session.included]
            self.aggregate_fit(server_round, [(proxy, summed) for proxy in finishers], [])
            counted.update(session.included)


def _with_traffic(runner: Runner, session: Session) -> AnyResult:
    """Return the runner's result, with the session's traffic, keepers and notices."""
    notices = session.notices()
    parts = []
    for part in runner.results:
        measured = replace(
            part,
            data_releases=session.data_releases,
            exchanges=session.exchanges,
            bytes_up=session.bytes_up,
            bytes_down=session.bytes_down,
        )
        kept = with_keepers(measured, session.keeper_draws, session.quorum)
        parts.append(kept.with_notices(notices))
    return gathered(parts)

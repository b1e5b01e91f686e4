"""The strategy: runs each round of an analysis as a Flower fit round."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar, Status
from flwr.server import ClientManager, LegacyContext, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.strategy import Strategy
from flwr.serverapp import Grid
from msgspec import structs

from fedchi2_flwr.data.files import read_settings, read_text, with_listed_variables
from fedchi2_flwr.errors import InputError, ProtocolError
from fedchi2_flwr.flower.workflow import Federation, Progress, SecureSumWorkflow, Session
from fedchi2_flwr.protocol import analyses
from fedchi2_flwr.protocol.analyses.run import Steps
from fedchi2_flwr.protocol.rounds.base import Request, Total
from fedchi2_flwr.protocol.study import Study, parse
from fedchi2_flwr.stats.results import Result

_NO_PARAMETERS = Parameters([], "")
_NEEDS_WORKFLOW = (
    "FedChi2Strategy runs only through the secure sum: call strategy.start(grid), or use "
    "DefaultWorkflow(fit_workflow=strategy.fit_workflow)"
)


@dataclass
class _RequestIns(FitIns):
    request: Request


@dataclass
class TotalRes(FitRes):
    """The one result of a round. No client has a result of its own."""

    request: Request
    total: Total


class FedChi2Strategy(Strategy):
    """A federated χ² test, as a Flower strategy. Each instance runs once.

    Parameters
    ----------
    study
        Path of a study file. Keywords win over it.
    progress
        Called as replies arrive; see `SecureSumWorkflow`.
    **settings
        `shape=(rows, columns)` for clients that supply arrays, or `x` and `y` for clients that
        supply records, and any other setting in `docs/reference.md`.

    Examples
    --------
    >>> strategy = FedChi2Strategy(shape=(2, 3), method="exact", timeout=60)
    >>> result = strategy.start(grid)  # doctest: +SKIP
    """

    def __init__(
        self,
        study: str | os.PathLike[str] | None = None,
        *,
        progress: Callable[[Progress], None] | None = None,
        **settings: Any,
    ) -> None:
        self._study, federation = split_settings(study, settings)
        self._workflow = SecureSumWorkflow(progress=progress, **structs.asdict(federation))
        self._rounds = analyses.most_rounds(self._study)
        self._running: tuple[Session, Steps[Result]] | None = None
        self._request: Request | None = None
        self._result: Result | None = None

    @property
    def num_rounds(self) -> int:
        """The most fit rounds that the study can take, for `ServerConfig`."""
        return self._rounds

    @property
    def federation(self) -> Federation:
        return self._workflow.federation

    @property
    def result(self) -> Any:
        """A `Chi2Result` for one test, and a `BatchResult` for many."""
        if self._result is None:
            raise ProtocolError(
                f"there is no result yet; the study takes up to {self._rounds} rounds"
            )
        return self._result

    def start(self, grid: Grid) -> Any:
        """Run the whole study on the grid's nodes, and return its result."""
        if self._running:
            raise ProtocolError("this strategy has already run; make a new one")
        manager = SimpleClientManager()
        for node in self._begin(grid).nodes:
            manager.register(GridClientProxy(node, grid, grid.run.run_id))
        for server_round in range(1, self._rounds + 1):
            self._fit_round(server_round, manager)
        return self.result

    def fit_workflow(self, grid: Grid, context: Context) -> None:
        """Run one fit round, for `DefaultWorkflow(fit_workflow=strategy.fit_workflow)`."""
        if not isinstance(context, LegacyContext):
            raise TypeError("fit_workflow needs a LegacyContext; otherwise use start(grid)")
        session = self._running[0] if self._running else self._begin(grid)
        self._fit_round(session.rounds + 1, context.client_manager)

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        """Address the next round's request to every client, or to none when the study is done."""
        if not self._running:
            raise ProtocolError(_NEEDS_WORKFLOW)
        if self._request is None:
            return []
        instructions = _RequestIns(_NO_PARAMETERS, {}, self._request)
        return [(proxy, instructions) for proxy in client_manager.all().values()]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        """Take the round's total, which every result carries, and plan the next round."""
        summed = results[0][1] if results else None
        if not self._running or not isinstance(summed, TotalRes):
            raise ProtocolError(_NEEDS_WORKFLOW)
        session, steps = self._running
        try:
            self._request = steps.send(summed.total)
        except StopIteration as finished:
            self._result = _with_traffic(finished.value, session)
        return None, {}

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters:
        return _NO_PARAMETERS

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        """A test has no model, so there is nothing to evaluate."""
        return []

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        return None, {}

    def evaluate(self, server_round: int, parameters: Parameters) -> None:
        return None

    def _begin(self, grid: Grid) -> Session:
        nodes = self._workflow.wait_for_nodes(grid)
        session = Session(self._workflow, grid, nodes, sums=self._rounds)
        steps = analyses.analyse(self._study, session.quorum)
        self._running, self._request = (session, steps), next(steps)
        return session

    def _fit_round(self, server_round: int, manager: ClientManager) -> None:
        instructions = self.configure_fit(server_round, _NO_PARAMETERS, manager)
        if not instructions or not self._running:
            return
        ins, session = instructions[0][1], self._running[0]
        if not isinstance(ins, _RequestIns):
            raise ProtocolError("configure_fit must return the instructions of FedChi2Strategy")
        # A round that fails is never asked again.
        self._request = None
        total = session.run(ins.request)
        summed = TotalRes(Status(Code.OK, ""), _NO_PARAMETERS, 0, {}, ins.request, total)
        finishers = [proxy for proxy, _ in instructions if proxy.node_id in session.included]
        self.aggregate_fit(server_round, [(proxy, summed) for proxy in finishers], [])


def split_settings(
    path: str | os.PathLike[str] | None, overrides: Mapping[str, Any]
) -> tuple[Study, Federation]:
    """Read a study file, if there is one, and let `overrides` win over it."""
    settings = {**(read_settings(path) if path else {}), **overrides}
    _expand_shorthands(settings)
    federation = {key: settings.pop(key) for key in Federation.__struct_fields__ if key in settings}
    return parse(Study, settings), parse(Federation, federation)


def _expand_shorthands(settings: dict[str, Any]) -> None:
    settings.update(with_listed_variables(settings))
    if "levels" in settings:
        # The levels of x, as `fedchi2 fit --expected` gives them. Its aliases stay.
        name, variables = settings.get("x") or "x", list(settings.get("variables", ()))
        declared = next((v for v in variables if isinstance(v, dict) and v["name"] == name), {})
        settings["variables"] = [
            {**declared, "name": name, "levels": settings.pop("levels")},
            *variables,
        ]
    if not isinstance(expected := settings.get("expected", {}), Mapping):
        try:
            rows = np.atleast_2d(np.asarray(expected, float)).tolist()
        except (TypeError, ValueError):
            raise InputError("expected must be positive numbers, one for each level") from None
        settings["expected"] = {str(place): row for place, row in enumerate(rows)}
    if isinstance(vocabulary := settings.get("vocabulary"), str | os.PathLike):
        settings["vocabulary"] = read_text(vocabulary).split()


def _with_traffic(result: Result, session: Session) -> Result:
    warnings, disclosure = list(result.warnings), result.disclosure
    if session.federation.unsafe_sharing:
        warnings.append(
            "With unsafe_sharing set, a few colluders may have learned a client's values."
        )
        disclosure += f"\n{warnings[-1]}"
    if session.refusals:
        warnings.append(f"Left out because {session.describe_refusals()}.")
    if late := session.latecomers():
        warnings.append(
            f"{late} node(s) connected after the start and were left out. Set `clients` to the "
            "number of nodes to wait for."
        )
    return replace(
        result,
        warnings=tuple(warnings),
        disclosure=disclosure,
        exchanges=session.exchanges,
        bytes_up=session.bytes_up,
        bytes_down=session.bytes_down,
    )

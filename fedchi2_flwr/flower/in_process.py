"""A study on clients that are all in this process, with real masking between them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from flwr.app import Context
from flwr.client import Client
from flwr.clientapp import ClientApp

from fedchi2_flwr.engine.session import Reporter
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower.client import client_of
from fedchi2_flwr.flower.fleet import Fleet
from fedchi2_flwr.flower.fleet_study import start_on_fleet
from fedchi2_flwr.flower.local_grid import LocalGrid
from fedchi2_flwr.flower.mod import secure_sum_mod
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.flower.strategy import FedChi2Strategy
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.simulation.preparation import check_participation
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD
from fedchi2_flwr.study.question import Source


def run_sources(
    study: Study,
    sources: Sequence[Source],
    leaving: Mapping[int, str],
    progress: Reporter | None = None,
    strategy_class: type[FedChi2Strategy[AnyResult]] = FedChi2Strategy,
    fleet: Fleet | None = None,
) -> AnyResult:
    """Run a study with one virtual client for each source of data.

    `leaving` gives, by a client's index, the stage at which it drops out.
    """
    check_count(len(sources))
    if not isinstance(fleet, Fleet | None):
        raise InputError('fleet must be a Fleet, such as Fleet("weak-phone=1, server=3")')
    check_participation(len(sources), leaving, study.common.participation)

    def client_fn(context: Context) -> Client:
        return client_of(sources[context.node_id]).to_client()

    app = ClientApp(client_fn, mods=[failures_mod(leaving), secure_sum_mod])
    if fleet:
        app = fleet.client_app(app)
    strategy = strategy_class.of(study.simulated().for_clients(len(sources)), progress)
    return start_on_fleet(strategy, LocalGrid(app, len(sources)), fleet)


def check_count(clients: int) -> None:
    """Refuse too few clients for a secure sum."""
    if clients < MIN_CLIENTS:
        raise InputError(f"a secure sum needs at least {MIN_CLIENTS} clients; got {clients}")


def leaving_at_last_upload(dropped: Iterable[int]) -> dict[int, str]:
    """Turn a caller's `dropped` into the `leaving` of `run_sources`."""
    if isinstance(dropped, Iterable):
        indices = list(dropped)
        if all(map(_is_index, indices)):
            return dict.fromkeys(indices, LAST_UPLOAD)
    raise InputError("dropped must list the indices of clients")


def _is_index(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)

"""A simulated fleet of devices, for any ClientApp and any strategy.

`simulation.devices` has the figures, `simulation.metering` measures each virtual client, and
`fleet_grid` keeps the clock on the server's side. This module joins them.
"""

import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Annotated, Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid
from msgspec import Meta
from typing_extensions import override

from fedchi2_flwr.flower.fleet_grid import FleetGrid, MeterReading
from fedchi2_flwr.flower.nodes import as_device, is_virtual
from fedchi2_flwr.simulation import metering
from fedchi2_flwr.simulation.devices import Device, checked, dealt, profiles_of, shares_of
from fedchi2_flwr.study.origin import DEFAULT_DEADLINE, Origin
from fedchi2_flwr.study.settings import converted
from fedchi2_flwr.study.study_wide import Seed

# Flower's `ErrorCode.CLIENT_APP_RAISED_EXCEPTION`.
_CLIENT_APP_RAISED = 2

_Seconds = Annotated[float, Meta(gt=0, le=1e12)]
_Rounds = Annotated[int, Meta(ge=1)]


class Fleet:
    """Modelled devices for a simulation, whose slow members really miss the deadline.

    Each client's measured CPU and real bytes are charged to a simulated clock, so nothing sleeps.
    Pass a fleet to `chi2_contingency` or `run_study` as `fleet=`, and read `result.fleet`. In a
    Flower app, wrap the ClientApp in `client_app` and the grid in `grid`.
    `docs/reference/fleets.md` describes the model.

    Parameters
    ----------
    mix : mapping or str
        Each kind of device with its share, on any scale, as in "weak-phone=1, server=3". The
        built-in kinds are "weak-phone", "mid-phone" and "server".
    devices : mapping or str, optional
        Your own kinds, or changes to the built-in ones, as in
        `{"tablet": {"like": "mid-phone", "slowdown": 3}}`.
    deadline : float, default 120
        The simulated seconds that the server waits in each exchange.
    seed : int, default 0
        Fixes which client has which device, and who leaves.
    cpu_clock : callable, optional
        Returns the CPU seconds used so far, in place of the system's clocks. With a clock of its
        own, a test gets the same times in every run.

    Raises
    ------
    InputError
        If a kind of device is unknown, or a figure is missing or out of range.

    Examples
    --------
    No phone can answer within a twentieth of a second, so the test covers the six servers.

    >>> from fedchi2_flwr import Fleet, chi2_contingency
    >>> fleet = Fleet("server=6, weak-phone=2", deadline=0.05, cpu_clock=lambda: 0.0)
    >>> result = chi2_contingency([[[8, 3], [4, 7]]] * 8, fleet=fleet)
    >>> result.n, len(result.fleet.finishers)
    (132, 6)
    """

    def __init__(
        self,
        mix: Mapping[str, float] | str,
        *,
        devices: Mapping[str, Mapping[str, Any]] | str | None = None,
        deadline: float = DEFAULT_DEADLINE,
        seed: int = 0,
        cpu_clock: metering.CpuClock | None = None,
    ) -> None:
        self._profiles = profiles_of(devices or {})
        self._shares = shares_of(mix, self._profiles)
        self._deadline = checked("deadline", _Seconds, deadline, "seconds, above 0 and up to 1e12")
        self._seed = converted("seed", Seed, seed)
        # A client's libraries may compute in threads of their own. The ServerApp's other threads
        # are the simulation's.
        self._client_clock = cpu_clock or time.process_time
        self._server_clock = cpu_clock or time.thread_time
        self._dealt: dict[int, list[Device]] = {}

    def client_app(self, app: ClientApp) -> ClientApp:
        """Return an app that runs `app` and measures it. On a real node it only runs it.

        Put it outside `with_fedchi2` and `with_averaging`, so that masking counts. Handlers can
        also be registered later, on the app that is returned.
        """
        return _MeasuredApp(self, app)

    def grid(self, grid: Grid, *, rounds: int | None = None) -> FleetGrid:
        """Return a grid for one run on the fleet. Afterwards, call its `report()`.

        For training, give the number of `rounds`, over which the devices' leaving is spread.
        Without it they leave in the first. A test knows its own length.
        """
        rounds = checked("rounds", _Rounds | None, rounds, "a whole number of 1 or more")
        return FleetGrid(grid, self._devices_for, self._deadline, self._server_clock, rounds)

    @staticmethod
    def uncharged() -> AbstractContextManager[None]:
        """Return a context for a client's work that no device would do, such as making up data."""
        return metering.uncharged()

    def _devices_for(self, clients: int) -> list[Device]:
        if clients not in self._dealt:
            self._dealt[clients] = dealt(self._shares, self._profiles, clients, self._seed)
        return self._dealt[clients]


class _MeasuredApp(ClientApp):
    """Stands in for `app`, and answers each message as the node's device."""

    def __init__(self, fleet: Fleet, app: ClientApp) -> None:
        super().__init__()
        self._fleet = fleet
        self._app = app

    @override
    def __call__(self, message: Message, context: Context) -> Message:
        return answer_as_device(self._fleet, message, context, self._app)

    @override
    def train(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.train(*args, **kwargs)

    @override
    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.evaluate(*args, **kwargs)

    @override
    def query(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.query(*args, **kwargs)

    @override
    def lifespan(self) -> Any:
        return self._app.lifespan()


def fleet_of(origin: Origin) -> Fleet | None:
    """Return the fleet that a command or a run config asks for, if any."""
    if origin.fleet is None:
        return None
    return Fleet(
        origin.fleet,
        devices=origin.devices,
        deadline=origin.deadline or DEFAULT_DEADLINE,
        seed=origin.partition_seed,
    )


def answer_as_device(
    fleet: Fleet, message: Message, context: Context, answer: ClientAppCallable
) -> Message:
    """Return the reply of `answer`, with what it cost.

    CPU and memory depend on the records, so a real site's reply must never carry them.
    """
    if not is_virtual(context):
        return answer(message, context)
    client = int(context.node_config["partition-id"])
    clients = int(context.node_config["num-partitions"])
    device = fleet._devices_for(clients)[client]

    with as_device(keeper=device.profile.keeper), metering.metered(fleet._client_clock) as meter:
        try:
            reply = answer(message, context)
        except Exception as error:
            # Flower would send this text too, but without a word of which client it was.
            reason = f"{type(error).__name__}: {error}"
            reply = Message(Error(_CLIENT_APP_RAISED, reason), reply_to=message)

    if reply.has_error():
        content = RecordDict()
        failure = (reply.error.code, reply.error.reason or "")
    else:
        content = reply.content
        failure = None
    reading = MeterReading(client, clients, meter.cpu_seconds, meter.peak_bytes, failure)
    return Message(reading.added_to(content), reply_to=message)

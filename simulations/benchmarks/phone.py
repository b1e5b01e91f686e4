"""A stand-in for a phone: one client's whole part in a 500×500 sketch among 1,000 clients.

The client is also a keeper, which is the most work that one can get. No phone was measured.
"""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedchi2_flwr import FedChi2Client, FedChi2Strategy, LocalGrid, secure_sum_mod
from simulations.benchmarks.remote import remote_client, table_of
from simulations.common import Numbers, Options


def run(options: Options) -> Numbers:
    """Return the client's CPU, memory and traffic."""
    clients = options.size(1000, 10)
    side = options.size(500, 50)
    table = table_of(1, side)
    with remote_client(0, side) as phone:

        def route(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
            return phone.ask(message) if context.node_id == 0 else call_next(message, context)

        app = ClientApp(lambda _: FedChi2Client(lambda: table).to_client(), [route, secure_sum_mod])
        strategy = FedChi2Strategy(
            shape=(side, side), method="sketch", clients=clients, keepers=range(5)
        )
        if strategy.start(LocalGrid(app, clients)).clients_finished != clients:
            raise RuntimeError("a client failed")
        used = phone.finish()
    return used | {
        "kB up": phone.bytes_up / 1e3,
        "kB down": phone.bytes_down / 1e3,
    }

"""The bundled ClientApp. A real site reads the file in its own node config, and no other.

A stock SuperNode imports this module anew for every message. So the run config is read, and the
code of simulations loaded, only where they are needed.
"""

from flwr.app import Context, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.flower.client import FedChi2Client, client_of
from fedchi2_flwr.flower.mod import secure_sum_mod
from fedchi2_flwr.flower.nodes import is_virtual


def client_fn(context: Context) -> Client:
    """Give a node its data: a real site's own file, or a virtual client's part of local data."""
    from fedchi2_flwr.flower.run_config import origin_of, wants_real_sites

    if wants_real_sites(context.run_config):
        return FedChi2Client.from_node_config(context).to_client()
    if not is_virtual(context):
        raise SiteError(
            'a real site answers only from its own data; set data="sites" in the run config'
        )
    from fedchi2_flwr.simulation import metering, virtual_sites

    client = int(context.node_config["partition-id"])
    clients = int(context.node_config["num-partitions"])
    with metering.uncharged():
        origin = origin_of(context.run_config, context.run_id)
    return client_of(virtual_sites.source(origin, client, clients)).to_client()


def _simulation_mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    """Apply the run's dropouts, delay and fleet to a virtual client. A real site ignores them."""
    if not is_virtual(context):
        return call_next(message, context)
    from fedchi2_flwr.flower.fleet import answer_as_device, fleet_of
    from fedchi2_flwr.flower.run_config import origin_of
    from fedchi2_flwr.flower.simulated_failures import failures_mod
    from fedchi2_flwr.simulation import virtual_sites

    origin = origin_of(context.run_config, context.run_id)
    leaving = virtual_sites.leaving(origin, int(context.node_config["num-partitions"]))
    failures = failures_mod(leaving, origin.delay)

    def answer(message: Message, context: Context) -> Message:
        return failures(message, context, call_next)

    if fleet := fleet_of(origin):
        return answer_as_device(fleet, message, context, answer)
    return answer(message, context)


app = ClientApp(client_fn, mods=[_simulation_mod, secure_sum_mod])

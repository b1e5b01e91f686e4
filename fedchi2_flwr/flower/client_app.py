"""The bundled ClientApp. A real site reads the file in its own node config, and no other."""

from flwr.app import Context, Message
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable

from fedchi2_flwr.errors import SiteError
from fedchi2_flwr.flower import virtual
from fedchi2_flwr.flower.client import FedChi2Client, client_of
from fedchi2_flwr.flower.faults import faults_mod
from fedchi2_flwr.flower.job import job_from_config
from fedchi2_flwr.flower.mod import secure_sum_mod
from fedchi2_flwr.flower.site import is_virtual


def client_fn(context: Context) -> Client:
    origin = job_from_config(context.run_config, context.run_id).origin
    if origin.data == "sites":
        return FedChi2Client.from_node_config(context).to_client()
    if not is_virtual(context):
        raise SiteError(
            'a real site answers only from its own data; set data="sites" in the run config'
        )
    client, clients = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    return client_of(virtual.source(origin, client, clients)).to_client()


def simulated_faults(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
    if not is_virtual(context):
        return call_next(message, context)
    origin = job_from_config(context.run_config, context.run_id).origin
    leaving = virtual.leaving(origin, int(context.node_config["num-partitions"]))
    return faults_mod(leaving, origin.delay)(message, context, call_next)


app = ClientApp(client_fn, mods=[simulated_faults, secure_sum_mod])

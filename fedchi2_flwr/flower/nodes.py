"""A Flower context as a site's node."""

import sys
from typing import TYPE_CHECKING

from flwr.app import Context

if TYPE_CHECKING:
    from fedchi2_flwr.site.node import Node

# Set by the in-process grid. An operator who sets it gives up the site's protections.
IN_PROCESS = "fedchi2-in-process"


def node_of(context: Context) -> "Node":
    """Return the site's policy and log, as its node config names them."""
    # A message that is not ours needs neither, and should not pay for their code.
    from fedchi2_flwr.site.node import Node

    return Node(context.node_config, context.run_id, is_virtual(context))


def is_virtual(context: Context) -> bool:
    """Tell a simulated node from a real one.

    A partition id is not enough, since operators give one to real SuperNodes too. Flower runs
    simulated clients in Ray actors, and real ones in plain processes.
    """
    if context.node_config.get(IN_PROCESS) is True:
        return True
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return False
    is_actor = bool(ray.get_runtime_context().get_actor_id())
    return is_actor and context.node_config.keys() == {"partition-id", "num-partitions"}

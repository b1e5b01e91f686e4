"""A Flower context as a site's node."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from flwr.app import Context

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower import internals

if TYPE_CHECKING:
    from fedchi2_flwr.site.node import Node

# Set by the in-process grid. An operator who sets it gives up the site's protections.
IN_PROCESS = "fedchi2-in-process"

_DEVICE_MAY_KEEP = ContextVar("fedchi2_device_may_keep", default=True)


def node_of(context: Context) -> "Node":
    """Return the site's policy and log, as its node config names them."""
    # A message that is not ours needs neither, and should not pay for their code.
    from fedchi2_flwr.site.node import Node

    return Node(context.node_config, context.run_id, is_virtual(context))


def parsed_node_config(text: str) -> dict[str, Any]:
    """Read what an operator gives a SuperNode as `--node-config`, as Flower does."""
    try:
        return dict(internals.parse_config_args([text]))
    except Exception as error:
        # Flower raises its command line's own errors, and those of TOML and of files.
        raise InputError(f"--node-config cannot be read: {error}") from None


@contextmanager
def as_device(*, keeper: bool) -> Iterator[None]:
    """Say whether the modelled device that answers in this block is willing to be a keeper.

    A fleet wraps an app whose mod is made already. The node config is no way in either, since the
    app reads it, and `is_virtual` knows a simulated node by its keys.
    """
    token = _DEVICE_MAY_KEEP.set(keeper)
    try:
        yield
    finally:
        _DEVICE_MAY_KEEP.reset(token)


def device_may_keep() -> bool:
    """Return False on a modelled device that declines to be a keeper, and otherwise True."""
    return _DEVICE_MAY_KEEP.get()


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

"""Every name that this package takes from Flower's private modules.

They can change in any release of Flower, which is why its version is pinned.
"""

from flwr.app.message import make_message
from flwr.compat.common.recorddict_compat import fitins_to_recorddict
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.serverapp.strategy.strategy_utils import aggregate_arrayrecords
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "GridClientProxy",
    "Run",
    "TaskIdentity",
    "aggregate_arrayrecords",
    "fitins_to_recorddict",
    "make_message",
]

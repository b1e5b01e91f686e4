"""Every name that this package takes from Flower's private modules.

They can change in any release of Flower, which is why its version is pinned. Each loads on first
use, so that a stock node, which starts afresh for every message, pays only for its own.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flwr.app.message import make_message as make_message
    from flwr.common.config import parse_config_args as parse_config_args
    from flwr.common.constant import TIMESTAMP_HEADER as TIMESTAMP_HEADER
    from flwr.common.serde import message_from_proto as message_from_proto
    from flwr.common.serde import message_to_proto as message_to_proto
    from flwr.compat.common.recorddict_compat import fitins_to_recorddict as fitins_to_recorddict
    from flwr.proto import control_pb2 as control_pb2
    from flwr.proto import fab_pb2 as fab_pb2
    from flwr.proto import fleet_pb2 as fleet_pb2
    from flwr.proto import heartbeat_pb2 as heartbeat_pb2
    from flwr.proto import message_pb2 as message_pb2
    from flwr.proto import runtime_pb2 as runtime_pb2
    from flwr.proto.node_pb2 import Node as Node
    from flwr.server.compat.grid_client_proxy import GridClientProxy as GridClientProxy
    from flwr.serverapp.strategy.strategy_utils import (
        aggregate_arrayrecords as aggregate_arrayrecords,
    )
    from flwr.serverapp.strategy.strategy_utils import (
        aggregate_metricrecords as aggregate_metricrecords,
    )
    from flwr.supercore.auth.superexec import (
        compute_request_body_sha256 as compute_request_body_sha256,
    )
    from flwr.supercore.auth.superexec import (
        compute_superexec_signature as compute_superexec_signature,
    )
    from flwr.supercore.auth.superexec import derive_auth_secret as derive_auth_secret
    from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER as FLEET_HTTP_PUBLIC_KEY_HEADER
    from flwr.supercore.constant import FLEET_HTTP_SIGNATURE_HEADER as FLEET_HTTP_SIGNATURE_HEADER
    from flwr.supercore.constant import (
        SUPEREXEC_AUTH_BODY_SHA256_HEADER as SUPEREXEC_AUTH_BODY_SHA256_HEADER,
    )
    from flwr.supercore.constant import SUPEREXEC_AUTH_NONCE_HEADER as SUPEREXEC_AUTH_NONCE_HEADER
    from flwr.supercore.constant import (
        SUPEREXEC_AUTH_SIGNATURE_HEADER as SUPEREXEC_AUTH_SIGNATURE_HEADER,
    )
    from flwr.supercore.constant import (
        SUPEREXEC_AUTH_TIMESTAMP_HEADER as SUPEREXEC_AUTH_TIMESTAMP_HEADER,
    )
    from flwr.supercore.constant import TASK_TOKEN_HEADER as TASK_TOKEN_HEADER
    from flwr.supercore.constant import TaskType as TaskType
    from flwr.supercore.control.control_http_client import ControlHttpClient as ControlHttpClient
    from flwr.supercore.differential_privacy import KEY_NORM_BIT as KEY_NORM_BIT
    from flwr.supercore.interceptors import (
        RuntimeTokenHttpInterceptor as RuntimeTokenHttpInterceptor,
    )
    from flwr.supercore.interceptors import (
        RuntimeVersionHttpInterceptor as RuntimeVersionHttpInterceptor,
    )
    from flwr.supercore.interceptors import (
        SuperExecAuthHttpInterceptor as SuperExecAuthHttpInterceptor,
    )
    from flwr.supercore.primitives.asymmetric import sign_message as sign_message
    from flwr.supercore.protobuf.client import ProtobufClient as ProtobufClient
    from flwr.supercore.run import Run as Run
    from flwr.supercore.runtime import RuntimeHttpClient as RuntimeHttpClient
    from flwr.supercore.task_identity import TaskIdentity as TaskIdentity
    from flwr.supernode.fleet_http_client import FleetHttpClient as FleetHttpClient
    from flwr.supernode.node_auth_http_interceptor import (
        NodeAuthHttpInterceptor as NodeAuthHttpInterceptor,
    )

# The module of each name. The imports above say the same to type checkers.
HOMES = {
    "flwr.app.message": ("make_message",),
    "flwr.common.config": ("parse_config_args",),
    "flwr.common.constant": ("TIMESTAMP_HEADER",),
    "flwr.common.serde": ("message_from_proto", "message_to_proto"),
    "flwr.compat.common.recorddict_compat": ("fitins_to_recorddict",),
    "flwr.proto": (
        "control_pb2",
        "fab_pb2",
        "fleet_pb2",
        "heartbeat_pb2",
        "message_pb2",
        "runtime_pb2",
    ),
    "flwr.proto.node_pb2": ("Node",),
    "flwr.server.compat.grid_client_proxy": ("GridClientProxy",),
    "flwr.serverapp.strategy.strategy_utils": ("aggregate_arrayrecords", "aggregate_metricrecords"),
    "flwr.supercore.auth.superexec": (
        "compute_request_body_sha256",
        "compute_superexec_signature",
        "derive_auth_secret",
    ),
    "flwr.supercore.differential_privacy": ("KEY_NORM_BIT",),
    "flwr.supercore.constant": (
        "FLEET_HTTP_PUBLIC_KEY_HEADER",
        "FLEET_HTTP_SIGNATURE_HEADER",
        "SUPEREXEC_AUTH_BODY_SHA256_HEADER",
        "SUPEREXEC_AUTH_NONCE_HEADER",
        "SUPEREXEC_AUTH_SIGNATURE_HEADER",
        "SUPEREXEC_AUTH_TIMESTAMP_HEADER",
        "TASK_TOKEN_HEADER",
        "TaskType",
    ),
    "flwr.supercore.control.control_http_client": ("ControlHttpClient",),
    "flwr.supercore.interceptors": (
        "RuntimeTokenHttpInterceptor",
        "RuntimeVersionHttpInterceptor",
        "SuperExecAuthHttpInterceptor",
    ),
    "flwr.supercore.primitives.asymmetric": ("sign_message",),
    "flwr.supercore.protobuf.client": ("ProtobufClient",),
    "flwr.supercore.run": ("Run",),
    "flwr.supercore.runtime": ("RuntimeHttpClient",),
    "flwr.supercore.task_identity": ("TaskIdentity",),
    "flwr.supernode.fleet_http_client": ("FleetHttpClient",),
    "flwr.supernode.node_auth_http_interceptor": ("NodeAuthHttpInterceptor",),
}


def __getattr__(name: str) -> Any:
    home = next((module for module, names in HOMES.items() if name in names), None)
    if home is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if name.endswith("_pb2"):
        # Protobuf's generated code is a module of its own, which its package does not import.
        found = import_module(f"{home}.{name}")
    else:
        found = getattr(import_module(home), name)
    # Python calls this function only for a name that the module lacks.
    globals()[name] = found
    return found

"""A node's ClientApp for the length of one message, as a stock SuperNode runs it.

`messages.py` starts this module with the name of an app. It reads a message and the node's context
from its input. It writes the reply, the new context, and the CPU that the package used.
"""

import pickle
import sys
import time
from contextlib import redirect_stdout
from importlib import import_module

from flwr.clientapp import ClientApp


def _bundled() -> ClientApp:
    app: ClientApp = import_module("fedchi2_flwr.flower.client_app").app
    return app


def _own_app() -> ClientApp:
    """Return an app that owes nothing to the package. Its training changes no weight."""
    from flwr.app import Context, Message, MetricRecord, RecordDict

    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        metrics = MetricRecord({"num-examples": 100})
        content = RecordDict({"arrays": message.content["arrays"], "metrics": metrics})
        return Message(content, reply_to=message)

    return app


def _with_fedchi2() -> ClientApp:
    from fedchi2_flwr import FedChi2Client, with_fedchi2

    return with_fedchi2(_own_app(), FedChi2Client.from_node_config)


def _with_averaging() -> ClientApp:
    from fedchi2_flwr import with_averaging

    return with_averaging(_own_app())


# Each imports what its app needs, so that the imports can be timed.
APPS = {"bundled": _bundled, "with_fedchi2": _with_fedchi2, "with_averaging": _with_averaging}


def _serve(name: str) -> bytes:
    start = time.process_time()
    app = APPS[name]()
    importing = time.process_time() - start

    # Flower's part of the work is not charged to the package.
    from flwr.common import serde

    message_proto, context_proto = pickle.load(sys.stdin.buffer)
    message = serde.message_from_proto(message_proto)
    context = serde.context_from_proto(context_proto)

    start = time.process_time()
    reply = app(message, context)
    handling = time.process_time() - start
    protos = serde.message_to_proto(reply), serde.context_to_proto(context)
    return pickle.dumps((*protos, importing, handling))


if __name__ == "__main__":
    with redirect_stdout(sys.stderr):
        answer = _serve(sys.argv[1])
    sys.stdout.buffer.write(answer)

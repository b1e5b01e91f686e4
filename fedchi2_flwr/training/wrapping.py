"""A ClientApp that sends every message through a trainer, and new handlers to the app within."""

from collections.abc import Callable
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp


class Wrapped(ClientApp):
    def __init__(self, app: ClientApp, handle: Callable[[Message, Context], Message]) -> None:
        super().__init__()
        self._app, self._handle = app, handle

    def __call__(self, message: Message, context: Context) -> Message:
        return self._handle(message, context)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.evaluate(*args, **kwargs)

    def query(self, *args: Any, **kwargs: Any) -> Any:
        return self._app.query(*args, **kwargs)

    def lifespan(self) -> Any:
        return self._app.lifespan()

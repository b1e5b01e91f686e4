"""The client's side of averaging, wrapped around an ordinary ClientApp.

Theory of operation
-------------------
The wrapper sees every message first, and sorts it into one of four kinds:

1. A step of a secure sum goes to `secure_sum_mod`, which judges it against the site's policy. When
   the sum asks for an input, the app trains or evaluates, and its reply reaches the mod in memory
   as words (`averaging`). Only masked words leave.
2. Any other order is for training in clear or under Paillier (`encrypted`). The client obeys it
   only if it was itself set to that aggregation, so a server cannot talk it down.
3. A query or a χ² test goes straight to the app. What a query's handler returns is not protected.
4. Anything else might return the model in clear, and is refused unless the client is set to clear.

`trainer` does the work of the second and fourth kinds, and makes the input to a sum. A stock
SuperNode starts afresh for every message, so that code is imported only when it is needed.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from flwr.app import ArrayRecord, Context, Message, MessageType
from flwr.clientapp import ClientApp
from numpy.typing import ArrayLike
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower import envelope
from fedchi2_flwr.flower.mod import answer_step
from fedchi2_flwr.training import addressing, held_reply
from fedchi2_flwr.training.addressing import Aggregation

if TYPE_CHECKING:
    from fedchi2_flwr.training.same_message import Received
    from fedchi2_flwr.training.trainer import SaveModel, Trainer
    from fedchi2_flwr.training.weighing import ClassCounts


def with_averaging(
    app: ClientApp,
    class_counts: Callable[[Context], ArrayLike] | None = None,
    aggregation: str = "masked",
    save_model: Callable[[ArrayRecord, Context], object] | None = None,
    *,
    same_message: bool = False,
) -> ClientApp:
    """Return a ClientApp that serves `SecureAggregation`, `SecureFedAvg` and its weighted kinds.

    Parameters
    ----------
    app : ClientApp
        An app written for Flower's `FedAvg`. Its handlers see ordinary messages and arrays. They
        can also be registered later, on the app that is returned.
    class_counts : callable, optional
        Returns this client's number of training examples in each class. The weighted strategies
        need it. It leaves the client only in a secure sum, though a weight that is sent in clear
        can give it away.
    aggregation : {"masked", "paillier", "clear"}
        The client refuses to train or evaluate in any other way,
        so a server cannot talk it down. Unless it is "clear", only queries and χ² tests still
        reach `app` directly.
    save_model : callable, optional
        Under Paillier, it gets the last model and the context when the run ends. Without it, the
        model goes into `context.state["fedchi2.model"]`.
    same_message : bool
        Make this client's upload cancel only with those of clients that were sent the same model
        and config. A strategy that treats them differently then gets no mean. It needs "masked".

    Returns
    -------
    ClientApp
        The app to name in `pyproject.toml`.

    Raises
    ------
    InputError
        If `aggregation` is none of the three, or does not go with `same_message`.

    Examples
    --------
    >>> app = with_averaging(ClientApp(), lambda context: [40, 60], aggregation="masked")
    """
    checked = addressing.checked_aggregation(aggregation)
    if same_message and checked != "masked":
        raise InputError(
            f"same_message works through the masks, and aggregation={aggregation!r} trains "
            "without them; use aggregation='masked'"
        )
    return WrappedApp(app, class_counts, checked, save_model, bool(same_message))


class WrappedApp(ClientApp):
    """Stands in for `app`, and decides which messages it sees.

    `@wrapped.train()` still registers a handler with `app`.
    """

    def __init__(
        self,
        app: ClientApp,
        class_counts: "ClassCounts",
        aggregation: Aggregation,
        save_model: "SaveModel",
        same_message: bool,
    ) -> None:
        super().__init__()
        self._app = app
        self._class_counts = class_counts
        self._aggregation = aggregation
        self._save_model = save_model
        self._same_message = same_message

    @override
    def __call__(self, message: Message, context: Context) -> Message:
        held_reply.drop_if_stale(message, context)
        message_type = message.metadata.message_type
        if message_type == addressing.MESSAGE_TYPE and envelope.is_ours(message.content):
            return self._answer_step(message, context)
        has_order = addressing.RECORD in message.content
        is_query = addressing.category(message_type) == MessageType.QUERY
        if not has_order and (is_query or message_type == envelope.MESSAGE_TYPE):
            return self._app(message, context)
        return self._trainer.handle(message, context)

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

    def _answer_step(self, step: Message, context: Context) -> Message:
        """Answer a step of a secure sum. Only the one that asks for an input has an order."""
        from fedchi2_flwr.site.participant import Binding

        @cache
        def received() -> "Received":
            from fedchi2_flwr.training.same_message import Received

            return Received(step, context)

        def contribute(message: Message, context: Context) -> Message:
            return self._trainer.contribute(received(), message, context)

        binding = Binding(lambda: received().digest(), insists=self._same_message)
        return answer_step(step, context, contribute, binding)

    @cached_property
    def _trainer(self) -> "Trainer":
        from fedchi2_flwr.training.trainer import Trainer

        return Trainer(self._app, self._class_counts, self._aggregation, self._save_model)

"""The Flower client of a site, which supplies its counts when `secure_sum_mod` asks for them.

A stock SuperNode imports this module anew for every message, and only one message of a round reads
data. So the code that reads and counts is imported where it is used.
"""

import logging
import os
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Unpack

from flwr.app import Context, Message
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable
from flwr.common import NDArrays, Scalar
from numpy.typing import ArrayLike

from fedchi2_flwr.errors import RecordsError, SiteError
from fedchi2_flwr.flower import handover
from fedchi2_flwr.flower.envelope import MESSAGE_TYPE
from fedchi2_flwr.flower.mod import secure_sum_mod_with
from fedchi2_flwr.flower.nodes import node_of
from fedchi2_flwr.keywords import ReadingKeywords

if TYPE_CHECKING:
    from fedchi2_flwr.reading.records import Records, Wanted
    from fedchi2_flwr.study.origin import Reading
    from fedchi2_flwr.study.question import Source

_logger = logging.getLogger("fedchi2")


class FedChi2Client(NumPyClient):
    """A site in a federated χ² test. It answers only under `secure_sum_mod`.

    Parameters
    ----------
    counts : callable, optional
        A function that returns this site's table, in the shape that the strategy was given.
        A subclass can override the method `counts` instead.

    Examples
    --------
    >>> client = FedChi2Client(lambda: [[12, 5], [7, 9]])
    >>> client = FedChi2Client.from_records("patients.csv")  # the server names the columns
    >>> client = FedChi2Client.from_labels([3, 0, 3, 7])  # the server names x="label"
    """

    _counts: Callable[[], ArrayLike] | None = None
    _source: "Source | None" = None
    _logs_faults = True

    def __init__(self, counts: Callable[[], ArrayLike] | None = None) -> None:
        self._counts = counts

    @classmethod
    def from_records(cls, data: object, **reading: Unpack[ReadingKeywords]) -> "FedChi2Client":
        """Count from a path, a DataFrame or a Hugging Face Dataset.

        `reading` takes `weight`, `separator` and the like.
        """
        from fedchi2_flwr.study.origin import Reading
        from fedchi2_flwr.study.settings import parse

        return _client_reading(data, parse(Reading, reading))

    @classmethod
    def from_labels(
        cls, data: object, column: str = "label", *, classes: Collection[object] | None = None
    ) -> "FedChi2Client":
        """Count the classes of this node's training examples.

        A class is an exact value, so "a" and "A" are two. A `ClassLabel` counts by its names.
        Examples without a label are left out. A study may declare classes or mark them as missing.
        For `where`, aliases and formulas, use `from_records`.

        The server learns which classes exist at some node. So labels that nearly all differ are
        refused, as by `from_records`, unless all are public: whole numbers up to 1,000, the names
        of a `ClassLabel`, or among `classes`.

        Parameters
        ----------
        data
            A list, array or tensor with each example's class, as a number or a name. Or a Flower
            Datasets partition, a DataFrame or a dict that has them in `column`.
        column
            What the labels are called, which the strategy names as `x`.
        classes
            The task's classes, which anyone may know. Never take them from the node's own data.
        """
        from fedchi2_flwr.reading.class_labels import read_classes
        from fedchi2_flwr.reading.records import Records, Wanted

        def load(wanted: Wanted) -> Records:
            permit = handover.current().permit
            labels = read_classes(data, column, classes, wanted, permit.own_columns is not None)
            if permit.data:
                permit.data.check_labels(labels)
            return labels

        return _client_loading(load, holds_classes=True)

    @classmethod
    def from_node_config(cls, context: Context) -> "FedChi2Client":
        """Count from the file that the site's operator named as `data-path`."""
        if not (path := context.node_config.get("data-path")):
            raise SiteError("the site has no data-path in its node config")
        return _client_reading(str(path), node_of(context).reading())

    def counts(self) -> ArrayLike:
        """Return this site's table."""
        if self._counts is None:
            raise SiteError("the client has no counts: pass a function, or override counts()")
        return self._counts()

    def fit(
        self, parameters: NDArrays, config: dict[str, Scalar]
    ) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Encode this round's values and hand them to the mod. The return value is empty."""
        from fedchi2_flwr.site.counting import ArraySource

        handed = handover.current()
        try:
            if self._source is None:
                handed.vectors = handed.permit.count(ArraySource(self._counts_of_the_release))
            else:
                handed.vectors = handed.permit.count_records(self._source)
        except RecordsError as fault:
            # The details can quote records. Only a simulated node without a policy has no secrets,
            # and it has no log file to put them in.
            if self._logs_faults and handed.permit.own_columns is None:
                _show(fault)
            raise
        return [], 0, {}

    def _counts_of_the_release(self) -> ArrayLike:
        counts = self.counts()
        if frozen := handover.current().permit.data:
            frozen.check_array(counts)
        return counts


def _show(fault: RecordsError) -> None:
    """Tell the app's developer what a real site would write to its log."""
    from fedchi2_flwr.callers import Caller, reworded

    _logger.error("fedchi2: a node's data do not fit: %s", reworded(str(fault), Caller.PYTHON))


def _client_reading(data: object, reading: "Reading") -> FedChi2Client:
    """Return a client that reads its records only when the gate has allowed a round."""
    from fedchi2_flwr.reading.reader import read_at_site
    from fedchi2_flwr.reading.records import Records, Wanted
    from fedchi2_flwr.site.data_file import DataFile

    def load(wanted: Wanted) -> Records:
        permit = handover.current().permit
        if permit.data is None:
            return read_at_site(data, reading, wanted, permit.own_columns)
        if isinstance(data, str | os.PathLike):
            return permit.data.from_file(DataFile(str(data), reading), wanted)
        return permit.data.from_frame(data, reading, wanted)

    return _client_loading(load)


def _client_loading(
    load: Callable[["Wanted"], "Records"], holds_classes: bool = False
) -> FedChi2Client:
    from fedchi2_flwr.site.counting import RecordSource

    client = FedChi2Client()
    client._source = RecordSource(load, holds_classes)
    return client


def client_of(source: "Source") -> FedChi2Client:
    """Return a client that answers from a source of counts that is ready made.

    It serves this package's own simulations, which check the data first and report any fault once.
    """
    client = FedChi2Client()
    client._source = source
    client._logs_faults = False
    return client


def with_fedchi2(
    app: ClientApp,
    client_fn: Callable[[Context], FedChi2Client],
    *,
    keeper: bool | Callable[[Context], bool] = True,
) -> ClientApp:
    """Return a ClientApp that answers χ² tests and leaves every other message to `app`.

    It works for `client_fn` apps and decorator apps alike. The mods of `app` see only its own
    messages, so they cannot disturb the test, nor the test them.

    Parameters
    ----------
    app : ClientApp
        Your app, with its handlers already registered.
    client_fn : callable
        Takes the node's `Context`, and returns the `FedChi2Client` that has its data.
    keeper : bool or callable
        Whether the node is willing to be a keeper, which is more work than a weak device may
        manage. A function gets the node's `Context`. A node whose config has `keeper = false`
        declines whatever this says.

    Returns
    -------
    ClientApp
        The app to name in `pyproject.toml`.

    Examples
    --------
    >>> app = with_fedchi2(ClientApp(), FedChi2Client.from_node_config)
    """

    def route(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if message.metadata.message_type == MESSAGE_TYPE:
            return call_next(message, context)
        return app(message, context)

    mods = [route, secure_sum_mod_with(keeper=keeper)]
    return ClientApp(lambda context: client_fn(context).to_client(), mods=mods)

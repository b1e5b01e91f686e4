"""What the server has learned in a run of training, and the sentences that say so."""

from dataclasses import dataclass, field

from fedchi2_flwr.training.mean_settings import MeanSettings
from fedchi2_flwr.training.orders import Task

_IN_CLEAR = "The server saw each client's model, weight and metrics."
_NO_REPLY = "No client replied, so the server saw no model and no metrics."
_WHO = "The server learned which clients took part in each round"
_NO_MEAN = "No round gave the server a mean. It learned which clients replied."
_CLIENTS_DECRYPTED = "The clients learned each round's model and total weight."
_OTHER_REPLIES = (
    "The strategy also sent messages of its own, such as queries. This does not cover their "
    "replies."
)
_WEIGHT_SHOWS_CLASSES = "A client's weight can give away its own class counts."
_WHY_SKIPPED = "It learned why steps were skipped, such as NaN in an array at some client."
_UNUSED_SUMS = (
    "In {count} skipped step(s), the clients had already been asked to take their masks off. The "
    "server may have seen those means too."
)
_TRUSTED = (
    "The strategy was trusted to send all clients the same model and config. By sending all but "
    "one a learning rate of zero, it could get that client's update as the mean. A client prevents "
    "that with with_averaging(app, same_message=True)."
)
_PARTLY_BOUND = "Some means had such a client, and some did not."
_BOUND = (
    "Every mean covered clients that were sent the same model and config, as same_message demands. "
    "A strategy could still single out a client by sending one model to two samples, with a model "
    "built for that, through what clients keep between rounds, or by inventing clients."
)
_TRUSTED_UNDER_PAILLIER = (
    "The strategy was trusted to send all clients the same model and config. Otherwise a mean "
    "could be one client's own."
)
_TOTAL_WEIGHT = (
    "A secret factor blurred each masked sum's total weight. The server can still work the total "
    "out from an integer buffer, a metric such as an accuracy, a value that it can predict, or "
    "many rounds. A client can also give it away."
)
CLIENTS_CHANGED = (
    "The clients changed between sums. If the server works out their total weights, subtraction "
    "can show one client's. Set cohort_size to prevent that."
)


@dataclass
class Learned:
    """What has been opened in a run so far.

    Attributes
    ----------
    tasks
        The tasks of which the server has read a mean or, in clear, a reply.
    has_encrypted_mean, has_class_counts
        Whether the clients have a sum under Paillier, and whether the class counts were pooled.
    has_other_replies
        Whether the strategy used the grid for anything but its rounds.
    unused_sums
        How many sums gave no mean, although they were not noise and their masks may be off.
    bound_sums, unbound_sums
        How many masked sums of either kind the server may have read.
    client_sets
        The sets of clients that the sums have covered.
    """

    tasks: set[Task] = field(default_factory=set)
    has_encrypted_mean: bool = False
    has_class_counts: bool = False
    has_other_replies: bool = False
    unused_sums: int = 0
    bound_sums: int = 0
    unbound_sums: int = 0
    client_sets: set[frozenset[int]] = field(default_factory=set)

    @property
    def clients_changed(self) -> bool:
        """Whether the sums have covered different clients."""
        return len(self.client_sets) > 1

    def sentences(
        self, settings: MeanSettings, counts_clipping: bool, has_skipped: bool
    ) -> tuple[str, ...]:
        """Return the run's disclosure."""
        sentences = [self._means_seen(settings)]
        if self.has_class_counts:
            sentences.append("It learned the pooled class counts, once.")
        if self.has_other_replies:
            sentences.append(_OTHER_REPLIES)
        if not settings.is_secure:
            if self.has_class_counts and "train" in self.tasks:
                sentences.append(_WEIGHT_SHOWS_CLASSES)
            return tuple(sentences)
        if counts_clipping and "train" in self.tasks:
            sentences.append("It learned how many clients clipped their update.")
        if has_skipped:
            sentences.append(_WHY_SKIPPED)
        if self.unused_sums:
            sentences.append(_UNUSED_SUMS.format(count=self.unused_sums))
        if self.has_encrypted_mean:
            sentences.append(_CLIENTS_DECRYPTED)
        sentences += self._treatment(settings)
        if self.bound_sums or self.unbound_sums:
            sentences.append(_TOTAL_WEIGHT)
        if settings.cohort_size:
            sentences.append(
                f"Every sum covered whole cohorts of at least {settings.cohort_size} clients, so "
                "no combination of sums covers fewer. A client without examples counts as one too."
            )
        elif self.clients_changed:
            sentences.append(CLIENTS_CHANGED)
        return tuple(sentences)

    def _means_seen(self, settings: MeanSettings) -> str:
        if not settings.is_secure:
            return _IN_CLEAR if self.tasks else _NO_REPLY
        if "train" in self.tasks:
            return f"{_WHO}, and the weighted means of their models and metrics."
        if "evaluate" in self.tasks:
            return f"{_WHO}, and the weighted means of their evaluation metrics."
        return f"{_WHO}." if self.has_encrypted_mean else _NO_MEAN

    def _treatment(self, settings: MeanSettings) -> list[str]:
        """Say what a strategy could have done by treating the clients unequally."""
        if settings.aggregation == "paillier":
            return [_TRUSTED_UNDER_PAILLIER] if self.client_sets else []
        if self.unbound_sums:
            return [_TRUSTED, _PARTLY_BOUND] if self.bound_sums else [_TRUSTED]
        return [_BOUND] if self.bound_sums else []

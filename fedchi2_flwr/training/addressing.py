"""The names by which a client sorts its messages, before it loads the code that reads `orders`."""

from typing import Literal, cast, get_args

from fedchi2_flwr.errors import InputError

Aggregation = Literal["clear", "masked", "paillier"]

MESSAGE_TYPE = "train.fedchi2_averaging"
RECORD = "fedchi2.averaging"


def checked_aggregation(aggregation: str) -> Aggregation:
    """Return an app's choice of aggregation, or raise InputError if there is no such one."""
    known = get_args(Aggregation)
    if aggregation not in known:
        raise InputError(f"aggregation must be one of {', '.join(known)}")
    return cast(Aggregation, aggregation)


def category(message_type: str) -> str:
    """Return "train" for "train.finetune", and so on."""
    return message_type.partition(".")[0]

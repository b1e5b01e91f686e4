"""Models as Flower's `ArrayRecord`s, in clear or under Paillier encryption.

An encrypted model is a record of two arrays of bytes: the ciphertexts, and the plan by which a
client decodes them. So a strategy can hold it and send it out like any other model.
"""

import math
from io import BytesIO
from typing import Any

import msgspec
import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedchi2_flwr.training.averaging import Arrays, Averaging
from fedchi2_flwr.wire import codec

_CIPHERTEXT = "fedchi2.ciphertext"
_PLAN = "fedchi2.plan"
# Flower's name for an array whose bytes are those of a .npy file.
_NUMPY = "numpy.ndarray"

PLANS = msgspec.msgpack.Decoder(Averaging)


def to_numpy(record: ArrayRecord) -> Arrays:
    """Return a record's arrays by name, in its order."""
    return {name: array.numpy() for name, array in record.items()}


def view_of(array: Array) -> NDArray[Any]:
    """Return an array's values for reading only, which spares the copy that Flower would make."""
    file = BytesIO(array.data)
    if array.stype != _NUMPY or npy.read_magic(file) != (1, 0):
        return array.numpy()
    shape, is_fortran_order, dtype = npy.read_array_header_1_0(file)
    values = np.frombuffer(array.data, dtype, math.prod(shape), offset=file.tell())
    return values.reshape(shape, order="F" if is_fortran_order else "C")


def from_numpy(arrays: Arrays) -> ArrayRecord:
    """Return arrays as a record. A NumPy scalar becomes an array without axes."""
    return ArrayRecord({name: Array(np.asarray(array)) for name, array in arrays.items()})


def clear_model_in(content: RecordDict) -> ArrayRecord | None:
    """Return a message's model, if it holds exactly one and that is in clear."""
    records = list(content.array_records.values())
    if len(records) == 1 and not is_encrypted(records[0]):
        return records[0]
    return None


def pack_encrypted(ciphertext: bytes, plan: Averaging) -> ArrayRecord:
    """Return the record for one client's encrypted words, or for the sum of all."""
    parts = {_CIPHERTEXT: ciphertext, _PLAN: codec.encode(plan)}
    return from_numpy({name: np.frombuffer(data, np.uint8) for name, data in parts.items()})


def is_encrypted(record: ArrayRecord) -> bool:
    """Return whether a record comes from `pack_encrypted`."""
    return _CIPHERTEXT in record


def as_bytes_if_encrypted(record: ArrayRecord) -> ArrayRecord:
    """Undo what averaging equal copies does to an encrypted model: it turns bytes into floats."""
    if not is_encrypted(record) or record[_CIPHERTEXT].dtype == "uint8":
        return record
    arrays = to_numpy(record)
    return from_numpy({name: np.rint(array).astype(np.uint8) for name, array in arrays.items()})


def unpack_encrypted(record: ArrayRecord) -> tuple[bytes, Averaging]:
    """Return an encrypted model's ciphertexts and its plan."""
    ciphertext = record[_CIPHERTEXT].numpy().tobytes()
    plan = codec.decode(PLANS, record[_PLAN].numpy().tobytes())
    return ciphertext, plan

"""What the bundled Flower app is asked to do: from a run config, or packed by a launcher."""

import base64
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.given import Given
from fedchi2_flwr.study.origin import READING_LISTS, Origin
from fedchi2_flwr.text import split_names

T = TypeVar("T")

# A launcher has parsed the settings already, and sends the typed values under these keys.
PACKED_STUDY, PACKED_ORIGIN = "packed-study", "packed-origin"
DEMO: dict[str, Any] = {"method": "sketch", "dropout": 0.1}
# The keys that are not settings of a study.
APP_KEYS = ("data", "study", "output")
_LISTS = ("missing", "keepers", "columns", "numeric", "strata", *READING_LISTS)


def pack(value: object) -> str:
    return base64.b64encode(msgspec.msgpack.encode(value)).decode()


def unpack(text: object, kind: type[T]) -> T:
    return msgspec.msgpack.decode(base64.b64decode(str(text)), type=kind)


def wants_real_sites(run_config: Mapping[str, Any]) -> bool:
    """Answer without opening any file that the server named."""
    if packed := run_config.get(PACKED_ORIGIN):
        return unpack(packed, Origin).data == "sites"
    return run_config.get("data") == "sites"


def origin_of(run_config: Mapping[str, Any], run_id: int) -> Origin:
    if packed := run_config.get(PACKED_ORIGIN):
        return unpack(packed, Origin)
    return settings_of(run_config, run_id)[0]


def settings_of(run_config: Mapping[str, Any], run_id: int) -> tuple[Origin, Given]:
    flat = {key.replace("-", "_"): value for key, value in run_config.items() if value != ""}
    flat.pop("output", None)
    flat = _with_lists(flat) or dict(DEMO)
    data, study = flat.pop("data", "demo"), flat.pop("study", None)
    given = Given(study, flat)
    return given.take_origin(data, run_id), given


def _with_lists(flat: dict[str, Any]) -> dict[str, Any]:
    """Flower's config has no lists, so they are written with commas, or semicolons for `where`."""
    for key in flat.keys() & {*_LISTS, "data"}:
        if key in _LISTS or flat[key] not in ("demo", "sites"):
            flat[key] = [item.strip() for item in split_names(str(flat[key]))]
    if "where" in flat:
        flat["where"] = str(flat["where"]).split(";")
    if not all(node.isdecimal() for node in flat.get("keepers", ())):
        raise InputError("keepers must be node ids, separated by commas")
    if "keepers" in flat:
        flat["keepers"] = [int(node) for node in flat["keepers"]]
    return flat

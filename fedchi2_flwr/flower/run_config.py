"""What the bundled Flower app is asked to do: from a run config, or packed by a launcher."""

import base64
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from flwr.app import UserConfig

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.origin import READING_LISTS, Origin
from fedchi2_flwr.study.raw_settings import RawSettings
from fedchi2_flwr.text import split_names

T = TypeVar("T")

# A launcher has parsed the settings already, and sends the typed values under these keys.
PACKED_STUDY = "packed-study"
PACKED_ORIGIN = "packed-origin"
# The settings of a run that is given none.
DEMO: dict[str, Any] = {"method": "sketch", "dropout": 0.1}
# The keys that are not settings of a study.
APP_KEYS = ("data", "study", "output", "verbose")
_LIST_SETTINGS = (
    "missing",
    "keepers",
    "columns",
    "numeric",
    "medians",
    "strata",
    "interaction",
    *READING_LISTS,
)


def pack(value: object) -> str:
    """Turn a `Study` or an `Origin` into text that a run config can hold."""
    return base64.b64encode(msgspec.msgpack.encode(value)).decode()


def unpack(text: object, kind: type[T]) -> T:
    """Read back what `pack` wrote, and check that it is of this kind."""
    return msgspec.msgpack.decode(base64.b64decode(str(text)), type=kind)


def wants_real_sites(run_config: UserConfig) -> bool:
    """Tell whether each node is to read its own data, without opening a file the server named."""
    if packed := run_config.get(PACKED_ORIGIN):
        return unpack(packed, Origin).data == "sites"
    return run_config.get("data") == "sites"


def origin_of(run_config: UserConfig, run_id: int) -> Origin:
    """Return where a virtual client's data come from. This may open the run's study file."""
    if packed := run_config.get(PACKED_ORIGIN):
        return unpack(packed, Origin)
    origin, _ = settings_of(run_config, run_id)
    return origin


def settings_of(run_config: UserConfig, run_id: int) -> tuple[Origin, RawSettings]:
    """Split a user's run config into the origin of the data and the settings of the study.

    Without a `seed`, the run's id fixes how records are dealt out, since every node knows it.
    """
    # Flower 1.42 refuses a key that the app does not declare. So all are declared, as "".
    settings: dict[str, Any] = {
        key.replace("-", "_"): value for key, value in run_config.items() if value != ""
    }
    settings.pop("output", None)
    settings.pop("verbose", None)
    settings = _with_lists(settings) or dict(DEMO)
    data = settings.pop("data", "demo")
    study_file = settings.pop("study", None)
    given = RawSettings(study_file, settings)
    return given.take_origin(data, run_id), given


def _with_lists(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Split the settings that are lists. Flower 1.42's run config can hold them only as text."""
    parsed = dict(settings)
    for key in settings.keys() & _LIST_SETTINGS:
        parsed[key] = _split_at_commas(settings[key])
    if settings.get("data", "demo") not in ("demo", "sites"):
        parsed["data"] = _split_at_commas(settings["data"])
    if "where" in settings:
        # One condition can hold commas, as in "blood in A,B".
        parsed["where"] = str(settings["where"]).split(";")
    references = str(settings.get("reference", "")).split(";")
    if len(references) > 1 and all("=" in reference for reference in references):
        # A level can hold commas too, as in "age=[50, 65)".
        parsed["reference"] = references
    if "keepers" in settings:
        if not all(node.isdecimal() for node in parsed["keepers"]):
            raise InputError("keepers must be node ids, separated by commas")
        parsed["keepers"] = [int(node) for node in parsed["keepers"]]
    return parsed


def _split_at_commas(value: object) -> list[str]:
    return [item.strip() for item in split_names(str(value))]

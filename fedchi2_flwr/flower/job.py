"""A job: what the bundled Flower app is asked to do, from a run config or the command line."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from fedchi2_flwr.data.records import Reading
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.study import parse

Share = Annotated[float, Meta(ge=0, le=1)]

# The command line sends a whole job under this key.
PACKED = "packed-job"
DEMO: dict[str, Any] = {"method": "sketch", "dropout": 0.1}
_LISTS = ("missing", "keepers", "columns")


class Origin(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Where the data are. Only virtual clients obey anything but `data="sites"`."""

    data: Literal["demo", "sites"] | tuple[str, ...] = "demo"
    site_column: str | None = None
    reading: Reading = Reading()
    skew: Annotated[float, Meta(gt=0, le=1e9)] | None = None
    dropout: Share = 0.0
    flaky: Share = 0.0
    delay: Annotated[float, Meta(ge=0, le=60)] = 0.0
    partition_seed: int = 0

    def __post_init__(self) -> None:
        if self.data == "sites" and (self.dropout or self.flaky or self.skew or self.delay):
            raise InputError("dropout, flaky, skew and delay apply only to simulations")
        if self.skew and not self.is_pooled:
            raise InputError("skew applies only when one file is dealt out to virtual clients")
        if self.site_column and (isinstance(self.data, str) or len(self.data) != 1):
            raise InputError("site_column needs exactly one file")

    @property
    def is_pooled(self) -> bool:
        """Whether one set of records is dealt out at random."""
        one_file = isinstance(self.data, tuple) and len(self.data) == 1
        return not self.site_column and (self.data == "demo" or one_file)


class Job(msgspec.Struct, frozen=True, kw_only=True):
    """`settings` are those of `FedChi2Strategy`. `emit` asks for output that a launcher parses."""

    origin: Origin
    settings: dict[str, Any]
    output: str | None = None
    ledger: str | None = None
    notes: tuple[str, ...] = ()
    emit: bool = False

    def pack(self) -> str:
        return base64.b64encode(msgspec.msgpack.encode(self)).decode()


def job_from_config(run_config: Mapping[str, Any], run_id: int) -> Job:
    if packed := run_config.get(PACKED):
        return msgspec.msgpack.decode(base64.b64decode(packed), type=Job)
    given = {key.replace("-", "_"): value for key, value in run_config.items() if value != ""}
    output = given.pop("output", None)
    return job_from_settings(_with_lists(given) or dict(DEMO), run_id, output)


def job_from_settings(given: dict[str, Any], fallback_seed: int, output: str | None = None) -> Job:
    """Sort flat settings into those that describe the data and those of the strategy."""
    reading = {key: given.pop(key) for key in Reading.__struct_fields__ if key in given}
    origin = {key: given.pop(key) for key in Origin.__struct_fields__ if key in given}
    seed = given.get("seed")
    origin["partition_seed"] = seed if isinstance(seed, int) else fallback_seed % 2**63
    origin["reading"] = parse(Reading, reading)
    ledger = given.pop("ledger", None)
    return Job(origin=parse(Origin, origin), settings=given, output=output, ledger=ledger)


def _with_lists(given: dict[str, Any]) -> dict[str, Any]:
    """Flower's config has no lists, so they are written with commas."""
    for key in given.keys() & {*_LISTS, "data"}:
        if key in _LISTS or given[key] not in ("demo", "sites"):
            given[key] = [item.strip() for item in str(given[key]).split(",")]
    if not all(node.isdecimal() for node in given.get("keepers", ())):
        raise InputError("keepers must be node ids, separated by commas")
    if "keepers" in given:
        given["keepers"] = [int(node) for node in given["keepers"]]
    return given

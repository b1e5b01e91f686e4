"""Kinds of device for a simulated fleet, and which virtual client is which.

The figures are a model. `docs/reference/fleets.md` gives the source of each built-in one, or says
that it is an assumption.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, structs

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.study.settings import converted
from fedchi2_flwr.text import LONGEST_QUOTE, suggestion

# The bounds keep out infinity and NaN, which no clock can add up.
_Positive = Annotated[float, Meta(ge=1e-6, le=1e12)]
_NotNegative = Annotated[float, Meta(ge=0, le=1e12)]

# Added to the seed, so that a client's device is independent of its records and of `dropout`.
_DEVICES_STREAM = 2
_BITS_PER_MEGABIT = 1e6
_MIX_EXAMPLE = "weak-phone=20, mid-phone=70, server=10"
_DEVICES_EXAMPLE = "tablet: like=mid-phone, slowdown=3; weak-phone: leaving=0"


class Profile(msgspec.Struct, frozen=True, kw_only=True):
    """One kind of device.

    Attributes
    ----------
    slowdown
        How many times longer it computes than one core of the machine that runs the simulation.
    down_mbps, up_mbps, latency_ms
        Its link to the server: megabits a second each way, and the time of a round trip.
    memory_mb
        What the client may use.
    leaving
        The chance that it leaves for good in the course of a run.
    spread
        How much such devices differ. With 2, each has a CPU and a link that are between half and
        twice as fast as the figures say.
    keeper
        Whether it is willing to be a keeper.
    """

    slowdown: _Positive
    down_mbps: _Positive
    up_mbps: _Positive
    latency_ms: _NotNegative
    memory_mb: _Positive
    leaving: Annotated[float, Meta(ge=0, le=1)] = 0.0
    spread: Annotated[float, Meta(ge=1, le=100)] = 1.0
    keeper: bool = True


# What an error says that each figure must be.
_RULES = {
    "slowdown": "a factor from 1e-6 to 1e12, such as 4",
    "down-mbps": "megabits a second, from 1e-6 to 1e12",
    "up-mbps": "megabits a second, from 1e-6 to 1e12",
    "latency-ms": "milliseconds, from 0 to 1e12",
    "memory-mb": "megabytes, from 1e-6 to 1e12",
    "leaving": "a chance from 0 to 1, such as 0.1 for 10%",
    "spread": "a factor from 1 to 100",
    "keeper": "true or false",
}

BUILT_IN = {
    "weak-phone": Profile(
        slowdown=10,
        down_mbps=0.78,
        up_mbps=0.33,
        latency_ms=200,
        memory_mb=500,
        leaving=0.1,
        spread=2,
        keeper=False,
    ),
    "mid-phone": Profile(
        slowdown=4,
        down_mbps=1.6,
        up_mbps=0.75,
        latency_ms=150,
        memory_mb=2000,
        leaving=0.06,
        spread=2,
    ),
    "server": Profile(slowdown=1, down_mbps=20, up_mbps=5, latency_ms=4, memory_mb=12_000),
}


@dataclass(frozen=True)
class Device:
    """The device of one virtual client.

    Attributes
    ----------
    kind, profile
        The name of its kind, and that kind's figures.
    cpu_factor, link_factor
        How many times longer it takes than the profile says, within the profile's `spread`.
    leaves_at
        The share of the run that is over when it leaves, or None if it stays.
    """

    kind: str
    profile: Profile
    cpu_factor: float
    link_factor: float
    leaves_at: float | None

    def cpu_seconds(self, measured: float) -> float:
        """Return how long it takes for work that took the simulating machine `measured` seconds."""
        return measured * self.profile.slowdown * self.cpu_factor

    def link_seconds(self, bytes_down: int, bytes_up: int) -> float:
        """Return how long a message and its reply are on their way."""
        download = 8 * bytes_down / (self.profile.down_mbps * _BITS_PER_MEGABIT)
        upload = 8 * bytes_up / (self.profile.up_mbps * _BITS_PER_MEGABIT)
        round_trip = self.profile.latency_ms / 1000
        return (download + upload + round_trip) * self.link_factor


def dealt(
    shares: Mapping[str, float], profiles: Mapping[str, Profile], clients: int, seed: int
) -> list[Device]:
    """Return each client's device. The kinds keep to their shares, and the seed fixes the rest."""
    rng = np.random.default_rng([seed, _DEVICES_STREAM])
    kinds = [kind for kind, count in _counts(shares, clients).items() for _ in range(count)]
    order = rng.permutation(clients).tolist()
    exponents = rng.uniform(-1, 1, (clients, 2)).tolist()
    luck = rng.random(clients).tolist()
    moments = rng.random(clients).tolist()

    devices = []
    for client in range(clients):
        kind = kinds[order[client]]
        profile = profiles[kind]
        cpu_factor, link_factor = (profile.spread**exponent for exponent in exponents[client])
        leaves_at = moments[client] if luck[client] < profile.leaving else None
        devices.append(Device(kind, profile, cpu_factor, link_factor, leaves_at))
    return devices


def _counts(shares: Mapping[str, float], clients: int) -> dict[str, int]:
    """Round each kind's share down, and give the clients left over to the largest remainders."""
    total = sum(shares.values())
    quotas = {kind: clients * share / total for kind, share in shares.items()}
    counts = {kind: math.floor(quota) for kind, quota in quotas.items()}
    by_remainder = sorted(quotas, key=lambda kind: counts[kind] - quotas[kind])
    for kind in by_remainder[: clients - sum(counts.values())]:
        counts[kind] += 1
    return counts


def shares_of(mix: object, profiles: Mapping[str, Profile]) -> dict[str, float]:
    """Check a user's mix of devices, which is a mapping or text.

    >>> shares_of("weak-phone=3, server=1", BUILT_IN)
    {'weak-phone': 3.0, 'server': 1.0}
    """
    if isinstance(mix, str):
        # A kind by itself makes the whole fleet.
        mix = {mix: 1} if mix in profiles else _pairs(mix, "fleet", _MIX_EXAMPLE)
    shares = {}
    for kind, share in converted("fleet", dict[str, Any], mix).items():
        _check_kind("fleet", kind, profiles)
        shares[kind] = checked(
            f"fleet: {kind}", _NotNegative, share, "a share of 0 or more, such as 20"
        )
    if not any(shares.values()):
        raise InputError(f"fleet: give some kind of device a share above 0, as in {_MIX_EXAMPLE!r}")
    return shares


def profiles_of(devices: object) -> dict[str, Profile]:
    """Return the built-in profiles together with a user's own, which are a mapping or text.

    >>> profiles_of("tablet: like=mid-phone, slowdown=3")["tablet"].slowdown
    3.0
    """
    if isinstance(devices, str):
        devices = _definitions(devices)
    profiles = dict(BUILT_IN)
    for kind, figures in converted("devices", dict[str, dict[str, Any]], devices).items():
        profiles[kind] = _profile(kind, figures, profiles)
    return profiles


def _profile(kind: str, figures: Mapping[str, Any], known: Mapping[str, Profile]) -> Profile:
    """Figures that are not given come from the kind that it is `like`, or that has its name."""
    place = f"devices: {kind[:LONGEST_QUOTE]}"
    given = {name.replace("_", "-"): value for name, value in figures.items()}
    model = kind
    if "like" in given:
        model = str(given.pop("like"))
        _check_kind(place, model, known)
    values = structs.asdict(known[model]) if model in known else {}

    fields = {field.name.replace("_", "-"): field for field in structs.fields(Profile)}
    for name, value in given.items():
        if name not in fields:
            advice = suggestion(name, [*fields, "like"])
            raise InputError(f"{place}: unknown figure {name[:LONGEST_QUOTE]!r}. {advice}")
        field = fields[name]
        values[field.name] = checked(f"{place}: {name}", field.type, value, _RULES[name])
    absent = [name for name, each in fields.items() if each.required and each.name not in values]
    if absent:
        raise InputError(f"{place}: give {', '.join(absent)}, or take them from like=mid-phone")
    return Profile(**values)


def checked(name: str, annotation: Any, value: object, rule: str) -> Any:
    """Return a value as the annotated type, or raise an InputError that gives the rule in words."""
    try:
        return converted(name, annotation, value)
    except InputError:
        shown = f"{value:g}" if isinstance(value, float) else repr(value)[:LONGEST_QUOTE]
        raise InputError(f"{name} must be {rule}; got {shown}") from None


def _check_kind(place: str, kind: str, profiles: Mapping[str, Profile]) -> None:
    if kind not in profiles:
        raise InputError(
            f"{place}: there is no kind of device {kind[:LONGEST_QUOTE]!r}; choose from "
            f"{', '.join(profiles)}, or define it in devices"
        )


def _definitions(text: str) -> dict[str, dict[str, Any]]:
    """Read "tablet: slowdown=3; watch: slowdown=30". A run config can hold no tables."""
    definitions = {}
    for entry in filter(str.strip, text.split(";")):
        kind, colon, figures = map(str.strip, entry.partition(":"))
        if not kind or not colon:
            raise _unreadable("devices", entry, _DEVICES_EXAMPLE)
        if kind in definitions:
            raise InputError(f"devices: {kind[:LONGEST_QUOTE]} is given twice")
        definitions[kind] = _pairs(figures, "devices", _DEVICES_EXAMPLE)
    return definitions


def _pairs(text: str, setting: str, example: str) -> dict[str, Any]:
    """Read "a=1, b=true, c=word"."""
    pairs = {}
    for entry in filter(str.strip, text.split(",")):
        name, _, value = map(str.strip, entry.partition("="))
        if not name or not value:
            raise _unreadable(setting, entry, example)
        if name in pairs:
            raise InputError(f"{setting}: {name[:LONGEST_QUOTE]} is given twice")
        pairs[name] = _typed(value)
    return pairs


def _typed(value: str) -> bool | float | str:
    if value in ("true", "false"):
        return value == "true"
    try:
        return float(value)
    except ValueError:
        return value


def _unreadable(setting: str, entry: str, example: str) -> InputError:
    quoted = entry.strip()[:LONGEST_QUOTE]
    return InputError(f"{setting}: cannot read {quoted!r}; write it as in {example!r}")

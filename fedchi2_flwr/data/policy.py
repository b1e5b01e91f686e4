"""What a site's operator allows. Each request is judged by what it would reveal."""

import os
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.data.files import read_settings
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.protocol.labels import canonical
from fedchi2_flwr.protocol.rounds.base import Request
from fedchi2_flwr.protocol.rounds.discovery import Discovery
from fedchi2_flwr.protocol.study import parse

Method = Literal["exact", "sketch", "table", "paper", "sum"]


class Policy(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The defaults apply to a deployed site that names no policy file."""

    columns: tuple[str, ...] | None = None
    methods: tuple[Method, ...] = ("exact", "sketch", "sum")
    min_clients: Annotated[int, Meta(ge=limits.MIN_CLIENTS)] = limits.MIN_CLIENTS
    max_levels: Annotated[int, Meta(ge=2, le=limits.MAX_LEVELS)] = 1000
    finest_resolution: Annotated[float, Meta(gt=0)] = 1e-4
    discovery: bool = True

    def check(self, request: Request) -> None:
        """Raise SiteError, with a reason that holds no data, unless the request is allowed."""
        methods = {"exact", "sketch"} if request.method == "auto" else {request.method}
        if not methods & set(self.methods):
            allowed = ", ".join(self.methods) or "none"
            raise _refusal(f"does not allow method {request.method!r} (it allows: {allowed})")
        question = request.question
        if self.columns is not None:
            for variable in question.variables:
                if canonical(variable.name) not in map(canonical, self.columns):
                    raise _refusal(f"does not allow column {variable.name!r}")
        levels = [max(block.rows, block.columns) for block in question.blocks]
        if isinstance(request, Discovery):
            if not self.discovery:
                raise _refusal("does not allow discovering levels; declare them in a study file")
            levels.append(request.max_levels)
        if max(levels, default=0) > self.max_levels:
            raise _refusal(f"allows at most {self.max_levels} levels; see the study's max_levels")
        if getattr(request, "resolution", 1.0) < self.finest_resolution:
            raise _refusal(f"allows no resolution finer than {self.finest_resolution:g}")


# Virtual clients hold data that the analyst already has.
UNRESTRICTED = Policy(
    methods=get_args(Method), max_levels=limits.MAX_LEVELS, finest_resolution=1e-9
)


def read_policy(path: str | os.PathLike[str]) -> Policy:
    try:
        return parse(Policy, read_settings(path))
    except InputError as error:
        detail = str(error) if str(path) in str(error) else f"{path}: {error}"
        raise SiteError("the site's policy file is missing or invalid", detail) from None


def _refusal(rule: str) -> SiteError:
    return SiteError(f"the site's policy {rule}")

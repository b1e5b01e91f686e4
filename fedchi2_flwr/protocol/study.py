"""A study: everything that the analyst chooses. `docs/reference.md` explains each setting."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError
from fedchi2_flwr.protocol.noise import Delta, Epsilon
from fedchi2_flwr.protocol.question import Variable
from fedchi2_flwr.text import suggestion

Fraction = Annotated[float, Meta(gt=0, lt=1)]
Resolution = Annotated[float, Meta(ge=1e-9, le=1)]
Seed = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
Purpose = Literal["auto", "exact", "sketch", "table", "paper", "stratified", "heterogeneity"]
S = TypeVar("S", bound=msgspec.Struct)


class Study(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    analysis: Literal["test", "screen", "select", "fit", "heterogeneity"] = "test"
    stratify_by_site: bool = False

    # What to count: columns of the sites' records, or arrays of a given shape.
    x: str | None = None
    y: str | None = None
    columns: tuple[str, ...] = ()
    text: str | None = None
    vocabulary: tuple[str, ...] = ()
    shape: tuple[Annotated[int, Meta(ge=1)], ...] | None = None
    variables: tuple[Variable, ...] = ()
    missing: tuple[str, ...] = ()
    drop_undeclared: bool = False
    max_levels: Annotated[int, Meta(ge=2, le=limits.MAX_LEVELS)] = 500

    # How to compute.
    method: Literal["auto", "exact", "sketch", "table", "paper"] = "auto"
    upload_budget: Annotated[int, Meta(ge=1)] = 1_000_000
    encoding_size: Annotated[int, Meta(ge=1, le=limits.MAX_ENCODING_SIZE)] = 1024
    error: Fraction | None = None
    confidence: Fraction = 0.95
    marginals: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    resolution: Resolution = 1e-4
    seed: Seed | None = None
    epsilon: Epsilon | None = None
    delta: Delta = 1e-6
    clip: Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None

    # How to infer.
    correction: bool = True
    pvalue: Literal["auto", "asymptotic", "monte-carlo"] = "auto"
    simulations: Annotated[int, Meta(ge=99, le=10**7)] | None = None
    expected: dict[str, tuple[Annotated[float, Meta(ge=1e-30, le=1e30)], ...]] = {}
    k: Annotated[int, Meta(ge=1)] | None = None
    adjust: Literal["bh", "holm"] = "bh"
    alpha: Fraction = 0.05

    def __post_init__(self) -> None:
        self._check_analysis()
        self._check_privacy()
        if self.method == "paper" and self.encoding_size < 2:
            raise InputError("method 'paper' needs an encoding_size of at least 2")
        if self.method == "paper" and self.pvalue == "monte-carlo":
            raise InputError("method 'paper' has only the asymptotic p-value; use 'sketch'")
        if self.marginals:
            rows, columns = self.marginals
            if min((*rows, *columns), default=-1) < 0 or not 0 < sum(rows) == sum(columns) < 2**60:
                raise InputError("marginals must be row and column counts with the same total")

    def _check_analysis(self) -> None:
        owners = {"k": ("select",), "text": ("select", "screen"), "expected": ("fit",)}
        owners |= {"columns": ("select", "screen"), "marginals": ("test",)}
        for name, analyses in (owners | {"stratify_by_site": ("test",)}).items():
            if getattr(self, name) and self.analysis not in analyses:
                raise InputError(f"{name} does not apply to analysis {self.analysis!r}")
        if bool(self.text) != bool(self.vocabulary):
            raise InputError("text and vocabulary go together")
        if self.analysis == "fit" and self.method in ("sketch", "paper"):
            raise InputError("a histogram is short, so a fit has only methods 'exact' and 'table'")
        if self.stratify_by_site and (self.method != "auto" or self.pvalue == "monte-carlo"):
            raise InputError(
                "the stratified test is a method of its own, with an asymptotic p-value"
            )

        if self.analysis == "heterogeneity" and (
            self.method != "auto" or self.pvalue == "monte-carlo" or self.epsilon
        ):
            raise InputError("comparing sites takes no method, simulated p-value or epsilon")

    def _check_privacy(self) -> None:
        if self.epsilon is None:
            return
        if self.method in ("exact", "sketch") or self.stratify_by_site or self.marginals:
            raise InputError(
                "epsilon adds noise to the pooled table, so it goes with method 'auto', 'table' "
                "or 'paper', and not with strata or known marginals"
            )
        if self.method == "paper" and self.analysis != "test":
            raise InputError("method 'paper' takes epsilon only for a single test")
        if self.pvalue == "asymptotic" and self.method != "paper":
            raise InputError(
                "the asymptotic p-value ignores the noise, so epsilon needs pvalue='auto'"
            )

    @property
    def method_for_policy(self) -> Purpose:
        if self.analysis == "heterogeneity":
            return "heterogeneity"
        return "stratified" if self.stratify_by_site else self.method

    def variable(self, name: str) -> Variable:
        """Return the column as declared, or with its levels still to be discovered."""
        bare = Variable(name)
        return next((v for v in self.variables if bare.key(v.name) == bare.key(name)), bare)


def parse(kind: type[S], settings: Mapping[str, Any]) -> S:
    """Check settings against their declared types and ranges, and name the one that is wrong."""
    for name in settings:
        if name not in kind.__struct_fields__:
            raise InputError(
                f"unknown setting {name!r}. {suggestion(name, kind.__struct_fields__)}"
            )
    try:
        return msgspec.convert(msgspec.to_builtins(dict(settings), enc_hook=_builtin), kind)
    except (msgspec.ValidationError, TypeError, OverflowError) as error:
        raise InputError(_reworded(kind, str(error))) from None


def _builtin(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, range):
        return list(value)
    raise TypeError(f"a setting cannot be of type {type(value).__name__}")


def _reworded(kind: type[msgspec.Struct], message: str) -> str:
    problem, _, place = message.replace("`", "").partition(" - at $.")
    if problem.startswith("Invalid enum value"):
        choices = re.findall(r"'([^']*)'", str(kind.__annotations__.get(place.split("[")[0], "")))
        problem = f"{problem.removeprefix('Invalid enum value ')} is not allowed"
        problem += f"; choose from {', '.join(choices)}" if choices else ""
    return f"{place}: {problem[0].lower()}{problem[1:]}" if place else problem

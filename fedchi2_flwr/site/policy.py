"""What a site's operator allows. A plan is judged by what it would reveal."""

import os
from typing import Annotated, Literal, get_args

from msgspec import Meta, structs

from fedchi2_flwr import limits
from fedchi2_flwr.errors import InputError, SiteError
from fedchi2_flwr.releases.base import Release
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.study.files import read_settings, with_listed_variables
from fedchi2_flwr.study.labels import canonical
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.settings import Settings, build, refuse_unknown
from fedchi2_flwr.study.variables import Variable

Method = Literal[
    "exact", "sketch", "table", "paper", "stratified", "heterogeneity", "private", "sum"
]


class Policy(Settings, frozen=True):
    """The defaults apply to a deployed site that names no policy file."""

    columns: tuple[str, ...] | None = None
    methods: tuple[Method, ...] = ("exact", "sketch", "heterogeneity", "private", "sum")
    min_clients: Annotated[int, Meta(ge=limits.MIN_CLIENTS)] = limits.MIN_CLIENTS
    max_levels: Annotated[int, Meta(ge=2, le=limits.MAX_LEVELS)] = 1000
    finest_resolution: Annotated[float, Meta(gt=0)] = 1e-4
    discovery: bool = True
    variables: tuple[Variable, ...] = ()
    missing: tuple[str, ...] | None = None
    drop_undeclared: bool = False
    require_privacy: bool = False
    max_epsilon: Annotated[float, Meta(gt=0)] = 10.0
    max_delta: Annotated[float, Meta(gt=0)] = 1e-4
    total_epsilon: Annotated[float, Meta(ge=0)] | None = None
    total_delta: Annotated[float, Meta(ge=0)] = 1e-3

    def check(self, plan: Plan) -> None:
        """Raise SiteError, with a reason that holds no data, unless the whole plan is allowed."""
        question = plan.question
        private = [self._check_method(release, question) for release in plan.releases]
        self._check_definitions(question, all(private))
        levels = [side for r in plan.releases for t in r.tables for side in question.block(t)[1:]]
        if plan.discovery:
            if not self.discovery:
                raise _refusal("does not allow discovering levels; declare them in a study file")
            levels.append(plan.discovery.max_levels)
        if max(levels, default=0) > self.max_levels:
            raise _refusal(f"allows at most {self.max_levels} levels; see the study's max_levels")
        if any((r.precision or 1) < self.finest_resolution for r in plan.possible_releases):
            raise _refusal(f"allows no resolution finer than {self.finest_resolution:g}")

    def check_total(self, epsilon: float, delta: float) -> None:
        """Refuse if the budgets of all rounds so far, the new one included, pass the cap."""
        slack = 1 + 1e-9
        if self.total_epsilon is not None and (
            epsilon > self.total_epsilon * slack or delta > self.total_delta * slack
        ):
            raise _refusal("has too little of its privacy budget left")

    def _check_definitions(self, question: Question, private: bool) -> None:
        """Leaving records out makes the marginals those of a part of the table."""
        pinned = {canonical(variable.name): variable for variable in self.variables}
        for variable in question.variables:
            name = canonical(variable.name)
            if self.columns is not None and name not in map(canonical, self.columns):
                raise _refusal(f"does not allow column {variable.name!r}")
            if name in pinned and structs.replace(variable, name=pinned[name].name) != pinned[name]:
                raise _refusal(f"allows only its own definition of column {variable.name!r}")
        if self.missing is not None and not set(question.missing) <= set(self.missing):
            raise _refusal("does not allow these marks for missing values")
        if question.drop_undeclared and not (self.drop_undeclared or private):
            raise _refusal("does not allow drop_undeclared")

    def _check_method(self, release: Release, question: Question) -> bool:
        """Return whether the release counts as differentially private."""
        names = {option.counts_as(question) for option in release.options}
        # With too little noise, a noisy table is the table.
        budget = release.budget
        private = budget and budget.epsilon <= self.max_epsilon and budget.delta <= self.max_delta
        bounds = f"epsilon up to {self.max_epsilon:g} and delta up to {self.max_delta:g}"
        if self.require_privacy and not private:
            raise _refusal(f"requires differential privacy, with {bounds}")
        if not (names | ({"private"} if private else set())) & set(self.methods):
            allowed = ", ".join(self.methods).replace("private", f"private with {bounds}")
            asked = release.counts_as(question)
            raise _refusal(f"does not allow method {asked!r} (it allows: {allowed or 'none'})")
        return bool(private)


# Virtual clients hold data that the analyst already has.
UNRESTRICTED = Policy(
    methods=get_args(Method),
    max_levels=limits.MAX_LEVELS,
    finest_resolution=1e-9,
    drop_undeclared=True,
)


def read_policy(path: str | os.PathLike[str]) -> Policy:
    try:
        settings = with_listed_variables(read_settings(path))
        refuse_unknown(settings, Policy.__struct_fields__)
        return build(Policy, settings)
    except InputError as error:
        detail = str(error) if str(path) in str(error) else f"{path}: {error}"
        raise SiteError("the site's policy file is missing or invalid", detail) from None


def _refusal(rule: str) -> SiteError:
    return SiteError(f"the site's policy {rule}")

"""A plan's programs share the keepers' messages, so their work is limited as a whole."""

import pytest

from fedchi2_flwr import InputError
from fedchi2_flwr.engine.study import study_from
from fedchi2_flwr.releases.plan import Plan
from fedchi2_flwr.study.raw_settings import RawSettings


def test_many_large_tests_of_strata_are_too_much_for_the_keepers():
    sizes = {"x": 3, "y": 2, "ward": 4300}
    variables = {name: [f"l{i}" for i in range(size)] for name, size in sizes.items()}
    settings = {"x": "x", "y": "y", "strata": ["ward"], "variables": variables, "min_cell": 5}
    plan = study_from(RawSettings(None, settings)).planned().plan
    fields = {name: getattr(plan, name) for name in plan.__struct_fields__}
    with pytest.raises(InputError, match=r"too much work for the keepers|asks twice"):
        Plan(**fields | {"releases": plan.releases * 100})

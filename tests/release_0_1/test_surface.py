"""Every released name, option and parameter is still there. More may be added."""

import pytest

import fedchi2_flwr
from tests.release_0_1 import surface
from tests.release_0_1.comparison import differences
from tests.release_0_1.workspace import recorded

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.mark.parametrize("name", recorded("options"))
def test_command(name):
    old, new = recorded("options")[name], surface.commands()[name]
    assert new["arguments"] == old["arguments"]
    for flag, kind in old["options"].items():
        today = dict(new["options"][flag])
        for listed in ("choices", "secondary"):
            assert set(kind.pop(listed, ())) <= set(today.pop(listed, ())), flag
        assert today == kind, flag
    added = new["options"].keys() - old["options"].keys()
    assert not [flag for flag in added if new["options"][flag].get("required")]


def test_run_config_and_entry_points():
    assert differences(recorded("flower_app"), surface.flower_app()) == []


def assert_takes_the_same_calls(function, old):
    new = surface.parameters(function)
    for place, (name, kind, default) in enumerate(old):
        if kind in POSITIONAL:
            assert new[place] == [name, kind, default], function
        elif kind == "KEYWORD_ONLY":
            assert [name, kind, default] in new or [name, POSITIONAL[1], default] in new, function
    # *args and **settings may become named parameters; test_keywords.py checks what they took.
    known = {name for name, _, _ in old}
    added = [(kind, default) for name, kind, default in new if name not in known]
    assert all(default or kind.startswith("VAR_") for kind, default in added), function


@pytest.mark.parametrize("path", recorded("signatures"))
def test_public_name(path):
    old, (prefix, name) = recorded("signatures")[path], path.split(".")
    assert name in surface.MODULES[prefix].__all__
    thing = getattr(surface.MODULES[prefix], name)
    if old["parameters"]:
        assert_takes_the_same_calls(thing, old["parameters"])
    if "bases" in old:
        assert set(old["bases"]) <= set(surface.bases(thing))
        assert set(old["fields"]) <= set(surface.fields(thing))
        assert set(old["attributes"]) <= {*dir(thing), *surface.fields(thing)}
        for method, parameters in old["methods"].items():
            assert_takes_the_same_calls(getattr(thing, method), parameters)


def test_version(cli):
    assert cli("--version").stdout.strip() == fedchi2_flwr.__version__

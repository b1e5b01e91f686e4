"""If one of these fails, Flower has changed a private name. Adapt `flower/internals.py` to it."""

import ast
import inspect
from pathlib import Path

import pytest

from fedchi2_flwr.flower import internals

NAMES = [name for names in internals.HOMES.values() for name in names]
PARAMETERS = {
    "NodeAuthHttpInterceptor": "private_key public_key",
    "ProtobufClient": "base_url interceptors verify",
    "RuntimeTokenHttpInterceptor": "token",
    "RuntimeVersionHttpInterceptor": "component_name",
    "SuperExecAuthHttpInterceptor": "master_secret protected_methods",
    "make_message": "metadata content",
}
MESSAGE_CALLS = "PullMessages PushMessages PushObject"
CALLS = {
    "ControlHttpClient": "ListNodes ListRuns RegisterNode StartRun StopRun",
    "FleetHttpClient": f"ActivateNode DeactivateNode SendNodeHeartbeat {MESSAGE_CALLS}",
    "RuntimeHttpClient": f"AcquireTask GetNodes PullTaskInput PushTaskOutput {MESSAGE_CALLS}",
}


@pytest.mark.parametrize("name", NAMES)
def test_flower_still_has_the_name_with_the_parts_that_we_use(name):
    found = getattr(internals, name)
    if name in PARAMETERS:
        assert set(PARAMETERS[name].split()) <= inspect.signature(found).parameters.keys()
    assert [call for call in CALLS.get(name, "").split() if not hasattr(found, call)] == []


def test_flowers_client_still_sends_through_the_attribute_that_we_replace():
    with internals.ProtobufClient("https://127.0.0.1:9") as client:
        assert client._client.follow_redirects


def test_the_names_for_type_checkers_are_those_that_load():
    tree = ast.parse(Path(internals.__file__).read_text("utf-8"))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    typed = {(i.module, a.name) for i in imports if i.module.startswith("flwr") for a in i.names}
    assert typed == {(module, name) for module, names in internals.HOMES.items() for name in names}

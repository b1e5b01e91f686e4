"""What an analyst's command loads. Imports take much of the time of a simple question."""

import subprocess
import sys

from fedchi2_flwr.federation.coordinator import Coordinator
from fedchi2_flwr.federation.member_keys import MemberKeys
from tests.support import ROOT

# Runs the command up to its first request to the SuperLink, and prints what is loaded by then.
QUESTION = """
import os, sys
import httpx
from fedchi2_flwr.cli.main import main

def stop(*arguments, **keywords):
    print(*sys.modules, flush=True)
    os._exit(0)

httpx.Client.send = stop
main()
"""


def test_a_question_to_a_federation_loads_nothing_that_only_sites_and_servers_need(tmp_path):
    cards = [MemberKeys.fresh("site").card(name) for name in "abc"]
    Coordinator.create(tmp_path / "hub", "127.0.0.1:9443", cards, "Ada", ())
    question = "run", "--study", ROOT / "examples" / "federation-study.toml", "--federation", "hub"
    loaded = set(
        subprocess.check_output([sys.executable, "-c", QUESTION, *question], text=True).split()
    )
    ours = {name.removeprefix("fedchi2_flwr.") for name in loaded}
    assert "flower.link.analyst" in ours
    assert not {"reading", "simulation", "site.counting", "flower.launchers"} & ours
    assert not {"fastapi", "jinja2", "pandas", "polars", "ray", "scipy.stats"} & loaded

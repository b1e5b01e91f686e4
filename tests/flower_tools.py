"""Real Flower processes for tests: on loopback, offline, and in a home of their own."""

import json
import subprocess
from contextlib import contextmanager

import psutil

from fedchi2_flwr.flower import processes


class Flower:
    def __init__(self, home, environment):
        self.home, self.environment = home, environment

    def cli(self, *arguments, timeout=400):
        finished = subprocess.run(
            ["flwr", *map(str, arguments)],
            env=self.environment,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=timeout,
        )
        assert finished.returncode == 0, finished.stdout
        return finished.stdout

    def run(self, app, nodes=None, config=None):
        arguments = ["--run-config", config] if config else []
        if nodes:
            federation = f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus=1"
            arguments += ["--federation-config", federation]
        return self.cli("run", app, "--stream", *arguments)

    def last_status(self):
        runs = json.loads(self.cli("ls", "--format", "json"))["runs"]
        return max(runs, key=lambda run: run["pending-at"])["status"]


@contextmanager
def simulation():
    with (
        processes.private_home() as (home, environment),
        processes.simulation_superlink(home, environment),
    ):
        yield Flower(home, environment)


def still_running(children):
    return [
        child for child in children if child.is_running() and child.status() != psutil.STATUS_ZOMBIE
    ]

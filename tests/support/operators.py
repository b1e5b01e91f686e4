"""A federation whose operators and coordinator work at the command line."""

from pathlib import Path

import numpy as np
from msgspec import structs

from fedchi2_flwr.cli import site_commands
from fedchi2_flwr.federation import storage
from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.site_folder import Site
from tests.support.consortium import NAMES, Consortium
from tests.support.federation import pinning, records

ALL_NAMES = (*NAMES, "Zug", "Uri")
TABLES = dict(zip(ALL_NAMES, np.random.default_rng(0).poisson(12, (6, 2, 2)), strict=True))
STUDY = 'x = "x"\ny = "y"\nmethod = "table"\nmin-cell = 5\n' + pinning((2, 2))
ROSTER = "hub/federation.toml"
REFUSED = "refuses a set of sites"


class Operators:
    """Four sites that have answered the study, and their people at the command line."""

    def __init__(self, cli, capsys):
        self.cli = cli
        self.capsys = capsys
        self.sites = Consortium([TABLES[name] for name in NAMES])
        self.tables = dict(TABLES)
        self.write_study()
        self.sites.run(study="study.toml")

    def write_study(self, first_lines=""):
        Path("study.toml").write_text(first_lines + STUDY)

    def do(self, command):
        finished = self.cli(*command.split())
        assert finished.returncode == 0, finished.stderr
        return " ".join(finished.stdout.split())

    def refusal(self, name="Basel"):
        finished = self.cli("site", "approve", name, "study.toml", "--yes")
        assert finished.returncode == 2
        return " ".join(finished.stderr.split())

    def approve(self, name):
        """Call the command's function, since building the whole command line is slow."""
        site_commands.approve(Path(name), "study.toml", yes=True)
        return " ".join(self.capsys.readouterr().out.split())

    def add(self, name):
        Path(f"{name}.csv").write_text(records(TABLES[name]))
        self.sites.sites[name] = Site.set_up(Path(name), name, Path(f"{name}.csv"), ["x", "y"], {})
        self.sites.coordinator.add([self.sites.sites[name].card], replace=False)
        self.sites.responders[name] = Responder(self.sites.sites[name])
        self.sites.join()

    def refresh(self, name):
        """Give a site six more records in each cell, and make a data release of them."""
        self.tables[name] = self.tables[name] + 6
        Path(f"{name}.csv").write_text(records(self.tables[name]))
        self.do(f"site refresh {name} --yes")

    def accept(self, name):
        self.do(f"site accept {name} --yes")
        self.do(f"federation record hub {name}/acceptance.toml")

    def remove(self, name):
        said = self.do(f"federation remove hub {name}")
        self.sites.join()
        return said

    def tamper(self, **fields):
        roster = structs.replace(self.sites.coordinator.roster(), **fields)
        storage.write_stored(Path(ROSTER), roster)
        self.sites.join()

    def ask(self):
        return self.sites.inquiry(study="study.toml").run()

    def run(self):
        """Approve the study and run it, check the table, and return each operator's screen."""
        names = self.sites.inquiry(study="study.toml").terms.sites
        screens = {name: self.approve(name) for name in names}
        assert np.array_equal(self.ask().table.counts, sum(self.tables[name] for name in names))
        return screens

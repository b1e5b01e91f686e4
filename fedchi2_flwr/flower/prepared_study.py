"""What is done before and after a run, for a study from the command line or a run config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fedchi2_flwr.engine.finishing import finished, of_local_data, open_ledger
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.flower.fleet import fleet_of
from fedchi2_flwr.notices import Notice
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.simulation import virtual_sites
from fedchi2_flwr.simulation.preparation import check_simulation, prepared
from fedchi2_flwr.site.counting import wanted_by
from fedchi2_flwr.study.origin import Origin
from fedchi2_flwr.study.raw_settings import RawSettings

# Runs a study that has no ledger: in process, on Ray, on a SuperLink, or on a ServerApp's grid.
# The ledger is the analyst's own file, and a launcher may send the study to another machine.
Launcher = Callable[[Study, Origin], AnyResult]


@dataclass(frozen=True)
class PreparedStudy:
    """A study that is ready to run, with the origin of its data and the notes on its settings."""

    study: Study
    origin: Origin
    notes: Sequence[Notice]

    @classmethod
    def of(cls, given: RawSettings, origin: Origin) -> "PreparedStudy":
        """Parse the settings, and refuse a study that cannot be planned before anything starts."""
        study, notes = prepared(given, origin)
        study.planned()
        fleet_of(origin)
        return cls(study, origin, notes)

    def run(self, launch: Launcher, clients: int | None = None) -> AnyResult:
        """Run the study, and enter its result in the ledger.

        `clients` is the number of nodes, for a caller that has counted them on its grid.
        """
        study = self.study.for_clients(clients) if clients else self.study
        # A ledger that cannot be opened must stop the run before any site is asked.
        open_ledger(study)
        if self.origin.data == "sites":
            return finished(launch(study.without_ledger(), self.origin), study)
        return self._simulate(launch, study.simulated())

    def _simulate(self, launch: Launcher, study: Study) -> AnyResult:
        """Local data are the caller's own, so they are checked first and the notes say more."""
        clients = study.common.participation.clients or 0
        virtual_sites.check_decimal_mark(self.origin, wanted_by(study.planned().plan.question))
        notes = [*self.notes, *check_simulation(study, self.origin, clients)]
        result = launch(study.without_ledger(), self.origin)
        names = virtual_sites.names(self.origin)
        result = of_local_data(result, names, self.origin.reading, self.origin.files)
        return finished(result, study, notes)

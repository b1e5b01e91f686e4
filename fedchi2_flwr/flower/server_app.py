"""The bundled ServerApp: runs the study in the run config and prints its result."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedchi2_flwr.callers import Caller, errors_worded_for
from fedchi2_flwr.engine.session import Progress
from fedchi2_flwr.engine.study import Study
from fedchi2_flwr.errors import FedChi2Error
from fedchi2_flwr.flower import run_config, run_log
from fedchi2_flwr.flower.fleet import fleet_of
from fedchi2_flwr.flower.fleet_study import start_on_fleet
from fedchi2_flwr.flower.node_wait import wait_for_nodes
from fedchi2_flwr.flower.prepared_study import PreparedStudy
from fedchi2_flwr.flower.strategy import FedChi2Strategy
from fedchi2_flwr.results.files import check_writable, write_result
from fedchi2_flwr.results.kinds import AnyResult
from fedchi2_flwr.simulation import centralized
from fedchi2_flwr.study.origin import Origin
from fedchi2_flwr.study.settings import converted
from fedchi2_flwr.text import for_stdout

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Run a launcher's packed study, or the one that a user's run config describes."""
    packed = context.run_config.get(run_config.PACKED_STUDY)
    try:
        if packed:
            origin = run_config.origin_of(context.run_config, context.run_id)
            _run_for_launcher(grid, run_config.unpack(packed, Study), origin)
        else:
            _run_for_user(grid, context)
    except FedChi2Error as error:
        print(run_log.error_line(error) if packed else for_stdout(f"Error: {error}"), flush=True)
        # Flower 1.42 marks a run as failed only if its ServerApp raises.
        raise error.with_traceback(None) from None


def _run_for_launcher(grid: Grid, study: Study, origin: Origin) -> None:
    """Print the progress and the result as lines that the launcher reads from the log."""
    strategy = FedChi2Strategy[AnyResult].of(study, run_log.ProgressPrinter())
    result = start_on_fleet(strategy, grid, fleet_of(origin))
    print(run_log.result_lines(result), end="", flush=True)


@errors_worded_for(Caller.RUN_CONFIG)
def _run_for_user(grid: Grid, context: Context) -> None:
    """Print the progress and the result as plain text, and write the `output` file."""
    origin, given = run_config.settings_of(context.run_config, context.run_id)
    prepared = PreparedStudy.of(given, origin)
    output = str(context.run_config.get("output", ""))
    verbose = converted("verbose", bool, context.run_config.get("verbose") or False)
    if output:
        check_writable(Path(output))
    participation = prepared.study.common.participation
    clients = len(wait_for_nodes(grid, participation.clients, participation.timeout))

    def run_on_grid(study: Study, _: Origin) -> AnyResult:
        strategy = FedChi2Strategy[AnyResult].of(study, _print_progress)
        return start_on_fleet(strategy, grid, fleet_of(origin))

    result = prepared.run(run_on_grid, clients)
    print(f"\n{result.text_for(Caller.RUN_CONFIG, verbose)}\n", flush=True)
    if origin.data == "demo":
        answers = centralized.centralized(prepared.study, origin, clients, result.fleet)
        if answers:
            print(for_stdout(centralized.described(answers)), flush=True)
    if output:
        write_result(result, Path(output))


def _print_progress(progress: Progress) -> None:
    """Print one line at the start of each exchange."""
    if not progress.replies:
        print(
            f"Exchange {progress.exchange}: {progress.stage}, {progress.asked} clients", flush=True
        )

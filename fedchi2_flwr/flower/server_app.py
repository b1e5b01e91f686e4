"""The bundled ServerApp: runs the job in the run config and prints its result."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedchi2_flwr.data.output import check_writable, write_result
from fedchi2_flwr.errors import FedChi2Error
from fedchi2_flwr.flower import preparation, wire
from fedchi2_flwr.flower.courier import wait_for_nodes
from fedchi2_flwr.flower.job import PACKED, Job, job_from_config
from fedchi2_flwr.flower.strategy import FedChi2Strategy
from fedchi2_flwr.flower.workflow import Progress

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        job = job_from_config(context.run_config, context.run_id)
        _run(job if job.emit else preparation.prepared(job), grid)
    except FedChi2Error as error:
        print(
            wire.error_line(error) if PACKED in context.run_config else f"Error: {error}",
            flush=True,
        )
        # Flower marks a run as failed only if its ServerApp raises.
        raise error.with_traceback(None) from None


def _run(job: Job, grid: Grid) -> None:
    if job.output:
        check_writable(Path(job.output))
    clients = len(wait_for_nodes(grid, job.settings["clients"], job.settings["timeout"]))
    preparation.ledger_of(job)
    notes = (
        [] if job.origin.data == "sites" or job.emit else preparation.check_simulation(job, clients)
    )
    progress = wire.ProgressPrinter() if job.emit else _print_progress
    result = FedChi2Strategy(**{**job.settings, "clients": clients}, progress=progress).start(grid)
    if job.emit:
        print(wire.result_lines(result), end="", flush=True)
        return
    result = preparation.finished(result, job, notes)
    print(f"\n{result}\n", flush=True)
    if job.origin.data == "demo" and result.analysis == "test":
        print(preparation.describe_centralized(preparation.centralized(job, clients)), flush=True)
    if job.output:
        write_result(result, Path(job.output))


def _print_progress(progress: Progress) -> None:
    if not progress.replies:
        print(
            f"Exchange {progress.exchange}: {progress.stage}, {progress.asked} clients", flush=True
        )

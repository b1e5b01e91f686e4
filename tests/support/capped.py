"""Run many commands in one process, under a cap on its memory and its processor time.

It reads a JSON list of commands, and prints a JSON line for each as it ends.
"""

import io
import json
import resource
import sys
import time
import traceback
from contextlib import redirect_stderr, redirect_stdout
from functools import cache

import typer.main

BYTES, SECONDS = 3 * 2**30, 90


def outcome(arguments):
    from fedchi2_flwr.cli.main import main

    sys.argv, shown, start = ["fedchi2", *arguments], io.StringIO(), time.process_time()
    try:
        with redirect_stdout(shown), redirect_stderr(shown):
            main()
    except SystemExit as stop:
        code = stop.code
    except Exception:
        code = traceback.format_exc(-3)
    return {"code": code, "text": shown.getvalue(), "seconds": time.process_time() - start}


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    # Building the commands takes longer than most refusals.
    typer.main.get_command = cache(typer.main.get_command)
    for command in json.load(sys.stdin):
        print(json.dumps(outcome(command)), flush=True)

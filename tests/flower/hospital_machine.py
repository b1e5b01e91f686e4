"""The command line on a machine whose clock is wrong, and whose resolver knows no name.

Usage: python hospital_machine.py SECONDS_FAST ARGUMENT...
"""

import datetime
import socket
import sys
import time
from types import SimpleNamespace

from flwr.supercore import date

from fedchi2_flwr.cli.main import main
from tests.support.stand_ins import local_resolver

if __name__ == "__main__":
    error = float(sys.argv.pop(1))
    true_time = time.time
    time.time = lambda: true_time() + error
    # Flower reads the clock through `datetime`, which does not go by `time.time`.
    wrong = SimpleNamespace(now=lambda tz: datetime.datetime.fromtimestamp(time.time(), tz))
    date.datetime = SimpleNamespace(datetime=wrong, timezone=datetime.timezone, UTC=datetime.UTC)
    assert abs(date.now().timestamp() - true_time() - error) < 1
    socket.getaddrinfo = local_resolver()
    main()

"""Studies at 150 ms each way, with every connection reset at a random moment of each, then idling.

The full form takes about a quarter of an hour: `python -m tests.support.bad_network`.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

from fedchi2_flwr import Federation
from tests.support.relayed_federation import NAMES, RelayedFederation, assert_right

_DELAY_SECONDS = 0.15


def endure(root, studies, idle_seconds, seed):
    """Raise unless every study gives SciPy's answer, and no site ever goes offline."""
    moments = random.Random(seed)
    with RelayedFederation(root) as network:
        network.relay.delay = _DELAY_SECONDS
        states = network.times_offline()
        outputs = {name: len(network.output(name)) for name in NAMES}
        # The first two have no reset. One loads what is imported on first use, and one is timed.
        _ask(network)
        usual_seconds = _ask(network)
        for number in range(1, studies + 1):
            # Not the last tenth, since a study may be a little quicker than the one timed.
            moment = moments.uniform(0, 0.9 * usual_seconds)
            resets_before = network.relay.connections_reset
            network.relay.reset(after=moment)
            seconds = _ask(network)
            resets = network.relay.connections_reset - resets_before
            assert resets, "the study was over before its reset"
            print(
                f"Study {number} of {studies} is right: {seconds:.1f} s against "
                f"{usual_seconds:.1f} s, with {resets} connections reset at {moment:.1f} s",
                flush=True,
            )
        time.sleep(idle_seconds)
        assert network.times_offline() == states
        for name, length in outputs.items():
            assert "Offline" not in network.output(name)[length:]
        print(f"No site went offline, then or in {idle_seconds:g} idle seconds")


def _ask(network):
    """Return the seconds from connecting to closing."""
    start = time.monotonic()
    with Federation(network.hub) as federation:
        result = federation.run(network.study)
    seconds = time.monotonic() - start
    assert_right(result)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=20)
    parser.add_argument("--idle-seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        endure(Path(root), options.studies, options.idle_seconds, options.seed)


if __name__ == "__main__":
    main()

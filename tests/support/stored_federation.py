"""Sites that answer from their folders in this process, in place of a SuperLink and its nodes.

This is all that `tests/second_release` knows of the package's internals. When they move, change
this module and leave those tests as they are.
"""

from contextlib import contextmanager
from unittest import mock

from fedchi2_flwr.federation.answering import Responder
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower.link import analyst

_RUN_ID = 1


class _DirectTransport:
    """Hands each message straight to its site."""

    def __init__(self, folders):
        self._responders = {site.name: Responder(site) for site in map(Site, folders)}

    def online(self, seconds=0):
        return set(self._responders)

    def deliver(self, messages, timeout):
        for name, message in messages.items():
            yield name, self._responders[name].answer(message, _RUN_ID)

    def close(self):
        pass


@contextmanager
def sites_in_process(folders):
    """Within the block, `Federation` and `--federation` reach the sites with these folders."""
    with mock.patch.object(analyst, "LinkTransport", return_value=_DirectTransport(folders)):
        yield

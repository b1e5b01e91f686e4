"""A node that is told to stop does so, whatever state its connection is in."""

import threading
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from fedchi2_flwr.flower.link.site_service import _Connection


def test_a_failure_to_go_offline_does_not_replace_the_exit():
    connection = _Connection.__new__(_Connection)
    connection._closed = threading.Event()
    connection._node = SimpleNamespace(node_id=1)
    connection._fleet = Mock(**{"DeactivateNode.side_effect": RuntimeError("half a request")})
    with pytest.raises(SystemExit), closing(connection):
        raise SystemExit(143)
    connection._fleet.close.assert_called_once()

import pytest

from tests.release_0_1 import workspace


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    workspace.fill()

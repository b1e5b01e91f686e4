import pytest

from fedchi2_flwr.research import run_unmasked
from simulations import faults


@pytest.mark.slow
def test_no_schedule_of_faults_gives_a_wrong_answer_a_traceback_or_a_hang():
    found = faults.schedules(range(240))
    assert found["bad seeds"] == []
    assert min(found["outcomes"]["right"], found["outcomes"]["named failure"]) > 50
    assert found["faults"].keys() == set(faults.KINDS)


@pytest.mark.parametrize("method", ["table", "sketch"])
def test_the_study_notices_a_wrong_answer(method):
    altered = faults.TABLES.copy()
    altered[0, :2, :2] += [[40, -40], [-40, 40]]
    for tables, verdict in (faults.TABLES, True), (altered, False):
        assert faults.is_right(method, run_unmasked(tables, **faults.STUDIES[method])) == verdict


@pytest.mark.parametrize("method", ["exact", "sketch"])
def test_runs_finish_when_a_third_of_the_clients_leave(method):
    assert set(faults.finishing(10, method, runs=4).values()) == {1}

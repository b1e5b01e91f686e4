"""The grid that runs a ClientApp in this process."""

from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from fedchi2_flwr import LocalGrid


def test_every_node_reads_the_run_config():
    app = ClientApp()

    @app.query()
    def query(message, context):
        metrics = MetricRecord({"rate": context.run_config["learning-rate"]})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    grid = LocalGrid(app, 3, run_config={"learning-rate": 0.25})
    replies = grid.send_and_receive([Message(RecordDict(), node, "query") for node in range(3)])
    assert [reply.content["metrics"]["rate"] for reply in replies] == [0.25] * 3

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from convnet import task

app = ClientApp()


@app.train()
def train(message, context):
    config = message.content["config"]
    model, (batches, _) = _load(message, context)
    torch.manual_seed(1000 * config["server-round"] + context.node_config["partition-id"])
    loss = task.train(model, batches, config["lr"])
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(batches.dataset)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, (_, batches) = _load(message, context)
    loss, accuracy = task.evaluate(model, batches)
    metrics = {"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(batches.dataset)}
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


def _load(message, context):
    model, node = task.network(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    size = context.run_config["batch-size"]
    return model, task.node_data(node["partition-id"], node["num-partitions"], size)

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import nn

X, Y = map(torch.tensor, load_digits(return_X_y=True))
NORM = "1."
app = ClientApp()


def network():
    return nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10))


@app.train()
def train(message, context):
    model, x, y = _load(message, context, slice(-30))
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for rows in torch.randperm(len(y)).tensor_split(6):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    shared = model.state_dict()
    own = {name: shared.pop(name) for name in list(shared) if name.startswith(NORM)}
    context.state["norm"] = ArrayRecord(own)
    metrics = MetricRecord({"num-examples": len(y)})
    content = RecordDict({"arrays": ArrayRecord(shared), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, x, y = _load(message, context, slice(-30, None))
    accuracy = (model.eval()(x).argmax(1) == y).float().mean().item()
    metrics = MetricRecord({"accuracy": accuracy, "num-examples": len(y)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _load(message, context, part):
    """Each node's scanner has a contrast of its own."""
    model, partition = network(), context.node_config["partition-id"]
    for arrays in (message.content["arrays"], *context.state.array_records.values()):
        model.load_state_dict(arrays.to_torch_state_dict(), strict=False)
    own = slice(partition, None, context.node_config["num-partitions"])
    return model, X[own][part].float() * (1 + partition) / 64, Y[own][part]

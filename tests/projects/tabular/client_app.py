import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import scale
from torch import nn

X, Y = load_breast_cancer(return_X_y=True)
app = ClientApp()


def network():
    return nn.Sequential(nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 1), nn.Sigmoid())


@app.train()
def train(message, context):
    model, x, y = _load(message, context, slice(-15))
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    batches = torch.randperm(len(y)).split(8)
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(batches)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, x, y = _load(message, context, slice(-15, None))
    chances = model(x)
    metrics = {
        "loss": nn.functional.binary_cross_entropy(chances, y).item(),
        "accuracy": (chances.round() == y).float().mean().item(),
        "num-examples": len(y),
    }
    return Message(RecordDict({"metrics": MetricRecord(metrics)}), reply_to=message)


def _load(message, context, part):
    model = network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    x, y = scale(X[own])[part], Y[own][part, None]
    return model, torch.tensor(x).float(), torch.tensor(y).float()

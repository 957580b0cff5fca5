import torch
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import nn

X, Y = map(torch.tensor, load_digits(return_X_y=True))


class Client(NumPyClient):
    def __init__(self, x, y):
        self.x, self.y = x, y
        layers = nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 10)
        self.model = nn.Sequential(*layers)

    def get_parameters(self, config):
        return [array.numpy() for array in self.model.state_dict().values()]

    def fit(self, parameters, config):
        self._take(parameters)
        optimizer = torch.optim.SGD(self.model.parameters(), 0.2)
        for rows in torch.randperm(len(self.y) - 30).tensor_split(6):
            optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(self.x[rows]), self.y[rows]).backward()
            optimizer.step()
        return self.get_parameters({}), len(self.y) - 30, {}

    def evaluate(self, parameters, config):
        self._take(parameters)
        scores, y = self.model.eval()(self.x[-30:]), self.y[-30:]
        accuracy = (scores.argmax(1) == y).float().mean().item()
        return nn.functional.cross_entropy(scores, y).item(), len(y), {"accuracy": accuracy}

    def _take(self, parameters):
        arrays = map(torch.tensor, parameters)
        self.model.load_state_dict(dict(zip(self.model.state_dict(), arrays, strict=True)))


def client_fn(context):
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return Client(X[own].float() / 16, Y[own]).to_client()


app = ClientApp(client_fn=client_fn)

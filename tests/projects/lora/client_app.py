import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from sklearn.datasets import load_digits
from torch import nn

X, Y = map(torch.tensor, load_digits(return_X_y=True))
app = ClientApp()


class Adapted(nn.Module):
    """W x + (alpha / rank) B A x, with W frozen and the same on every node, and B at first zero."""

    def __init__(self, inputs, outputs, rank, alpha):
        super().__init__()
        fixed = torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(outputs))
        self.register_buffer("weight", fixed / inputs**0.5)
        self.lora_A = nn.Parameter(torch.randn(rank, inputs) / inputs**0.5)
        self.lora_B = nn.Parameter(torch.zeros(outputs, rank))
        self.scale = alpha / rank

    def forward(self, x):
        return x @ (self.weight + self.scale * self.lora_B @ self.lora_A).T


def network(config):
    shape = config["lora.rank"], config["lora.alpha"]
    return nn.Sequential(Adapted(64, 48, *shape), nn.Tanh(), Adapted(48, 10, *shape))


def adapters(model):
    return {name: array for name, array in model.state_dict().items() if "lora_" in name}


@app.train()
def train(message, context):
    model, x, y = _load(message, context, slice(-30))
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    for rows in torch.randperm(len(y)).tensor_split(8):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
    metrics = MetricRecord({"tokens": x.numel()})
    content = RecordDict({"arrays": ArrayRecord(adapters(model)), "metrics": metrics})
    return Message(content, reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, x, y = _load(message, context, slice(-30, None))
    loss = nn.functional.cross_entropy(model(x), y).item()
    metrics = MetricRecord({"eval_loss": loss, "tokens": x.numel()})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


def _load(message, context, part):
    model = network(context.run_config)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict(), strict=False)
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return model, X[own][part].float() / 8 - 0.6, Y[own][part]

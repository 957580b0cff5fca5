"""A dense ReLU network's passes, written out so that they run for many clients at once.

Its arrays come as a list: the first layer's weight, its bias, the second layer's weight, and so on.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedthorn.training.batched.products import multiply
from fedthorn.training.job import PADDING

CPU_PREDICTION_BATCH, GPU_PREDICTION_BATCH = 1024, 16_384


def stackable(network: nn.Module) -> bool:
    """Whether the network is a `Sequential` of plain `Linear` layers with `ReLU` between them."""
    if type(network) is not nn.Sequential:
        return False
    layers = list(network)
    if layers and type(layers[0]) is nn.Flatten and layers[0].start_dim == 1:
        layers = layers[1:]
    depth = len(layers) // 2 + 1
    weights = list(network.parameters())
    return (
        [type(layer) for layer in layers] == ([nn.Linear, nn.ReLU] * depth)[:-1]
        and len(weights) == len(network.state_dict()) == 2 * depth
        and all(weight.requires_grad and weight.dtype == torch.float32 for weight in weights)
        and not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())
    )


def forward(weights: Sequence[Tensor], x: Tensor) -> Tensor:
    """One network's outputs for each row of `x`."""
    # On AMD processors oneDNN's large products are twice as fast as those of PyTorch's default.
    by_onednn = x.is_cpu and torch.backends.mkldnn.is_available()
    outputs = []
    for rows in x.flatten(1).split(CPU_PREDICTION_BATCH if x.is_cpu else GPU_PREDICTION_BATCH):
        values = rows.to_mkldnn() if by_onednn else rows
        for layer in range(0, len(weights), 2):
            values = values.relu_() if layer else values
            values = nn.functional.linear(values, weights[layer], weights[layer + 1])
        outputs.append(values.to_dense())
    return torch.cat(outputs)


def _cross_entropy_error(scores: Tensor, labels: Tensor) -> Tensor:
    """(softmax(scores) − one_hot(label)) / rows."""
    real = (labels != PADDING).float()
    error = scores.softmax(2).scatter_add_(2, labels.clamp(min=0), -real)
    return error.mul_(real / real.sum(1, keepdim=True))


def _squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    """2·(output − target) / (rows·outputs)."""
    real = ~targets.isnan()
    error = outputs.sub_(targets.view_as(outputs)).where(real, 0)
    return error.mul_(2 / real.sum((1, 2), keepdim=True))


OUTPUT_ERRORS = {"cross-entropy": _cross_entropy_error, "mse": _squared_error}
"""The derivative of a batch's mean loss with respect to the network's outputs."""


def backpropagate(
    x: Tensor, labels: Tensor, weights: list[Tensor], out: list[Tensor], loss: str
) -> None:
    """Write the gradients of each client's mean loss, leaving out padded rows.

    The first axis of every tensor is the client, and the second of `x` and `labels` is the row.
    """
    layers = range(0, len(weights), 2)
    inputs = []
    for layer in layers:
        inputs.append(x.relu_() if layer else x)
        x = multiply(x, weights[layer].mT, weights[layer + 1])

    error = OUTPUT_ERRORS[loss](x, labels)
    for layer in reversed(layers):
        x = inputs.pop()
        multiply(error.mT, x, out=out[layer])
        torch.sum(error, 1, out=out[layer + 1])
        if layer:
            error = torch.ops.aten.threshold_backward(multiply(error, weights[layer]), x, 0)

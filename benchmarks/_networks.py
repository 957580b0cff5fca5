"""Networks of the kinds that people federate, beside the bundled ones."""

import itertools
import math

from torch import Tensor, nn

from fedthorn.tasks.models import Residual


def layer_norm_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(math.prod(shape), 128), nn.LayerNorm(128), nn.GELU()),
        *(nn.Linear(128, 64), nn.LayerNorm(64), nn.GELU()),
        nn.Linear(64, classes),
    )


def batch_norm_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Linear(shape[0], 96), nn.BatchNorm1d(96), nn.SiLU(), nn.Dropout(0.2)),
        *(nn.Linear(96, 48), nn.BatchNorm1d(48), nn.SiLU(), nn.Dropout(0.2)),
        nn.Linear(48, classes),
    )


def pooled_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(32 * 5 * 5, classes)),
    )


class Quickstart(nn.Module):
    """The layers of Flower's PyTorch quickstart: LeNet-5 for CIFAR-10."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 6, 5), nn.Conv2d(6, 16, 5)
        self.pool = nn.MaxPool2d(2, 2)
        self.head = nn.Sequential(
            nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        for convolution in (self.first, self.second):
            x = self.pool(nn.functional.relu(convolution(x)))
        return self.head(x.view(-1, 400))


def lenet_tanh(shape: tuple[int, ...], classes: int) -> nn.Module:
    """LeNet-5 as published, for grey images."""
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 6, 5, padding=2), nn.Tanh(), nn.AvgPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.Tanh(), nn.AvgPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.Tanh(), nn.Linear(120, 84), nn.Tanh(), nn.Linear(84, classes)),
    )


def group_norm_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([shape[0], 12, 24, 48]):
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.GroupNorm(2, outputs), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, classes))


def signal_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """For a few sensors' readings over time."""
    return nn.Sequential(
        *(nn.Conv1d(shape[0], 16, 5), nn.ReLU(), nn.MaxPool1d(2)),
        *(nn.Conv1d(16, 32, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1)),
        *(nn.Flatten(), nn.Linear(32, classes)),
    )


def residual_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    stem = nn.Conv2d(shape[0], 8, 3, 2, 1), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(64, classes)
    return nn.Sequential(*stem, Residual(8, 8), Residual(8, 16), *head)


class DigitReader(nn.Module):
    """Pools before it rectifies, and drops whole channels."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.first, self.second = nn.Conv2d(shape[0], 10, 5), nn.Conv2d(10, 20, 5)
        self.drop = nn.Dropout2d()
        self.head = nn.Sequential(nn.Linear(320, 50), nn.ReLU(), nn.Linear(50, classes))

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.first(x), 2).relu()
        x = nn.functional.max_pool2d(self.drop(self.second(x)), 2).relu()
        return self.head(x.flatten(1))


def separable_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """Depthwise and pointwise convolutions, as in MobileNet."""
    layers: list[nn.Module] = [nn.Conv2d(shape[0], 16, 3, 2, 1), nn.ReLU()]
    for inputs, outputs in itertools.pairwise([16, 32, 64]):
        layers += [nn.Conv2d(inputs, inputs, 3, 2, 1, groups=inputs), nn.Conv2d(inputs, outputs, 1)]
        layers += [nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))


def deep_signal_cnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([shape[0], 8, 16, 24]):
        layers += [nn.Conv1d(inputs, outputs, 7, padding=3), nn.BatchNorm1d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool1d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(24 * (shape[1] // 8), classes))


def rms_norm_mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([shape[0], 160, 80, 40]):
        layers += [nn.Linear(inputs, outputs), nn.RMSNorm(outputs), nn.LeakyReLU()]
    return nn.Sequential(*layers, nn.Linear(40, classes))


class PatchTransformer(nn.Module):
    """A vision transformer of 3.2M weights."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.patches = nn.Conv2d(shape[0], 256, 8, 8)
        layer = nn.TransformerEncoderLayer(256, 4, 1024, dropout=0, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 4), nn.Linear(256, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.encoder(self.patches(x).flatten(2).mT).mean(1))


class LowRank(nn.Module):
    """A frozen dense layer with a trained low-rank change, as in LoRA."""

    def __init__(self, inputs: int, outputs: int, rank: int = 8) -> None:
        super().__init__()
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, rank, False), nn.Linear(rank, outputs, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


def lora(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers = LowRank(shape[0], 256), nn.GELU(), LowRank(256, 256), nn.GELU()
    return nn.Sequential(*layers, nn.Linear(256, classes))

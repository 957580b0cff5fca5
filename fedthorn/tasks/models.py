"""The networks. Each is built from the shape of one input and the number of classes."""

import itertools
import math

from torch import Tensor, nn

from fedthorn.errors import require

DROPOUT = 0.05
VGG11_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))
RESNET18_WIDTHS = (64, 128, 256, 512)


def mlp(shape: tuple[int, ...], classes: int, hidden: str = "128-64-32") -> nn.Module:
    """Dense layers with ReLU, of the widths that `hidden` joins with hyphens."""
    widths = hidden.split("-")
    require(
        all(width.isdecimal() and int(width) for width in widths),
        f"write hidden widths as 128-64, not {hidden!r}",
    )
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, outputs in itertools.pairwise([math.prod(shape), *map(int, widths), classes]):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def linear(shape: tuple[int, ...], classes: int) -> nn.Module:
    """One dense layer: logistic regression or, for a continuous target, least squares."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), classes))


def cnn(
    shape: tuple[int, ...], classes: int, width: int = 8, batch_norm: bool = False
) -> nn.Module:
    """Two convolutions of stride 2, `width` and 2·`width` channels wide, and two dense layers."""
    require(len(shape) == 3, f"cnn takes images, not inputs of shape {shape}")
    require(width > 0, f"cnn's width must be at least 1, not {width}")
    layers: list[nn.Module] = []
    for inputs, outputs, size in ((shape[0], width, 5), (width, 2 * width, 3)):
        if batch_norm:
            layers += [_normalised_convolution(inputs, outputs, size, stride=2), nn.ReLU()]
        else:
            layers += [nn.Conv2d(inputs, outputs, size, stride=2, padding=size // 2), nn.ReLU()]
    features = 2 * width * math.ceil(shape[1] / 4) * math.ceil(shape[2] / 4)
    head = [nn.Linear(features, 4 * width), nn.ReLU(), nn.Linear(4 * width, classes)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


def alexnet(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The FedRoLA paper's AlexNet, on images resized to 32×32."""
    return nn.Sequential(
        _to_32_by_32("alexnet", shape),
        *(nn.Conv2d(shape[0], 64, 11, stride=4, padding=5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *_head(256, 128, classes),
    )


def vgg11(shape: tuple[int, ...], classes: int) -> nn.Module:
    """VGG-11 (Simonyan and Zisserman, 2015) without BatchNorm, on images resized to 32×32."""
    layers, channels = [_to_32_by_32("vgg11", shape)], shape[0]
    for stage in VGG11_STAGES:
        for width in stage:
            convolution = nn.Conv2d(channels, width, 3, padding=1)
            nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
            nn.init.zeros_(convolution.get_parameter("bias"))
            layers += [convolution, nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, *_head(channels, 512, classes))


def resnet18(shape: tuple[int, ...], classes: int) -> nn.Module:
    """ResNet-18 (He et al., 2016) for small images: a 3×3 stem, and no pooling after it."""
    resize, channels = _to_32_by_32("resnet18", shape), RESNET18_WIDTHS[0]
    layers = [resize, _normalised_convolution(shape[0], channels, 3), nn.ReLU()]
    for width in RESNET18_WIDTHS:
        layers += [Residual(channels, width), Residual(width, width)]
        channels = width
    return nn.Sequential(*layers, nn.AvgPool2d(4), nn.Flatten(), nn.Linear(channels, classes))


class Residual(nn.Module):
    """ResNet's basic block. One that widens its input also halves the resolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.body = nn.Sequential(
            _normalised_convolution(inputs, outputs, 3, stride),
            nn.ReLU(),
            _normalised_convolution(outputs, outputs, 3),
        )
        self.shortcut = (
            nn.Identity() if stride == 1 else _normalised_convolution(inputs, outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return (self.body(x) + self.shortcut(x)).relu()


class CharacterLSTM(nn.Module):
    """The FedRoLA paper's two-layer LSTM, which predicts the next character of a text."""

    def __init__(self, classes: int, embedding: int = 256, hidden: int = 512) -> None:
        super().__init__()
        require(min(embedding, hidden) > 0, "lstm's embedding and hidden must be at least 1")
        self.embedding = nn.Embedding(classes, embedding)
        self.lstm = nn.LSTM(embedding, hidden, num_layers=2, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(hidden, classes))

    def forward(self, characters: Tensor) -> Tensor:
        states, _ = self.lstm(self.embedding(characters))
        return self.head(states[:, -1])


def dnn(shape: tuple[int, ...], classes: int) -> nn.Module:
    """The FedRoLA paper's dense network for HARBox."""
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(math.prod(shape), 1024), nn.ReLU()),
        *(nn.Linear(1024, 512), nn.ReLU()),
        *(nn.Linear(512, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        *(nn.Dropout(DROPOUT), nn.Linear(128, 128), nn.ReLU()),
        nn.Linear(128, classes),
    )


def _to_32_by_32(model: str, shape: tuple[int, ...]) -> nn.Module:
    require(len(shape) == 3, f"{model} takes images, not inputs of shape {shape}")
    return nn.Identity() if shape[1:] == (32, 32) else nn.Upsample((32, 32), mode="bilinear")


def _head(inputs: int, width: int, classes: int) -> list[nn.Module]:
    return [
        nn.Flatten(),
        *(nn.Dropout(DROPOUT), nn.Linear(inputs, width), nn.ReLU()),
        *(nn.Dropout(DROPOUT), nn.Linear(width, width), nn.ReLU()),
        nn.Linear(width, classes),
    ]


def _normalised_convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))

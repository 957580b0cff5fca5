"""The type, bounds and help of each setting of local training.

A recipe, an attacker's knowledge and each command's settings add only their own default.
"""

from typing import Annotated, Literal

from pydantic import Field

LocalEpochs = Annotated[int, Field(ge=1, description="A client's passes over its rows each round.")]
BatchSize = Annotated[int, Field(ge=1, description="Rows in each local step.")]
Shuffle = Annotated[bool, Field(description="Clients take their rows in a new order each epoch.")]
LocalOptimizer = Annotated[
    Literal["sgd", "adam"],
    Field(description="The clients' optimiser, whose state starts afresh each round."),
]
LearningRate = Annotated[
    float, Field(gt=0, description="The clients' learning rate in the first round.")
]
LearningRateDecay = Annotated[
    float, Field(gt=0, le=1, description="The factor on the learning rate after each round.")
]
Momentum = Annotated[float, Field(ge=0, lt=1, description="The clients' SGD momentum.")]
WeightDecay = Annotated[float, Field(ge=0, description="The clients' weight decay.")]
MaxGradNorm = Annotated[
    float, Field(ge=0, description="The norm each local gradient is clipped to, or 0 for none.")
]
LossName = Annotated[
    Literal["cross-entropy", "mse", "ordinal", "bce"],
    Field(description="The training loss. bce is for a model of your own that ends in a sigmoid."),
]
Classes = Annotated[
    int,
    Field(
        ge=2,
        description="The number of classes, for a model that is built from it or has one output "
        "under mse.",
    ),
]
Sends = Annotated[
    Literal["weights", "gradient"],
    Field(description="Whether replies hold trained weights, or the mean gradient of the steps."),
]

ClipNorm = Annotated[
    float, Field(gt=0, description="The length that DP-SGD clips each row's gradient to.")
]
NoiseMultiplier = Annotated[
    float, Field(ge=0, description="DP-SGD's noise, in units of clip-norm.")
]
Noise = Annotated[
    float,
    Field(ge=0, description="The standard deviation of Gaussian noise on each entry of an update."),
]
TopK = Annotated[
    float, Field(gt=0, le=1, description="The share of an update's entries, the largest, to send.")
]
QuantizeBits = Annotated[
    int, Field(ge=1, description="The bits that each layer of an update is rounded to.")
]

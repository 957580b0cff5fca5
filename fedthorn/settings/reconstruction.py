"""The settings of `fedthorn reconstruct`. Those that a run has too have the same names."""

from pathlib import Path

from pydantic import Field

from fedthorn.settings import training
from fedthorn.settings.options import Options
from fedthorn.settings.selection import Numbers


class ReconstructSettings(Options):
    """What the attacker knows about the clients' training, and how hard to try."""

    model: str | None = None
    """The network as package.module:name: a class, a function or an instance."""
    classes: training.Classes = 2
    loss: training.LossName = "cross-entropy"
    sends: training.Sends = "weights"
    local_optimizer: training.LocalOptimizer = "sgd"
    local_epochs: training.LocalEpochs = 1
    batch_size: training.BatchSize | None = None
    """Default: all the client's rows."""
    shuffle: training.Shuffle = False
    learning_rate: training.LearningRate = 0.01
    lr_decay: training.LearningRateDecay = 1.0
    momentum: training.Momentum = 0.0
    weight_decay: training.WeightDecay = 0.0
    client_rows: int | None = Field(None, ge=1)
    """The rows that each client trained on. Default: the sample count in its reply."""

    clip_norm: training.ClipNorm | None = None
    """Default: none."""
    noise_multiplier: training.NoiseMultiplier = 0.0
    noise: training.Noise = 0.0
    top_k: training.TopK | None = None
    """Default: all."""
    quantize_bits: training.QuantizeBits | None = None
    """Default: no rounding."""

    rounds: Numbers | None = None
    """The rounds to attack, as in 1,5-7. Default: all."""
    clients: Numbers | None = None
    """The clients or node ids to attack. Default: all."""
    limit: int = Field(10, ge=1)
    """The most updates to attack, the earliest first."""
    method: str = "auto"
    """The attack: auto, exact, matching, tableak, inverting-gradients or dlg."""
    effort: float = Field(1.0, gt=0)
    """Scales the attack's steps, and with them its time."""
    seed: int = Field(0, ge=0)
    """Fixes the attack's random starts."""
    device: str = "auto"
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    out: Path | None = None
    """The output folder, which must not hold anything yet. Default: a new one under runs/."""

"""The settings of a federated run."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fedthorn.catalog import ATTACKS, MODELS, TASKS, Spec
from fedthorn.catalog.defenses import parse_defense
from fedthorn.errors import require
from fedthorn.settings import training
from fedthorn.settings.options import Options
from fedthorn.settings.selection import Numbers, select

NO_ATTACK = "none"
NO_DEFENSE = "fedavg"
USUAL_PER_ROUND = 32
MOST_CLIENTS = 100_000


class RunSettings(Options):
    """Whatever is left as None is worked out from the task or from the other settings."""

    task: str = "digits"
    """The dataset, or your own as package.module:name."""
    model: str | None = None
    """The network, or your own as package.module:name. Default: the task's."""
    defense: str = "thorn"
    """A rule, after any stages and with any options: arc+nnm+trimmed-mean, 'afa(xi=3)'."""
    attack: str = NO_ATTACK
    """An attack with any options: 'lie(z=1.5)'. Join independent adversaries with +."""
    clients: int = Field(128, ge=1, le=MOST_CLIENTS)
    """The number of clients."""
    per_round: int | None = Field(None, ge=1)
    """Clients sampled each round. Default: 32, or all if there are fewer."""
    malicious: int | None = Field(None, ge=0)
    """How many of all the clients attack. Default: a quarter."""
    faulty: Literal["any", "largest", "middle", "smallest"] = "any"
    """Which clients attack, by their number of rows."""
    assumed_malicious: int | None = Field(None, ge=0)
    """Attackers per round that a rule such as Krum expects. Default: a quarter of the round."""
    knowledge: Literal["partial", "full"] = "partial"
    """Whether attackers see only each other's updates, or the honest ones too."""
    published: bool = False
    """Use the paper's exact rule, without the bound on one client's norm and sample count."""
    server_optimizer: str = "sgd"
    """The server's step: sgd, fedavgm or fedadam, with any options."""
    rounds: int = Field(60, ge=1)
    """The number of rounds."""
    seed: int = Field(0, ge=0)
    """Fixes the partition, the model, the sampling, the batches, the attack and the defence."""

    partition: Literal["dirichlet", "iid", "natural"] = "dirichlet"
    """How the data is shared out among clients."""
    alpha: float = Field(0.5, gt=0)
    """The Dirichlet concentration: the smaller, the more the clients' classes differ."""
    size_ratio: float | None = Field(None, ge=1)
    """The largest client's rows over the smallest's, with the sizes between falling geometrically.
    Default: as the partition leaves them."""
    feature_shift: float = Field(0, ge=0, le=10)
    """How far each client's inputs are scaled and offset, as by its own instruments: try 0.3."""
    rare_share: float | None = Field(None, gt=0, lt=1)
    """Make class 0 rare: its share of the training rows. Default: the data's own."""
    train_rows: int | None = Field(None, ge=1)
    """The most rows to share out among clients. Default: all."""
    test_rows: int | None = Field(None, ge=10)
    """The most rows to test on. Default: all."""
    client_rows: int | None = Field(None, ge=1)
    """The most rows that a client keeps of its share. Default: all."""
    local_epochs: training.LocalEpochs | None = None
    """Default: the task's."""
    batch_size: training.BatchSize | None = None
    """Default: the task's."""
    learning_rate: training.LearningRate | None = None
    """Default: the task's."""
    lr_decay: training.LearningRateDecay | None = None
    """Default: the task's."""
    momentum: training.Momentum | None = None
    """Default: the task's."""
    weight_decay: training.WeightDecay | None = None
    """Default: the task's."""
    max_grad_norm: training.MaxGradNorm | None = None
    """Default: the task's."""
    local_optimizer: training.LocalOptimizer | None = None
    """Default: the task's, which is sgd for those built in."""
    sends: training.Sends = "weights"
    topology: Literal["star", "ring"] = "star"
    """Whether a server aggregates, or each client in turn trains the last one's model."""

    record: Path | None = None
    """A new folder in which to record updates for `fedthorn reconstruct`. Default: none."""
    record_rounds: Numbers | None = None
    """The rounds to record, as in 1,5-7. Default: all."""
    record_clients: Numbers | None = None
    """The clients to record, as in 0-3. Default: all."""
    record_megabytes: float = Field(1000, gt=0)
    """The disk budget, at which recording stops and training goes on."""
    curious_peer: int = Field(1, ge=0)
    """The client that records in a ring."""

    engine: Literal["local", "flower"] = "local"
    """One process, or Flower's Ray simulation."""
    device: str = "auto"
    """cpu, cuda or cuda:N. Default: a GPU if there is one."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """The precision of local training's forward and backward passes."""
    evaluate_every: int = Field(1, ge=1)
    """Rounds between tests of the global model. The last ten rounds are always tested."""
    min_replies: int | None = Field(None, ge=1)
    """The sound replies a round needs to change the model. Default: 2."""
    round_timeout: float = Field(3600, gt=0)
    """Seconds after which a round on Flower goes on without its silent clients."""
    data_dir: Path | None = None
    """Where the dataset's files are. Default: download them into the cache."""
    out: Path | None = None
    """The run folder, which must not hold anything yet. Default: a new one under runs/."""
    resume: bool = False
    """Continue the interrupted run in --out from its checkpoint."""

    @property
    def round_size(self) -> int:
        if self.topology == "ring":
            return self.clients
        return self.per_round or min(USUAL_PER_ROUND, self.clients)

    @property
    def attackers(self) -> range:
        """The malicious clients' numbers."""
        if Spec.parse_all(self.attack) == [Spec(NO_ATTACK)]:
            return range(0)
        return range(max(1, self.clients // 4) if self.malicious is None else self.malicious)

    @model_validator(mode="before")
    @classmethod
    def _no_defense_in_a_ring(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"defense": NO_DEFENSE, **given} if given.get("topology") == "ring" else given

    @field_validator("record")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        """So that a run resumed from another folder goes on with the same recording."""
        return path and path.absolute()

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        parse_defense(self.defense)
        for attack in Spec.parse_all(self.attack):
            ATTACKS.check(attack.name)
        TASKS.check(Spec.parse(self.task).name)
        if self.model is not None:
            MODELS.check(Spec.parse(self.model).name)
        return self

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        require(
            self.round_size <= self.clients,
            f"per-round ({self.per_round}) cannot exceed clients ({self.clients})",
        )
        require(
            max(len(self.attackers), self.malicious or 0) < self.clients,
            f"malicious ({self.malicious or 1}) must be fewer than clients ({self.clients})",
        )
        require(
            (self.min_replies or 0) <= self.round_size,
            f"min-replies ({self.min_replies}) cannot exceed per-round ({self.round_size})",
        )
        require(self.out or not self.resume, "resume needs out: the folder of the run to continue")
        return self

    @model_validator(mode="after")
    def _check_protocol(self) -> Self:
        require(
            not self.attackers or self.sends == "weights",
            "attacks need clients that send weights: for FedSGD under attack, "
            "set local-epochs = 1 and a batch-size above any client's rows",
        )
        if self.topology == "ring":
            needed = {
                "defense": (self.defense, NO_DEFENSE),
                "attack": (self.attack, NO_ATTACK),
                "server-optimizer": (self.server_optimizer, "sgd"),
                "sends": (self.sends, "weights"),
                "per-round": (self.per_round or self.clients, self.clients),
                "min-replies": (self.min_replies, None),
                "record-clients": (self.record_clients, None),
            }
            for name, (given, only) in needed.items():
                require(given == only, f"a ring only passes weights along: leave out {name}")
            require(
                not self.record or self.clients > max(1, self.curious_peer),
                f"a ring of {self.clients} has no curious-peer {self.curious_peer}",
            )
        return self

    @model_validator(mode="after")
    def _check_recording(self) -> Self:
        possible = {
            "record-rounds": (select(self.record_rounds), range(1, self.rounds + 1)),
            "record-clients": (select(self.record_clients), range(self.clients)),
        }
        for name, (chosen, numbers) in possible.items():
            if chosen is not None:
                require(self.record, f"{name} needs record: the folder to record in")
                require(chosen.meets(numbers), f"{name} has none of {numbers[0]} to {numbers[-1]}")
        require(
            not (self.record and self.out and self.out.absolute().is_relative_to(self.record)),
            "record and out must differ: a recording is private, and a run folder is for sharing",
        )
        return self

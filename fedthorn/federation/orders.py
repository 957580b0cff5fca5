"""What the ServerApp tells a ClientApp along with the model."""

from dataclasses import dataclass

RECORD = "fedthorn"
"""The name of the ConfigRecord that holds an `TrainInstruction`."""
DEPOSIT, FETCH = "deposit", "fetch"
"""The actions, as in `train.deposit`, of a simulated colluder's two messages."""

SERVER_ONLY = {
    "assumed-malicious",
    "attack",
    "curious-peer",
    "data-dir",
    "defense",
    "device",
    "engine",
    "evaluate-every",
    "knowledge",
    "malicious",
    "min-replies",
    "out",
    "published",
    "record",
    "record-clients",
    "record-megabytes",
    "record-rounds",
    "resume",
    "round-timeout",
    "server-optimizer",
    "topology",
}
"""The settings that a real node is not sent, and would not obey."""


@dataclass(frozen=True)
class TrainInstruction:
    settings: str
    """The run's settings as JSON."""
    round: int
    client: int
    round_size: int
    adversary: str
    """The name under which the adversary knows this run."""
    attack: str = ""
    """In a deployment, the attack for a node that its own config makes a colluder."""
    form: str = ""
    """A `site_files.Form` as JSON, if each site is to train on its own file."""

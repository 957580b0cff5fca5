"""From a recorded exchange to rows: what an attacker does with the model's definition."""

from collections.abc import Callable

from torch import Tensor, nn

from fedthorn.catalog.registry import suggest
from fedthorn.core.layout import Model
from fedthorn.errors import require
from fedthorn.experiments.tabular import table_network
from fedthorn.federation.federation import pick_device
from fedthorn.leakage import METHODS, Reconstruction, TableEncoder, Training, reconstruct
from fedthorn.leakage.embeddings import Embedded, one_hot
from fedthorn.runs.recording import Capture
from fedthorn.settings.reconstruction import ReconstructSettings
from fedthorn.training.functional.model import FunctionalModel, flattened


class CaptureAttacker:
    """Holds all that the attack may know. The true rows are nowhere in it."""

    def __init__(
        self,
        settings: ReconstructSettings,
        encoder: TableEncoder,
        network: nn.Module | Callable[..., nn.Module] | None = None,
        label_range: tuple[float, float] | None = None,
    ) -> None:
        method = settings.method
        require(method in METHODS, f"unknown method {method!r}; {suggest(method, METHODS)}")
        self.settings = settings
        model = str(settings.model) if network is None else network
        outputs = 1 if label_range else settings.classes
        self.network = table_network(model, encoder, outputs, settings.seed)
        self.network.to(pick_device(settings.device))
        embedded = self.network if isinstance(self.network, Embedded) else None
        self.encoder = encoder if embedded is None else one_hot(encoder)
        #: The network as the clients know it, whose names the recording has.
        self.model = self.network if embedded is None else embedded.model
        self.label_range = label_range

    def check(self, capture: Capture) -> None:
        """Refuse a model, schema or training that cannot have made this capture."""
        self._names(capture.sent)
        FunctionalModel(self.network, self.training(capture), self.encoder.width)

    def rows(self, capture: Capture) -> int:
        counts = [self.settings.client_rows or count for count in capture.counts]
        require(
            all(count and count % 1 == 0 for count in counts),
            "its reply gave no whole sample count: say how many rows it had with --client-rows",
        )
        return int(sum(filter(None, counts)))

    def load(self, capture: Capture) -> dict[str, Tensor]:
        """Give the network the weights that were sent, and return the update under its names."""
        names = self._names(capture.sent)
        sent = {name: capture.sent[key] for name, key in names.items()}
        self.model.load_state_dict(sent, strict=False)
        trained = [name for name, each in self.model.named_parameters() if each.requires_grad]
        update = self._update(sent, {name: capture.returned[names[name]] for name in trained})
        own = [name for name, each in self.network.named_parameters() if each.requires_grad]
        return dict(zip(own, update.values(), strict=True))

    def attack(self, capture: Capture) -> Reconstruction:
        return reconstruct(
            self.network,
            self.load(capture),
            self.encoder,
            self.rows(capture),
            training=self.training(capture),
            method=self.settings.method,
            effort=self.settings.effort,
            seed=self.settings.seed,
        )

    def _update(self, sent: Model, returned: Model) -> dict[str, Tensor]:
        change = {name: array.double() - sent[name].double() for name, array in returned.items()}
        # Trained weights lie nearer to those sent than to zero, and a gradient does not.
        moved, size = (flattened(each.values()).double().norm() for each in (change, returned))
        if self.settings.sends == "gradient":
            require(not 2 * moved < size, "it holds weights, not a gradient: set --sends weights")
            return dict(returned)
        require(
            self.settings.noise or not moved > size,
            "it is far from the weights sent out: if clients send gradients, set --sends gradient",
        )
        return change

    def _names(self, recorded: Model) -> dict[str, str]:
        """Each of the network's names with its key in the recording. Lists are matched in order."""
        arrays = self.model.state_dict()
        parameters = dict(self.model.named_parameters())
        advice = "pass the model that the clients trained, and the schema that encoded its rows"
        if all(key.isdecimal() for key in recorded):
            own = arrays if len(recorded) == len(arrays) else parameters
            require(
                len(recorded) == len(own),
                f"the recording has {len(recorded)} arrays and the model {len(arrays)}: {advice}",
            )
            names = dict(zip(own, recorded, strict=True))
        else:
            differing = (recorded.keys() - arrays.keys()) | (parameters.keys() - recorded.keys())
            require(
                not differing,
                f"only one of the recording and the model has {sorted(differing)[:3]}: {advice}",
            )
            names = {name: name for name in recorded}
        for name, key in names.items():
            found, expected = tuple(recorded[key].shape), tuple(arrays[name].shape)
            require(
                found == expected,
                f"{name} has shape {found} in the recording and {expected} in the model: {advice}",
            )
        return names

    def training(self, capture: Capture) -> Training:
        topology = "ring" if capture.topology == "ring" else "parallel"
        first = Training().with_settings(
            self.settings,
            clients=len(capture.clients),
            topology=topology,
            label_range=self.label_range,
        )
        return first.in_round(capture.round)

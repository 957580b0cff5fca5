"""What is audited: a table, split once, and the network that is trained on it."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

from torch import nn

from fedthorn.core.seeds import derive, stream
from fedthorn.errors import require
from fedthorn.experiments.tabular import Rows, build_network, majority_rate, named_network
from fedthorn.federation.federation import pick_device
from fedthorn.leakage import CategoricalColumn, TableEncoder
from fedthorn.settings.audit import USUAL_MODEL, AuditSettings
from fedthorn.tables.reading import Dataset

TEST_SHARE = 0.2
MOST_TRAINING_ROWS, MOST_TEST_ROWS = 40_000, 10_000
"""Every row shapes the encoder, but the simulated training draws from a sample of this size."""
FEWEST_ROWS = 20
MOST_INPUTS = 2000


class Subject:
    def __init__(
        self,
        source: str,
        dataset: Dataset,
        settings: AuditSettings,
        model: nn.Module | Callable[..., nn.Module] | None = None,
        encoder: TableEncoder | None = None,
    ) -> None:
        self.source, self.dataset, self.settings = source, dataset, settings
        self.own_model, self.own_encoder = model, encoder
        self.device = pick_device(settings.device)
        rows = len(dataset.labels)
        require(rows >= FEWEST_ROWS, f"the table has {rows} rows: an audit needs {FEWEST_ROWS}")
        require(
            settings.loss != "ordinal" or dataset.ordered,
            "the ordinal loss needs the classes' order: list them in --label-order",
        )
        require(
            settings.loss != "bce" or model is not None or settings.model != USUAL_MODEL,
            "the bce loss needs a model of your own that ends in a sigmoid: use cross-entropy",
        )
        require(
            named_network(settings.model) is None,
            f"{settings.model} is a network, tied to its inputs' order: name a function of inputs "
            "and classes, or pass the network to audit() in Python with its DataFrame",
        )
        order = stream(settings.seed, "split").permutation(rows)
        tested = min(round(TEST_SHARE * rows), MOST_TEST_ROWS)
        self._test, self._train = order[:tested], order[tested : tested + MOST_TRAINING_ROWS]
        self.client_rows = rows - tested
        #: An update may come from half the rows, which leaves as many for the control.
        self.most_rows = len(self._train) // 2
        self.majority = majority_rate(dataset.labels[self._train], dataset.labels[self._test])

    @property
    def can_reencode(self) -> bool:
        """Whether another encoding would change anything, and the network could follow it."""
        fixed = self.own_encoder is not None or isinstance(self.own_model, nn.Module)
        return not fixed and any(note.kind == "category" for note in self.dataset.notes)

    @property
    def can_rank(self) -> bool:
        """Whether the classes have an order to learn, and the network could be built for it."""
        fixed = isinstance(self.own_model, nn.Module)
        return not fixed and self.dataset.ordered and self.dataset.classes > 2

    def encoded(self, encoding: str) -> tuple[Rows, Rows]:
        """The training rows and the test rows."""
        features, labels = self.dataset.features, self.dataset.labels
        encoder = self.own_encoder or TableEncoder.fit(features, encoding, labels=labels)
        require(
            encoder.width <= MOST_INPUTS,
            f"the table encodes to {encoder.width:,} inputs, above the limit of {MOST_INPUTS:,}: "
            "lower --max-levels, or leave columns out with --ignore",
        )
        rows = Rows(features, labels, encoder)
        return rows.take(self._train), rows.take(self._test)

    def network(self, inputs: int, loss: str) -> nn.Module:
        """A copy of the network as it is before any round of the audit."""
        if isinstance(self.own_model, nn.Module):
            return deepcopy(self.own_model).to(self.device).train()
        outputs = self.dataset.classes - (loss == "ordinal")
        model, seed = self.own_model or self.settings.model, derive(self.settings.seed, "model")
        return build_network(model, inputs, outputs, seed).to(self.device)

    def stated(self) -> dict[str, Any]:
        """The settings as the audit's folder records them."""
        settings = self.settings
        resolved: dict[str, Any] = {"learning-rate": settings.rate, "rounds": settings.total_rounds}
        if self.own_model is not None:
            name = getattr(self.own_model, "__name__", type(self.own_model).__name__)
            resolved["model"] = f"your own ({name})"
        if self.own_encoder is not None:
            columns = self.own_encoder.columns
            used = {c.encoding for c in columns if isinstance(c, CategoricalColumn)}
            resolved["encoding"] = ", ".join(sorted(used))
        return {"table": self.source, **settings.to_dict(), **resolved}

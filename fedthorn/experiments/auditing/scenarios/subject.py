"""What is audited: a table, the network that is trained on it, and the trainings stated."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fedthorn.core.memory import require_memory
from fedthorn.core.seeds import derive
from fedthorn.errors import require
from fedthorn.experiments.auditing.scenarios.cohorts import Cohorts, most_site_rows, split
from fedthorn.experiments.tabular import named_network, table_network
from fedthorn.federation.federation import pick_device
from fedthorn.federation.limits import bounded_network
from fedthorn.leakage import CategoricalColumn, TableEncoder
from fedthorn.leakage.attack import MAX_PARAMETERS
from fedthorn.leakage.embeddings import Embedded, one_hot
from fedthorn.leakage.inference.transcript import MODELS_KEPT
from fedthorn.settings.audit import MOST_STEPS, USUAL_MODEL, USUAL_SITE_ROWS, AuditSettings
from fedthorn.tables import Table

OwnModel = nn.Module | Callable[..., nn.Module] | None

FEWEST_ROWS = 20
MOST_INPUTS = 2000
USUAL_SITE_SHARE = 0.4
MOST_WATCHED = 10
"""The server keeps the updates of this many sites."""
WORKING_MODELS = 60
"""Copies of the model that training and reading rows take."""
FLOAT = 4


class Subject:
    def __init__(
        self,
        source: str,
        table: Table,
        settings: AuditSettings,
        model: OwnModel = None,
        encoder: TableEncoder | None = None,
    ) -> None:
        self.source, self.own_model, self.own_encoder = source, model, encoder
        self.device = pick_device(settings.device)
        self.regression = table.label_values is not None
        usual_loss = "mse" if self.regression else "cross-entropy"
        self.settings = settings = settings.model_copy(update={"loss": settings.loss or usual_loss})
        if table.label_values is not None and not isinstance(model, nn.Module):
            numbers = table.label_values[table.labels]
            table = replace(
                table, label_values=(table.label_values - numbers.mean()) / numbers.std()
            )
        self.table = table
        self._check()
        self._tables: dict[str, Table] = {}
        self._cohorts: dict[tuple[str, int], Cohorts] = {}
        with bounded_network(settings.model, self.device):
            network = self._build(settings)
        require_room(network, min(settings.sites, MOST_WATCHED), self.device)
        self.embeds = isinstance(network, Embedded)
        if self.embeds:
            self._tables[settings.encoding] = table.encoded(one_hot(self.encoded(settings).encoder))

    @property
    def can_reencode(self) -> bool:
        """Whether another encoding would change anything, and the network could follow it."""
        fixed = self.own_encoder is not None or isinstance(self.own_model, nn.Module) or self.embeds
        return not fixed and any(note.kind == "category" for note in self.table.notes)

    @property
    def can_rank(self) -> bool:
        """Whether the classes have an order to learn, and the network could be built for it."""
        fixed = isinstance(self.own_model, nn.Module)
        return not fixed and self.table.ordered and len(self.table.classes) > 2

    def site_rows(self, settings: AuditSettings) -> int:
        """The rows at one site. By default there are enough for the batches that it draws."""
        rows, clients = len(self.table), settings.summed_clients
        usual = min(USUAL_SITE_ROWS, int(USUAL_SITE_SHARE * rows / clients))
        drawn = settings.batch_size * (settings.local_steps or 1)
        given = settings.site_rows
        wanted, most = given or max(usual, drawn), most_site_rows(rows) // clients
        named = "--site-rows" if given else "--batch-size × --local-steps"
        require(
            1 < wanted <= most,
            f"a site of {wanted:,} rows leaves too few for the control and the other sites: this "
            f"table allows {most:,}, so lower {named}{' or --summed-clients' * (clients > 1)}",
        )
        require(
            drawn < wanted + settings.batch_size,
            f"a site of {wanted:,} rows has no {settings.local_steps} batches of "
            f"{settings.batch_size}: lower --local-steps, or give --local-epochs in its place",
        )
        steps = settings.round_steps(wanted) * settings.total_rounds(wanted)
        require(
            (steps := steps * settings.sites * clients) <= MOST_STEPS,
            f"this training takes {steps:,} steps over all sites, above the limit of "
            f"{MOST_STEPS:,}: lower --rounds, --local-epochs or --sites",
        )
        return wanted

    def encoded(self, settings: AuditSettings) -> Table:
        if settings.encoding not in self._tables:
            table = self.table.encoded(self.own_encoder or settings.encoding)
            require(
                (width := table.encoder.width) <= MOST_INPUTS,
                f"the table encodes to {width:,} inputs, above the limit of {MOST_INPUTS:,}: "
                "lower --max-levels, or leave columns out with --ignore",
            )
            self._tables[settings.encoding] = table
        return self._tables[settings.encoding]

    def cohorts(self, settings: AuditSettings) -> Cohorts:
        """The same for all settings with sites of one size. Summed sites count as one."""
        rows = self.site_rows(settings) * settings.summed_clients
        if (key := (settings.encoding, rows)) not in self._cohorts:
            table = self.encoded(settings)
            needed = FLOAT * table.encoder.width * min(len(table), 2 * rows * settings.sites)
            require_memory(needed, "the sites' rows", "lower --site-rows or --sites")
            self._cohorts[key] = split(table, rows, settings.sites, settings.seed)
        return self._cohorts[key]

    def network(self, settings: AuditSettings) -> nn.Module:
        """A copy of the network as it is before any round of the audit."""
        return self._build(settings).to(self.device)

    def stated(self) -> dict[str, Any]:
        """The settings as the audit's folder records them."""
        resolved: dict[str, Any] = {"learning-rate": self.settings.rate}
        if self.own_model is not None:
            resolved["model"] = own_name(self.own_model)
        if self.own_encoder is not None:
            columns = self.own_encoder.columns
            used = {c.encoding for c in columns if isinstance(c, CategoricalColumn)}
            resolved["encoding"] = ", ".join(sorted(used))
        if self.embeds:
            resolved["encoding"] = "embeddings"
        return {"table": self.source, **self.settings.to_dict(), **resolved}

    def _build(self, settings: AuditSettings) -> nn.Module:
        outputs = 1 if self.regression else len(self.table.classes) - (settings.loss == "ordinal")
        model = settings.model if self.own_model is None else self.own_model
        seed = derive(settings.seed, "model")
        return table_network(model, self.encoded(settings).encoder, outputs, seed)

    def _check(self) -> None:
        settings, rows = self.settings, len(self.table)
        require(rows >= FEWEST_ROWS, f"the table has {rows} rows: an audit needs {FEWEST_ROWS}")
        require(
            not self.regression or (settings.loss == "mse" and settings.encoding != "target"),
            "the label is a number, which needs the mse loss and no target encoding: "
            "if its values are classes, add --label-type classes",
        )
        require(
            settings.loss != "ordinal" or self.table.ordered,
            "the ordinal loss needs the classes' order: list them in --label-order",
        )
        require(
            settings.loss != "bce" or self.own_model is not None or settings.model != USUAL_MODEL,
            "the bce loss needs a model of your own that ends in a sigmoid: use cross-entropy",
        )
        require(
            named_network(settings.model) is None,
            f"{settings.model} is a network, tied to its inputs' order: name a function of inputs "
            "and classes, or pass the network to audit() in Python with its DataFrame",
        )
        require(
            settings.sends == "weights" and settings.client is None,
            "--sends and --client describe a recording: name it with --recording",
        )


def require_room(network: nn.Module, watched: int, device: torch.device) -> None:
    """Refuse a network too large to attack, or to keep the updates of `watched` sites for."""
    size = sum(weight.numel() for weight in network.parameters())
    require(
        size <= MAX_PARAMETERS,
        f"the model has {size:,} parameters, above an audit's limit of {MAX_PARAMETERS:,}: "
        "choose a smaller --model, such as one with narrower hidden layers",
    )
    needed = FLOAT * size * (watched * MODELS_KEPT + WORKING_MODELS)
    what = f"an audit of {size:,} parameters"
    require_memory(needed, what, "choose a smaller --model, or lower --sites", device)


def own_name(model: OwnModel) -> str:
    return f"your own ({getattr(model, '__name__', type(model).__name__)})"

"""The privacy audit: what a server could learn from updates on this table, and what stops it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedthorn.errors import require
from fedthorn.experiments.launch.threads import sharing_cores
from fedthorn.runs.folder import OutputFolder, require_unused
from fedthorn.settings.audit import AuditSettings

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from fedthorn.leakage import TableEncoder
    from fedthorn.tables import Table

BUNDLED = "scikit-learn's breast cancer table"


class Watcher:
    """Told how an audit is getting on. Override what you want to show."""

    def read(self, dataset: Table) -> None:
        """The table has been read."""

    def advanced(self, share: float, title: str) -> None:
        """This share of the work is done, and the setting called `title` is under way."""

    def found(self, finding: dict[str, Any]) -> None:
        """One setting is finished."""


def audit(
    table: str | Path | pd.DataFrame | None = None,
    label: str | int | None = None,
    *,
    model: str | nn.Module | Callable[..., nn.Module] | None = None,
    encoder: TableEncoder | str | Path | None = None,
    recording: str | Path | None = None,
    holdout: str | Path | pd.DataFrame | None = None,
    watcher: Watcher | None = None,
    **given: Any,
) -> OutputFolder:
    """Audit a table and draw the report: `audit(frame, "income", local_epochs=1).summary`.

    `model` is a name, a function of `inputs` and `classes` that builds a network, or a network,
    which is attacked with the weights that it has and is left unchanged. A network sees a
    DataFrame through `encoder`, by default `TableEncoder.fit` of its other columns.

    With a `recording`, nothing is simulated: `table` is what one recorded site trained on,
    `holdout` any rows that it did not, and `encoder` the schema or its file.
    """
    named, own = (model, None) if isinstance(model, str) else (None, model)
    given = {**given, "label": label, "model": named}
    settings = AuditSettings.of(given)
    require_unused(settings.out)
    require(recording or holdout is None, "--holdout goes with a recording: add --recording")
    require(table is not None or not recording, "name the table that the recorded site trained on")

    import pandas as pd

    from fedthorn.tables import read_table
    from fedthorn.tables.encoder import TableEncoder

    in_memory = isinstance(table, pd.DataFrame)
    source = "a DataFrame" if in_memory else BUNDLED if table is None else Path(table).name
    schema = TableEncoder.load(encoder) if isinstance(encoder, str | Path) else encoder
    watcher = watcher or Watcher()
    if table is None:
        from sklearn.datasets import load_breast_cancer

        table = load_breast_cancer(as_frame=True).frame
        settings = settings.model_copy(update={"label": settings.label or "target"})
    if recording:
        from fedthorn.experiments.auditing.procedure import audit_recording
        from fedthorn.experiments.auditing.scenarios.recorded import open_recorded

        recorded = open_recorded(source, table, holdout, recording, schema, own, given)
        watcher.read(recorded.table)
        with sharing_cores():
            return audit_recording(recorded, watcher)
    # A network is told from a function that builds one without waiting for PyTorch to load.
    prepared = schema is not None or hasattr(own, "state_dict")
    require(
        isinstance(table, pd.DataFrame) or not prepared,
        "a network or an encoder is tied to its inputs' order: pass the table as the DataFrame "
        "that it takes, the model as a function of inputs and classes, or a --recording",
    )
    dataset = read_table(table, settings, prepared=prepared)
    watcher.read(dataset)

    from fedthorn.experiments.auditing.procedure import audit_simulation
    from fedthorn.experiments.auditing.scenarios.subject import Subject

    with sharing_cores():
        return audit_simulation(Subject(source, dataset, settings, own, schema), watcher)

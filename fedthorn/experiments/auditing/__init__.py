"""The privacy audit: what a server could read out of updates from this table, and what stops it."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedthorn.errors import require
from fedthorn.runs.folder import OutputFolder, require_unused
from fedthorn.settings.audit import AuditSettings

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

    from fedthorn.leakage import TableEncoder
    from fedthorn.tables.reading import Dataset

BUNDLED = "scikit-learn's breast cancer table"


class Watcher:
    """Told how an audit is getting on. Override what you want to show."""

    def read(self, dataset: Dataset) -> None:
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
    encoder: TableEncoder | None = None,
    watcher: Watcher | None = None,
    **given: Any,
) -> OutputFolder:
    """Audit a table and draw the report: `audit(frame, "income", batch_size=64).summary`.

    `model` is a name, a function of `inputs` and `classes` that builds a network, or a network,
    which is attacked with the weights that it has and is left unchanged. A network sees a
    DataFrame through `encoder`, by default `TableEncoder.fit` of its other columns.
    """
    named, own = (model, None) if isinstance(model, str) else (None, model)
    settings = AuditSettings.of(given, {"label": label, "model": named})
    require_unused(settings.out)

    import pandas as pd

    from fedthorn.tables.reading import read_table

    in_memory = isinstance(table, pd.DataFrame)
    source = "a DataFrame" if in_memory else BUNDLED if table is None else Path(table).name
    if table is None:
        from sklearn.datasets import load_breast_cancer

        table = load_breast_cancer(as_frame=True).frame
        settings = settings.model_copy(update={"label": settings.label or "target"})
    # A network is told from a function that builds one without waiting for PyTorch to load.
    prepared = encoder is not None or hasattr(own, "state_dict")
    require(
        isinstance(table, pd.DataFrame) or not prepared,
        "a network or an encoder is tied to its inputs' order: pass the table as the DataFrame "
        "that it takes, or the model as a function of inputs and classes",
    )
    dataset = read_table(table, settings, prepared=prepared)
    watcher = watcher or Watcher()
    watcher.read(dataset)

    from fedthorn.experiments.auditing.procedure import run_audit
    from fedthorn.experiments.auditing.subject import Subject

    return run_audit(Subject(source, dataset, settings, own, encoder), watcher)

"""Tables at the sites, each read by the schema of the server's test table."""

from collections.abc import Mapping
from logging import getLogger
from pathlib import Path
from typing import Any

import numpy as np

from fedthorn.settings.tables import TableOptions
from fedthorn.tables import Table, read_by_schema, read_table
from fedthorn.tables.encoder import TableEncoder
from fedthorn.tables.reading.inference import OTHER_LEVEL
from fedthorn.tables.reading.labels import in_site_order

logger = getLogger("flwr.fedthorn")

READING_HINTS = ("charset", "columns", "date-order", "decimal", "ignore", "missing", "sheet")
"""The table options that a site may set in its node config."""


def read_at_server(path: Path, label: str | None) -> tuple[Table, dict[str, Any]]:
    """The test table, and the terms on which `read_at_site` reads every site's."""
    table = read_table(path, TableOptions(label=label, label_type="classes"))
    features = table.features.copy()
    for name in features.select_dtypes("category"):
        if OTHER_LEVEL not in features[name].cat.categories:  # for values that only sites have
            features[name] = features[name].cat.add_categories(OTHER_LEVEL)
    classes = in_site_order(table.classes)
    renumbered = np.array([classes.index(name) for name in table.classes])[table.labels]
    test = Table(features, renumbered, tuple(classes))
    dates = [note.name for note in table.notes if note.kind == "date"]
    schema = test.encoder.to_dict()
    return test, {"schema": schema, "label": label, "classes": classes, "dates": dates}


def read_at_site(
    path: Path,
    config: Mapping[str, Any],
    schema: dict[str, Any],
    label: str,
    classes: list[str],
    dates: list[str],
) -> Table:
    """The site's rows that have a label. What did not fit the schema is counted in its log."""
    hints = {key: config[key] for key in READING_HINTS if key in config}
    options = TableOptions.of(hints, {"label": label})
    table = read_by_schema(path, TableEncoder.from_dict(schema), options, classes, dates)
    remarks = "".join(f" {note.name!r}: {note.detail}." for note in table.notes if note.detail)
    logger.info("Read %s rows of %s.%s", f"{len(table):,}", path, remarks)
    return table

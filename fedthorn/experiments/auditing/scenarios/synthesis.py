"""Stand-ins for people who are not in a site's table, where the site has no real ones to give.

Sequential trees (Reiter, Using CART to Generate Partially Synthetic Public Use Microdata, 2005):
each column is drawn from the real rows that share a leaf with the columns drawn so far.
"""

import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from fedthorn.tables import Table
from fedthorn.tables.columns import CategoricalColumn

LEAF = 10
MOST_FITTED = 5000


def look_alikes(table: Table, count: int, random: np.random.Generator) -> Table:
    """Up to `count` rows like the table's. Any that equals a real row is left out."""
    fitted, _ = table.draw(MOST_FITTED, 0, random)
    encoder, donors = table.encoder, [random.integers(len(fitted), size=count)]
    real = np.column_stack([fitted.labels, encoder.cells(fitted.features)])
    made = real[donors[0], :1]
    for place, column in enumerate(encoder.columns, start=1):
        kind = (
            DecisionTreeClassifier
            if isinstance(column, CategoricalColumn)
            else DecisionTreeRegressor
        )
        with warnings.catch_warnings(action="ignore"):  # that a category has many levels
            tree = kind(min_samples_leaf=LEAF, random_state=0).fit(real[:, :place], real[:, place])
        leaves, wanted = tree.apply(real[:, :place]), tree.apply(made)
        order = np.argsort(leaves)
        ends = (np.searchsorted(leaves[order], wanted, side) for side in ("left", "right"))
        donors.append(order[random.integers(*ends)])
        made = np.column_stack([made, real[donors[-1], place]])
    features = pd.DataFrame(
        {
            name: fitted.features[name].iloc[rows].reset_index(drop=True)
            for name, rows in zip(encoder.names, donors[1:], strict=True)
        }
    )
    drawn = replace(fitted, features=features, labels=fitted.labels[donors[0]], persons=None)
    return without_copies(drawn, table)


def without_copies(rows: Table, table: Table) -> Table:
    """Those of `rows` that differ from each row of `table`."""

    def keys(part: Table) -> "pd.Series[int]":
        cells = np.column_stack([part.labels, table.encoder.cells(part.features)])
        return pd.util.hash_pandas_object(pd.DataFrame(cells), index=False)

    return rows.take(np.flatnonzero(~keys(rows).isin(keys(table))))

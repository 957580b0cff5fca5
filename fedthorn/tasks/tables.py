"""Public tables for the leakage experiments, prepared as in TabLeak (Vero et al., ICML 2023)."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError
from fedthorn.tables.table import Table
from fedthorn.tasks.datasets.sources import fetch

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
SEAPHE = "http://www.seaphe.org/databases/FOIA/lawschs1_1.dta"
LSAC = "https://raw.githubusercontent.com/tailequy/fairness_dataset/main/experiments/data"
TRAIN_SHARE = 0.8
SPLIT_SEED = 42

ADULT_COLUMNS = (
    "age workclass fnlwgt education education-num marital-status occupation relationship race sex "
    "capital-gain capital-loss hours-per-week native-country income"
)
GERMAN_COLUMNS = (
    "checking-account duration credit-history purpose amount savings employment instalment-rate "
    "personal-status other-debtors residence property age other-plans housing credits job "
    "dependants telephone foreign-worker risk"
)


def load_table(name: str, data_dir: str | Path | None = None) -> Table:
    """Load a table in ``TABLES`` from ``data_dir``, the cache or its public address."""
    if name not in TABLES:
        raise FedthornError(f"Unknown table {name!r}: use {', '.join(TABLES)}.")
    try:
        return TABLES[name](Path(data_dir) if data_dir else None)
    except FedthornError:
        raise
    except (ValueError, KeyError, EOFError, OSError) as error:
        raise FedthornError(
            f"The {name} data is damaged or is another file ({type(error).__name__}: {error}): "
            "replace it with a fresh copy."
        ) from error


def _adult(data_dir: Path | None) -> Table:
    """Becker and Kohavi 1996: the published split, without the rows that have a missing value."""
    parts = [
        pd.read_csv(
            _find("adult", name, f"{UCI}/adult/{name}", data_dir),
            names=ADULT_COLUMNS.split(),
            skipinitialspace=True,
            na_values="?",
            comment="|",
        )
        for name in ("adult.data", "adult.test")
    ]
    rows = pd.concat(parts, ignore_index=True)
    rows["income"] = rows["income"].str.rstrip(".")
    # Levels are fixed before rows are dropped, which keeps the usual width of 105 inputs.
    rows = _with_categories(rows).dropna()
    return _table(rows, "income", {">50K": ">50K", "<=50K": "<=50K"}, len(parts[0].dropna()))


def _german(data_dir: Path | None) -> Table:
    """Hofmann 1994: Statlog German credit."""
    path = _find("german", "german.data", f"{UCI}/statlog/german/german.data", data_dir)
    rows = pd.read_csv(path, sep=r"\s+", names=GERMAN_COLUMNS.split())
    return _split(_with_categories(rows), "risk", {1: "good", 2: "bad"})


def _lawschool(data_dir: Path | None) -> Table:
    """Project SEAPHE's admissions file, without its incomplete rows and derived columns."""
    categories = ["race", "resident", "college", "year", "gender"]
    rows = pd.read_stata(_find("lawschool", "lawschs1_1.dta", SEAPHE, data_dir))
    rows = rows[["lsat", "gpa", *categories, "admit"]].replace("", np.nan).dropna()
    return _split(_with_categories(rows, *categories), "admit", {0: "rejected", 1: "admitted"})


def _lsac(data_dir: Path | None) -> Table:
    """Wightman 1998: the bar passage study, as cleaned by Le Quy et al. 2022."""
    name = "law_school_clean.csv"
    rows = pd.read_csv(_find("lsac_bar_passage", name, f"{LSAC}/{name}", data_dir))
    codes = ["fulltime", "fam_inc", "male", "tier"]
    rows = _with_categories(rows.astype(dict.fromkeys(codes, "int64")), *codes)
    return _split(rows, "pass_bar", {0: "failed", 1: "passed"})


TABLES: dict[str, Callable[[Path | None], Table]] = {
    "adult": _adult,
    "german": _german,
    "lawschool": _lawschool,
    "lsac": _lsac,
}


def _find(folder: str, name: str, url: str, data_dir: Path | None) -> Path:
    return fetch(folder, [name, f"{name}.gz"], url, data_dir)


def _with_categories(rows: pd.DataFrame, *coded: str) -> pd.DataFrame:
    text = rows.select_dtypes(exclude="number").columns
    return rows.astype(dict.fromkeys([*text, *coded], "category"))


def _split(rows: pd.DataFrame, label: str, classes: dict[object, str]) -> Table:
    shuffled = rows.sample(frac=1, random_state=SPLIT_SEED)
    return _table(shuffled, label, classes, round(TRAIN_SHARE * len(rows)))


def _table(rows: pd.DataFrame, label: str, classes: dict[object, str], train_rows: int) -> Table:
    labels = pd.Index(list(classes)).get_indexer(pd.Index(rows[label])).astype(np.int64)
    if rows.empty or labels.min() < 0:
        raise ValueError(f"{label} must be one of {list(classes)} in every row")
    features = rows.drop(columns=label).reset_index(drop=True)
    return Table(features, labels, tuple(classes.values()), train_rows=train_rows)

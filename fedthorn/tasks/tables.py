"""Public tables for the leakage experiments, prepared as in TabLeak (Vero et al., ICML 2023)."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from fedthorn.errors import FedthornError
from fedthorn.tables.table import Table
from fedthorn.tasks.datasets.sources import Download, fetch

UCI = "https://archive.ics.uci.edu/ml/machine-learning-databases"
TABLEAK = (
    "https://raw.githubusercontent.com/eth-sri/tableak/eb0c505dee0ced5345e9dcb10be68320d8901c2f"
)
"""Keeps a copy of the admissions file, since Project SEAPHE's own site is gone."""
LSAC = "https://raw.githubusercontent.com/tailequy/fairness_dataset/main/experiments/data"
CHECKSUMS = {
    "adult.data": "5b00264637dbfec36bdeaab5676b0b309ff9eb788d63554ca0a249491c86603d",
    "adult.test": "a2a9044bc167a35b2361efbabec64e89d69ce82d9790d2980119aac5fd7e9c05",
    "german.data": "b21f3d81db8071257d5ff1deaeba1fd4303b62712e6fcc9715c7a86202cb5871",
    "law_school_clean.csv": "23c1b173f3480beb7afc4957b107a9917dfc4a8dc9d87ea6034ec35222152452",
}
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
    name = "lawschs1_1.dta"
    download = Download(f"{TABLEAK}/datasets/Lawschool/{name}", _read_lawschool)
    return _read_lawschool(fetch("lawschool", [name, f"{name}.gz"], download, data_dir))


def _read_lawschool(path: Path) -> Table:
    categories = ["race", "resident", "college", "year", "gender"]
    rows = pd.read_stata(path)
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
    return fetch(folder, [name, f"{name}.gz"], Download(url, f"sha256:{CHECKSUMS[name]}"), data_dir)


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

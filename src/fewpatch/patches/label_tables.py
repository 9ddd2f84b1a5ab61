"""Patches as a label sheet that `train` reads back."""

import os
from pathlib import Path

import pandas as pd


def make_label_table(table: pd.DataFrame, sheet: Path, mpp: float | None) -> pd.DataFrame:
    """A label sheet with only the columns that say something."""
    columns = {
        "path": [_relative(source, sheet.parent) for source in table["source"]],
        "label": table["label"].tolist(),
    }
    columns |= {name: table[name].tolist() for name in ("slide", "patient") if (table[name] != "").any()}
    if (table["x"] >= 0).any():
        columns |= {name: table[name].tolist() for name in ("x", "y", "extent")}
    return pd.DataFrame(columns | ({"mpp": [mpp] * len(table)} if mpp else {}))


def _relative(source: str, folder: Path) -> str:
    """Relative, so that the sheet and the data can move together; there is no such path between Windows drives."""
    path, folder = Path(source).parent.resolve() / Path(source).name, folder.resolve()
    return Path(os.path.relpath(path, folder) if path.drive == folder.drive else path).as_posix()

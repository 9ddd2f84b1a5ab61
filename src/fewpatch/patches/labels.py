"""Repairs to a table's labels, each of which would otherwise bend a score without a word."""

import unicodedata
from collections import defaultdict

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.patches.problems import Problems
from fewpatch.slides.annotations.qupath import fold_class


def unify_spelling(values: pd.Series, problems: Problems) -> pd.Series:
    """Give values that differ only in case, spaces, Unicode form or a last full stop their commonest spelling."""
    values = values.map({value: " ".join(unicodedata.normalize("NFC", value).split()) for value in values.unique()})
    spellings = defaultdict(list)
    for value in values.value_counts().sort_index().sort_values(ascending=False, kind="stable").index:
        spellings[fold_class(unicodedata.normalize("NFKC", value).rstrip(".")) or value].append(value)
    merged = [f"{' and '.join(map(repr, same[1:]))} as {same[0]!r}" for same in spellings.values() if len(same) > 1]
    if merged:
        problems.warn(f"some {values.name}s differ only in how they are typed, so read {listed(merged)}.")
    return values.map({value: same[0] for same in spellings.values() for value in same}).astype(str)


def drop_contradictions(table: pd.DataFrame, problems: Problems) -> pd.DataFrame:
    """Leave out every copy of pixels that bear more than one label."""
    copies = table[(table["label"] != "") & table["key"].duplicated(keep=False)]
    torn = copies[copies.groupby("key")["label"].transform("nunique") > 1]
    if torn.empty:
        return table
    names = [f"{row.id} ({row.label})" for row in torn.sort_values("key", kind="stable").itertuples()]
    problems.warn(
        f"left out {counted(len(torn), 'patch')} with the same pixels under different labels: {listed(names, 20)}. "
        "Keep one label for each.",
        failed=len(torn) if problems.skip_bad else 0,
    )
    return table.drop(torn.index)

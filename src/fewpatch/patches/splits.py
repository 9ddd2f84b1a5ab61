"""Label draws and folds. Each gives positions of labelled patches only, and never puts equal pixels on both sides."""

import numpy as np
import pandas as pd

from fewpatch.errors import InputError
from fewpatch.patches.patchset import UNLABELLED, Mask, PatchSet, Rows
from fewpatch.storage.files import digest

Fold = tuple[Rows, Rows]  # training and test positions


def draw_labels(patches: PatchSet, per_class: int | None, seed: int) -> Rows:
    """`per_class` patches of each class that has any, in order of position; all labelled patches for None.

    For one seed, a larger budget holds every smaller one. The draw is uniform, except that patches from annotations
    are dealt in turn from each slide and each of its regions, since neighbours in one region are much alike.
    """
    rows = _find_labelled(patches)
    if per_class is None:
        return rows
    if per_class < 1:
        raise InputError(f"--labels-per-class is {per_class}. Give 1 or more.")
    _require_labels(patches, patches.table["label"].iloc[rows], per_class, "--labels-per-class")
    return draw_at_most(patches, per_class, seed)


def draw_at_most(patches: PatchSet, per_class: int, seed: int) -> Rows:
    """As `draw_labels`, but a class that has fewer gives all."""
    table, drawn = patches.table.reset_index(drop=True).iloc[_find_labelled(patches)], []
    for label, members in table.groupby("label"):
        order = members.iloc[np.random.default_rng(int(digest(int(seed), label), 16)).permutation(len(members))]
        if (order["region"] != "").any():
            for level in (["slide", "region"], ["slide"]):
                order = order.iloc[np.argsort(order.groupby(level).cumcount().to_numpy(), kind="stable")]
        copies_last = np.argsort(order["key"].duplicated().to_numpy(), kind="stable")
        drawn.append(order.index.to_numpy()[copies_last[:per_class]])
    return np.sort(np.concatenate(drawn))


def stratified_folds(patches: PatchSet, k: int, seed: int) -> list[Fold]:
    """`k` folds with each class spread evenly. Slides and patients are ignored, so scores are optimistic."""
    from sklearn.model_selection import StratifiedKFold

    _check_k(k)
    rows = _find_labelled(patches)
    _, first, copy_of = np.unique(_number_values(patches, "key")[rows], return_index=True, return_inverse=True)
    labels = patches.table["label"].iloc[rows[first]]
    _require_labels(patches, labels, k, "the number of folds")
    folds = StratifiedKFold(k, shuffle=True, random_state=seed).split(first, labels.to_numpy())
    return [_make_fold(patches, rows, np.isin(copy_of, test)) for _, test in folds]


def group_folds(patches: PatchSet, k: int, seed: int) -> list[Fold]:
    """`k` folds of whole patients, else whole slides. A fold may lack a class, so pool predictions before scoring."""
    _check_k(k)
    rows = _find_labelled(patches)
    labelled = patches.take(rows)
    folds = split_groups(labelled.targets, _number_groups(labelled, labelled.group_by or "slide"), k, seed)
    return [_make_fold(patches, rows, np.isin(np.arange(len(rows)), test)) for _, test in folds]


def split_groups(targets: Rows, groups: Rows, k: int, seed: int) -> list[Fold]:
    """`k` folds of whole groups, with classes as even as those allow. With `k` groups or fewer, each is a fold."""
    from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

    count = int(groups.max()) + 1
    if count > k and np.bincount(targets)[targets].min() >= k:
        folds = list(StratifiedGroupKFold(k, shuffle=True, random_state=seed).split(targets, targets, groups))
        if all(len(test) for _, test in folds):
            return folds
    return list(GroupKFold(min(k, count), shuffle=True, random_state=seed).split(targets, groups=groups))


def find_unrelated(table: pd.DataFrame, train: pd.DataFrame, test: pd.DataFrame) -> Mask:
    """Which rows of `table` come from none of the slides and patients that a fold holds out."""
    unrelated = np.ones(len(table), bool)
    for column in "slide", "patient":
        unrelated &= ~table[column].isin(set(test[column]) - set(train[column]) - {""}).to_numpy()
    return unrelated


def leave_one_slide_out(patches: PatchSet) -> list[Fold]:
    """A fold for each slide, in order of name. The other slides of its patient are kept out of its training side."""
    rows = _find_labelled(patches)
    slides = _number_groups(patches.take(rows), "slide")
    return [_make_fold(patches, rows, slides == slide, "patient") for slide in range(slides.max() + 1)]


def _find_labelled(patches: PatchSet) -> Rows:
    rows = np.flatnonzero(patches.targets != UNLABELLED)
    if not len(rows):
        raise InputError(f"{patches.name}: nothing is labelled. Give class folders, a label table or annotated slides.")
    return rows


def _number_values(patches: PatchSet, column: str) -> Rows:
    """A column's values numbered in order of appearance."""
    return np.asarray(pd.factorize(patches.table[column])[0], dtype=np.int64)


def _number_groups(patches: PatchSet, column: str) -> Rows:
    names = patches.table[column]
    if (names == "").any():
        raise InputError(
            f"{patches.name}: folds by {column} need a {column} for every labelled patch. "
            f"Give a label table with a {column} column, or use stratified folds."
        )
    if names.nunique() < 2:
        raise InputError(f"{patches.name}: all labels are from one {column}, so none can be held out. Label another.")
    return np.asarray(pd.factorize(names, sort=True)[0], dtype=np.int64)


def _make_fold(patches: PatchSet, rows: Rows, tested: np.ndarray, *apart: str) -> Fold:
    """Test these rows, and train on the others that share no pixels, or value of an `apart` column, with them.

    Blank glass recurs on many slides. Joining those slides into one group could leave nothing to split.
    """
    train = ~tested
    for column in ("key", *apart):
        values = patches.table[column].iloc[rows]
        train &= ~(values.isin(values[tested]) & (values != "")).to_numpy()
    if not train.any():
        raise InputError(f"{patches.name}: a fold has nothing independent to train on. Label another patient's slides.")
    return rows[train], rows[tested]


def _check_k(k: int) -> None:
    if k < 2:
        raise InputError(f"The number of folds is {k}. Give 2 or more.")


def _require_labels(patches: PatchSet, labels: pd.Series, least: int, setting: str) -> None:
    counts = labels.value_counts().sort_index()
    short = counts[counts < least]
    if len(short):
        have = ", ".join(f"{label!r} has {count}" for label, count in short.items())
        raise InputError(
            f"{patches.name}: each class needs {least} labels, but {have}. Label more, or lower {setting}."
        )

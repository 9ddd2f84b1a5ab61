"""Reasons why a study's scores may be higher or lower than a user would get on new slides."""

import numpy as np

from fewpatch.console import listed
from fewpatch.model.leakage_record import LeakageRecord, Role
from fewpatch.model.model import load_model
from fewpatch.patches.patchset import PatchSet
from fewpatch.studies.jobs import Cell, Pretrain
from fewpatch.studies.plan import Protocol


def cautions_of(protocol: Protocol, cells: list[Cell], pretrainings: list[Pretrain]) -> list[str]:
    first = cells[0]
    data = first.train.source.patches
    test = first.test.patches if protocol == "fixed" else data.labelled()
    cautions = []
    if protocol == "stratified":
        reason = "The folds ignore slides" if test.group_by else "No slide or patient ids are known"
        cautions.append(f"{reason}, so one slide may be on both sides of a fold: expect less on new slides.")
    if protocol == "fixed":
        cautions += _shared("The training data", LeakageRecord().including(first.train.patches, "labelled"), test)
        if first.validation:
            cautions += _shared(
                "The validation data", LeakageRecord().including(first.validation.patches, "labelled"), test
            )
        if not (test.group_by and first.train.patches.group_by):
            cautions.append("Slide ids are missing, so whether training and test data share slides was not checked.")
    for weak in {job.weak.path: job.weak for job in pretrainings}.values():
        cautions += _shared("The weak data", LeakageRecord().including(weak.patches, "labelled"), test)
    for path in sorted(
        {cell.recipe.init_file for cell in cells if cell.recipe.init_file} - {j.path for j in pretrainings}
    ):
        seen = load_model(path, allow_encoder=True).seen
        what = f"The data that trained {path.name}"
        cautions += _shared(what, seen, test) or _shared(what, seen, test, "unlabelled")
    return cautions + _short_classes(cells, data)


def _shared(what: str, seen: LeakageRecord, test: PatchSet, role: Role = "labelled") -> list[str]:
    overlap, parts = seen.overlap(test.table, role), []
    for column, shown in ("patient", "patient"), ("slide", "slide"), ("pixels", "id"):
        if (found := overlap[column].to_numpy()).any():
            names = listed(test.table[shown][found].unique(), 3)
            parts.append(f"the {column} of {found.sum():,} test patches ({names})")
    return [f"{what} shares {' and '.join(parts)}, so the scores are optimistic."] if parts else []


def _short_classes(cells: list[Cell], data: PatchSet) -> list[str]:
    """Folds by slide may hold few labels of a class, or none."""
    most = max((cell.budget for cell in cells if cell.budget != "all"), default=1)
    folds = {(cell.seed, cell.fold): cell.train.rows for cell in cells}
    fewest = np.min([np.bincount(data.targets[rows], minlength=len(data.classes)) for rows in folds.values()], axis=0)
    cautions = []
    if absent := [name for name, count in zip(data.classes, fewest, strict=True) if not count]:
        cautions.append(
            f"Some training folds have no label of {listed(absent)}, whose test patches then count as wrong."
        )
    if short := [f"{name} ({count})" for name, count in zip(data.classes, fewest, strict=True) if 0 < count < most]:
        cautions.append(
            f"Some training folds have fewer than {most:,} labels of {listed(short)}, and use what there is."
        )
    return cautions

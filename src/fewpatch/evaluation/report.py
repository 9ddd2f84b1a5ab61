"""What the report of `evaluate` shows besides its scores."""

import math

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fewpatch.console import counted, listed
from fewpatch.evaluation.leakage import Overlap
from fewpatch.evaluation.metrics import Scores
from fewpatch.evaluation.slide_scores import CohortScores
from fewpatch.patches.bags import Unit
from fewpatch.patches.patchset import PatchSet
from fewpatch.reports.pictures import picture

MISTAKES_SHOWN = 24
MISTAKES_OF_A_KIND = 4
MANY_UNFAMILIAR = 0.2


def list_cautions(
    patches: PatchSet, found: Scores, overlap: Overlap, unfamiliar: float, unlabelled: int
) -> tuple[str, ...]:
    """The reasons why the scores may mislead. `unfamiliar` is a share, and `unlabelled` a count of patches."""
    absent = [one.name for one in found.per_class if not one.patches]
    alone = [one.name for one in found.per_class if one.groups == 1]
    copies = int(patches.table["key"].duplicated().sum())
    cautions = [*overlap.warnings(), found.intervals.caveat]
    if patches.group_by is None:
        cautions.append(
            "Without those ids, only identical pixels can be checked against training. If these patches share slides "
            "with it, the scores are optimistic. Give a label table with a slide column."
        )
    if absent:
        cautions.append(f"No patch is labelled {listed(absent)}, so balanced accuracy and AUC leave that out.")
    if found.intervals.unit != "patch" and alone:
        cautions.append(f"Only one {patches.group_by} holds {listed(alone)}, so no interval can show how that varies.")
    if copies:
        cautions.append(f"Copies of other test patches, each counted again: {copies:,}.")
    if unfamiliar > MANY_UNFAMILIAR:
        cautions.append(f"{unfamiliar:.0%} of the patches are unlike the training data. Check the stain and --mpp.")
    if unlabelled:
        cautions.append(f"Left out {counted(unlabelled, 'patch')} with no label.")
    return tuple(filter(None, cautions))


def list_slide_cautions(
    table: pd.DataFrame, unit: Unit, cohort: CohortScores, overlap: Overlap, unfamiliar: float
) -> tuple[str, ...]:
    """As `list_cautions`, for a `table` with a row for each slide or patient."""
    cautions, rest = [], overlap.without_any
    seen = table[unit][(table["overlap_labelled"] != "") | (table["overlap_unlabelled"] != "")]
    if len(seen):
        others = f"{rest.accuracy:.1%} on {counted(rest.patches, unit)}" if rest.patches else "none is left"
        cautions.append(
            f"The scores are optimistic, since training saw the pixels, slide or patient of {counted(len(seen), unit)} "
            f"({listed(seen)}). Accuracy without them: {others}."
        )
    cautions += cohort.list_cautions()
    if unfamiliar > MANY_UNFAMILIAR:
        cautions.append(f"{unfamiliar:.0%} of the tiles are unlike the training data. Check the stain and --mpp.")
    return tuple(cautions)


def score_each_slide(table: pd.DataFrame) -> list[dict[str, object]]:
    """A record for each known slide, the least accurate first."""
    flags = table.assign(right=table["label"] == table["predicted"], tied=table["overlap_labelled"] != "")
    slides = flags[flags["slide"] != ""].groupby(["slide", "patient"], as_index=False)
    records = slides.agg(
        patches=("right", "size"),
        accuracy=("right", "mean"),
        unfamiliar_share=("unfamiliar", "mean"),
        overlaps_labelled=("tied", "any"),
    )
    return list(records.sort_values("accuracy", kind="stable").to_dict("records"))


def worst_mistakes(patches: PatchSet, table: pd.DataFrame, chances: pd.DataFrame) -> list[dict[str, object]]:
    """The most confident mistakes with their pictures. No one pair of classes crowds out the others."""
    rows = table[["path", "label", "predicted", "unfamiliar"]].assign(confidence=chances.max(axis=1))
    wrong = rows[rows["label"] != rows["predicted"]].sort_values("confidence", ascending=False, kind="stable")
    if wrong.empty:
        return []
    kinds = wrong.groupby(["label", "predicted"])
    shown = kinds.head(max(MISTAKES_OF_A_KIND, math.ceil(MISTAKES_SHOWN / kinds.ngroups))).head(MISTAKES_SHOWN)
    return list(shown.assign(picture=[picture(one) for one in patches.read(shown.index)]).to_dict("records"))


def draw_reliability(found: Scores) -> Figure:
    """The reliability diagram: how often the model is right, by how sure it is."""
    bins = pd.DataFrame(found.reliability)
    figure = Figure(figsize=(4.8, 4.2), layout="constrained")
    curve, counts = figure.subplots(2, sharex=True, height_ratios=(4, 1))
    curve.plot([0, 1], [0, 1], "--", color="#9aa1b0", linewidth=1, label="Perfectly calibrated")
    curve.plot(bins["confidence"], bins["accuracy"], "o-", color="#5b3f96", clip_on=False, label="This model")
    curve.set(xlim=(0, 1), ylim=(0, 1), ylabel="Share that were right")
    curve.legend(frameon=False, loc="upper left")
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    counts.bar((bins["low"] + bins["high"]) / 2, bins["patches"], 0.9 * (bins["high"] - bins["low"]), color="#a794d1")
    counts.set(xlabel="Probability of the predicted class", ylabel="Patches")
    counts.xaxis.set_major_formatter(PercentFormatter(1))
    counts.locator_params("y", integer=True, nbins=2)
    for axes in curve, counts:
        axes.spines[["top", "right"]].set_visible(False)
    return figure

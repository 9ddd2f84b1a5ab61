"""Scores of the calls on whole slides and patients, against their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from fewpatch.console import counted, listed
from fewpatch.evaluation.metrics import Scores, scores
from fewpatch.evaluation.slide_calls import Calls
from fewpatch.patches.bags import Bags, Unit


def label_patients(slides: pd.DataFrame, normal: str | None) -> pd.Series:
    """Each patient's one `label`, where any finding outranks `normal`. A patient with several labels is left out."""
    pairs = slides.drop_duplicates(["patient", "label"])
    pairs = pairs[~(pairs["patient"].duplicated(keep=False) & (pairs["label"] == normal))]
    return pairs.drop_duplicates("patient", keep=False).set_index("patient")["label"]


def add_labels(calls: Calls, tiles: pd.DataFrame, bags: Bags, normal: str | None) -> Calls:
    """The calls as `predicted`, beside the true `label`. A patient's label says nothing sure of any one slide."""
    given = tiles.assign(label=bags.labels)[bags.labels != ""].drop_duplicates(["slide", "patient"])
    truths: dict[Unit, pd.Series] = {"patient": label_patients(given, normal)}
    if bags.unit == "slide":
        truths = {"slide": given.drop_duplicates("slide").set_index("slide")["label"], **truths}
    labelled = {}
    for unit in filter(calls.__contains__, truths):
        table = calls[unit].rename(columns={"label": "predicted"}).sort_values(unit, ignore_index=True)
        table.insert(table.columns.get_loc("predicted"), "label", table[unit].map(truths[unit]))
        labelled[unit] = table.dropna(subset="label").reset_index(drop=True)
    return {unit: table for unit, table in labelled.items() if len(table)}


@dataclass(frozen=True)
class CohortScores:
    """Scores of `slides` and of `patients`, each None where they had no labels. Their `patches` count those."""

    slides: Scores | None = None
    patients: Scores | None = None

    @property
    def by_unit(self) -> dict[Unit, Scores]:
        """Those to show. The first is of what was labelled; patients who have one slide each would only repeat it."""
        found: dict[Unit, Scores | None] = {"slide": self.slides, "patient": self.patients}
        if self.slides and self.patients and self.slides.patches == self.patients.patches:
            del found["patient"]
        return {unit: one for unit, one in found.items() if one}

    @property
    def main(self) -> Scores:
        return next(iter(self.by_unit.values()))

    def list_cautions(self) -> list[str]:
        """The reasons why the scores may mislead."""
        cautions, absent = [self.main.intervals.caveat], [one.name for one in self.main.per_class if not one.patches]
        if absent:
            cautions.append(f"Nothing is labelled {listed(absent)}, so balanced accuracy and AUC leave that out.")
        if self.main.intervals.unit == "slide":
            cautions.append("No patients were given: this is optimistic if any has several slides.")
        return list(filter(None, cautions))

    def __str__(self) -> str:
        lines = []
        for unit, found in self.by_unit.items():
            reach = found.intervals
            figures = [
                "accuracy {:.1%} ({:.0%} to {:.0%})".format(found.accuracy, *reach.accuracy),
                "balanced {:.1%} ({:.0%} to {:.0%})".format(found.balanced_accuracy, *reach.balanced_accuracy),
            ]
            if reach.auc and found.auc is not None:
                figures.insert(0, "AUC {:.3f} ({:.2f} to {:.2f})".format(found.auc, *reach.auc))
            lines.append(f"  {counted(found.patches, unit)}: {', '.join(figures)}")
        return "\n".join(lines)


def score_calls(calls: Calls, classes: Sequence[str]) -> CohortScores:
    """Score tables of `label` and `prob_<class>`, with intervals over patients where any are known."""
    found = {}
    for unit, table in calls.items():
        known = table["patient"] != ""
        groups = table["patient"].where(known, "/" + table[unit])  # a slide with no patient is one of its own
        probabilities, targets = table[[f"prob_{name}" for name in classes]], table["label"].map(list(classes).index)
        one = scores(probabilities, targets, classes, groups, "patient" if known.any() else "slide")
        if one.intervals.unit == "patch":
            caveat = "All of it comes from one patient or slide, so the intervals say nothing of others."
            one = replace(one, intervals=replace(one.intervals, unit=unit, caveat=caveat))
        found[f"{unit}s"] = one
    return CohortScores(**found)

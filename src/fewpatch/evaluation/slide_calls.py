"""Calls on whole slides and patients, from their tiles' probabilities."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from fewpatch.model.slide_head import Floats, SlideHead
from fewpatch.patches.bags import Unit
from fewpatch.patches.patients import UNKNOWN_GROUP

Calls = dict[Unit, pd.DataFrame]


def describe_call(head: SlideHead, classes: Sequence[str], evidence: Floats | Sequence[float]) -> dict[str, Any]:
    """`label` and `prob_<class>` of one slide or patient."""
    probabilities = head.probabilities(np.asarray(evidence))
    columns = {f"prob_{name}": value for name, value in zip(classes, probabilities.round(6), strict=True)}
    return {"label": classes[int(probabilities.argmax())], **columns}


def call_slides(
    head: SlideHead, classes: Sequence[str], tiles: pd.DataFrame, probabilities: npt.NDArray[np.floating]
) -> Calls:
    """A row for each `slide` that the tiles name, and for each `patient` if they name any, with its call."""
    tiles = tiles[["slide", "patient"]].replace(UNKNOWN_GROUP, "")
    members = tiles.groupby(["slide", "patient"]).indices
    slides = pd.DataFrame(list(members), columns=["slide", "patient"]).assign(tiles=list(map(len, members.values())))
    evidence = np.array([head.pool_tiles(probabilities[rows]) for rows in members.values()])
    by_slide = slides.join(pd.DataFrame([describe_call(head, classes, one) for one in evidence]))
    by_patient = [
        {"patient": patient, "slides": len(own), "tiles": own["tiles"].sum()}
        | describe_call(head, classes, head.pool_slides(evidence[own.index], own["tiles"]))
        for patient, own in slides[slides["patient"] != ""].groupby("patient")
    ]
    calls: Calls = {"slide": by_slide[by_slide["slide"] != ""], "patient": pd.DataFrame(by_patient)}
    return {unit: table for unit, table in calls.items() if len(table)}

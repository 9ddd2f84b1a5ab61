"""Simulated labelling: rounds of `suggest`, with the known labels standing in for the pathologist."""

from dataclasses import dataclass

import numpy as np

from fewpatch.inference.features import extract_features
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.retrieval.active_learning import pick_patches
from fewpatch.retrieval.pool import sample_pool
from fewpatch.training.probe.classifier import fit_classifier
from fewpatch.training.recipe import ProbeSettings, Recipe
from fewpatch.training.start import prepare_start


def hide_labels(patches: PatchSet) -> PatchSet:
    """The patches as they were before anyone looked. An annotation's outline would tell which share a label."""
    blank = patches.relabel([""] * len(patches))
    blank.table["region"] = ""
    return blank


@dataclass(frozen=True, eq=False)
class Suggestions:
    """`count` labels, asked for in equal `rounds` by the features of `recipe`."""

    count: int
    rounds: int
    recipe: Recipe

    def __len__(self) -> int:
        return self.count

    def pick(self, pool: PatchSet, seed: int, device: str) -> Rows:
        """The rows of `pool` that get labelled, starting from none. A label is read only once it is picked."""
        unseen, settings = hide_labels(pool), self.recipe.head or ProbeSettings()
        encoder = prepare_start(self.recipe, unseen, pool.size_px, seed).encoder
        project = sample_pool(encoder, unseen, settings, device).fit_projection()
        embeddings = project(extract_features(encoder, unseen, device).features)
        picked = np.zeros(0, np.int64)
        for total in np.unique(np.ceil(np.linspace(0, self.count, self.rounds + 1)[1:]).astype(int)):
            known = pool.take(picked)
            known = known.relabel(known.table["label"].tolist())  # a class not met yet is not known to exist
            probabilities = None
            if len(known.classes) > 1:
                probabilities = fit_classifier(embeddings[picked], known, settings).probabilities(embeddings)
            more = pick_patches(embeddings, int(total) - len(picked), picked, probabilities, unseen.groups, seed=seed)
            picked = np.union1d(picked, more)
        return picked

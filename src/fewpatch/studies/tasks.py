"""The tasks of a study. Each can be sent to a worker, and does nothing where its result is stored already."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewpatch.errors import InputError
from fewpatch.inference.classify import classify, classify_features
from fewpatch.inference.features import extract_features, stream_features
from fewpatch.model.model import load_model
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.studies.plan import Budget
from fewpatch.studies.protocols import Split
from fewpatch.studies.run_files import RunResult, claim, read_result, write_result
from fewpatch.studies.shared_data import SharedData, Subset
from fewpatch.studies.simulated_labelling import Suggestions, hide_labels
from fewpatch.training.fit import fit, fit_encoder
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import prepare_start
from fewpatch.training.weak_labels import LabelBy, assign_weak_labels


@dataclass(frozen=True, eq=False)
class Pretraining:
    """One pre-training, shared by every run that starts from the encoder at `path`."""

    path: Path
    weak: SharedData
    label_by: LabelBy
    recipe: Recipe
    seed: int
    steps: int

    def __str__(self) -> str:
        return f"Pre-training with {self.recipe.name} ({self.recipe.loop and self.recipe.loop.objective})"

    def is_done(self) -> bool:
        """Whether the encoder is stored, and whole."""
        try:
            load_model(self.path, allow_encoder=True)
        except InputError:
            return False
        return True

    def __call__(self, device: str) -> None:
        with claim(self.path) as checkpoint:
            if not self.is_done():
                patches, _ = assign_weak_labels(self.weak.patches, self.label_by)
                fitted = fit_encoder(patches, self.recipe, seed=self.seed, device=device, checkpoint=checkpoint)
                fitted.model.save(self.path)


@dataclass(frozen=True, eq=False)
class CacheFill:
    """Caching some patches' features, so that runs side by side do not each compute them."""

    recipe: Recipe
    subset: Subset

    def __str__(self) -> str:
        return f"Embedding {len(self.subset.rows):,} patches"

    def __call__(self, device: str) -> None:
        patches = self.subset.patches
        for _ in stream_features(prepare_start(self.recipe, patches, patches.size_px, 0).encoder, patches, device):
            pass


@dataclass(frozen=True, eq=False)
class Run:
    """One method at one budget on one fold. Its result goes to `path`, which is named by a key of all its inputs.

    `train` is the whole training fold. `labels` are the rows of its data that get a label, or how to pick them.
    """

    method: str
    budget: Budget
    split: Split
    path: Path
    recipe: Recipe
    train: Subset
    labels: Rows | Suggestions
    unlabelled: bool
    validation: Subset | None
    test: Subset

    def __str__(self) -> str:
        return f"{self.method}, {self.budget} labels a class, seed {self.split.seed}, fold {self.split.fold}"

    def to_row(self) -> dict[str, object]:
        """The columns that identify the run in a table."""
        split = self.split
        return {"method": self.method, "labels_per_class": self.budget, "seed": split.seed, "fold": split.fold}

    def __call__(self, device: str) -> None:
        with claim(self.path) as checkpoint:
            if read_result(self.path) is None:
                write_result(self.path, self.compute(device, checkpoint))

    def compute(self, device: str, checkpoint: Path | None = None) -> RunResult:
        """Train on the labels, and classify the test patches."""
        began, data, seed = time.monotonic(), self.train.data.patches, self.split.run_seed
        rows = self.labels
        if isinstance(rows, Suggestions):
            rows = self.train.rows[rows.pick(self.train.patches, seed, device)]
        labelled, test = data.take(rows), self.test.patches.with_classes(data.classes)
        counts = np.bincount(labelled.targets, minlength=len(data.classes))
        probabilities, steps = np.zeros((len(test), len(data.classes)), np.float32), 0
        if np.count_nonzero(counts) == 1:  # nothing can be trained, and the one class met is the only answer
            probabilities[:, counts.argmax()] = 1
        else:
            fitted = fit(
                labelled,
                self.recipe,
                seed=seed,
                for_maps=False,
                device=device,
                unlabelled=self._take_unlabelled(rows, test) if self.unlabelled else None,
                validation=self._take_validation(labelled),
                checkpoint=checkpoint,
            )
            model = fitted.model
            if fitted.log is None:
                found = classify_features(model, extract_features(model.encoder, test, device).features)
            else:
                found, steps = classify(model, test, device), fitted.log.steps
            probabilities[:, [data.classes.index(name) for name in model.classes]] = found.probabilities
        return RunResult(data.classes, probabilities, test.targets, counts, steps, round(time.monotonic() - began, 2))

    def _take_unlabelled(self, labelled: Rows, test: PatchSet) -> PatchSet | None:
        rest = self.train.data.patches.take(np.setdiff1d(self.train.rows, labelled))
        rest = rest.take(~rest.table["key"].isin(test.table["key"]))
        return hide_labels(rest) if len(rest) else None

    def _take_validation(self, labelled: PatchSet) -> PatchSet | None:
        if self.validation is None:
            return None
        patches = self.validation.patches
        return patches.take(patches.table["label"].isin(labelled.table["label"]))

"""The pieces of work in a plan. Each can be sent to a worker, and does nothing where its result is stored already."""

import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fewpatch.errors import InputError
from fewpatch.inference.classify import classify, from_features
from fewpatch.inference.features import extract_features, stream_features
from fewpatch.model.model import load_model
from fewpatch.patches.patchset import PatchSet, Rows
from fewpatch.studies.plan import Budget
from fewpatch.studies.run_files import Result, claimed, read_result, write_result
from fewpatch.studies.shared_data import Part, Source
from fewpatch.studies.simulated_labelling import suggested, without_labels
from fewpatch.training.fit import fit, fit_encoder
from fewpatch.training.recipe import Recipe
from fewpatch.training.start import prepare_start
from fewpatch.training.weak_labels import LabelBy, assign_weak_labels


@dataclass(frozen=True, eq=False)
class Pretrain:
    """One pre-training, shared by every cell that starts from the encoder at `path`."""

    path: Path
    weak: Source
    label_by: LabelBy
    recipe: Recipe
    seed: int
    steps: int

    def __str__(self) -> str:
        return f"Pre-training with {self.recipe.name} ({self.recipe.loop and self.recipe.loop.objective})"

    @property
    def patches(self) -> PatchSet:
        return assign_weak_labels(self.weak.patches, self.label_by)[0]

    def is_done(self) -> bool:
        try:
            load_model(self.path, allow_encoder=True)
        except InputError:
            return False
        return True

    def run(self, device: str) -> None:
        with claimed(self.path) as checkpoint:
            if not self.is_done():
                fitted = fit_encoder(self.patches, self.recipe, seed=self.seed, device=device, checkpoint=checkpoint)
                fitted.model.save(self.path)


@dataclass(frozen=True, eq=False)
class Embed:
    """Fills the cache with some patches' features, so that cells running side by side do not each compute them."""

    recipe: Recipe
    part: Part

    def __str__(self) -> str:
        return f"Embedding {len(self.part.rows):,} patches"

    def run(self, device: str) -> None:
        patches = self.part.patches
        for _ in stream_features(prepare_start(self.recipe, patches, patches.size_px, 0).encoder, patches, device):
            pass


@dataclass(frozen=True, eq=False)
class Suggestions:
    """`count` labels are asked for in `rounds`, by the features of `recipe`."""

    count: int
    rounds: int
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class Cell:
    """One method at one budget on one fold. Its result goes to `path`, which is named by a key of all its inputs.

    `train` is the whole training fold. `labels` are the positions in its source that get a label, or how to pick them.
    """

    method: str
    budget: Budget
    seed: int
    fold: int
    path: Path
    recipe: Recipe
    run_seed: int
    classes: tuple[str, ...]
    train: Part
    labels: Rows | Suggestions
    unlabelled: bool
    validation: Part | None
    test: Part

    def __str__(self) -> str:
        return f"{self.method}, {self.budget} labels a class, seed {self.seed}, fold {self.fold}"

    @property
    def label_count(self) -> int:
        return self.labels.count if isinstance(self.labels, Suggestions) else len(self.labels)

    def run(self, device: str) -> None:
        with claimed(self.path) as checkpoint:
            if read_result(self.path) is None:
                write_result(self.path, self.compute(device, checkpoint))

    def compute(self, device: str, checkpoint: Path | None = None) -> Result:
        began, data, test = time.monotonic(), self.train.source.patches, self.test.patches.with_classes(self.classes)
        rows = self._labelled(device)
        labelled = data.take(rows).with_classes(self.classes)
        counts = np.bincount(labelled.targets, minlength=len(self.classes))
        probabilities, steps = np.zeros((len(test), len(self.classes)), np.float32), 0
        if np.count_nonzero(counts) == 1:  # nothing can be trained, and the one class met is the only answer
            probabilities[:, counts.argmax()] = 1
        else:
            pool, validation = self._pool(rows, test), self._validation(labelled)
            fitted = fit(
                labelled,
                self.recipe,
                seed=self.run_seed,
                device=device,
                unlabelled=pool,
                validation=validation,
                checkpoint=checkpoint,
            )
            model = fitted.model
            if fitted.outcome is None:
                found = from_features(model, extract_features(model.encoder, test, device))
            else:
                found, steps = classify(model, test, device), fitted.outcome.steps
            probabilities[:, [self.classes.index(name) for name in model.classes]] = found.probabilities
        return Result(self.classes, probabilities, test.targets, counts, steps, round(time.monotonic() - began, 2))

    def _labelled(self, device: str) -> Rows:
        if not isinstance(asked := self.labels, Suggestions):
            return asked
        picked = suggested(self.train.patches, asked.count, asked.rounds, asked.recipe, self.run_seed, device)
        return self.train.rows[picked]

    def _pool(self, labelled: Rows, test: PatchSet) -> PatchSet | None:
        if not self.unlabelled:
            return None
        rest = self.train.source.patches.take(np.setdiff1d(self.train.rows, labelled))
        rest = rest.take(~rest.table["key"].isin(test.table["key"]))
        return without_labels(rest) if len(rest) else None

    def _validation(self, labelled: PatchSet) -> PatchSet | None:
        if self.validation is None:
            return None
        patches = self.validation.patches
        return patches.take(patches.table["label"].isin(labelled.table["label"]))


Job = Pretrain | Embed | Cell


def run_job(job: Job, device: str) -> None:
    job.run(device)

"""The exact fit: the model that `train` would make, worked out in the background once the labels have come to rest."""

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from cachetools import LRUCache

from fewpatch.console import log
from fewpatch.errors import FewpatchError, InputError
from fewpatch.inference.classify import classify_features
from fewpatch.inference.devices import pick_device
from fewpatch.inference.features import stream_features
from fewpatch.inference.projection import Embeddings, collect_features
from fewpatch.model.model import Model
from fewpatch.patches.patchset import PatchSet, Read, Rows
from fewpatch.slides.annotations.qupath import fold_class
from fewpatch.storage.files import PathLike
from fewpatch.training.fit import choose_labels, fit
from fewpatch.training.probe.tokens import fit_token_head
from fewpatch.training.recipe import Recipe, load_recipe
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.labels.training_data import gather_patches
from fewpatch.viewer.learning.embedder import Embedder
from fewpatch.viewer.learning.folds import can_calibrate, find_testable, make_folds
from fewpatch.viewer.learning.token_cache import TokenCache

QUIET_S = 3.0
POLL_S = 0.1
KEPT_SLIDES = 8
TOO_FEW_CLASSES = "A model needs labels in at least two classes. Label some more."


class _Outdated(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Exact:
    """The `model` of the labels whose Snapshot is `taught`, and the target of each of its classes.

    `tiles` has its probabilities for the tiles of some slides, by their index.
    """

    taught: int
    model: Model
    targets: list[int]
    tiles: LRUCache[int, Embeddings] = field(default_factory=lambda: LRUCache(KEPT_SLIDES))


class Trainer:
    """`version` grows with each result. `problem` says why the present labels give no model, if they give none."""

    def __init__(
        self, history: History, embedder: Embedder, cache: TokenCache, recipe: Recipe, features: PathLike | None
    ) -> None:
        self._history, self._embedder, self._cache = history, embedder, cache
        self._recipe, self._features = recipe, features
        self.version, self.problem = 0, ""
        self._exact: Exact | None = None
        self._training, self._stop = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="fewpatch-trainer", daemon=True)

    def start(self) -> None:
        """Begin, in a thread."""
        self._thread.start()

    def cancel(self) -> None:
        """End all fitting, in any thread, as soon as it can be."""
        self._stop.set()

    def stop(self) -> None:
        """Cancel, and wait for the thread."""
        self.cancel()
        self._thread.join()

    def find_exact(self, now: Snapshot) -> Exact | None:
        """The model of these very labels, if it is finished."""
        exact = self._exact
        return exact if exact and exact.taught == now.taught else None

    def finish(self) -> Exact:
        """Wait for the model of the newest labels."""
        while not self._stop.is_set():
            with suppress(_Outdated):
                return self._train(self._history.now)
        raise FewpatchError("The viewer was stopped before the model was finished. Start it again.")

    def plan(self, now: Snapshot) -> tuple[PatchSet, dict[str, object]]:
        """The patches to train on, and the keys of the recipe that `train` must be given for them."""
        if len(now.used) < 2:
            raise InputError(TOO_FEW_CLASSES)
        patches = choose_labels(gather_patches(now, self._features), None, 0)
        changes: dict[str, object] = {}
        if now.has_shapes and not patches.origin:
            changes |= {"patch_size": patches.size_px, "mpp": patches.mpp}
        assert self._recipe.head
        folds = make_folds(patches, self._recipe.head).folds
        if folds and not can_calibrate(find_testable(patches, folds)):
            changes["head.estimate_folds"] = 0
        return patches, changes

    def _require_current(self, now: Snapshot) -> None:
        if self._stop.is_set() or self._history.now.taught != now.taught:
            raise _Outdated

    def _train(self, now: Snapshot) -> Exact:
        with self._training:
            exact = self.find_exact(now)
            if exact is None:
                self._require_current(now)
                model = self._fit_model(now)
                by_name = {fold_class(now.classes.names[target]): target for target in now.used}
                targets = [by_name[fold_class(name)] for name in model.classes]
                model.colours = tuple(now.colours[target] for target in targets)
                exact = self._exact = Exact(now.taught, model, targets)
                self.version += 1
            return exact

    def _fit_model(self, now: Snapshot) -> Model:
        """As `fit`, but tokens are kept for the next time, and newer labels end the work."""
        gathered, changes = self.plan(now)

        def read(numbers: Rows) -> Read:
            self._require_current(now)
            return gathered.reader(numbers)

        def stream(some: PatchSet) -> Iterator[torch.Tensor | None]:
            for tokens in self._cache.stream(some):
                self._require_current(now)
                yield tokens

        patches, recipe = replace(gathered, reader=read), load_recipe(self._recipe, changes)
        device = pick_device(self._embedder.device)
        self._require_current(now)
        model = fit(patches, recipe, device=device, for_maps=False).model
        assert recipe.head
        known = collect_features(model.encoder, patches, recipe.head, device)
        model.token_head = fit_token_head(model.encoder, known, patches, device, stream)
        return model

    def _classify_slide(self, now: Snapshot, exact: Exact, slide: int) -> None:
        span, embedder = self._history.canvases[slide].span, self._embedder
        if slide in exact.tiles or (embedder.running and not embedder.is_done(span)):
            return
        rows = np.flatnonzero(embedder.ready[span])
        probabilities = np.zeros((span.stop - span.start, len(exact.targets)), np.float32)
        for some in stream_features(embedder.encoder, now.pool.take(span.start + rows), embedder.device):
            self._require_current(now)
            probabilities[rows[some.rows]] = classify_features(exact.model, some.features).probabilities
        exact.tiles[slide] = probabilities
        self.version += 1

    def _run(self) -> None:
        taught, since = -1, 0.0
        while not self._stop.wait(POLL_S):
            now = self._history.now
            if now.taught != taught:
                taught, since, self.problem = now.taught, time.monotonic(), ""
            is_due = time.monotonic() - since >= QUIET_S and self._embedder.projection is not None
            if self.problem or len(now.used) < 2 or not (is_due or self.find_exact(now)):
                continue
            try:
                with suppress(_Outdated):
                    exact = self._train(now)
                    if self._embedder.focus >= 0:
                        self._classify_slide(now, exact, self._embedder.focus)
            except Exception as error:  # labelling goes on, so the page must say why the map stays provisional
                self.problem = f"The exact fit failed: {error}"
                log.warning(self.problem, exc_info=None if isinstance(error, FewpatchError) else error)

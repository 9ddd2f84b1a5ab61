"""Screen: which fit is on show, and what it says of a slide."""

from typing import Literal, NamedTuple

import numpy as np

from fewpatch.inference.projection import Embeddings
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.slides.readers.pyramid import Box
from fewpatch.viewer.labels.snapshot import Snapshot
from fewpatch.viewer.learning.embedder import Embedder
from fewpatch.viewer.learning.fine_maps import FineMaps, Piece
from fewpatch.viewer.learning.given_model import GivenModel
from fewpatch.viewer.learning.learner import Learner, spread_classes
from fewpatch.viewer.learning.linear import Linear
from fewpatch.viewer.learning.token_learner import TokenLearner
from fewpatch.viewer.learning.trainer import Trainer

LABEL_WAIT_S = 0.15  # for the tokens under a new stroke, which are mostly there already
BOX_OVER_TISSUE = 8  # how many times larger than the tissue that it may hold a box may be

Basis = Literal["outlines", "sample", "tiles"]
Stage = Literal["none", "model", "provisional", "exact"]


class FineView(NamedTuple):
    """A piece of the fine map, if there is one yet, and the number of tiles that it is still `pending` on."""

    piece: Piece | None
    pending: int
    stage: Stage


class Screen:
    """With a `given` model, the quick fits are corrections to it, and are what is saved. Without one, they stand in
    for the trainer's exact fit until that is finished.
    """

    def __init__(
        self,
        embedder: Embedder,
        learner: Learner,
        token_learner: TokenLearner,
        fine_maps: FineMaps,
        trainer: Trainer,
        given: GivenModel | None,
    ) -> None:
        self._embedder, self._learner, self._token_learner = embedder, learner, token_learner
        self._fine_maps, self._trainer, self._given = fine_maps, trainer, given
        has_tokens = given.model.token_head is not None if given else embedder.encoder.token_side > 0
        self.fine_tiles = fine_maps.most_tiles if has_tokens else 0

    def describe(self, now: Snapshot) -> tuple[Stage, str]:
        """The stage of the map of the slide last opened, and the same in words."""
        if self._given:
            if not now.used:
                return "model", "This is the given model's map. Your labels will correct it, and keep its classes."
            if not self._embedder.is_done(now.training):
                return "provisional", "This is the given model, corrected by those of your labels that are embedded."
            return "exact", "This is the given model, corrected by your labels. Save model writes it."
        if len(now.used) < 2:
            return "none", "A map appears once two classes have a label."
        exact, focus = self._trainer.find_exact(now), self._embedder.focus
        if exact and (focus < 0 or focus in exact.tiles):
            return "exact", "This is the map of the model that Save model writes."
        sequel = "The exact one follows once this slide is embedded." if exact else "The exact one follows in a pause."
        return "provisional", f"This is a quick fit to your labels. {self._trainer.problem or sequel}"

    def predict_tiles(self, now: Snapshot, slide: int, from_model: bool) -> Embeddings | None:
        """The probabilities (tiles, all targets) of a slide's tiles, meaningless where they are not embedded."""
        exact = self._trainer.find_exact(now)
        probabilities = exact.tiles.get(slide) if exact else None
        if exact and probabilities is not None:
            return spread_classes(probabilities, exact.targets, now)
        return self._learner.predict(now, now.drawings[slide].canvas.span, from_model)

    def _choose_head(self, now: Snapshot, from_model: bool) -> tuple[Linear | None, int, Stage]:
        """The token head on show, the number of labelled tiles that it still waits for, and its stage."""
        exact = self._trainer.find_exact(now)
        if exact:
            tokens = exact.model.token_head
            return Linear(tokens.weight.numpy(), tokens.bias.numpy(), exact.targets) if tokens else None, 0, "exact"
        if self._given and (from_model or not now.used):
            return self._token_learner.fit(now, from_model=True), 0, "model"
        waiting = self._fine_maps.fetch("labels", self._token_learner.list_missing(now), LABEL_WAIT_S)
        return self._token_learner.fit(now), waiting, "exact" if self._given and not waiting else "provisional"

    def map_finely(self, now: Snapshot, slide: int, box: Box, from_model: bool, purpose: str = "view") -> FineView:
        """The fine map of a level-0 box. A later call with the same `purpose` takes its place in the queue."""
        if box[2] * box[3] > BOX_OVER_TISSUE * self.fine_tiles * now.drawings[slide].canvas.grid.extent ** 2:
            return FineView(None, 0, "none")
        head, waiting, stage = self._choose_head(now, from_model)
        piece, pending = self._fine_maps.render(purpose, slide, box, head)
        return FineView(piece, pending + waiting, stage if head else "none")

    def measure_areas(self, now: Snapshot, slide: int, from_model: bool) -> tuple[list[float] | None, Basis, bool]:
        """Each target's predicted mm² on a slide, what that was measured on, and whether it is final."""
        canvas, areas = now.drawings[slide].canvas, np.zeros(len(now.classes.names))
        frame = 0, 0, canvas.slide.width, canvas.slide.height
        piece, pending, _ = self.map_finely(now, slide, frame, from_model, "areas")
        if piece and not pending:
            areas[piece.targets] = [piece.grid.measure_mm2(piece.calls == target) for target in piece.targets]
            return areas.tolist(), "outlines", True
        if self.fine_tiles and not pending:
            head, waiting, _ = self._choose_head(now, from_model)
            estimated, pending = self._fine_maps.estimate_areas(slide, head) if head else (None, waiting)
            if head and estimated is not None:
                areas[head.targets] = estimated
                return areas.tolist(), "sample", not waiting
        probabilities, grid = self.predict_tiles(now, slide, from_model), canvas.grid
        is_final = not pending and self._embedder.is_done(canvas.span)
        if probabilities is None:
            return None, "tiles", is_final
        on_grid = ((canvas.centres - grid.extent / 2) % grid.stride == 0).all(1) | bool(canvas.slide.stored)
        calls = np.where(on_grid & self._embedder.ready[canvas.span], probabilities.argmax(1), UNLABELLED)
        counts = np.bincount(calls + 1, minlength=len(areas) + 1)[1:]
        return (counts * (grid.stride * grid.mpp / 1000) ** 2).tolist(), "tiles", is_final

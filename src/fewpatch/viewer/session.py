"""Session: one DATA, open for labelling, and the project folder that keeps its labels."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from fewpatch.errors import InputError
from fewpatch.model.model import Model
from fewpatch.patches.identity import name_slides
from fewpatch.patches.loading import Data, data_path
from fewpatch.patches.options import DataOptions
from fewpatch.patches.patchset import PatchSet
from fewpatch.retrieval.pool import SAMPLE_PATCHES
from fewpatch.storage.files import PathLike, digest
from fewpatch.storage.outputs import output_folder
from fewpatch.training.recipe import ProbeSettings, Recipe, load_recipe
from fewpatch.training.start import Start, prepare_start
from fewpatch.viewer.labels.changes import Changes
from fewpatch.viewer.labels.history import History
from fewpatch.viewer.labels.locations import open_slides
from fewpatch.viewer.labels.store import LabelStore
from fewpatch.viewer.learning.embedder import Embedder
from fewpatch.viewer.learning.fine_maps import FineMaps
from fewpatch.viewer.learning.given_model import GivenModel
from fewpatch.viewer.learning.learner import Learner
from fewpatch.viewer.learning.screen import Screen
from fewpatch.viewer.learning.token_cache import TokenCache
from fewpatch.viewer.learning.token_learner import TokenLearner
from fewpatch.viewer.learning.trainer import Trainer
from fewpatch.viewer.pictures import Pictures

PROJECT = "fewpatch-labels"
STORE, MODEL, TABLE, QUPATH = "labels.sqlite", "model.safetensors", "labels.csv", "qupath"


@dataclass(frozen=True)
class Launch:
    """How `view` was called: how it read its DATA, and the `flags` that give `train` the same recipe and encoder."""

    options: DataOptions = DataOptions()  # noqa: RUF009 - it is frozen
    flags: tuple[str, ...] = ()


class Session:
    """Patches are known by their row in `pool`, and slides by their index. `spans` has each slide's rows.

    `model` is a model to correct, or an encoder to start from.
    """

    def __init__(
        self, pool: PatchSet, store: LabelStore, recipe: Recipe, model: Model | None, device: str, launch: Launch
    ) -> None:
        self.project, self.launch, self.slides = store.path.parent, launch, open_slides(pool)
        self.slide_names = name_slides([slide.path for slide in self.slides])
        model_colours = dict(zip(model.classes, model.colours, strict=True)) if model else {}
        self.history = history = History(store, pool, self.slides, model_colours)
        self.changes = Changes(history, store)
        self.pool, self.owners, self.spans = history.pool, history.owners, [one.span for one in history.canvases]
        self.pictures = Pictures(self.pool, self.slides, self.owners)
        self.given = None
        if model and model.classes:
            self.given = GivenModel(model, [history.given[name] for name in model.classes], len(self.pool))
            start = Start(model.encoder, "encoder", model.leakage, None)
        else:
            recipe = load_recipe(recipe, {"init": model and str(model.path)})
            start = prepare_start(recipe, pool, pool.size_px, 0)
        # A linear head with no search for its penalty redraws a slide at once.
        used = {"landmarks": 0, "c_factors": (1.0,), "pool": SAMPLE_PATCHES}
        head = (recipe.head or ProbeSettings()).model_copy(update=used)
        self.embedder = embedder = Embedder(
            start.encoder, self.pool, self.owners, head, self.given, device, lambda: history.now.training
        )
        cache = TokenCache(start.encoder, self.pool, history.canvases, device)
        self.learner = Learner(history, embedder, head, self.given, start.leakage)
        self.token_learner = TokenLearner(history, start.encoder, cache, self.given)
        self.fine_maps = FineMaps(history, embedder, cache, self.token_learner, launch.options.slides.tissue)
        self.trainer = Trainer(history, embedder, cache, recipe, launch.options.features)
        self.screen = Screen(embedder, self.learner, self.token_learner, self.fine_maps, self.trainer, self.given)

    @contextmanager
    def working(self) -> Iterator[None]:
        """Embed and fit in threads while the block runs."""
        workers: list[Embedder | FineMaps | Trainer] = [self.embedder]
        if self.screen.fine_tiles:
            workers.append(self.fine_maps)
        if not self.given:
            workers.append(self.trainer)
        with ExitStack() as stack:
            for worker in workers:
                worker.start()
                stack.callback(worker.stop)
            yield


def default_project(data: Data) -> Path:
    """In or beside DATA, so that the labels move with it. If that cannot be written, in the user's data folder."""
    path = data_path(data).resolve()
    if not path.exists():
        remedy = "Name a project folder for its labels." if isinstance(data, PatchSet) else "Check the path."
        raise InputError(f"{path}: no such file or folder. {remedy}")
    near = (path if path.is_dir() else path.parent) / PROJECT
    own = platformdirs.user_data_path("fewpatch") / "projects" / f"{near.parent.name}-{digest(str(near))[:12]}"
    fallback = own if not os.access(near.parent, os.W_OK) else near
    return next((folder for folder in (near, own) if (folder / STORE).exists()), fallback)


@contextmanager
def open_project(folder: PathLike) -> Iterator[LabelStore]:
    """Hold the project folder. A second viewer would not see this one's labels, so it is refused."""
    with output_folder(Path(folder).expanduser(), "view", [MODEL, TABLE, QUPATH], option="--project") as held:
        yield LabelStore(held.absolute() / STORE)

"""Session: one DATA, open for labelling, and the project folder that keeps its labels."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import platformdirs

from fewpatch.errors import InputError
from fewpatch.model.model import Model
from fewpatch.patches.loading import Data, data_path
from fewpatch.patches.patchset import PatchSet
from fewpatch.retrieval.pool import SAMPLE_PATCHES
from fewpatch.slides.colours import choose_colours
from fewpatch.slides.readers.pyramid import Colour
from fewpatch.storage.files import PathLike, digest
from fewpatch.storage.outputs import output_folder
from fewpatch.training.recipe import ProbeSettings, Recipe
from fewpatch.training.start import Start, prepare_start
from fewpatch.viewer.embedder import Embedder
from fewpatch.viewer.label_locations import open_slides, owners
from fewpatch.viewer.label_store import LabelStore
from fewpatch.viewer.labels import Labels
from fewpatch.viewer.learner import Learner
from fewpatch.viewer.pictures import Pictures

PROJECT = "fewpatch-labels"
STORE, MODEL, TABLE, QUPATH = "labels.sqlite", "model.safetensors", "labels.csv", "qupath"


class Session:
    """Patches are known by their row in `pool`, and slides by their index. `spans` has each slide's rows."""

    def __init__(self, pool: PatchSet, store: LabelStore, recipe: Recipe, model: Model | None, device: str) -> None:
        self.project, self.recipe, self.model = store.path.parent, recipe, model
        self.slides = open_slides(pool)
        self.labels = Labels(store, pool, self.slides, model.classes if model else ())
        self.pool = self.labels.now.pool
        self.owners = owners(self.pool, self.slides)
        edges = np.searchsorted(self.owners, np.arange(len(self.slides) + 1)).tolist()
        self.spans = list(map(slice, edges[:-1], edges[1:]))
        self.start = (
            Start(model.encoder, "encoder", model.leakage, None)
            if model
            else prepare_start(recipe, pool, pool.size_px, 0)
        )
        # A linear head with no search for its penalty redraws a slide at once.
        used = {"landmarks": 0, "c_factors": (1.0,), "pool": SAMPLE_PATCHES}
        self.head = head = (recipe.head or ProbeSettings()).model_copy(update=used)
        self.embedder = Embedder(
            self.start.encoder, self.pool, self.owners, head, model, device, lambda: self.labels.now.training
        )
        self.learner = Learner(self.labels, self.embedder, head, model, self.start.leakage)
        self.pictures = Pictures(self.pool, self.slides, self.owners)
        own = pool.colours | (dict(zip(model.classes, model.colours, strict=True)) if model else {})
        self._given_colours = {self.labels.given[name]: colour for name, colour in own.items()}

    @property
    def colours(self) -> dict[str, Colour]:
        """Each class's colour: the model's or the annotations', whatever the class is called by now."""
        classes = self.labels.now.classes
        return choose_colours(classes, {classes[number]: colour for number, colour in self._given_colours.items()})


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

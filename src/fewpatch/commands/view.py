"""`fewpatch view`."""

import threading
import time
import webbrowser
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.inference.devices import pick_device
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import for_model
from fewpatch.patches.loading import Data, load
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.retrieval.pool import field_of
from fewpatch.storage.files import PathLike
from fewpatch.training.options import resolve_recipe
from fewpatch.training.recipe import Recipe, load_recipe
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Session, default_project, open_project


@dataclass(frozen=True)
class Viewed:
    """`labels` counts the labelled patches when the viewer stopped, the data's own included."""

    project: Path
    labels: int

    def summary(self) -> str:
        return f"Labelled patches: {self.labels:,}. Your labels are kept in {self.project}."


def view(
    data: Data,
    *,
    model: PathLike | Model | None = None,
    project: PathLike | None = None,
    recipe: PathLike | Recipe = "quick",
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    port: int | None = None,
    browser: bool = True,
    device: str = "auto",
) -> Viewed:
    """Print the viewer's address, open it in the browser, and serve it until Ctrl-C.

    Labels are kept in the folder `project`, by default fewpatch-labels in or beside `data`. A `model`, or an encoder
    from `pretrain`, brings its own network, patch size, resolution and classes.
    """
    pick_device(device)
    known = None if model is None else load_model(model, allow_encoder=True)
    size_px, at_mpp = field_of(known, backbone, patch_size, at_mpp)
    if load_recipe(recipe).loop:
        raise InputError(
            f"recipe {load_recipe(recipe).name}: the viewer keeps the encoder frozen. Label with --recipe quick, "
            "export the labels, and give those to `fewpatch train` with this recipe."
        )
    chosen = load_recipe(recipe) if known else resolve_recipe(recipe, None, backbone, at_mpp, size_px, None, None, 0)
    if not known:
        size_px, at_mpp = chosen.patch_size, chosen.mpp
    with listen(port) as listener, open_project(project or default_project(data)) as store:
        pool = load(
            data,
            mpp=mpp,
            size_px=size_px,
            at_mpp=at_mpp,
            tiles="all",
            skip_bad=True,
            patients=patients,
            slide_options=slide_options,
        )
        pool = for_model(pool, known.mpp) if known else pool
        session = Session(pool, store, chosen, known, mpp, device)
        with suppress(KeyboardInterrupt), serving(session, listener) as address:
            print(f"{address}\nLabels are saved as you go, in {session.project}. Press Ctrl-C to stop.", flush=True)
            if browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()  # some browsers block
            while True:
                time.sleep(3600)
    return Viewed(session.project, int((session.labels.now.targets != UNLABELLED).sum()))

"""`fewpatch view`."""

import threading
import time
import webbrowser
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from fewpatch.errors import InputError
from fewpatch.inference.devices import pick_device
from fewpatch.model.model import Model, load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import Data, has_features, open_data
from fewpatch.patches.options import DataOptions, SlideOptions
from fewpatch.retrieval.pool import open_pool, require_pixels
from fewpatch.storage.files import PathLike
from fewpatch.training.recipe import Recipe, load_recipe
from fewpatch.training.start import resolve_recipe
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Launch, Session, default_project, open_project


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
    features: PathLike | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    as_slides: bool = False,
    port: int | None = None,
    browser: bool = True,
    device: str = "auto",
) -> Viewed:
    """Label in the browser and watch the heatmap change. It serves this computer only, until Ctrl-C.

    Args:
        data, features, mpp, at_mpp, patch_size, patients, slide_options: What to read, and how. See `load`.
        as_slides: Open small pictures as slides, to paint on, and not as a patch each.
        model: A model for the labels to correct, or an encoder. It brings its network, patch size and resolution.
        project: The folder that keeps the labels. By default, fewpatch-labels in or beside `data`.
        recipe, backbone, device: See `train`. The recipe must keep the encoder frozen.
        port: By default, a free one.
        browser: Open the browser, or only print the address.

    Returns:
        The project folder, and the number of labels.

    Raises:
        InputError: The port or the project is in use, or the data cannot be read.

    Example:
        >>> fewpatch.view("slides", model="model.safetensors")
    """
    pick_device(device)
    field_of_view = FieldOfView(patch_size, at_mpp)
    options = DataOptions(mpp, field_of_view, patients, slide_options, features=features, as_slides=as_slides)
    known, chosen = None if model is None else load_model(model, allow_encoder=True), load_recipe(recipe)
    if chosen.loop:
        raise InputError(
            f"recipe {chosen.name}: the viewer keeps the encoder frozen. Label with --recipe quick, "
            "export the labels, and give those to `fewpatch train` with this recipe."
        )
    if chosen.normalise_by == "data":
        raise InputError(f'recipe {chosen.name}: the viewer cannot normalise by data. Set normalise_by = "backbone".')
    if known and not known.classes and known.path is None:
        raise InputError("The viewer trains from an encoder's file. Save the encoder, and give its path.")
    if known is None:
        chosen = resolve_recipe(
            chosen, backbone=backbone, field_of_view=options.field_of_view, has_features=has_features(data, features)
        )
        options = replace(options, field_of_view=FieldOfView(chosen.patch_size, chosen.mpp))
    with listen(port) as listener, open_project(project or default_project(data)) as store:
        pool = open_pool(data, options, known, backbone).patches if known else open_data(data, options.for_pool())
        require_pixels(pool)
        flags = {
            "--recipe": None if isinstance(recipe, Recipe) or recipe == "quick" else recipe,
            "--init": known and known.path,
            "--backbone": backbone,
            "--patch-size": patch_size,
            "--at-mpp": at_mpp,
        }
        words = tuple(word for flag, value in flags.items() if value for word in (flag, str(value)))
        session = Session(pool, store, chosen, known, device, Launch(options, words))
        with suppress(KeyboardInterrupt), serving(session, listener) as address:
            print(f"{address}\nLabels are saved as you go, in {session.project}. Press Ctrl-C to stop.", flush=True)
            if browser:
                threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()  # some browsers block
            while True:
                time.sleep(3600)
    return Viewed(session.project, int(session.history.now.labelled.sum()))

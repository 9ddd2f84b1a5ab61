"""`fewpatch train`."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd

from fewpatch.errors import InputError
from fewpatch.evaluation.estimate import NOT_ESTIMATED, Estimate
from fewpatch.model.model import Model, read_model_header
from fewpatch.patches.loading import Data, load
from fewpatch.patches.patchset import PatchSet
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.patches.splits import draw_labels
from fewpatch.storage.files import PathLike, csv_text, digest, write_text
from fewpatch.training.finetune import ranks
from fewpatch.training.fit import Fitted, fit
from fewpatch.training.options import resolve_recipe
from fewpatch.training.output import model_output
from fewpatch.training.recipe import Recipe


@dataclass(frozen=True, eq=False)
class Trained:
    """`doubtful` lists the labels most likely to be wrong; `doubtful_path` is where they were written, if any were."""

    model: Model
    path: Path
    estimate: Estimate | None
    doubtful: pd.DataFrame | None
    doubtful_path: Path | None

    def summary(self) -> str:
        model = self.model
        scale = f"{model.mpp:g} µm/px" if model.mpp else "an unknown µm/px (give --mpp to use it on slides)"
        lines = [
            f"Wrote {self.path}: {len(model.classes)} classes from {sum(model.provenance['labels'].values()):,} "
            f"labelled patches of {model.size_px} px at {scale}."
        ]
        if self.doubtful_path and self.doubtful is not None:
            lines.append(f"Labels worth a second look ({len(self.doubtful):,}): {self.doubtful_path}")
        return "\n".join([*lines, str(self.estimate or NOT_ESTIMATED)])


def train(
    data: Data,
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "quick",
    init: PathLike | None = None,
    labels_per_class: int | None = None,
    unlabelled: Data | None = None,
    validation: Data | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    patients: PathLike | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Trained:
    """Train a classifier on the labels in `data`, and write it to the file `out`. A killed run resumes.

    `init` is "random", "imagenet" or an encoder file. `mpp` is the resolution of files that state none, and `at_mpp`
    the one to work at. `changes` overrides keys of the recipe, as in {"loop.batch": 16}.
    """
    chosen, path = resolve_recipe(recipe, init, backbone, at_mpp, patch_size, steps, changes, seed), Path(out)
    with ranks.joined(device) as mine, model_output(path, encoder=False, init=chosen.init_file) as checkpoint:
        if ranks.world() > 1 and chosen.loop is None:
            raise InputError(f"recipe {chosen.name}: it takes no steps to share among ranks. Run it without torchrun.")
        common: dict[str, Any] = {"mpp": mpp, "patients": patients, "slide_options": slide_options}
        patches = load(data, size_px=chosen.patch_size, at_mpp=chosen.mpp, **common)
        if labels_per_class is not None and patches.classes:
            patches = patches.take(draw_labels(patches, labels_per_class, seed))

        def alike(other: Data | None, **options: Any) -> PatchSet | None:
            return (
                None if other is None else load(other, size_px=patches.size_px, at_mpp=patches.mpp, **common, **options)
            )

        pool, held_out = alike(unlabelled, tiles="all"), alike(validation)
        fitted = fit(
            patches, chosen, seed=seed, device=mine, unlabelled=pool, validation=held_out, checkpoint=checkpoint
        )
        sheet = _store(fitted, path) if ranks.rank() == 0 else None
    return Trained(fitted.model, path, fitted.estimate, fitted.doubtful, sheet)


def _store(fitted: Fitted, path: Path) -> Path | None:
    """Write the model and any doubtful labels. An earlier list is replaced only if nobody has typed in it."""
    untouched = (read_model_header(path) or {}).get("provenance", {}).get("doubtful")
    names = (path.with_name(f"{path.name}.doubtful{f'-{number}' if number > 1 else ''}.csv") for number in count(1))
    sheet = next(name for name in names if not name.exists() or digest(name.read_bytes()) == untouched)
    text = "" if fitted.doubtful is None or fitted.doubtful.empty else csv_text(fitted.doubtful)
    fitted.model.provenance["doubtful"] = digest(text.encode()) if text else None
    fitted.model.save(path)
    if not text:
        sheet.unlink(missing_ok=True)
        return None
    write_text(sheet, text)
    return sheet

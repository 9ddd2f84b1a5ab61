"""`fewpatch pretrain`."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fewpatch.console import log
from fewpatch.model.model import Model
from fewpatch.patches.loading import Data, load
from fewpatch.patches.sources.slides import SlideOptions
from fewpatch.storage.files import PathLike
from fewpatch.training.finetune import ranks
from fewpatch.training.fit import fit_encoder
from fewpatch.training.options import resolve_recipe
from fewpatch.training.output import model_output
from fewpatch.training.recipe import Recipe
from fewpatch.training.weak_labels import LabelBy, assign_weak_labels


@dataclass(frozen=True, eq=False)
class Pretrained:
    encoder: Model
    path: Path
    label_by: str

    def summary(self) -> str:
        encoder, made = self.encoder, self.encoder.provenance
        scale = f"{encoder.mpp:g} µm/px" if encoder.mpp else "an unknown µm/px"
        return (
            f"Wrote {self.path}: {made['steps']:,} steps on {encoder.size_px} px crops at {scale}, with each of "
            f"{made['weak_classes']:,} {self.label_by}s as a class. Final loss {made['loss']:.3f}.\n"
            f"Next: fewpatch train DATA --init {self.path} -o MODEL"
        )


def pretrain(
    data: Data,
    out: PathLike,
    *,
    recipe: PathLike | Recipe = "weak",
    objective: Literal["proxynca", "classification"] | None = None,
    label_by: LabelBy = "auto",
    init: PathLike | None = None,
    backbone: str | None = None,
    mpp: float | None = None,
    at_mpp: float | None = None,
    patch_size: int | None = None,
    steps: int | None = None,
    changes: Mapping[str, Any] | None = None,
    slide_options: SlideOptions = SlideOptions(),
    seed: int = 0,
    device: str = "auto",
) -> Pretrained:
    """Learn an encoder with no expert label, by telling which slide, folder or image a random crop is from.

    The options are those of `train`. A killed run resumes.
    """
    changes = {"loop.objective": objective, **(changes or {})}
    chosen, path = resolve_recipe(recipe, init, backbone, at_mpp, patch_size, steps, changes, seed), Path(out)
    with ranks.joined(device) as mine, model_output(path, encoder=True, init=chosen.init_file) as checkpoint:
        images = load(
            data,
            mpp=mpp,
            size_px=chosen.patch_size,
            at_mpp=chosen.mpp,
            whole=True,
            tiles="all",
            slide_options=slide_options,
        )
        patches, kind = assign_weak_labels(images, label_by)
        if kind == "folder" and label_by == "auto":
            log.warning("Each folder is taken to be one slide. If the folders are classes, give --label-by image.")
        fitted = fit_encoder(patches, chosen, seed=seed, device=mine, checkpoint=checkpoint)
        if ranks.rank() == 0:
            fitted.model.save(path)
    return Pretrained(fitted.model, path, kind)

"""Recipe: every choice of a training run, as data."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from fewpatch.errors import InputError
from fewpatch.inference.projection import ProjectionSettings
from fewpatch.model.encoder import EncoderSettings
from fewpatch.model.published import anchor_backbone
from fewpatch.settings import Settings, merge_settings, read_toml, validate_settings
from fewpatch.storage.files import PathLike

BUILT_IN = Path(__file__).with_name("recipes")

Share = Annotated[float, Field(ge=0, le=1)]
Objective = Literal["classification", "proxynca", "pi", "pi-plus"]


class Augmentation(Settings):
    """Random changes to training patches. Colour strengths mean what they do in torchvision's ColorJitter."""

    pad: Share = 0  # reflected border on each side, as a share of the patch's side; the crop moves within it
    flip: bool = True
    rotation: Literal["any", "right-angles", "none"] = "any"
    brightness: Share = 0
    contrast: Share = 0
    saturation: Share = 0
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    stain: Share = 0


class Loop(Settings):
    """Training by gradient steps. `steps` replaces the length that `epochs` gives."""

    objective: Objective | Literal["as-pretrained"] = "classification"
    epochs: PositiveInt = 100
    steps: PositiveInt | None = None
    batch: Annotated[int, Field(ge=2)] = 32
    learning_rate: PositiveFloat = 1e-4
    schedule: Literal["exponential", "drop", "cosine"] = "exponential"
    decay: Share = 0.94
    weight_decay: NonNegativeFloat = 0
    frozen_share: Annotated[float, Field(ge=0, le=1)] = 0  # of the backbone's weight tensors, from its input
    balance: bool = False
    keep_best_epoch: bool = False
    shrink_to: PositiveFloat | None = None  # the root mean square of convolutions' weights at the end
    embedding: PositiveInt = 64
    own_proxy_in_denominator: bool = True
    perturbation_weight: NonNegativeFloat = 1
    contrastive_weight: NonNegativeFloat = 1
    margin: PositiveFloat = 1
    precision: Literal["auto", "float32"] = "auto"

    def steps_for(self, patches: int) -> int:
        return self.steps or self.epochs * math.ceil(patches / self.batch)


class ProbeSettings(ProjectionSettings):
    """A kernel logistic regression on the features of the frozen encoder, after the projection."""

    landmarks: NonNegativeInt = 1024  # of the kernel; 0 keeps the head linear
    c: PositiveFloat = 300  # scikit-learn's C, times the root of the number of labels
    c_factors: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = (0.05, 0.3, 2)  # the folds choose one
    pool: PositiveInt = 10_000  # the most unlabelled patches used
    estimate_folds: NonNegativeInt = 5


class Recipe(Settings):
    """With `head` alone the encoder stays frozen. With `loop` alone all is trained from a new head.
    With both, the loop starts from the fitted head.
    """

    name: str = "custom"
    init: str = "imagenet"
    mpp: PositiveFloat | None = None
    patch_size: Annotated[int, Field(ge=16, le=2048)] | None = None
    normalise_by: Literal["backbone", "data"] = "backbone"
    encoder: EncoderSettings = EncoderSettings()
    head: ProbeSettings | None = None
    loop: Loop | None = None
    augment: Augmentation = Augmentation()

    @model_validator(mode="after")
    def _trains_something(self) -> Self:
        if self.head is None and self.loop is None:
            raise ValueError('it needs a [head] or [loop] table, or a line such as base = "quick"')
        return self

    @property
    def init_file(self) -> Path | None:
        return None if self.init in ("random", "imagenet") else Path(self.init)


def recipe_names() -> list[str]:
    """The built-in recipes."""
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_recipe(source: PathLike | Recipe, changes: Mapping[str, Any] | None = None) -> Recipe:
    """Read a recipe: every choice of a training run.

    Args:
        source: A built-in recipe's name, a TOML file, or a Recipe.
        changes: Keys to change, which may be dotted. Those whose value is None are ignored.

    Returns:
        The checked recipe, to pass as `recipe`.

    Raises:
        InputError: There is no such recipe, or a key or value is not allowed.

    Example:
        >>> recipe = fewpatch.load_recipe("best", {"loop.steps": 50})
    """
    values = source.model_dump() if isinstance(source, Recipe) else _read_with_base(str(source), Path(), ())
    given = {key: value for key, value in (changes or {}).items() if value is not None}
    origin = f"recipe {source.name if isinstance(source, Recipe) else source}"
    recipe = validate_settings(Recipe, _overlay(values, given), origin)
    if values.get("loop") is None and (recipe.loop or recipe.augment != Augmentation()):
        raise InputError(f"{origin}: it keeps the encoder frozen and takes no steps. Use --recipe best to fine-tune.")
    return recipe


def anchor_weights(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Keys of a recipe, with any path in its backbone starting at that folder."""
    anchored = dict(table)
    for key, value in table.items():
        if isinstance(value, Mapping):
            anchored[key] = anchor_weights(value, folder)
        elif key.rpartition(".")[2] == "backbone" and isinstance(value, str):
            anchored[key] = anchor_backbone(value, folder)
    return anchored


def _read_with_base(name: str, folder: Path, within: tuple[Path, ...]) -> dict[str, Any]:
    """The keys of a recipe over those of its `base`. Paths in a file start at that file."""
    path = BUILT_IN / f"{name}.toml" if name in recipe_names() else (folder / name).resolve()
    if not path.is_file():
        raise InputError(f"recipe {name}: no such recipe or file. Give a .toml file or {', '.join(recipe_names())}.")
    if path in within:
        raise InputError(f"{path}: this recipe is its own `base`. Name another there.")
    values = {"name": path.stem, **read_toml(path)}
    if values.get("init", "random") not in ("random", "imagenet"):
        values["init"] = str(path.parent / str(values["init"]))
    values = anchor_weights(values, path.parent)
    base = values.pop("base", None)
    return values if base is None else _overlay(_read_with_base(str(base), path.parent, (*within, path)), values)


def _overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The changes over the base. A length in epochs replaces the base's steps, which would otherwise outrank it."""
    loop = merge_settings({}, changes).get("loop")
    if isinstance(loop, dict) and "epochs" in loop:
        base = merge_settings(base, {"loop.steps": None})
    return merge_settings(base, changes)

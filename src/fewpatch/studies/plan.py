"""Plan: which methods to compare, on which data, with how many labels. It is written in TOML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fewpatch.errors import InputError
from fewpatch.patches.options import SlideOptions
from fewpatch.settings import Settings, merge_settings, read_toml, validate_settings
from fewpatch.storage.files import PathLike
from fewpatch.training.recipe import anchor_weights, recipe_names
from fewpatch.training.weak_labels import LabelBy

BUILT_IN = Path(__file__).with_name("plans")
PATH_KEYS = ("data", "weak", "validation", "test", "patients", "features")
MAX_SEEDS = 1000

Budget = int | Literal["all"]
Protocol = Literal["stratified", "grouped", "leave-one-slide-out", "fixed"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class PretrainSettings(Settings):
    """Pre-training on the plan's `weak` data. `mpp` is the resolution of its files that state none."""

    recipe: str = "weak"
    objective: Literal["proxynca", "classification"] | None = None
    label_by: LabelBy = "auto"
    mpp: PositiveFloat | None = None
    seed: Seed = 0
    changes: dict[str, Any] = Field(default_factory=dict)


class Method(Settings):
    """One of the ways to get a classifier that a plan compares. docs/compare.md describes each key."""

    name: Annotated[str, Field(min_length=1, max_length=200)]
    recipe: str = "quick"
    recipe_for_all: str | None = None
    init: str | None = None
    changes: dict[str, Any] = Field(default_factory=dict)
    pretrain: PretrainSettings | None = None
    unlabelled: bool = False
    steps_as: str | None = None
    labels: Literal["random", "suggested", "blind"] = "random"
    rounds: Annotated[int, Field(ge=1, le=100)] = 4

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if self.pretrain and self.init:
            raise ValueError("it has both `init` and `pretrain`. Put `init` in the `changes` of `pretrain`")
        return self


class Statistics(Settings):
    """How methods are tested against `baseline`: a name, "previous" for the one before, or None for the first."""

    metric: Literal["accuracy", "balanced_accuracy"] = "accuracy"
    test: Literal["paired", "welch"] = "paired"
    baseline: str | None = None
    holm: bool = True
    reach: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()


class Plan(Settings):
    """The settings of one comparison. docs/compare.md describes each key."""

    title: str = "Comparison"
    data: str | None = None
    weak: str | None = None
    validation: str | None = None
    test: str | None = None
    patients: str | None = None
    features: str | None = None
    labels_of: Literal["patch"] | None = None
    mpp: PositiveFloat | None = None
    weak_mpp: PositiveFloat | None = None
    slides: SlideOptions = SlideOptions()
    protocol: Protocol | Literal["auto"] = "auto"
    budgets: tuple[Budget, ...] | Literal["auto"] = ("all",)
    folds: Annotated[int, Field(ge=2, le=1000)] = 5
    first_folds: PositiveInt | None = None
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1, max_length=MAX_SEEDS)] = (0,)
    max_test: PositiveInt | None = None
    changes: dict[str, Any] = Field(default_factory=dict)
    pretrain_changes: dict[str, Any] = Field(default_factory=dict)
    methods: Annotated[tuple[Method, ...], Field(min_length=1)]
    only: tuple[str, ...] = ()
    statistics: Statistics = Statistics()
    published: str | None = None

    @field_validator("seeds", mode="before")
    @classmethod
    def _expand_seeds(cls, seeds: object) -> object:
        return tuple(range(min(seeds, MAX_SEEDS + 1))) if isinstance(seeds, int) else seeds

    @field_validator("budgets", mode="before")
    @classmethod
    def _sort_budgets(cls, budgets: object) -> object:
        if budgets == "auto":
            return budgets
        listed: list[Any] = list(budgets) if isinstance(budgets, list | tuple) else [budgets]
        if not listed or not all(one == "all" or (type(one) is int and one > 0) for one in listed):
            raise ValueError('give numbers of labels a class, as in [12, 25, "all"], or "auto"')
        return tuple(sorted(set(listed), key=lambda one: float("inf") if one == "all" else one))

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        names = [method.name for method in self.methods]
        for method in self.methods:
            if names.count(method.name) > 1:
                raise ValueError(f"two methods are named {method.name!r}. Rename one")
            if method.steps_as in names and self.method(method.steps_as).steps_as:
                raise ValueError(f"`steps_as` of {method.name!r} names one that has `steps_as` itself. Name another")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` lists a seed twice. Remove one")
        named = [("only", name) for name in self.only] + [("steps_as", method.steps_as) for method in self.methods]
        if self.statistics.baseline != "previous":
            named.append(("statistics.baseline", self.statistics.baseline))
        for key, name in named:
            if name is not None and name not in names:
                raise ValueError(f"`{key}` names {name!r}, but the methods are {', '.join(map(repr, names))}")
        if self.test and self.protocol not in ("auto", "fixed"):
            raise ValueError(f'protocol "{self.protocol}" makes its own test folds. Leave out `test`, or use "fixed"')
        if self.protocol == "fixed" and not self.test:
            raise ValueError("a fixed split needs test data. Give --test, or `test` in the plan")
        if self.validation and not self.test:
            raise ValueError("`validation` belongs to a fixed split. Give `test` too, or leave it out")
        if not self.data:
            raise ValueError("it names no data. Give --data, or `data` in the plan")
        for method in self.chosen:
            if not self.weak and (method.pretrain or (method.steps_as and self.method(method.steps_as).pretrain)):
                remedy = "Give --weak, or `weak` in the plan, or list the other methods in `only`"
                raise ValueError(f"the method {method.name!r} needs data to pre-train on. {remedy}")
        return self

    @property
    def chosen(self) -> tuple[Method, ...]:
        """The methods to run."""
        return tuple(method for method in self.methods if not self.only or method.name in self.only)

    @property
    def baselines(self) -> dict[str, str]:
        """Each chosen method's name, and that of the method it is tested against, if any."""
        names, baseline = [method.name for method in self.chosen], self.statistics.baseline
        if baseline == "previous":
            return dict(zip(names, ["", *names], strict=False))
        baseline = baseline if baseline in names else names[0]
        return {name: "" if name == baseline else baseline for name in names}

    def merge_changes(self, method: Method, takes_steps: bool) -> dict[str, Any]:
        """The plan's recipe changes beneath the method's. A recipe that takes no steps ignores the plan's `loop`."""
        shared = {key: value for key, value in merge_settings({}, self.changes).items() if takes_steps or key != "loop"}
        return merge_settings(shared, method.changes)

    def method(self, name: str) -> Method:
        """The method of that name."""
        return next(method for method in self.methods if method.name == name)


def plan_names() -> list[str]:
    """The names of the built-in plans."""
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_plan(source: PathLike, changes: Mapping[str, Any] | None = None) -> Plan:
    """A built-in plan by name, or a TOML file, with `changes` such as {"folds": 3} laid over it.

    Paths in a file start at that file, and paths in `changes` at the working folder. Changes of None are ignored.
    """
    path = BUILT_IN / f"{source}.toml" if str(source) in plan_names() else Path(source)
    if not path.is_file():
        raise InputError(f"plan {source}: no such plan or file. Give a .toml file or {', '.join(plan_names())}.")
    given = {key: value for key, value in (changes or {}).items() if value is not None}
    stored = _anchor_paths({"title": path.stem, **read_toml(path)}, path.parent)
    values = merge_settings(stored, _anchor_paths(given, Path()))
    return validate_settings(Plan, values, f"plan {source}")


def _anchor_paths(table: Mapping[str, Any], folder: Path, path_keys: tuple[str, ...] = PATH_KEYS) -> dict[str, Any]:
    """The table, and those within it, with each path made absolute. Workers may start in another folder."""
    built_in = {"recipe": recipe_names(), "recipe_for_all": recipe_names(), "init": ["random", "imagenet"]}
    anchored = anchor_weights(table, folder)
    for key, value in table.items():
        is_path = key in path_keys or (key in built_in and value not in built_in[key])
        if isinstance(value, Mapping):
            anchored[key] = _anchor_paths(value, folder, ())
        elif key == "methods" and isinstance(value, list):
            anchored[key] = [_anchor_paths(one, folder, ()) if isinstance(one, Mapping) else one for one in value]
        elif is_path and value and isinstance(value, str | Path):
            anchored[key] = str((folder / Path(value).expanduser()).absolute())
    return anchored

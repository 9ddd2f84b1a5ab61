"""Plan: which methods to compare, on which data, with how many labels. It is written in TOML."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fewpatch.errors import InputError
from fewpatch.settings import Settings, merged, read_toml, validated
from fewpatch.storage.files import PathLike
from fewpatch.training.recipe import recipe_names
from fewpatch.training.weak_labels import LabelBy

BUILT_IN = Path(__file__).with_name("plans")
PATH_KEYS = ("data", "weak", "validation", "test", "patients")
MAX_SEEDS = 1000

Budget = int | Literal["all"]
Protocol = Literal["stratified", "grouped", "leave-one-slide-out", "fixed"]
Seed = Annotated[int, Field(ge=0, lt=2**32)]


class Pretraining(Settings):
    """Pre-training on the plan's `weak` data. `mpp` is the resolution of its files that state none."""

    recipe: str = "weak"
    objective: Literal["proxynca", "classification"] | None = None
    label_by: LabelBy = "auto"
    mpp: PositiveFloat | None = None
    seed: Seed = 0
    changes: dict[str, Any] = Field(default_factory=dict)


class Method(Settings):
    """`recipe_for_all` replaces `recipe` at the budget "all".

    `steps_as` names another method: this one takes as many steps as that one's pre-training plus fine-tuning.
    """

    name: Annotated[str, Field(min_length=1, max_length=200)]
    recipe: str = "quick"
    recipe_for_all: str | None = None
    init: str | None = None
    changes: dict[str, Any] = Field(default_factory=dict)
    pretrain: Pretraining | None = None
    unlabelled: bool = False
    steps_as: str | None = None
    labels: Literal["random", "suggested", "blind"] = "random"
    rounds: Annotated[int, Field(ge=1, le=100)] = 4

    @model_validator(mode="after")
    def _starts_in_one_place(self) -> Self:
        if self.pretrain and self.init:
            raise ValueError("it has both `init` and `pretrain`. Put `init` in the `changes` of `pretrain`")
        return self


class Statistics(Settings):
    """`baseline` is a method's name, "previous" for each against the one before, or None for the first method."""

    metric: Literal["accuracy", "balanced_accuracy"] = "accuracy"
    test: Literal["paired", "welch"] = "paired"
    baseline: str | None = None
    holm: bool = True
    reach: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()


class Plan(Settings):
    """`changes` and `pretrain_changes` are laid over every method's recipes, beneath the method's own."""

    title: str = "Comparison"
    data: str | None = None
    weak: str | None = None
    validation: str | None = None
    test: str | None = None
    patients: str | None = None
    mpp: PositiveFloat | None = None
    weak_mpp: PositiveFloat | None = None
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
    def _counted(cls, seeds: object) -> object:
        return tuple(range(min(seeds, MAX_SEEDS + 1))) if isinstance(seeds, int) else seeds

    @field_validator("budgets", mode="before")
    @classmethod
    def _ascending(cls, budgets: object) -> object:
        if budgets == "auto":
            return budgets
        listed: list[Any] = list(budgets) if isinstance(budgets, list | tuple) else [budgets]
        if not listed or not all(one == "all" or (type(one) is int and one > 0) for one in listed):
            raise ValueError('give numbers of labels a class, as in [12, 25, "all"], or "auto"')
        return tuple(sorted(set(listed), key=lambda one: float("inf") if one == "all" else one))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [method.name for method in self.methods]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two methods are named {twice[0]!r}. Rename one")
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("`seeds` lists a seed twice. Remove one")
        named = [("only", name) for name in self.only] + [("steps_as", method.steps_as) for method in self.methods]
        if self.statistics.baseline != "previous":
            named.append(("statistics.baseline", self.statistics.baseline))
        for key, name in named:
            if name is not None and name not in names:
                raise ValueError(f"`{key}` names {name!r}, but the methods are {', '.join(map(repr, names))}")
        if chained := [m.name for m in self.methods if m.steps_as and self.method(m.steps_as).steps_as]:
            raise ValueError(f"`steps_as` of {chained[0]!r} names a method that has `steps_as` itself. Name another")
        if self.test and self.protocol not in ("auto", "fixed"):
            raise ValueError(
                f'the protocol "{self.protocol}" makes its own test folds. Leave out `test`, or use "fixed"'
            )
        if self.protocol == "fixed" and not self.test:
            raise ValueError("a fixed split needs test data. Give --test, or `test` in the plan")
        if self.validation and not self.test:
            raise ValueError("`validation` belongs to a fixed split. Give `test` too, or leave it out")
        if not self.data:
            raise ValueError("it names no data. Give --data, or `data` in the plan")
        for method in self.chosen:
            if not self.weak and (method.pretrain or (method.steps_as and self.method(method.steps_as).pretrain)):
                raise ValueError(
                    f"the method {method.name!r} needs data to pre-train on. Give --weak, or `weak` in the plan, "
                    "or list the other methods in `only`"
                )
        return self

    @property
    def chosen(self) -> tuple[Method, ...]:
        return tuple(method for method in self.methods if not self.only or method.name in self.only)

    def method(self, name: str) -> Method:
        return next(method for method in self.methods if method.name == name)


def plan_names() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load_plan(source: PathLike, changes: Mapping[str, Any] | None = None) -> Plan:
    """A built-in plan by name, or a TOML file, with `changes` such as {"folds": 3} laid over it.

    Paths in a file start at that file, and paths in `changes` at the working folder. Changes of None are ignored.
    """
    path = BUILT_IN / f"{source}.toml" if str(source) in plan_names() else Path(source)
    if not path.is_file():
        raise InputError(f"plan {source}: no such plan or file. Give a .toml file or {', '.join(plan_names())}.")
    given = {key: value for key, value in (changes or {}).items() if value is not None}
    values = merged(_anchored({"title": path.stem, **read_toml(path)}, path.parent), _anchored(given, Path()))
    return validated(Plan, values, f"plan {source}")


def _anchored(table: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The table, and those within it, with each path made absolute. Workers may start in another folder."""

    def anchor(key: str, value: Any, top: bool) -> Any:
        if isinstance(value, Mapping):
            return {name: anchor(name, inner, False) for name, inner in value.items()}
        if key == "methods" and isinstance(value, list):
            return [anchor(key, method, False) for method in value]
        built_in = {"recipe": recipe_names(), "recipe_for_all": recipe_names(), "init": ["random", "imagenet"]}
        is_path = (top and key in PATH_KEYS) or (key in built_in and value not in built_in[key])
        if is_path and value and isinstance(value, str | Path):
            return str((folder / Path(value).expanduser()).absolute())
        return value

    return {key: anchor(key, value, True) for key, value in table.items()}

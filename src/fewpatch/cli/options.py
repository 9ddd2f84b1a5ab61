"""The arguments and options that several commands share, and how a command calls its Python function."""

import gc
import os
import tomllib
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option, Typer

import fewpatch
from fewpatch.errors import InputError

Data = Annotated[
    Path, Argument(metavar="DATA", help="Class folders, images, a label table, PCam files, or slides with annotations.")
]
ModelFile = Annotated[Path, Argument(metavar="MODEL", help="The file that `train` wrote.")]
Heatmaps = Annotated[Path, Argument(metavar="HEATMAPS", help="The folder that `predict` wrote.")]
OutFile = Annotated[Path, Option("--out", "-o", metavar="FILE", help="The file to write.")]
OutFolder = Annotated[Path, Option("--out", "-o", metavar="DIR", help="The folder to write in.")]
MaybeFolder = Annotated[Path | None, Option("--out", "-o", metavar="DIR", help="The folder to write in.")]
VerdictLabelsOf = Annotated[
    Literal["slide", "patient"] | None, Option(help="What a label describes. Default: the slide, if one is named.")
]
RecipeName = Annotated[str, Option(metavar="NAME|FILE", help="A built-in recipe or a TOML file.")]

# Each option's type, default and help.
_SHARED: dict[str, tuple[object, object, dict[str, Any]]] = {
    "model": (Path | None, None, {"metavar": "FILE", "help": "A trained model, for its encoder and classes."}),
    "backbone": (str | None, None, {"metavar": "NAME", "help": "A preset, timm name, hf-hub:OWNER/NAME or NAME=PATH."}),
    "features": (
        Path | None,
        None,
        {"metavar": "DIR", "help": "TRIDENT, CLAM or STAMP files, in place of an encoder."},
    ),
    "init": (str | None, None, {"metavar": "random|imagenet|FILE", "help": "Starting weights, as `pretrain` writes."}),
    "steps": (int | None, None, {"help": "Train for this many steps instead of the recipe's epochs."}),
    "set": (list[str] | None, None, {"metavar": "KEY=VALUE", "help": "Change a key of the TOML. Repeatable."}),
    "mpp": (float | None, None, {"help": "µm/px of files that state none. It has no effect on the others."}),
    "at_mpp": (float | None, None, {"help": "µm/px to work at. Default: the patches' or the table's, else 0.5."}),
    "patch_size": (int | None, None, {"help": "Side in pixels. Default: the recipe's, the data's, or 160."}),
    "patients": (Path | None, None, {"metavar": "TABLE", "help": "A table of slide and patient."}),
    "labels_of": (
        Literal["patch", "slide", "patient"] | None,
        None,
        {"help": "What a label describes. Default: the slide, where a table labels whole slides."},
    ),
    "max_per_class": (int, 2000, {"min": 1, "help": "The most tiles to take from a slide, for each label."}),
    "tissue": (Literal["detect", "keep-ink", "everything"], "detect", {"help": "How to find tissue on slides."}),
    "unannotated": (str | None, None, {"metavar": "CLASS", "help": "The class of tissue outside all annotations."}),
    "annotation_offset": (tuple[float, float] | None, None, {"metavar": "X Y", "help": "Add this to annotations."}),
    "precision": (Literal["auto", "float32"], "auto", {"help": "auto is faster where it agrees with float32."}),
    "executor": (Literal["local", "slurm"], "local", {"help": "Where the work runs."}),
    "jobs": (int | None, None, {"min": 1, "help": "Workers at once. Default: one for each local device."}),
    "slurm": (list[str] | None, None, {"metavar": "KEY=VALUE", "help": "An sbatch setting. Repeatable."}),
    "seed": (int, 0, {"min": 0, "max": 2**32 - 1, "help": "Decides every random choice."}),
    "device": (str, "auto", {"help": "auto, cpu, mps, cuda or cuda:N."}),
}
FIELD_OF_VIEW = "mpp", "at_mpp", "patch_size"
SLIDE_OPTIONS = "tissue", "unannotated", "annotation_offset"
DATA_OPTIONS = *FIELD_OF_VIEW, "patients", *SLIDE_OPTIONS
EXECUTOR = "executor", "jobs", "slurm"


def command(group: Typer, *shared: str, name: str | None = None) -> Callable[[Callable[..., None]], None]:
    """Make a command from a declaration: its docstring, its own parameters, and the `shared` options named.

    The command calls the fewpatch function that has the declaration's name.
    """

    def register(declaration: Callable[..., None]) -> None:
        def run(**given: Any) -> None:
            _call(declaration.__name__, given)

        parameters = list(signature(declaration).parameters.values())
        for option in shared:
            kind, default, details = _SHARED[option]
            annotation = Annotated[kind, Option(**details)]  # type: ignore[valid-type]
            parameters.append(Parameter(option, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        group.command(name or declaration.__name__, help=declaration.__doc__)(run)

    return register


def parse_assignments(pairs: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs. A value is read as TOML, and as plain text if it is not."""
    values = {}
    for pair in pairs or ():
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"{pair}: give a setting as KEY=VALUE, such as loop.batch=16.")
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError:
            value = text
        values[key.strip()] = value if isinstance(value, int | float | list | dict | str) else text  # 01:00:00 is text
    return values


def _call(function: str, options: dict[str, Any]) -> None:
    """Call the Python function with a command's options, print its summary, and exit with 1 if part of it failed."""
    gc.disable()  # importing torch makes a million objects that live for ever, and collecting them finds nothing
    work = getattr(fewpatch, function)
    gc.freeze()
    gc.enable()
    slide_options = {name: options.pop(name) for name in (*SLIDE_OPTIONS, "max_per_class") if name in options}
    if slide_options:
        options["slide_options"] = fewpatch.SlideOptions(**slide_options)
    if "set" in options:
        options["changes"] = parse_assignments(options.pop("set"))
    if "executor" in options:
        slurm = parse_assignments(options.pop("slurm"))
        options["executor"] = fewpatch.Executor(options["executor"], options.pop("jobs"), slurm)
    result = work(**options)
    if os.environ.get("RANK", "0") == "0":
        print(result.summary())
    if getattr(result, "failed", 0):
        raise Exit(1)

"""The commands, declared. Each passes its options to the Python function of the same name: see `command`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from fewpatch import __version__
from fewpatch.cli.options import (
    DATA_OPTIONS,
    EXECUTOR,
    FIELD_OF_VIEW,
    SLIDE_OPTIONS,
    Data,
    Heatmaps,
    MaybeFolder,
    ModelFile,
    OutFile,
    OutFolder,
    RecipeName,
    VerdictLabelsOf,
    command,
)

# Plain help, since drawing it with rich would double the time that --help takes.
app = Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
verdict = Typer(
    help="Slide-level classification, from the shape of heatmaps.", rich_markup_mode=None, no_args_is_help=True
)
app.add_typer(verdict, name="verdict")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fewpatch {__version__}")
        raise Exit


@app.callback()
def _program(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show it and exit.")
    ] = False,
) -> None:
    """Few-shot tissue classifiers, and whole-slide maps for QuPath. For research, not diagnosis."""


@command(app, "seed", "device")
def demo(out: OutFolder = Path("fewpatch-demo")) -> None:
    """Run the whole pipeline on generated slides."""


@command(app)
def fetch(name: Annotated[Literal["crc", "pcam"], Argument()], out: MaybeFolder = None) -> None:
    """Download a public data set, ready to use as DATA."""


@command(app, "labels_of", *DATA_OPTIONS)
def inspect(data: Data, out: MaybeFolder = None) -> None:
    """Say what DATA holds, and what is wrong with it."""


@command(app, "init", "backbone", *FIELD_OF_VIEW, "steps", "set", "tissue", "seed", "device")
def pretrain(
    data: Data,
    out: OutFile,
    recipe: RecipeName = "weak",
    objective: Annotated[Literal["proxynca", "classification"] | None, Option(help="Default: the recipe's.")] = None,
    label_by: Annotated[Literal["auto", "slide", "folder", "image"], Option(help="The weak label.")] = "auto",
) -> None:
    """Learn an encoder with no expert label."""


@command(
    app, "init", "backbone", "features", "steps", "set", "labels_of", *DATA_OPTIONS, "max_per_class", "seed", "device"
)
def train(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Class folders, label tables or annotated slides.")],
    out: OutFile,
    recipe: RecipeName = "quick",
    normal: Annotated[str | None, Option(metavar="CLASS", help="The slide label that means no finding.")] = None,
    labels_per_class: Annotated[int | None, Option(help="Use only this many labels of each class.")] = None,
    unlabelled: Annotated[Path | None, Option(metavar="DATA", help="Semi-supervised: learn from these too.")] = None,
    validation: Annotated[Path | None, Option(metavar="DATA", help="Calibrate and pick the best epoch here.")] = None,
) -> None:
    """Train a classifier, and estimate its accuracy."""


@command(app, "features", "labels_of", "mpp", "patients", *SLIDE_OPTIONS, "precision", "device")
def evaluate(model: ModelFile, data: Data, out: OutFolder) -> None:
    """Score a model on labelled DATA, with a report."""


@command(app, "features", *DATA_OPTIONS, "set", *EXECUTOR, "device")
def compare(
    plan: Annotated[str, Argument(metavar="PLAN", help="A TOML file, more-labels, paper-crc, paper-pcam or paper-pi.")],
    out: OutFolder,
    data: Annotated[Path | None, Option(metavar="DATA", help="The labelled data, instead of the plan's.")] = None,
    weak: Annotated[Path | None, Option(metavar="DATA", help="The data to pre-train on.")] = None,
    validation: Annotated[Path | None, Option(metavar="DATA", help="Of a fixed split.")] = None,
    test: Annotated[Path | None, Option(metavar="DATA", help="Of a fixed split.")] = None,
    labels_of: Annotated[Literal["patch"] | None, Option(help="Put a slide's label on each of its tiles.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the runs, and time them from any stored ones.")] = False,
) -> None:
    """Run methods × label budgets × folds, with statistics."""


@command(app, "features", "mpp", "patients", "tissue", "annotation_offset", "precision", *EXECUTOR, "device")
def predict(
    model: ModelFile,
    data: Data,
    out: OutFolder,
    stride: Annotated[int | None, Option(help="Step between tiles in the model's pixels. Default: one patch.")] = None,
    within: Annotated[str | None, Option(metavar="CLASS", help="Scan only inside annotated regions of it.")] = None,
) -> None:
    """Classify patches, or scan slides into maps and areas."""


@command(verdict, "seed", name="train")
def verdict_train(
    heatmaps: Heatmaps,
    labels: Annotated[Path, Argument(metavar="TABLE", help="A table of label, with slide, patient or both.")],
    out: OutFile,
    labels_of: VerdictLabelsOf = None,
    lesion: Annotated[str | None, Option(metavar="CLASS", help="The patch class that lesions are made of.")] = None,
    threshold: Annotated[float, Option(help="The least probability of that class in a lesion.")] = 0.5,
) -> None:
    """Learn each slide's label from its heatmap."""


@command(verdict, name="predict")
def verdict_predict(
    verdict_model: Annotated[Path, Argument(metavar="VERDICT", help="The file that `verdict train` wrote.")],
    heatmaps: Heatmaps,
    out: OutFolder,
    labels: Annotated[Path | None, Option(metavar="TABLE", help="True labels, to score the calls against.")] = None,
    labels_of: VerdictLabelsOf = None,
) -> None:
    """Give each slide a label, a probability and its lesions."""


@command(app, "model", "backbone", "features", *DATA_OPTIONS, "seed", "device")
def suggest(
    data: Data,
    out: OutFile,
    n: Annotated[int, Option("-n", help="How many patches.")] = 96,
    labels: Annotated[Path | None, Option(metavar="TABLE", help="Labels so far, to carry into the new table.")] = None,
    pool: Annotated[int, Option(min=1, help="The most patches to consider.")] = 10_000,
) -> None:
    """Active learning: list the patches most worth labelling."""


@command(app, "model", "backbone", "features", *FIELD_OF_VIEW, "tissue", "device")
def search(
    data: Data,
    query: Annotated[str, Argument(metavar="QUERY", help="An image, or a corner on a slide: slide.svs:1200,3400.")],
    out: OutFile,
    k: Annotated[int, Option("-k", help="How many hits.")] = 20,
) -> None:
    """Find the patches most like an example."""


@command(app, "model", "backbone", "features", *DATA_OPTIONS, "device")
def view(
    data: Data,
    project: Annotated[Path | None, Option(metavar="DIR", help="Where labels and results are kept.")] = None,
    as_slides: Annotated[bool, Option("--as-slides", help="Paint on small pictures, as on slides.")] = False,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: a free one.")] = None,
    browser: Annotated[bool, Option(help="Open the browser, or only print the address.")] = True,
    recipe: RecipeName = "quick",
) -> None:
    """Label in the browser and watch the heatmap change."""


@command(app, "model", "backbone", *FIELD_OF_VIEW, "tissue", *EXECUTOR, "device")
def embed(data: Data, out: MaybeFolder = None) -> None:
    """Write features for other tools, or without -o fill the cache."""


@command(app)
def export(
    model: ModelFile,
    to: Annotated[Literal["onnx", "wsinfer", "timm"], Option(help="The tool to use it.")],
    out: OutFolder,
) -> None:
    """Write a model for another tool."""


@command(app, name="cache")
def manage_cache(clear: Annotated[bool, Option("--clear", help="Delete all of it.")] = False) -> None:
    """Show or clear the embedding cache."""

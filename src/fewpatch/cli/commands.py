"""The commands. Each passes its options, by name, to the Python function of the same name."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, Typer

from fewpatch import __version__
from fewpatch.cli import options as o

# Plain help, since drawing it with rich would double the time that --help takes.
app = Typer(
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    add_completion=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
verdict = Typer(help="Call whole slides from their heatmaps.", rich_markup_mode=None, no_args_is_help=True)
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
    """Tissue classifiers from very few labels, and heatmaps for QuPath. For research, not diagnosis."""


@app.command()
def demo(out: o.OutFolder = Path("fewpatch-demo"), seed: o.Seed = 0, device: o.Device = "auto") -> None:
    """Run the whole pipeline on generated slides."""
    o.call("demo", locals())


@app.command()
def fetch(name: Annotated[Literal["crc", "pcam"], Argument()], out: o.MaybeFolder = None) -> None:
    """Download a public data set, ready to use as DATA."""
    o.call("fetch", locals())


@app.command()
def inspect(
    data: o.Data,
    out: o.MaybeFolder = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    unannotated: o.Unannotated = None,
    annotation_offset: o.Offset = None,
) -> None:
    """Say what DATA holds, and what is wrong with it."""
    o.call("inspect", locals())


@app.command()
def pretrain(
    data: o.Data,
    out: o.OutFile,
    recipe: o.Recipe = "weak",
    objective: Annotated[Literal["proxynca", "classification"] | None, Option(help="Default: the recipe's.")] = None,
    label_by: Annotated[
        Literal["auto", "slide", "folder", "image"], Option(help="The weak label. auto takes the first known.")
    ] = "auto",
    init: o.Init = None,
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: Annotated[int | None, Option(help="Side of the crops in pixels. Default: the recipe's.")] = None,
    steps: o.Steps = None,
    changes: o.Changes = None,
    tissue: o.Tissue = "detect",
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Learn an encoder with no expert label."""
    o.call("pretrain", locals())


@app.command()
def train(
    data: o.Data,
    out: o.OutFile,
    recipe: o.Recipe = "quick",
    init: o.Init = None,
    labels_per_class: Annotated[int | None, Option(help="Use only this many labels of each class.")] = None,
    unlabelled: Annotated[Path | None, Option(metavar="DATA", help="Learn from these too, without labels.")] = None,
    validation: Annotated[Path | None, Option(metavar="DATA", help="Calibrate and pick the best epoch here.")] = None,
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    steps: o.Steps = None,
    changes: o.Changes = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    unannotated: o.Unannotated = None,
    annotation_offset: o.Offset = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Train a classifier, and estimate its accuracy."""
    o.call("train", locals())


@app.command()
def evaluate(
    model: o.ModelFile,
    data: o.Data,
    out: o.OutFolder,
    mpp: o.Mpp = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    unannotated: o.Unannotated = None,
    annotation_offset: o.Offset = None,
    precision: o.Precision = "auto",
    device: o.Device = "auto",
) -> None:
    """Score a model on labelled DATA, with a report."""
    o.call("evaluate", locals())


@app.command()
def compare(
    plan: Annotated[str, Argument(metavar="PLAN", help="A TOML file, more-labels, paper-crc, paper-pcam or paper-pi.")],
    out: o.OutFolder,
    data: Annotated[Path | None, Option(metavar="DATA", help="The labelled data, instead of the plan's.")] = None,
    weak: Annotated[Path | None, Option(metavar="DATA", help="The data to pre-train on.")] = None,
    validation: Annotated[Path | None, Option(metavar="DATA", help="Validation data for a fixed split.")] = None,
    test: Annotated[Path | None, Option(metavar="DATA", help="Test data, for a fixed split.")] = None,
    mpp: o.Mpp = None,
    changes: o.Changes = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="List the runs, and estimate the time from any that are done.")
    ] = False,
    executor: o.ExecutorKind = "local",
    jobs: o.Jobs = None,
    slurm: o.Slurm = None,
    device: o.Device = "auto",
) -> None:
    """Run methods × label budgets × folds, with statistics."""
    o.call("compare", locals())


@app.command()
def predict(
    model: o.ModelFile,
    data: o.Data,
    out: o.OutFolder,
    mpp: o.Mpp = None,
    stride: Annotated[int | None, Option(help="Step between tiles in the model's pixels. Default: one patch.")] = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    precision: o.Precision = "auto",
    executor: o.ExecutorKind = "local",
    jobs: o.Jobs = None,
    slurm: o.Slurm = None,
    device: o.Device = "auto",
) -> None:
    """Classify patches, or scan slides into heatmaps."""
    o.call("predict", locals())


@verdict.command("train")
def verdict_train(
    heatmaps: o.Heatmaps,
    labels: Annotated[Path, Argument(metavar="SHEET", help="A sheet of slide, label and optionally patient.")],
    out: o.OutFile,
    lesion: Annotated[str | None, Option(metavar="CLASS", help="The patch class that lesions are made of.")] = None,
    threshold: Annotated[float, Option(help="The least probability of a cell in a lesion.")] = 0.5,
    seed: o.Seed = 0,
) -> None:
    """Learn to call slides from labelled heatmaps."""
    o.call("verdict_train", locals())


@verdict.command("predict")
def verdict_predict(
    verdict_model: Annotated[Path, Argument(metavar="VERDICT", help="The file that `verdict train` wrote.")],
    heatmaps: o.Heatmaps,
    out: o.OutFolder,
) -> None:
    """Give each slide a call, a probability and its lesions."""
    o.call("verdict_predict", locals())


@app.command()
def suggest(
    data: o.Data,
    out: o.OutFile,
    n: Annotated[int, Option("-n", help="How many patches.")] = 96,
    model: o.MaybeModel = None,
    labels: Annotated[Path | None, Option(metavar="SHEET", help="Labels so far, to carry into the new sheet.")] = None,
    pool: Annotated[int, Option(min=1, help="The most patches to consider.")] = 10_000,
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    annotation_offset: o.Offset = None,
    seed: o.Seed = 0,
    device: o.Device = "auto",
) -> None:
    """Write a sheet of the patches most worth labelling."""
    o.call("suggest", locals())


@app.command()
def search(
    data: o.Data,
    query: Annotated[str, Argument(metavar="QUERY", help="An image, or a corner on a slide: slide.svs:1200,3400.")],
    out: o.OutFile,
    k: Annotated[int, Option("-k", help="How many hits.")] = 20,
    model: o.MaybeModel = None,
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    tissue: o.Tissue = "detect",
    device: o.Device = "auto",
) -> None:
    """Find the patches most like an example."""
    o.call("search", locals())


@app.command()
def view(
    data: o.Data,
    model: o.MaybeModel = None,
    project: Annotated[Path | None, Option(metavar="DIR", help="Where labels and results are kept.")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="Default: a free one.")] = None,
    browser: Annotated[bool, Option(help="Open the browser, or only print the address.")] = True,
    recipe: o.Recipe = "quick",
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    patients: o.Patients = None,
    tissue: o.Tissue = "detect",
    annotation_offset: o.Offset = None,
    device: o.Device = "auto",
) -> None:
    """Label in the browser and watch the heatmap change."""
    o.call("view", locals())


@app.command()
def embed(
    data: o.Data,
    model: o.MaybeModel = None,
    backbone: o.Backbone = None,
    mpp: o.Mpp = None,
    at_mpp: o.AtMpp = None,
    patch_size: o.PatchSize = None,
    tissue: o.Tissue = "detect",
    executor: o.ExecutorKind = "local",
    jobs: o.Jobs = None,
    slurm: o.Slurm = None,
    device: o.Device = "auto",
) -> None:
    """Fill the cache ahead of time, on many devices."""
    o.call("embed", locals())


@app.command()
def export(
    model: o.ModelFile,
    to: Annotated[Literal["onnx", "wsinfer", "timm"], Option(help="The tool that will use it.")],
    out: o.OutFolder,
) -> None:
    """Write a model for another tool."""
    o.call("export", locals())


@app.command()
def cache(clear: Annotated[bool, Option("--clear", help="Delete all of it.")] = False) -> None:
    """Show or clear the cache of embeddings."""
    o.call("manage_cache", locals())

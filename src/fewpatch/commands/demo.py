"""`fewpatch demo`."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from fewpatch.commands.evaluate import evaluate
from fewpatch.commands.predict import predict
from fewpatch.commands.pretrain import pretrain
from fewpatch.commands.train import train
from fewpatch.commands.verdict import verdict_predict, verdict_train
from fewpatch.console import log
from fewpatch.slides.generated import LESION, write_generated_slide
from fewpatch.storage.files import PathLike, write_csv
from fewpatch.storage.outputs import output_folder, replacing

NOTICE = (
    "These slides are generated, not real tissue. They show that fewpatch runs, and say nothing about its accuracy."
)
SLIDES = {"training": 4, "cohort": 12, "new": 4}
PATCH_PX = 64
LABELS_PER_CLASS = 12
PRETRAINING = {"loop.steps": 60, "loop.batch": 32}


@dataclass(frozen=True)
class Demonstrated:
    """Where the demo's files are."""

    folder: Path

    def summary(self) -> str:
        reports = {"Accuracy on unseen slides": "evaluation", "Heatmaps": "heatmaps", "Verdicts": "verdicts"}
        return "\n".join([NOTICE, *(f"{what}: {self.folder / name / 'report.html'}" for what, name in reports.items())])


def demo(out: PathLike = "fewpatch-demo", *, seed: int = 0, device: str = "auto") -> Demonstrated:
    """Run the whole pipeline on generated slides, with no download.

    Args:
        out: The folder for the slides, the models and the reports.
        seed, device: See `train`.

    Returns:
        That folder.

    Raises:
        InputError: The folder holds other files of the same names.

    Example:
        >>> print(fewpatch.demo().summary())
    """
    names = "slides", "cohort.csv", "evaluation", "cohort-heatmaps", "heatmaps", "verdicts"
    files = "encoder.safetensors", "model.safetensors", "verdict.json"
    with output_folder(out, "demo", (*names, *files)) as folder:
        encoder, model, verdict = (folder / name for name in files)
        training, cohort, new = (folder / "slides" / part for part in SLIDES)
        log.info("1/6 Generating %d tissue-like slides", sum(SLIDES.values()))
        _generate(folder, seed)
        log.info("2/6 pretrain: an encoder, with the slide as the only label")
        pretrain(training, encoder, patch_size=PATCH_PX, changes=PRETRAINING, seed=seed, device=device)
        log.info("3/6 train: a classifier from %d labels a class", LABELS_PER_CLASS)
        train(
            training,
            model,
            init=encoder,
            labels_per_class=LABELS_PER_CLASS,
            patch_size=PATCH_PX,
            seed=seed,
            device=device,
        )
        log.info("4/6 evaluate: its accuracy on unseen slides")
        evaluate(model, new, folder / "evaluation", device=device, notice=NOTICE)
        log.info("5/6 predict: a heatmap for each slide")
        predict(model, cohort, folder / "cohort-heatmaps", device=device, notice=NOTICE)
        predict(model, new, folder / "heatmaps", device=device, notice=NOTICE)
        log.info("6/6 verdict: a label for each slide, from the shape of its heatmap")
        verdict_train(folder / "cohort-heatmaps", folder / "cohort.csv", verdict, lesion=LESION, seed=seed)
        verdict_predict(verdict, folder / "heatmaps", folder / "verdicts")
    return Demonstrated(folder)


def _generate(folder: Path, seed: int) -> None:
    """Every training slide has a lesion, and every second other one."""
    slides = [(part, number) for part, count in SLIDES.items() for number in range(1, count + 1)]
    calls = []
    with replacing(folder, ["slides", "cohort.csv"]) as staging:
        for index, (part, number) in enumerate(slides):
            name, with_lesion = f"generated-{part}-{number:02}", part == "training" or number % 2 == 1
            path = Path("slides", part, f"{name}.tif")
            write_generated_slide(staging / path, seed * len(slides) + index, with_lesion, annotated=part != "cohort")
            (folder / path).unlink(missing_ok=True)  # kept aside, it would be one more slide of the data
            if part == "cohort":
                calls.append({"slide": name, "label": LESION if with_lesion else "normal"})
        write_csv(staging / "cohort.csv", pd.DataFrame(calls))

"""Every result in a notebook, and every report's methods paragraph."""

import contextlib
import html
import re

import pytest
import tiny
from command_line import write_study

import fewpatch
from fewpatch.evaluation.methods import describe_encoder
from fewpatch.reports.citations import ENCODER_SOURCES, REFERENCES, cite


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = write_study(tmp_path_factory.mktemp("study"), "secret")
    with contextlib.chdir(folder):
        found = {"train": fewpatch.train("slides", "model.safetensors", recipe=tiny.recipe(), patch_size=32)}
        model = found["train"].model
        found["evaluate"] = fewpatch.evaluate(model, "slides", folder / "evaluate")
        found["predict"] = fewpatch.predict(model, "cohort", folder / "predict")
        found["patches"] = fewpatch.predict(model, fewpatch.load("slides", size_px=32), "patches")
        found["verdict train"] = fewpatch.verdict_train("predict", "calls.csv", "verdict.json")
        found["verdict"] = fewpatch.verdict_predict("verdict.json", "predict", folder / "verdict")
        found["compare"] = fewpatch.compare("plan.toml", folder / "compare")
        found["classify"] = fewpatch.classify(model, "slides")
        found["inspect"] = fewpatch.inspect("slides", patch_size=32)
        found["suggest"] = fewpatch.suggest("cohort", folder / "next.csv", n=3, model=model)
        found["search"] = fewpatch.search("cohort", "secret-case-3.tif:64,64", k=3, model=model)
    return folder, found


@pytest.mark.slow
def test_results_show_their_summary_and_a_plot(results):
    for result in results[1].values():
        shown = result._repr_html_()
        assert html.escape(result.summary()) in shown and "data:image/svg+xml" in shown
        assert result.plot()._repr_png_().startswith(b"\x89PNG")
    assert [bar.get_width() for bar in results[1]["train"].plot().axes[0].patches] == [8, 8]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evaluate", "predict", "verdict", "compare"])
def test_reports_say_how_they_were_made_and_name_nobody(results, name):
    methods = results[1][name].methods
    assert methods in html.unescape((results[0] / name / "report.html").read_text(encoding="utf-8"))
    for fact in "test_resnet", "recipe quick", "labelled patches", "patient", f"fewpatch {fewpatch.__version__}":
        assert fact in methods
    assert "secret" not in methods
    text, references = methods.split("\n\n")
    assert len(references.splitlines()) == len(set(re.findall(r"\w+\.?, \d{4}[ab]?\b", text))) > 0


def test_encoders_are_cited_by_their_own_sources():
    assert set(ENCODER_SOURCES.values()) <= set(REFERENCES)
    cited = {"dino-small": "Caron", "virchow2": "Zimmermann", "hf-hub:MahmoodLab/UNI": "Chen", "resnet18": "Wightman"}
    for name, author in cited.items():
        assert cite(describe_encoder(name, "imagenet")).splitlines()[2].startswith(author)
    assert cite(describe_encoder("/home/secret/own-net", "imagenet")) == "own-net with its published weights"

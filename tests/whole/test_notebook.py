"""The example notebook's code, run in order, with the demo's slides and the tiny network in place of a download."""

import contextlib
import json
from pathlib import Path

import pytest
import tiny
from command_line import watch_sockets

import fewpatch
from fewpatch.commands import demo, train

NOTEBOOK = Path(__file__).parents[2] / "examples" / "notebook.ipynb"


def generate_slides(out):
    Path(out).mkdir()
    demo._generate(Path(out), 0)
    return demo.Demonstrated(Path(out))


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    resolve_recipe, names = train.resolve_recipe, {}
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(train, "resolve_recipe", lambda _, *rest, **more: resolve_recipe(tiny.recipe(), *rest, **more))
    monkeypatch.setattr(demo, "SLIDES", {"training": 3, "new": 2})
    monkeypatch.setattr(fewpatch, "demo", generate_slides)
    with contextlib.chdir(tmp_path), watch_sockets() as hosts:
        for cell in json.loads(NOTEBOOK.read_bytes())["cells"]:
            if cell["cell_type"] == "code":
                exec("".join(cell["source"]), names)
    assert not hosts and (tmp_path / "notebook/maps/report.html").exists()
    assert len(names["classified"].table) == len(names["images"]) and names["agreement"] > 0.6

"""The viewer on the tiny network, served over loopback. Run as a program, it is a server that a test may kill."""

import base64
import sys
import time
import uuid
from contextlib import contextmanager

import httpx
import numpy as np
import tiny

from fewpatch.commands.view import view
from fewpatch.model.model import load_model
from fewpatch.patches.field_of_view import FieldOfView
from fewpatch.patches.loading import open_data
from fewpatch.patches.options import DataOptions
from fewpatch.training.recipe import load_recipe
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Launch, Session, default_project, open_project

SIDE = 32


def until(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Viewer:
    def __init__(self, session, address):
        self.session, self.address = session, address
        self.origin, token = address.split("/?token=")
        self.http = httpx.Client(base_url=self.origin, params={"token": token}, timeout=60, trust_env=False)

    def get(self, path, **query):
        return self.http.get(f"/api/{path}", params=query).raise_for_status()

    def post(self, path, **body):
        return self.http.post(f"/api/{path}", json=body).raise_for_status().json()

    def row(self, x, y, slide=0):
        corners = np.frombuffer(self.get(f"slides/{slide}/corners").content, "<i4").reshape(-1, 2)
        return self.get("setup").json()["slides"][slide]["first"] + corners.tolist().index([x, y])

    def send(self, kind, **fields):
        """The raw reply to one change."""
        return self.http.post("/api/changes", json={"id": uuid.uuid4().hex, "tab": "test", "kind": kind, **fields})

    def change(self, kind, **fields):
        return self.send(kind, **fields).raise_for_status().json()

    def target(self, name):
        """The number of a class, which is added if it is new."""
        found = self.session.history.now.classes.find(name)
        return self.change("add", name=name)["change"]["target"] if found is None else found

    def label(self, name, *rows):
        """Label rows, or clear them for None. Returns the change's id, or None if it did nothing."""
        reply = self.change("label", target=self.target(name), rows=rows) if name else self.change("clear", rows=rows)
        return reply["change"] and reply["change"]["id"]

    def paint(self, name, path, width_um, slide=0):
        """As `label`, for a stroke."""
        stroke = {"slide": slide, "path": path, "widthUm": width_um}
        reply = self.change("paint", target=self.target(name), **stroke) if name else self.change("erase", **stroke)
        return reply["change"] and reply["change"]["id"]

    def undo(self, change):
        return self.change("undo", of=change)["change"]

    def redo(self, change):
        return self.change("redo", of=change)["change"]

    def settle(self, hurry=True):
        """Wait until the exact fit is on show."""
        if hurry and not self.session.given:
            self.session.trainer.finish()
        until(lambda: self.get("state").json()["map"]["stage"] == "exact")

    def fine(self, slide=0, box=None, **query):
        """The finished fine map of a box or the whole slide, with its `planes` as an array, and its `stage`."""
        box = box or (0, 0, self.session.slides[slide].width, self.session.slides[slide].height)
        query |= dict(zip(("x", "y", "width", "height"), box, strict=True))
        until(lambda: not self.get(f"slides/{slide}/fine", **query).json()["pending"])
        reply = self.get(f"slides/{slide}/fine", **query).json()
        found = reply["map"]
        if found is None:
            return None
        planes = np.frombuffer(base64.b64decode(found["planes"]), np.uint8).reshape(3, found["rows"], -1)
        return found | {"planes": planes, "stage": reply["stage"]}

    def labels(self):
        """Each labelled patch's class, by its id."""
        now = self.session.history.now
        return {name: now.classes.names[i] for name, i in zip(now.pool.table["id"], now.targets, strict=True) if i >= 0}

    def overlay(self, slide=0, **query):
        return np.frombuffer(self.get(f"slides/{slide}/overlay", **query).content, np.uint8).reshape(4, -1)


@contextmanager
def opened(data, size_px=SIDE, model=None, project=None, wait=True, prepare=None, features=None, mpp=0.5, **options):
    """`prepare(session)` runs before embedding starts; with `wait`, it has finished when the block begins."""
    with listen(None) as listener, open_project(project or default_project(data)) as store:
        field_of_view = FieldOfView(None if features else size_px)
        launch = Launch(DataOptions(mpp, field_of_view, features=features, **options))
        pool, recipe = open_data(data, launch.options.for_pool()), load_recipe("quick") if features else tiny.recipe()
        session = Session(pool, store, recipe, model and load_model(model, allow_encoder=True), "cpu", launch)
        if prepare:
            prepare(session)
        with serving(session, listener) as address:
            until(lambda: not (wait and session.embedder.running))
            viewer = Viewer(session, address)
            with viewer.http:
                yield viewer


if __name__ == "__main__":
    view(sys.argv[1], recipe=tiny.recipe(), patch_size=SIDE, browser=False, device="cpu")

"""The viewer on the tiny network, served over loopback. Run as a program, it is a server that a test may kill."""

import sys
import time
from contextlib import contextmanager

import httpx
import numpy as np
import tiny

from fewpatch.commands.load import load
from fewpatch.commands.view import view
from fewpatch.model.model import load_model
from fewpatch.training.recipe import load_recipe
from fewpatch.viewer.server import listen, serving
from fewpatch.viewer.session import Session, default_project, open_project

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

    def label(self, name, *rows):
        """Label rows, adding the class if it is new, or clear them for None. Returns the action's id."""
        names = [each["name"] for each in self.get("state").json()["classes"]]
        if name is None:
            return self.post("actions", kind="clear", rows=rows)["action"]
        target = names.index(name) if name in names else self.post("classes", name=name)["target"]
        return self.post("actions", kind="label", target=target, rows=rows)["action"]

    def labels(self):
        """Each labelled patch's class, by its id."""
        now = self.session.labels.now
        return {name: now.classes[i] for name, i in zip(now.pool.table["id"], now.targets, strict=True) if i >= 0}

    def overlay(self, slide=0, **query):
        return np.frombuffer(self.get(f"slides/{slide}/overlay", **query).content, np.uint8).reshape(4, -1)


@contextmanager
def opened(data, size_px=SIDE, model=None, project=None, wait=True, prepare=None, features=None):
    """`prepare(session)` runs before embedding starts; with `wait`, it has finished when the block begins."""
    with listen(None) as listener, open_project(project or default_project(data)) as store:
        pool = load(data, mpp=0.5, size_px=None if features else size_px, tiles="all", skip_bad=True, features=features)
        session = Session(
            pool, store, load_recipe("quick") if features else tiny.recipe(), model and load_model(model), "cpu"
        )
        if prepare:
            prepare(session)
        with serving(session, listener) as address:
            until(lambda: not (wait and session.embedder.running))
            viewer = Viewer(session, address)
            with viewer.http:
                yield viewer


if __name__ == "__main__":
    print(view(sys.argv[1], recipe=tiny.recipe(), patch_size=SIDE, browser=False, device="cpu").summary())

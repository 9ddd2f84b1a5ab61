"""The routes. Slides and patches are named by number, so no request can name a file."""

import json
import mimetypes
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi import Path as InPath
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from pydantic import Field, NonNegativeInt

from fewpatch.errors import FewpatchError, InputError
from fewpatch.patches.patchset import UNLABELLED
from fewpatch.settings import Settings
from fewpatch.storage.files import repair_name
from fewpatch.viewer import payloads
from fewpatch.viewer.exports import export_labels, save_model
from fewpatch.viewer.label_store import Kind
from fewpatch.viewer.payloads import Json
from fewpatch.viewer.session import Session

MAX_ROWS = 100_000  # in one action
MAX_LISTED = 200
MAX_HALVINGS = 20

PAGE, STATIC = Path(__file__).with_name("index.html"), Path(__file__).with_name("static")

Count = Annotated[int, Query(ge=1, le=MAX_LISTED)]
Index = Annotated[int, InPath(ge=0)]
Target = Annotated[int | None, Query(ge=0)]


class _NewAction(Settings):
    kind: Kind
    target: NonNegativeInt | None = None
    rows: Annotated[list[NonNegativeInt], Field(min_length=1, max_length=MAX_ROWS)]


class _ClassName(Settings):
    name: str
    target: NonNegativeInt | None = None


class _JsonResponse(JSONResponse):
    """JSON that may hold a file's name which is not UTF-8."""

    def render(self, content: object) -> bytes:
        return repair_name(json.dumps(content, ensure_ascii=False, allow_nan=False)).encode()


def make_app(session: Session) -> FastAPI:
    """The page and its API. Serve it behind a Guard."""
    quiet = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, default_response_class=_JsonResponse, telemetry=quiet)  # type: ignore[arg-type]
    mimetypes.add_type("text/javascript", ".js")  # Windows' registry may say text/plain, which browsers will not run
    app.mount("/static", StaticFiles(directory=STATIC))
    app.get("/")(lambda: FileResponse(PAGE))

    @app.exception_handler(FewpatchError)
    @app.exception_handler(OSError)
    def explain(_: Request, error: Exception) -> Response:
        return _JsonResponse({"detail": str(error)}, 400 if isinstance(error, InputError) else 500)

    @app.exception_handler(RequestValidationError)
    def refuse(_: Request, error: RequestValidationError) -> Response:
        return _JsonResponse({"detail": f"This request cannot be used: {error.errors()[0]['msg']}."}, 422)

    _add_pictures(app, session)
    _add_queries(app, session)
    _add_actions(app, session)
    return app


def _within(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise HTTPException(404, "There is no such slide or patch. Reload the page.")
    return index


def _add_pictures(app: FastAPI, session: Session) -> None:
    @app.get("/api/slides/{slide}/tiles/{halvings}/{column}/{row}")
    def tile(slide: int, halvings: Index, column: Index, row: Index) -> Response:
        image = session.pictures.tile(_within(slide, len(session.slides)), _within(halvings, MAX_HALVINGS), column, row)
        return Response(image, 200 if image else 404, media_type="image/jpeg")

    @app.get("/api/slides/{slide}/thumbnail")
    def thumbnail(slide: int) -> Response:
        return Response(session.pictures.thumbnail(_within(slide, len(session.slides))), media_type="image/jpeg")

    @app.get("/api/patches/{row}/picture")
    def picture(row: int, surroundings: bool = False) -> Response:
        return Response(session.pictures.patch(_within(row, len(session.pool)), surroundings), media_type="image/jpeg")


def _add_queries(app: FastAPI, session: Session) -> None:
    app.get("/api/setup")(lambda: payloads.setup(session))
    app.get("/api/state")(lambda: payloads.state(session))
    app.get("/api/accuracy")(lambda: payloads.accuracy(session))

    @app.get("/api/slides/{slide}/corners")
    def corners(slide: int) -> Response:
        session.embedder.focus = _within(slide, len(session.slides))  # a page asks for these as it opens a slide
        return Response(payloads.corners(session, slide), media_type="application/octet-stream")

    @app.get("/api/slides/{slide}/overlay")
    def overlay(slide: int, shown: Target = None, from_model: bool = False) -> Response:
        planes = payloads.overlay(session, _within(slide, len(session.slides)), shown, from_model)
        return Response(planes, media_type="application/octet-stream")

    @app.get("/api/suggestions")
    def suggestions(count: Count = 12, keep: Annotated[list[int] | None, Query(max_length=MAX_LISTED)] = None) -> Json:
        """The page names in `keep` the patches that it already shows, which stay first unless they are done."""
        now = session.labels.now
        kept = np.array([_within(row, len(session.pool)) for row in keep or ()], np.int64)
        kept = kept[(now.targets[kept] == UNLABELLED) & ~now.skipped[kept]]
        rows = np.concatenate([kept, session.learner.suggestions(count - len(kept), kept)])
        return {"patches": payloads.patches(session, rows)}

    @app.get("/api/patches/{row}/similar")
    def similar(row: int, count: Count = 60, unlabelled: bool = False) -> Json:
        rows, cosines = session.learner.similar(_within(row, len(session.pool)), count, unlabelled)
        query, *hits = payloads.patches(session, np.append(row, rows))
        hits = [hit | {"similarity": cosine} for hit, cosine in zip(hits, cosines.tolist(), strict=True)]
        return {"query": query, "patches": hits}

    @app.get("/api/patches")
    def patches(
        only: Literal["all", "unlabelled", "labelled", "predicted"] = "all",
        target: Target = None,
        start: Annotated[int, Query(ge=0)] = 0,
        count: Count = 60,
    ) -> Json:
        """`labelled` lists the newest first, and `predicted` the unlabelled ones that are surest to be `target`."""
        now = session.labels.now
        rows = np.arange(len(session.pool)) if only == "all" else np.flatnonzero(now.targets == UNLABELLED)
        if only == "labelled":
            rows = np.flatnonzero(now.targets != UNLABELLED if target is None else now.targets == target)
            rows = rows[np.argsort(-now.actions[rows], kind="stable")]
        elif only == "predicted":
            rows = rows[session.embedder.ready[rows]]
            shares = session.learner.probabilities()
            rows = rows[:0] if shares is None else rows[shares[rows].argmax(1) == target]
            rows = rows if shares is None else rows[np.argsort(-shares[rows].max(1), kind="stable")]
        return {"total": len(rows), "patches": payloads.patches(session, rows[start : start + count])}


def _add_actions(app: FastAPI, session: Session) -> None:
    @app.post("/api/actions")
    def act(action: _NewAction) -> Json:
        _within(max(action.rows), len(session.pool))
        number = session.labels.record(action.kind, action.target, np.unique(action.rows))
        return {"action": number, "state": payloads.state(session)}

    @app.post("/api/actions/{action}/undo")
    def undo(action: int) -> Json:
        session.labels.undo(action)
        return {"state": payloads.state(session)}

    @app.post("/api/classes")
    def name_class(naming: _ClassName) -> Json:
        return {"target": session.labels.name_class(naming.name, naming.target), "state": payloads.state(session)}

    @app.post("/api/model")
    def model() -> Json:
        return {"path": str(save_model(session))}

    @app.post("/api/export")
    def export() -> Json:
        count, paths = export_labels(session)
        return {"labels": count, "paths": list(map(str, paths))}

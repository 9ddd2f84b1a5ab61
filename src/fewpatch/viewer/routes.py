"""The routes. Slides and patches are named by number, so no request can name a file."""

import json
import mimetypes
from pathlib import Path
from typing import Annotated

import numpy as np
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi import Path as InPath
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles

from fewpatch.errors import FewpatchError, InputError
from fewpatch.slides.annotations.shapes import MAX_COORDINATE_PX
from fewpatch.storage.files import repair_name
from fewpatch.viewer.exports.labels import export_labels
from fewpatch.viewer.exports.model import save_model
from fewpatch.viewer.guard import make_notice
from fewpatch.viewer.labels.changes import Change
from fewpatch.viewer.replies import Json
from fewpatch.viewer.replies.changes import describe_change
from fewpatch.viewer.replies.overlays import describe_fine_map, describe_shapes, pack_corners, pack_overlay
from fewpatch.viewer.replies.patches import describe_predicted, describe_unseen
from fewpatch.viewer.replies.review import Filter, list_patches
from fewpatch.viewer.replies.state import describe_accuracy, describe_setup, describe_state
from fewpatch.viewer.session import Session

MAX_LISTED = 200
MAX_HALVINGS = 20

PAGE, STATIC = Path(__file__).with_name("index.html"), Path(__file__).with_name("static")

Count = Annotated[int, Query(ge=1, le=MAX_LISTED)]
Index = Annotated[int, InPath(ge=0)]
Target = Annotated[int | None, Query(ge=0)]
Position = Annotated[int, Query(gt=-MAX_COORDINATE_PX, lt=MAX_COORDINATE_PX)]
Length = Annotated[int, Query(ge=1, lt=MAX_COORDINATE_PX)]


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

    @app.exception_handler(404)
    def disown(request: Request, _: Exception) -> Response:
        return make_notice(request, 404, "There is no such page, slide or patch. Reload the viewer's own address.")

    _add_pictures(app, session)
    _add_maps(app, session)
    _add_lists(app, session)
    _add_changes(app, session)
    return app


def _within(index: int, count: int) -> int:
    if not 0 <= index < count:
        raise HTTPException(404)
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


def _add_maps(app: FastAPI, session: Session) -> None:
    def find(slide: int) -> int:
        return _within(slide, len(session.slides))

    @app.get("/api/slides/{slide}/corners")
    def corners(slide: int) -> Response:
        session.embedder.focus = find(slide)  # a page asks for these as it opens a slide
        return Response(pack_corners(session, slide), media_type="application/octet-stream")

    @app.get("/api/slides/{slide}/overlay")
    def overlay(slide: int, shown: Target = None, from_model: bool = False) -> Response:
        planes = pack_overlay(session, find(slide), shown, from_model)
        return Response(planes, media_type="application/octet-stream")

    # These two return a response, since FastAPI would otherwise walk through every coordinate.
    @app.get("/api/slides/{slide}/fine")
    def fine(
        slide: int,
        x: Position,
        y: Position,
        width: Length,
        height: Length,
        shown: Target = None,
        from_model: bool = False,
    ) -> Response:
        return _JsonResponse(describe_fine_map(session, find(slide), (x, y, width, height), shown, from_model))

    @app.get("/api/slides/{slide}/shapes")
    def shapes(slide: int) -> Response:
        return _JsonResponse(describe_shapes(session, find(slide)))

    @app.get("/api/slides/{slide}/areas")
    def areas(slide: int, from_model: bool = False) -> Json:
        mm2, by, complete = session.screen.measure_areas(session.history.now, find(slide), from_model)
        return {"mm2": mm2, "by": by, "complete": complete}


def _add_lists(app: FastAPI, session: Session) -> None:
    app.get("/api/setup")(lambda: describe_setup(session))
    app.get("/api/state")(lambda: describe_state(session))
    app.get("/api/accuracy")(lambda: describe_accuracy(session))

    @app.get("/api/suggestions")
    def suggestions(count: Count = 12, keep: Annotated[list[int] | None, Query(max_length=MAX_LISTED)] = None) -> Json:
        """The page names in `keep` the patches that it already shows, which stay first unless they are done."""
        now = session.history.now
        kept = np.array([_within(row, len(session.pool)) for row in keep or ()], np.int64)
        kept = kept[~now.labelled[kept] & ~now.skipped[kept]]
        rows = np.concatenate([kept, session.learner.suggest(count - len(kept), kept)])
        return {"patches": describe_unseen(session, rows)}

    @app.get("/api/patches/{row}/similar")
    def similar(row: int, count: Count = 60, unlabelled: bool = False) -> Json:
        rows, cosines = session.learner.find_similar(_within(row, len(session.pool)), count, unlabelled)
        query, *hits = describe_predicted(session, np.append(row, rows))
        hits = [hit | {"similarity": cosine} for hit, cosine in zip(hits, cosines.tolist(), strict=True)]
        return {"query": query, "patches": hits}

    @app.get("/api/patches")
    def patches(only: Filter = "all", target: Target = None, start: int = 0, count: Count = 60) -> Json:
        return list_patches(session, only, target, start, count)


def _add_changes(app: FastAPI, session: Session) -> None:
    @app.post("/api/changes")
    def apply(change: Change) -> Json:
        applied = session.changes.apply(change)
        described = applied and describe_change(session, applied)
        return {"change": described, "state": describe_state(session)}

    @app.post("/api/model")
    def model() -> Json:
        written = save_model(session)
        return {"path": str(written.paths[0]), "command": written.command, "notes": written.notes}

    @app.post("/api/export")
    def export() -> Json:
        now = session.history.now
        written = export_labels(session, now)
        return {
            "labels": int(np.count_nonzero(now.labelled)),
            "shapes": sum(len(drawing.shapes) for drawing in now.drawings),
            "paths": list(map(str, written.paths)),
            "command": written.command,
            "notes": written.notes,
        }

"""Who may ask, how much they may send, and what the page may load."""

import html
import re
import secrets

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_REQUEST_BYTES = 1 << 20
OLD_ADDRESS = (
    "This address is out of date, or cut short. Each start of the viewer has a new one: open the whole address that "
    "“fewpatch view” printed last."
)

# Any port, so that a tunnel works. A name of another's that was pointed at this machine does not.
_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?")
_OPENSEADRAGON_STYLE = "'sha256-9xTiqzfwFaL2SGb1rmr8gysEwVVjIvqWAgmZgqFqpEE='"  # the one rule that it injects
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_OPENSEADRAGON_STYLE}; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # no tissue stays in the browser's folders
}


def make_notice(request: Request, status: int, message: str) -> Response:
    """A refusal: JSON for the page's own requests, and otherwise a plain page."""
    if request.scope["path"].startswith("/api/"):
        return JSONResponse({"detail": message}, status)
    page = (
        f'<!doctype html><html lang="en"><title>fewpatch</title><h1>fewpatch</h1><p>{html.escape(message)}</p></html>'
    )
    return HTMLResponse(page, status)


class Guard:
    """Lets a request through only with the token, save for the package's own scripts and style under /static/.

    The token is never a cookie, since browsers send cookies to every port of a host.
    """

    def __init__(self, app: ASGIApp, token: str) -> None:
        self._app, self._token = app, token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        request = Request(scope)
        refusal = self._refusal(request)
        app = self._app if refusal is None else make_notice(request, *refusal)
        await app(scope, receive, send_guarded)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        host = request.headers.get("host", "")
        if not _HOST.fullmatch(host) or request.headers.get("origin", f"http://{host}") != f"http://{host}":
            return 403, "The viewer answers only its own page, on this computer."
        is_public = request.method == "GET" and request.scope["path"].startswith("/static/")
        if not is_public and not secrets.compare_digest(request.query_params.get("token", "").encode(), self._token):
            return 403, OLD_ADDRESS
        if "transfer-encoding" in request.headers:
            return 411, "A request must state its length."
        if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
            return 413, f"A request may hold at most {MAX_REQUEST_BYTES:,} bytes."
        return None

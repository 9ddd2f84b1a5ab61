"""Serving a session on this computer only."""

import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn
from threadpoolctl import threadpool_limits

from fewpatch.errors import InputError
from fewpatch.viewer.guard import Guard
from fewpatch.viewer.routes import make_app
from fewpatch.viewer.session import Session

LOOPBACK = "127.0.0.1"


def listen(port: int | None) -> socket.socket:
    """A socket on loopback, at any free port for None."""
    try:
        listener = socket.create_server((LOOPBACK, port or 0))
    except (OSError, OverflowError):
        raise InputError(f"--port {port}: it is in use, or not allowed. Choose another, or leave it out.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each small reply waits 40 ms
    return listener


@contextmanager
def serving(session: Session, listener: socket.socket) -> Iterator[str]:
    """Embed and serve in threads while the block runs, and yield the address, which holds a new token."""
    token = secrets.token_urlsafe(24)
    config = uvicorn.Config(
        Guard(make_app(session), token),
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=3,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="fewpatch-server", daemon=True)
    address = f"http://{LOOPBACK}:{listener.getsockname()[1]}/?token={token}"
    # Embedding keeps every core busy, and NumPy's threads would then spend their time waiting for each other.
    with threadpool_limits(1, user_api="blas"), session.working():
        thread.start()
        try:
            yield address
        finally:
            server.should_exit = True
            session.trainer.cancel()  # a request to save may be waiting for it
            thread.join()

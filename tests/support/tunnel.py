"""A forwarded loopback port, like an SSH tunnel's, that a test can cut and restore."""

import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Tunnel(socketserver.ThreadingTCPServer):
    """Use it in a `with` block. `lead_to(address)` gives the address of a viewer through it."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self._far_port, self._sockets, self._lock = None, set(), threading.Lock()
        self._is_cut, self._fatal_request = False, None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.cut()
        self.shutdown()
        self.server_close()

    def lead_to(self, address):
        self._far_port = urlsplit(address).port
        return address.replace(f":{self._far_port}/", f":{self.server_address[1]}/")

    def cut(self):
        with self._lock:
            self._is_cut = True
            _hang_up(*self._sockets)

    def cut_before_reply(self, request):
        """Let the next request that starts with these bytes reach the server, and cut as its reply comes."""
        self._fatal_request = request

    def restore(self):
        self._is_cut, self._fatal_request = False, None

    def finish_request(self, near, _):
        with self._lock:
            if self._is_cut:
                return
            self._sockets.add(near)
        doomed = threading.Event()
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._far_port)) as far:
            replies = threading.Thread(target=self._carry, args=(far, near, doomed), daemon=True)
            replies.start()
            self._carry(near, far, doomed)
            replies.join()
        with self._lock:
            self._sockets.remove(near)

    def _carry(self, source, destination, doomed):
        with suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 16):
                if self._fatal_request and data.startswith(self._fatal_request):
                    doomed.set()
                if doomed.is_set() and data.startswith(b"HTTP/"):
                    self.cut()
                destination.sendall(data)
        _hang_up(source, destination)


def _hang_up(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)

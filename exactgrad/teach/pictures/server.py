"""The server of the page to play with. It answers this machine only, and reads no user's file."""

import sys
from contextvars import copy_context
from functools import cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Lock
from typing import Any
from urllib.parse import parse_qsl

from exactgrad.errors import ArgumentError, ExactGradError
from exactgrad.teach.lessons import LESSONS
from exactgrad.teach.pictures.page import course_html
from exactgrad.teach.pictures.playground import EXAMPLES, Sheet, playground_html, refusal_html

LOOPBACK = "127.0.0.1"
_PATIENCE = 10  # seconds, for a silent connection and for the request before this one
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "Referrer-Policy": "no-referrer",
}


class PageServer(ThreadingHTTPServer):
    """Threads keep a browser's idle connections from blocking it; one computes at a time."""

    def __init__(self, port: int = 0, start: Sheet | None = None) -> None:
        self.start = start or next(iter(EXAMPLES.values()))
        self.computing = Lock()
        self.settings = copy_context()  # the order and the numerics, which a thread would lose
        try:
            super().__init__((LOOPBACK, port), _Handler)
        except OSError as error:
            raise ArgumentError(f"cannot listen on port {port}: {error.strerror}") from None
        self.url = f"http://{LOOPBACK}:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # the reader moved on
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: PageServer
    timeout = _PATIENCE

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if not self._names_this_server():
            self._reply(HTTPStatus.FORBIDDEN, f"Open {self.server.url} instead.", "plain")
        elif self.headers.get("Sec-Fetch-Dest", "document") != "document":
            # An icon, or another site's image or script: nobody would read the page.
            self._reply(HTTPStatus.NO_CONTENT, "", "plain")
        elif path not in ("/", "/lessons"):
            self._reply(HTTPStatus.NOT_FOUND, f"The page is at {self.server.url}", "plain")
        elif not self.server.computing.acquire(timeout=_PATIENCE):
            self._reply(HTTPStatus.SERVICE_UNAVAILABLE, "Busy: try again.", "plain")
        else:
            try:
                status, page = self.server.settings.run(self._page, path, query)
            finally:
                self.server.computing.release()
            self._reply(status, page, "html")

    def _names_this_server(self) -> bool:
        """Another site can point its own name at this machine, but cannot hide that name."""
        names, port = (LOOPBACK, "localhost"), self.server.server_port
        allowed = [f"{name}:{port}" for name in names] + list(names if port == 80 else ())
        hosts = self.headers.get_all("Host", [])
        return len(hosts) == 1 and hosts[0].lower() in allowed

    def _page(self, path: str, query: str) -> tuple[HTTPStatus, str]:
        if path == "/lessons":
            return HTTPStatus.OK, _course()
        typed = dict(parse_qsl(query, keep_blank_values=True))
        sheet = self.server.start
        if typed.keys() & set(Sheet._fields):
            sheet = Sheet(*(typed.get(name, "") for name in Sheet._fields))
        try:
            return HTTPStatus.OK, playground_html(sheet)
        except ExactGradError as error:
            return HTTPStatus.BAD_REQUEST, refusal_html(sheet, str(error))

    def _reply(self, status: HTTPStatus, text: str, kind: str) -> None:
        body = text.encode(errors="backslashreplace")
        content = {"Content-Type": f"text/{kind}; charset=utf-8", "Content-Length": str(len(body))}
        self.send_response(status)
        for name, value in (_HEADERS | content).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The terminal keeps showing the address."""


@cache
def _course() -> str:
    return course_html(list(LESSONS.values()))

"""Hands one trace to the Perfetto UI, over loopback.

The public UI may fetch plain HTTP only from 127.0.0.1:9001. When that port is taken, a page of our
own on another port embeds the UI and posts the trace to it, which it accepts from any local port.
"""

from __future__ import annotations

import contextlib
import getpass
import json
import os
import secrets
import shlex
import socket
import sys
import tempfile
import threading
import time
import webbrowser
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from kprof_trace.api.inputs import Inputs
from kprof_trace.errors import TraceError, file_error
from kprof_trace.formats.folders import converted_name
from kprof_trace.formats.pftrace import writer
from kprof_trace.formats.written import Written
from kprof_trace.model.number_sets import format_runs
from kprof_trace.model.timeline import Timeline
from kprof_trace.passes.enrich import inferred_steps
from kprof_trace.report import html
from kprof_trace.util.text import listing, printable

PUBLIC_UI = "https://ui.perfetto.dev"
_UI_PORT = 9001
_TIMEOUT_SECONDS, _GRACE_SECONDS = 600, 3
_CHUNK_BYTES = 1 << 20
_EXPANDED, _MOST_EXPANDED = "^(?!Allocations$|All.steps$|.*worker)", 2  # the groups to expand, for up to so many ranks


def run(
    inputs: Inputs, ui: str | None, *, explain: bool = False, step: int | None = None, finding: str | None = None
) -> tuple[TraceServer, Timeline]:
    """Return a server that has not started yet, and its trace.

    `explain` draws the explanation on the trace. The UI zooms to `step`, or to `finding`, which is a number or an id.
    """
    window = None
    if explain or finding is not None:
        from kprof_trace.api import explaining, hints

        # All the inputs are shown, as without `explain`, even if they are several runs.
        explained = explaining.run(replace(inputs, sources=[inputs.merged()]), hints.checked_hints())
        timeline, window = explained.drawn(), None if finding is None else explained.window_of(finding)
    else:
        timeline = inputs.load()
    if step is not None:
        window = _window_of_step(timeline, step, inputs.title)
    source = inputs.sources[0]
    name = converted_name(source.resolve()).name if isinstance(source, Path) else "trace.pftrace"
    return TraceServer(timeline, name, ui or PUBLIC_UI, _view(timeline, window)), timeline


def _window_of_step(timeline: Timeline, number: int, title: str) -> tuple[int, int]:
    steps = [step for _, part in inferred_steps.added(timeline).load() for step in part.steps]
    if not (wanted := [step for step in steps if step.number == number]):
        known = f"its steps are {listing(format_runs({step.number for step in steps}))}" if steps else "it has no steps"
        raise TraceError(f"{title}: has no step {number}; {known}")
    return min(step.start for step in wanted), max(step.end + step.queued_at_end for step in wanted)


def _view(timeline: Timeline, window: tuple[int, int] | None) -> str:
    """Return the parameters of the UI's address that expand tracks, and zoom. Many ranks stay one row each."""
    expanded = _EXPANDED if len(timeline.ranks) <= _MOST_EXPANDED else "^Findings$"
    commands = [{"id": "dev.perfetto.ExpandTracksByRegex", "args": [expanded]}]
    view: dict[str, object] = {"startupCommands": json.dumps(commands, separators=(",", ":"))}
    if window:
        # The UI ignores a window that reaches beyond the trace.
        times = [time for _, part in timeline.load() for time in part.span() or ()]
        margin = (window[1] - window[0]) // 50
        view |= {"visStart": max(window[0] - margin, min(times)), "visEnd": min(window[1] + margin, max(times))}
    return urlencode(view, quote_via=quote)


class TraceServer(ThreadingHTTPServer):
    def __init__(self, timeline: Timeline, name: str, ui: str, view: str) -> None:
        self.view = view
        self.ui, self.ui_origin = _checked_ui(ui)
        self.written, self.fetched = Written(), threading.Event()
        try:
            self.file = tempfile.TemporaryFile()  # noqa: SIM115
            self.written.size = sum(map(self.file.write, writer.encode(timeline, self.written)))
            self.file.flush()
        except OSError as error:
            raise file_error("the temporary folder (TMPDIR)", "be written", error) from None
        self.title = printable(name)
        self.page_path = f"/{secrets.token_urlsafe(12)}/"
        self.trace_path = self.page_path + quote(self.title, safe="")
        try:
            super().__init__(("127.0.0.1", _UI_PORT), _Handler)
        except OSError:
            super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.origin, self.embeds = f"http://127.0.0.1:{self.port}", self.port != _UI_PORT

    @property
    def link(self) -> str:
        if self.embeds:
            return self.origin + self.page_path
        return f"{self.ui}#!/?url={quote(self.origin + self.trace_path, safe=':/')}&{self.view}"

    def _start(self, browser: bool) -> None:
        """Start serving. Print the link, and open it, or say how to reach it from another machine."""
        threading.Thread(target=self.serve_forever, daemon=True).start()  # first, since a browser command may block
        print(self.link, flush=True)
        has_screen = sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
        if not (browser and has_screen and webbrowser.open(self.link)):
            forward = shlex.join(["ssh", "-N", "-L", f"{self.port}:127.0.0.1:{self.port}", _login()])
            print(f"If your browser is on another machine, first run there: {forward}", flush=True)

    def serve(self, browser: bool) -> None:
        """Serve until interrupted."""
        self._start(browser)
        print("Serving the trace until you press Ctrl-C.", file=sys.stderr, flush=True)
        threading.Event().wait()

    def serve_briefly(self, browser: bool, delays_exit: bool) -> None:
        """Serve in the background until the UI has the trace."""

        def wait() -> None:
            if self.fetched.wait(_TIMEOUT_SECONDS):
                time.sleep(_GRACE_SECONDS)
            self.close()

        self._start(browser)
        threading.Thread(target=wait, name="kprof_trace open", daemon=not delays_exit).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()
        self.file.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Stay quiet when a browser disconnects in mid-transfer."""


class _Handler(BaseHTTPRequestHandler):
    server: TraceServer

    def do_GET(self) -> None:
        server = self.server
        if server.embeds and self.path == server.page_path and self._is_local():
            values = {"title": server.title, "origin": server.ui_origin, "path": server.trace_path}
            page = html.render("embedded_ui.html", ui=f"{server.ui}#!/?{server.view}", **values).encode()
            self._begin("text/html; charset=utf-8", len(page))
            self.wfile.write(page)
        elif self._may_have_trace():
            self._begin("application/octet-stream", server.written.size)
            for offset in range(0, server.written.size, _CHUNK_BYTES):
                self.wfile.write(os.pread(server.file.fileno(), _CHUNK_BYTES, offset))
            server.fetched.set()

    do_POST = do_GET  # our own page posts, because only then does a browser state its origin

    def do_OPTIONS(self) -> None:
        if self._may_have_trace():
            self._begin("text/plain", 0)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _is_local(self) -> bool:
        """Guard against DNS rebinding: a site that points its own name at 127.0.0.1 still sends that name."""
        return self.headers.get("Host", "").rpartition(":")[0] in ("127.0.0.1", "localhost")

    def _may_have_trace(self) -> bool:
        server = self.server
        origins = [server.ui_origin, f"http://{self.headers.get('Host')}"] if server.embeds else [server.ui_origin]
        if self.path != server.trace_path:
            self.send_error(HTTPStatus.NOT_FOUND)
        elif not self._is_local() or self.headers.get("Origin") not in origins:
            self.send_error(HTTPStatus.FORBIDDEN)
        else:
            return True
        return False

    def _begin(self, kind: str, size: int) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", "no-store")
        if self.path == self.server.trace_path:
            self.send_header("Access-Control-Allow-Origin", self.server.ui_origin)
            self.send_header("Access-Control-Allow-Private-Network", "true")
        self.end_headers()


def _checked_ui(ui: str) -> tuple[str, str]:
    """Return the UI's page and its origin, as a browser writes it."""
    with contextlib.suppress(ValueError):
        url = urlsplit(ui)
        if url.scheme in ("http", "https") and url.hostname and ui.isascii() and ui.isprintable():
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            port = "" if url.port in (None, {"http": 80, "https": 443}[url.scheme]) else f":{url.port}"
            origin = f"{url.scheme}://{host}{port}"
            return origin + (url.path if url.path.endswith(".html") else url.path.rstrip("/") + "/"), origin
    raise TraceError(f"{ui!r} is not the address of a Perfetto UI, such as {PUBLIC_UI}")


def _login() -> str:
    with contextlib.suppress(KeyError, OSError):
        return f"{getpass.getuser()}@{socket.gethostname()}"
    return socket.gethostname()

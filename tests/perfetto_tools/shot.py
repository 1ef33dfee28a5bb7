"""Open a trace in the Perfetto UI, in headless Chromium, and save a screenshot."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import sys
import threading
from collections.abc import Iterator
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import Error as BrowserError
from playwright.sync_api import Page, sync_playwright

from .build import ui_build_directory

_CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_TRACE_URL_PATH = "/trace"
_DIALOG = ".pf-modal-dialog"
_IDLE_MILLISECONDS = 500

_LOADED_OR_FAILED_JS = """dialog =>
    document.querySelector(dialog) || (window.app?.trace && !app.isLoadingTrace)"""
_EXPAND_JS = """() => app.commands.runCommand("dev.perfetto.ExpandAllGroups")"""
_SELECT_JS = """async sql => {
    const rows = (await app.trace.engine.query(sql)).iter({id: 0});
    if (!rows.valid()) return false;
    await app.trace.selection.selectSqlEvent("slice", rows.id, {scrollToSelection: true});
    return true;
}"""
_ZOOM_JS = """([start, end]) => {
    const timeline = app.trace.timeline;
    const TimeSpan = timeline.visibleWindow.constructor;
    timeline.updateVisibleTimeHP(TimeSpan.fromTime(BigInt(start), BigInt(end)));
}"""


class ScreenshotError(RuntimeError):
    """The UI could not show what was asked for."""


def take_screenshot(
    trace: Path,
    output: Path,
    *,
    expand: bool = False,
    select: str | None = None,
    zoom: tuple[int, int] | None = None,
    size: tuple[int, int] = (1600, 900),
    timeout_seconds: float = 120,
) -> None:
    """Save the UI's view of `trace`; if the UI shows a dialog, save that and raise."""
    if not trace.is_file():
        raise ScreenshotError(f"no such trace: {trace}")
    with serve_ui(trace) as origin, open_page(origin, size) as page:
        page.set_default_timeout(timeout_seconds * 1000)
        page.goto(f"{origin}/#!/?url={origin}{_TRACE_URL_PATH}&hideSidebar=true")
        page.wait_for_function(_LOADED_OR_FAILED_JS, arg=_DIALOG)
        try:
            _settle(page)
            if expand:
                page.evaluate(_EXPAND_JS)
            if select is not None:
                _select_slice(page, select)
            if zoom is not None:
                # Passed as text because JavaScript numbers cannot hold 64-bit timestamps.
                page.evaluate(_ZOOM_JS, [str(timestamp) for timestamp in zoom])
            _settle(page)
        finally:
            page.screenshot(path=output, animations="disabled")


def _select_slice(page: Page, name: str) -> None:
    escaped = name.replace("'", "''")
    if not page.evaluate(_SELECT_JS, f"select id from slice where name = '{escaped}' order by ts limit 1"):
        raise ScreenshotError(f"no slice is named {name!r}")
    _settle(page)


def _settle(page: Page) -> None:
    """Wait for pending queries and redraws, then fail if a dialog is open."""
    dialog = page.locator(_DIALOG)
    if not dialog.count():
        page.evaluate("() => raf.scheduleFullRedraw()")
        page.evaluate("milliseconds => waitForPerfettoIdle(milliseconds)", _IDLE_MILLISECONDS)
    if dialog.count():
        raise ScreenshotError(f"the UI shows a dialog:\n{dialog.first.inner_text()[:1000]}")


@contextlib.contextmanager
def serve_ui(trace: Path) -> Iterator[str]:
    """Serve the UI and one trace on a free loopback port, and yield the origin."""
    ui_directory = str(ui_build_directory())

    class Handler(SimpleHTTPRequestHandler):
        def translate_path(self, path: str) -> str:
            self.directory = ui_directory
            return str(trace) if path == _TRACE_URL_PATH else super().translate_path(path)

        def log_message(self, format: str, *args: object) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextlib.contextmanager
def open_page(origins: str | tuple[str, ...], size: tuple[int, int]) -> Iterator[Page]:
    """Yield a browser page that can reach these origins and nothing else."""
    allowed = tuple(f"{origin}/" for origin in ((origins,) if isinstance(origins, str) else origins))
    chromium = shutil.which("chromium")
    if chromium is None:
        raise ScreenshotError("chromium is not on PATH")
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS) as browser,
    ):
        context = browser.new_context(viewport={"width": size[0], "height": size[1]}, service_workers="block")
        # This also stops the UI from attaching to a trace processor on another local port.
        context.route(
            lambda url: not url.startswith(allowed) or url.endswith(":9001/status"), lambda route: route.abort()
        )
        context.add_init_script("localStorage.setItem('cookieAck', 'true')")
        yield context.new_page()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("output", type=Path, help="the PNG file to write")
    parser.add_argument("--expand", action="store_true", help="expand every track group")
    parser.add_argument("--select", metavar="NAME", help="select the first slice with this name")
    parser.add_argument("--zoom", nargs=2, type=int, metavar=("START_NS", "END_NS"), help="show this range")
    parser.add_argument("--size", nargs=2, type=int, metavar=("WIDTH", "HEIGHT"), default=(1600, 900))
    parser.add_argument("--timeout", type=float, metavar="SECONDS", default=120, help="limit for loading")
    options = parser.parse_args()
    if options.zoom and options.zoom[0] >= options.zoom[1]:
        parser.error("--zoom needs START_NS < END_NS")
    try:
        take_screenshot(
            options.trace,
            options.output,
            expand=options.expand,
            select=options.select,
            zoom=options.zoom,
            size=options.size,
            timeout_seconds=options.timeout,
        )
    except (OSError, BrowserError, ScreenshotError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

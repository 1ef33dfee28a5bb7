"""`kprof open`, in Chromium."""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import pytest

import kprof_trace as kp
from tests.perfetto_tools import shot
from tests.support import kernel, kprof, need, step, write

MARKUP = "</script><b>"
pytestmark = pytest.mark.xdist_group("port 9001")


def trace_file(path, scale=1):
    events = [
        kernel(MARKUP, 10, 20 * scale, bytes=9000, flops=5000),
        kernel("$\\frac$ gemm", 70, 9, bytes=10, flops=90),
    ]
    return write(path, [*events, step(0, 1, 59), step(1, 60, 40)])


@contextlib.contextmanager
def opened(source, *flags):
    """Run `kprof open` with no screen, and yield the link and the line after it."""
    command = [sys.executable, "-m", "kprof_trace", "open", source, *flags]
    environment = {
        key: value for key, value in os.environ.items() if key not in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")
    }
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=environment, preexec_fn=allow_interrupt
    ) as job:
        try:
            yield job.stdout.readline().strip(), job.stdout.readline()
        finally:
            job.send_signal(signal.SIGINT)
    assert job.returncode == 0


def allow_interrupt():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored


def fetch(url, **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as connection:
        connection.request("GET", parts.path, headers=headers)
        reply = connection.getresponse()
        return reply.status, reply.getheader("Access-Control-Allow-Origin"), reply.read()


@pytest.mark.parametrize("port_taken", [False, True])
def test_open_shows_a_trace_in_the_real_ui(tmp_path, port_taken):
    need("chromium")
    source = trace_file(tmp_path / 'my "run" #1.json')
    with contextlib.ExitStack() as stack:
        if port_taken:
            stack.enter_context(socket.create_server(("127.0.0.1", 9001)))
        ui = stack.enter_context(shot.serve_ui(tmp_path / "unused"))
        link, advice = stack.enter_context(opened(source, "--ui", ui, "--at-step", "1"))
        served = urlsplit(link if port_taken else link.partition("?url=")[2].partition("&")[0])
        assert (served.hostname, served.port == 9001) == ("127.0.0.1", not port_taken)
        assert f"ssh -N -L {served.port}:127.0.0.1:{served.port} " in advice
        page = stack.enter_context(shot.open_page((ui, f"http://{served.netloc}"), (1300, 900)))
        page.goto(link)
        frame = page.frames[-1]
        frame.wait_for_function("() => window.app?.trace && !app.isLoadingTrace", timeout=120_000)
        query = "async sql => (await app.trace.engine.query(sql)).firstRow({name: 'str'}).name"
        assert frame.evaluate(query, "select name from slice where category = 'kernel' order by dur desc") == MARKUP
        is_expanded = "() => app.trace.workspace.flatTracks.some(one => one.name === 'GPU 0' && one.expanded)"
        frame.wait_for_function(is_expanded, timeout=30_000)
        frame.wait_for_function("() => app.trace.timeline.visibleWindow.start.toTime() > 50_000n", timeout=30_000)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--at-step", "has no step 7; its steps are 0, 1"), ("--at-finding", "has no finding '7'; its findings are")],
)
def test_a_place_that_the_trace_lacks_is_an_error(tmp_path, flag, message):
    assert message in kprof("open", trace_file(tmp_path / "a.json"), flag, 7, status=2).stderr


def test_only_that_trace_is_served_and_only_to_the_ui(tmp_path):
    source, ui = trace_file(tmp_path / "a.json"), "https://ui.perfetto.dev"
    with opened(source) as (link, _):
        assert link.startswith(f"{ui}/#!/?url=http://127.0.0.1:9001/")
        url = unquote(link.partition("?url=")[2].partition("&")[0])
        assert fetch(url, Origin=ui) == (200, ui, kp.load(source).save(tmp_path / "a.pftrace").read_bytes())
        refused = [
            fetch(url),
            fetch(url, Origin="https://other.example"),
            fetch(url, Origin=ui, Host="other.example:9001"),
        ]
        refused += [fetch(other, Origin=ui) for other in ("http://127.0.0.1:9001/a.json", url.rpartition("/")[0] + "/")]
        assert [reply[:2] for reply in refused] == [(403, None)] * 3 + [(404, None)] * 2
    assert "is not the address of a Perfetto UI" in kprof("open", source, "--ui", "perfetto", status=2).stderr


def test_a_script_that_opens_a_trace_waits_for_the_fetch(tmp_path):
    source = "import sys, kprof_trace as kp; kp.load(sys.argv[1]).open(browser=False)"
    with subprocess.Popen(
        [sys.executable, "-c", source, trace_file(tmp_path / "a.json")], stdout=subprocess.PIPE, text=True
    ) as job:
        url = job.stdout.readline().strip().partition("?url=")[2].partition("&")[0]
        assert (fetch(url, Origin="https://ui.perfetto.dev")[0], job.wait(30)) == (200, 0)

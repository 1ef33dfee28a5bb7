"""`%%kprof`, in a real kernel."""

import re
import sys
import urllib.request
from collections import defaultdict

import pytest
from jupyter_client.manager import start_new_kernel

import kprof_trace as kp
from tests.perfetto_tools import shot
from tests.support import Seen, need, run, script

pytestmark = pytest.mark.xdist_group("port 9001")
CELL = """
import time
for _ in range(3):
    with kp.annotate("load batch </p><b>"):
        time.sleep(0.1)
    kp.step()
answer = 6
answer * 7
"""


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernel")
    manager, client = start_new_kernel(cwd=folder)

    def execute(code):
        outputs = defaultdict(list)
        reply = client.execute_interactive(
            code, timeout=120, output_hook=lambda message: outputs[message["msg_type"]].append(message["content"])
        )
        outputs["said"] = "".join(output["text"] for output in outputs["stream"])
        return reply["content"]["status"], outputs

    execute.folder = folder
    assert execute("%load_ext kprof_trace\nimport kprof_trace as kp")[0] == "ok"
    yield execute
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_a_cell_runs_as_usual_and_is_explained_with_a_link(execute, tmp_path):
    status, outputs = execute(f"%%kprof -o 'my cell.pftrace'  # a comment{CELL}")
    assert (status, outputs["execute_result"][0]["data"]["text/plain"]) == ("ok", "42")
    assert execute("answer")[1]["execute_result"][0]["data"]["text/plain"] == "6"
    (shown,) = (output["data"] for output in outputs["display_data"])
    verdict = kp.explain(execute.folder / "my cell.pftrace").to_dict()["verdict"]
    assert "Input-bound" in verdict and verdict in shown["text/html"] and "<b>" not in shown["text/html"]
    link = re.search(r'href="(https://ui.perfetto.dev/#!/\?url=(http://127.0.0.1:9001/[^"&]+))&', shown["text/html"])
    assert link[1] in shown["text/plain"]
    with urllib.request.urlopen(
        urllib.request.Request(link[2], headers={"Origin": "https://ui.perfetto.dev"})
    ) as reply:
        (tmp_path / "served.pftrace").write_bytes(reply.read())
    assert len(Seen(tmp_path / "served.pftrace").named("load batch </p><b>")) == 3


def test_the_link_works_where_the_kernel_cannot_be_reached(execute, tmp_path):
    need("chromium")
    with shot.serve_ui(tmp_path / "unused") as ui, shot.open_page(ui, (1300, 900)) as page:
        html = execute(f"%%kprof --ui {ui}{CELL}")[1]["display_data"][0]["data"]["text/html"]
        page.route(f"{ui}/notebook", lambda route: route.fulfill(body=html, content_type="text/html"))
        page.goto(f"{ui}/notebook")
        with page.expect_popup() as opening:
            page.click("text=Open in Perfetto")
        opening.value.wait_for_function("() => window.app?.trace && !app.isLoadingTrace", timeout=120_000)
        query = "async sql => Number((await app.trace.engine.query(sql)).firstRow({n: 0}).n)"
        assert opening.value.evaluate(query, "select count(*) n from slice where name glob 'load batch*'") == 3


def test_errors(execute):
    status, outputs = execute("%%kprof -o failed.pftrace\nkp.mark('here')\n1 / 0")
    assert (status, [error["ename"] for error in outputs["error"]]) == ("error", ["ZeroDivisionError"])
    assert Seen(execute.folder / "failed.pftrace").one("here")
    for flags, cause in (("--steps soon", "soon"), ("-o missing/a.pftrace", "missing"), ("--what", "--what")):
        status, outputs = execute(f"%%kprof {flags}\nran = True")
        assert (status, outputs["error"]) == ("error", []) and cause in outputs["said"]
    assert execute("ran")[0] == "error"


def test_ipython_in_a_terminal_exits_at_once(tmp_path):
    job = script(tmp_path, "%load_ext kprof_trace\nget_ipython().run_cell('%%kprof\\nsum(range(99))')", "job.ipy")
    said = run(sys.executable, "-m", "IPython", job, cwd=tmp_path, env={"IPYTHONDIR": str(tmp_path)}, timeout=60).stdout
    assert "-bound: " in said and "Open in Perfetto: http" in said

"""The HTML report, in Chromium with no network."""

import contextlib
import io
import json
import re
import statistics
import unicodedata
from collections import defaultdict
from time import sleep

import pypdf
import pytest
import torch

import kprof_trace as kp
from kprof_trace.util.text import duration
from tests.perfetto_tools import shot
from tests.support import kernel, kprof, launch, need, public, python, span, step, write

HOSTILE = '</script><b>x</b><a href="//a.example">&amp; $x$ %{y}'
pytestmark = pytest.mark.xdist_group("report")


def rank_file(folder, rank, slowdown=1):
    """Three steps of two modules, and an all-reduce to which rank 1 comes 300 µs late in the second."""
    events = []
    for number in range(3):
        start, ids = 1000 + 2000 * number, 10 * number
        matrices = {"Input Dims": [[256, 256], [256, 256]], "Input type": ["float", "float"]}
        late = 300 * (number == 1)
        events += [
            step(number, start, 2000),
            span("nn.Module: Net_0", start + 10, 200, "python_function"),
            span(f"nn.Module: {HOSTILE}", start + 20, 100, "python_function"),
            span("aten::mm", start + 30, 20, **matrices),
            launch(start + 35, ids + 1),
            kernel(f"{HOSTILE} gemm", start + 50, 200 * slowdown, ids + 1),
            span("aten::relu", start + 150, 20, **{"Input Dims": [[256, 256]], "Input type": ["float"]}),
            launch(start + 155, ids + 2),
            kernel("relu_kernel", start + 700, 100, ids + 2),
            launch(start + 900 + late * rank, ids + 3),
            kernel("ncclDevKernel_AllReduce", start + 1000 + late * rank, 50 + late * (1 - rank), ids + 3),
        ]
        facts = {"Device Type": 1, "Device Id": 0, "Addr": 64 + number, "Bytes": 10**6}
        facts["Total Allocated"] = (number + 1) * 10**6
        events.append(span("[memory]", start + 32, 0, "cpu_instant_event", **facts) | {"ph": "i"})
    devices = [{"id": 0, "name": "NVIDIA H100 80GB HBM3"}]
    return write(folder / f"rank{rank}.json", events, distributedInfo={"rank": rank}, deviceProperties=devices)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    need("chromium")
    with shot.open_page(tmp_path_factory.getbasetemp().as_uri(), (1300, 900)) as page:
        yield page.context


@pytest.fixture
def opened(browser, tmp_path):
    """Open a command's page. It must ask for nothing, and the console must stay empty."""
    problems = []
    with contextlib.closing(browser.new_page()) as page:
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or problems.append(request.url))

        def open_page(*arguments):
            figures = json.loads(kprof(*arguments, "--json", "--html", tmp_path / "report.html").stdout)
            page.goto((tmp_path / "report.html").as_uri())
            until(page, "[...document.querySelectorAll('.plot')].every(plot => plot.querySelector('svg'))")
            return page, figures

        yield open_page
        assert page.locator("a, img, b").count() == 0
    assert problems == []


def until(page, condition):
    """Playwright's own wait evaluates text in the page, which the page's policy forbids."""
    for _ in range(600):
        if page.evaluate(condition):
            return
        page.wait_for_timeout(50)
    pytest.fail(f"it never came to be that {condition}")


def charts(page):
    return page.eval_on_selector_all("#charts > section", "sections => sections.map(section => section.id)")


def drawn(page, chart):
    return page.eval_on_selector(f"#{chart} .plot", "plot => plot.data")


def point_at(page, locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    page.mouse.move(0, 0)
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def hovered(page, chart, locator):
    point_at(page, locator)
    return page.locator(f"#{chart} .tip").text_content()


@pytest.mark.parametrize("command", ["summary", "explain"])
def test_it_opens_with_the_verdict_and_its_charts_have_the_figures(opened, tmp_path, command):
    paths = [rank_file(tmp_path, rank) for rank in (0, 1)]
    page, _ = opened(command, *paths)
    why = kp.explain(paths).to_dict()
    assert page.locator("h1").text_content() == "rank0.json and 1 more"
    assert page.locator("#verdict").text_content() == why["verdict"]
    titles = [f"{number}. {found['title']}" for number, found in enumerate(why["findings"], 1)]
    assert page.locator("#findings h3").all_text_contents() == titles != []
    assert charts(page) == ["steps", "ranks", "flame", "roofline", "bandwidth", "collectives", "memory", "peak"]

    heights = [sum(bars) for bars in zip(*(kind["y"] for kind in drawn(page, "steps")), strict=True)]
    assert heights == pytest.approx([2, 2, 2])
    assert drawn(page, "ranks")[0]["z"] == [[0, 0.3, 0], [0, 0, 0]]
    page.select_option("#ranks select", "Compute")
    assert drawn(page, "ranks")[0]["z"] == [[0.3] * 3] * 2
    roof, points, _ = drawn(page, "roofline")
    assert (points["x"], points["y"]) == (pytest.approx([2 * 256 / 12]), pytest.approx([2 * 256**3 / 200e3]))
    assert "3,350 GB/s" in roof["name"]
    assert {one["name"]: one["x"] for one in drawn(page, "collectives")} == {
        "transfer": [0.3],
        "waiting for a late rank": [0.3],
    }
    layers = [one["y"] for one in drawn(page, "memory") if one.get("stackgroup")]
    assert list(map(sum, zip(*layers, strict=True))) == [1, 2, 3]


def test_hovering_names_a_point_and_clicking_goes_from_module_to_operator_to_kernel(opened, tmp_path):
    page, _ = opened("explain", *(rank_file(tmp_path, rank) for rank in (0, 1)))
    assert "mm(f32[256,256], f32[256,256])" in hovered(page, "roofline", page.locator("#roofline .point").first)
    assert "Rank 0, step 1" in hovered(page, "ranks", page.locator("#ranks .nsewdrag")).replace("Rank 1", "Rank 0")
    assert "Step 0: 2 ms" in hovered(page, "steps", page.locator("#steps .point").first)

    way = ["all"]
    for name, time in (("Net_0", "1.8 ms"), (HOSTILE, "1.2 ms"), ("aten::mm", "1.2 ms"), (f"{HOSTILE} gemm", "1.2 ms")):
        block = page.locator("#flame .slice", has=page.get_by_text(name, exact=True)).locator("path")
        assert name in hovered(page, "flame", block)
        page.mouse.down()
        page.mouse.up()
        way.append(name)
        until(page, f"document.querySelectorAll('#flame nav button').length === {len(way)}")
        assert page.locator("#flame nav button").all_text_contents() == way
        assert page.locator("#flame .about").text_content().startswith(f"{name}: {time} in ")
    page.click("#flame nav button >> text=Net_0")
    page.click("#flame td button >> text=aten::relu")
    assert page.locator("#flame td button").all_text_contents() == ["relu_kernel"]


def test_tables_sort_and_search_over_more_rows_than_they_show(opened, tmp_path):
    events = [kernel(f"k{number}", 10_000 * (number + 1), 1 + number) for number in range(3000)]
    page, _ = opened("summary", write(tmp_path / "a.json", [*events, kernel(HOSTILE, 5, 0.5)]))
    assert charts(page) == ["steps", "flame"]
    table = page.get_by_label("Kernels", exact=True)
    names = table.locator("tbody td:first-child")
    assert names.all_text_contents() == [f"k{number}" for number in range(2999, 2987, -1)]
    table.locator("th button", has_text="total ms").dblclick()
    assert names.all_text_contents()[:2] == [HOSTILE, "k0"]
    table.get_by_text("Show more of 3,001 rows").click()
    assert names.count() == 212
    page.fill("input", "</SCRIPT")
    assert names.all_text_contents() == [HOSTILE]

    assert page.locator("#flame .slice").count() < 30
    page.click("#flame td button >> text=2,993 smaller")
    assert page.locator("#flame td button").first.text_content() == "k2991"


def test_it_follows_a_dark_theme_and_fits_a_phone(opened, tmp_path):
    page, _ = opened("explain", *(rank_file(tmp_path, rank) for rank in (0, 1)))
    colours = "() => [getComputedStyle(document.body).color, document.querySelector('#steps .xtick text').style.fill]"
    light = page.evaluate(colours)
    page.emulate_media(color_scheme="dark")
    until(page, f"({colours})()[1] !== '{light[1]}'")
    dark = page.evaluate(colours)
    assert light[0] == light[1] != dark[0] == dark[1]
    page.set_viewport_size({"width": 360, "height": 700})
    until(page, "document.documentElement.scrollWidth <= 360")


def test_a_filter_narrows_the_kernels_and_not_the_verdict(opened, tmp_path):
    path = rank_file(tmp_path, 0)
    page, _ = opened("summary", path, "--filter", "relu")
    assert page.locator("#verdict").text_content() == kp.explain(path).to_dict()["verdict"]
    assert page.locator("#flame .about").text_content().startswith("all: 300 µs in 3 kernel runs")


def test_a_trace_with_nothing_to_explain_has_a_page_that_says_so(opened, tmp_path):
    page, _ = opened("summary", write(tmp_path / "a.json", [{"ph": "C", "name": "n", "ts": 1, "args": {"v": 1}}]))
    assert charts(page) == [] and "nothing to explain" in page.locator("#verdict").text_content()


def test_a_comparison(opened, tmp_path):
    (tmp_path / "after").mkdir()
    page, _ = opened("compare", rank_file(tmp_path, 0), rank_file(tmp_path / "after", 0, 2), "--fail-above", 5)
    assert page.locator("#verdict").text_content() == "The gate at 5% passed."
    assert charts(page)[:2] == ["steps", "by-kernel"]
    assert [(one["name"], one["x"]) for one in drawn(page, "by-kernel")] == [("unconfirmed", [0.2])]
    assert page.locator("#by-kernel .annotation").text_content() == f"{HOSTILE[:28]}…{HOSTILE[-14:]} gemm"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("real/param/dlrm_8rank", ["steps", "ranks", "flame", "roofline", "bandwidth", "collectives"]),
        ("real/tracelens/qwen_h100.json.gz", ["steps", "flame", "roofline", "bandwidth", "memory", "peak"]),
        ("foreign/nsys/nccl_2gpu_2026_2.sqlite.gz", ["steps", "ranks", "flame", "collectives"]),
    ],
)
def test_public_traces(opened, name, expected):
    page, summary = opened("summary", public(name))
    assert charts(page) == expected
    assert drawn(page, "flame")[0]["values"][0] == summary["totals"]["total_ns"]


LOOKS = pytest.mark.parametrize(("width", "theme"), [(1280, "light"), (1280, "dark"), (360, "light"), (360, "dark")])


def two_ranks(opened, folder, width=1280, theme="light"):
    page, figures = opened("explain", *(rank_file(folder, rank) for rank in (0, 1)))
    page.emulate_media(color_scheme=theme)
    page.set_viewport_size({"width": width, "height": 800})
    until(page, f"document.documentElement.scrollWidth <= {width} && drawnWidth === document.body.clientWidth")
    return page, figures


@LOOKS
def test_every_label_lies_inside_its_chart(opened, tmp_path, width, theme):
    page, _ = two_ranks(opened, tmp_path, width, theme)
    for chart in charts(page):
        plot, tip, seen = page.locator(f"#{chart} .plot"), page.locator(f"#{chart} .tip"), 0
        marks = plot.locator(".point path, path.point, .slice path").all() or [plot.locator(".nsewdrag")]
        for mark in (mark for mark in marks[:: len(marks) // 3 + 1] if mark.is_visible()):
            point_at(page, mark)
            page.wait_for_timeout(60)
            if inner := tip.bounding_box():
                outer, seen = plot.bounding_box(), seen + 1
                for at, size in (("x", "width"), ("y", "height")):
                    assert outer[at] - 1 <= inner[at] <= outer[at] + outer[size] - inner[size] + 1, chart
        assert seen or chart == "memory", chart  # whose middle may be far from any line


@LOOKS
def test_tab_reaches_every_control_and_a_printed_page_loses_nothing(opened, tmp_path, width, theme):
    page, figures = two_ranks(opened, tmp_path, width, theme)
    controls = "[...document.querySelectorAll('button, input, select, summary')].filter(one => one.checkVisibility())"
    page.evaluate("addEventListener('focusin', ({target}) => target.dataset.reached = 1)")
    for _ in range(page.evaluate(f"{controls}.length")):
        page.keyboard.press("Tab")
    assert page.evaluate(f"{controls}.filter(one => !one.dataset.reached).length") == 0
    page.locator("#steps .legend button").first.press("Enter")
    assert "compute" not in [one["name"] for one in drawn(page, "steps")]

    printed = "".join("".join(one.extract_text().split()) for one in pypdf.PdfReader(io.BytesIO(page.pdf())).pages)
    cells = page.evaluate("report.tables.flatMap(table => table.columns.flatMap(column => column.cells))")
    wanted = [figures["verdict"], *page.locator("h2").all_text_contents(), *cells]
    assert [
        text for text in wanted if "".join(text.split()) not in unicodedata.normalize("NFKC", printed) + printed
    ] == []


def test_search_takes_names_as_they_are_pasted_and_back_leaves_the_flame_graph_a_level(opened, tmp_path):
    page, _ = two_ranks(opened, tmp_path)
    names = page.get_by_label("Kernels", exact=True).locator("tbody td:first-child")
    for text in ("aten::relu", ' "relu_kernel" ', "rel…nel"):
        page.fill("input", text)
        assert names.all_text_contents() == ["relu_kernel"]
    page.fill("input", "no such name")
    assert page.get_by_role("status").text_content() == 'No match for "no such name".'
    page.locator("#flame td button >> text=Net_0").dblclick()
    assert page.locator("#flame nav button").all_text_contents() == ["all", "Net_0"]
    page.go_back()
    until(page, "document.querySelectorAll('#flame nav button').length === 1")


def test_a_step_has_one_time_and_a_kernel_one_label(opened):
    path = public("real/kineto/resnet50_2021_06.json.gz")
    page, why = opened("explain", path)
    steps = [row["time_ns"] for row in kp.summarize(path).to_dict()["steps"]]
    assert [row["time_ns"] for row in why["steps"]] == steps
    assert (
        page.locator("#tiles strong").first.text_content()
        == duration(why["step_ns"])
        == duration(statistics.mean(steps))
    )
    text, unprofiled = page.inner_text("body"), duration(why["unprofiled_step_ns"])
    assert f"takes {duration(why['step_ns'])} in the trace, and about {unprofiled} without the profiler's" in text
    assert set(re.findall(r"of each ([0-9.]+ ms)", text)) == {unprofiled}
    assert page.evaluate("document.querySelectorAll('table.cards').length") == 0

    page, _ = opened("explain", public("foreign/nsys/nccl_2gpu_2026_2.sqlite.gz"))
    labels = defaultdict(set)
    for table in page.evaluate("report.tables"):
        if table["title"].startswith(("Kernels", "Critical path")):
            for name, label in zip(table["names"], table["columns"][0]["cells"], strict=True):
                labels[name].add(label)
    assert len(labels) > 5 and {len(own) for own in labels.values()} == {1}


def test_a_recording_shows_the_machine_and_the_classes_of_its_layers(opened, tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU())
    with kp.record(tmp_path / "a.pftrace", modules=True), kp.annotate("wait"):
        model(torch.ones(64, 256))
        sleep(0.6)
    page, _ = opened("explain", tmp_path / "a.pftrace")
    assert "CPU of this process" in page.locator("#machine .legend button").all_text_contents()
    page.click("#flame td button >> text=Sequential")
    assert sorted(page.locator("#flame td button").all_text_contents()) == ["0 (Linear)", "1 (ReLU)"]


def test_the_roofline_names_the_point_under_the_pointer_and_zooms(opened):
    page, _ = opened("summary", public("real/tracelens/qwen_h100.json.gz"))
    centres = drawn(page, "roofline")[-1]
    marks = page.locator("#roofline .scatterlayer .trace").last.locator("path.point")
    places = [tuple(round(mark.bounding_box()[key] / 3) for key in "xy") for mark in marks.all()]
    apart = [at for at, (x, y) in enumerate(places) if sum(abs(x - u) + abs(y - v) <= 1 for u, v in places) == 1]
    assert len(apart) >= 3
    for at in apart[:3]:
        point_at(page, marks.nth(at))
        wanted = re.sub("<.*?>|\u200b", "", centres["hovertext"][at])
        until(page, f"document.querySelector('#roofline .tip').textContent === {json.dumps(wanted)}")

    width = "(([low, high]) => high - low)(document.querySelector('#roofline .plot').layout.xaxis.range)"
    before, box = page.evaluate(width), page.locator("#roofline .nsewdrag").bounding_box()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + box["height"] / 4), page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=4), page.mouse.up()
    until(page, f"Math.abs({width} / {before} - 0.25) < 0.02")


def test_a_comparison_of_ranks_draws_their_mean_and_sorts_calls_as_numbers(opened, tmp_path):
    for side, counts in (("before", (96, 24, 220, 7)), ("after", (96, 49, 220, 7))):
        (tmp_path / side).mkdir()
        for rank in (0, 1):
            events, length = [], 1000 * (rank + 1)
            for number in range(3):
                events.append(step(number, 3000 * number, length))
                for at, name in enumerate(
                    name for name, count in zip("abcd", counts, strict=True) for _ in range(count)
                ):
                    start, call = 3000 * number + 2 * at, 1000 * number + at + 1
                    events += [launch(start, call) | {"dur": 1}, kernel(name, start + 1, 1, call)]
            write(tmp_path / side / f"rank{rank}.json", events, distributedInfo={"rank": rank})
    page, _ = opened("compare", tmp_path / "before", tmp_path / "after")
    assert [(line["x"], line["y"]) for line in drawn(page, "steps")][:2] == [([0, 1, 2], [1.5] * 3)] * 2
    table = page.get_by_label("By kernel", exact=True)
    table.get_by_role("button", name="calls").click()
    assert table.locator("tbody td:first-child").all_text_contents() == ["c", "a", "b", "d"]


def test_the_page_says_how_a_job_ended_and_has_a_servers_phases(opened, tmp_path):
    source = """
        import torch, kprof_trace as kp
        with kp.record("died.pftrace"):
            torch.ones(2).sin(), kp.step(), 1 / 0
    """
    python(tmp_path, source, status=1)
    page, _ = opened("explain", tmp_path / "died.pftrace")
    assert "ZeroDivisionError" in page.inner_text("#verdict")
    page, summary = opened("summary", public("../cases/public/sglang_prefill.json.gz"))
    assert f"{summary['phases'][0]['tokens_per_s']:,.0f} tokens a second" in page.inner_text("body")

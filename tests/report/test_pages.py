import shutil

import pytest

from kernelpro.hardware import load_target
from kernelpro.records import Candidate, Finding, Measurement, Node, Step, Verdict
from kernelpro.report import charts
from kernelpro.report.pages import run_page
from kernelpro.report.result import Result, conclude
from kernelpro.search.lessons import Lesson

HOSTILE = '</pre></title></svg><script>document.title="owned"</script><img src="x" onerror="document.title=1">'


def node(number, parent, time_ms):
    finding = Finding(HOSTILE, "warning" if time_ms else "error", HOSTILE, HOSTILE, HOSTILE)
    steps = (Step(HOSTILE, True, time_ms or 1, 1, 10**9, 10**11, operands="tf32"),)
    measurement = Measurement("estimated", time_ms, 0, {"eager": 4.0}, {}, 0.3, steps) if time_ms else None
    verdict = Verdict("accept" if time_ms else "reject", (finding,), "interpreter", checks=(HOSTILE,))
    candidate = Candidate(f"BLOCK = {number}\n'''{HOSTILE}'''\n", HOSTILE, HOSTILE)
    return Node(number, parent, candidate, verdict, measurement, moves=(HOSTILE,), elapsed_s=number)


NODES = [node(1, None, 2.0), node(2, 1, None), node(3, 1, 1.0), node(4, None, 3.0)]


def page():
    result = conclude(Result(HOSTILE, "unchanged"), NODES, [NODES[2]])
    return run_page(result, NODES, [Lesson(n.id, None, "same", HOSTILE) for n in NODES], load_target("h100"))


def test_nothing_from_a_candidate_becomes_markup():
    html = page()
    assert html.count("<script") == 1 and "<img" not in html


def test_nodes_never_overlap_and_children_lie_to_the_right():
    places = charts.tree_layout(NODES)
    assert len(set(places.values())) == len(NODES) + 1
    assert all(places[n.id][0] > places[n.parent][0] for n in NODES)


def test_the_roofline_is_flops_over_intensity_and_bends_at_the_ridge():
    target, softmax = load_target("h100"), Step("softmax", True, 0.5, 1, 10**9, instructions=10**8)
    plot = charts.roofline([*NODES[2].measurement.steps, softmax, Step("aten.sort", False, 1.0, 1, 10**9)], target)
    assert [(dot.x, dot.y) for dot in plot.dots] == [(100, 100), (3.2, 6.4)]
    ridges = {line.label: line.points[1] for line in plot.lines}
    assert ridges == {x: (target.tflops[x] / target.copy_tbps, target.tflops[x]) for x in ("fp32", "tf32")}


def test_in_a_browser_a_click_shows_a_node_and_nothing_is_fetched_or_run(tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    (tmp_path / "report.html").write_text(page())
    with playwright.sync_playwright() as driver:
        offline = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
        tab = driver.chromium.launch(executable_path=chromium, args=offline).new_page()
        requests, errors = [], []
        tab.on("request", lambda request: requests.append(request.url))
        tab.on("pageerror", lambda error: errors.append(error))
        tab.goto((tmp_path / "report.html").as_uri())
        assert tab.locator("article:visible").get_attribute("id") == "node-3"
        assert "4.00x" in tab.locator(".tiles").inner_text()
        tab.click('.tree a[href="#node-2"] circle')
        shown = tab.locator("article:visible").inner_text()
        assert all(text in shown for text in ("reject", "-BLOCK = 1", "+BLOCK = 2", HOSTILE))
        tab.click('.plot a[href="#node-4"] circle')
        assert tab.locator("article:visible").get_attribute("id") == "node-4"
        assert (tab.title(), len(requests), errors) == (f"{HOSTILE} - kernelpro", 1, [])

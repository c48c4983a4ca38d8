"""The HTML timeline, in a real browser."""

import re

import pytest

from tests.support.browser import DESKTOP, PHONE, chromium, opened, serious_violations
from tests.support.project import Project, wait_until
from tests.support.server import Server, completion, status

pytestmark = pytest.mark.browser

FAILED = r"""
    runners:
      ai: {type: openai, url: URL, model: m, price: {input: 1000, output: 1000}}
    steps:
      - id: retried
        run: test -e again || { touch again; echo first try; exit 1; }; echo second try
        retries: 1
      - {id: ask, prompt: "</script><img src=x onerror=alert(1)>"}
      - {id: built, run: "true", cache: {inputs: plan.yml, outputs: []}}
      - id: fix
        worktree: true
        rounds: 2
        run: echo in round {{ round.index }}; echo new line > file; test {{ round.index }} = 1
      - {id: soft, run: exit 1, tolerate: 1}
      - id: tests
        name: Test
        for_each: [0.3, 0.6, 0, [LONG, needle]]
        max_parallel: 1
        failure_mode: continue_on_error
        run: |
          case {{ loop.index }} in
            2) printf 'the start\n'; seq 200000; printf '10%%\r100%%\n\033[31mred\033[0m the end\n'; exit 1 ;;
            0|1) sleep {{ item }} ;;
          esac
      - {id: later, for_each: [1], run: "true"}
""".replace("LONG", "x" * 100)
# Records the texts of the chart's latest drawing.
SPY = """
    const { scale, fillText } = CanvasRenderingContext2D.prototype;
    Object.assign(CanvasRenderingContext2D.prototype, {
      scale(...given) { window.axis = []; scale.apply(this, given); },
      fillText(text, x, y) { if (y < 10) axis.push(text); fillText.call(this, text, x, y); },
    });
"""
PIXELS = "document.getElementById('lanes').toDataURL()"
SIZES = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])


def page_of(project):
    html = project.cli("log", "ci-parallel-results", "--format", "html").stdout
    return project.write("../page.html", html.encode())


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    def make():
        (path := tmp_path_factory.mktemp("page").resolve() / "work").mkdir()
        return Project(path)

    return make


@pytest.fixture(scope="module")
def failed(new_project):
    project, server = new_project(), Server(lambda seen: completion("<b>bold</b>"))
    project.write("plan.yml", FAILED.replace("URL", server.url))
    project.commit()
    project.cli("run", "plan.yml")
    (project / "again").unlink()
    project.cli("run", "plan.yml")
    server.close()
    return page_of(project)


@pytest.fixture(scope="module")
def killed(new_project):
    project = new_project()
    script = "echo waiting for the lock; sleep 600"
    process = project.launch(
        [{"id": "a", "for_each": list("xyz"), "max_parallel": 1, "run": script}]
    )
    wait_until((project / "ci-parallel-results/heartbeat.json").exists)
    wait_until((project / "ci-parallel-results/heartbeat.json").read_text)
    project.close()
    assert process.returncode == -9
    return page_of(project)


@pytest.fixture(scope="module")
def large(new_project):
    project = new_project()
    server = Server(lambda seen: status(404) if seen.path == "/7777" else "ok")
    loop = {"id": "a", "for_each": {"range": 10_000}, "max_parallel": 16}
    project.run([loop | {"failure_mode": "continue_on_error", "http": server.url + "/{{ item }}"}])
    server.close()
    return page_of(project)


def title(page):
    return page.inner_text("#details h2")


def labels(page):
    return page.locator(".row .label").all_inner_texts()


def click(page, label):
    page.fill("#search", label)
    page.locator("#list").get_by_role("option", name=label).first.click()
    return page.text_content("#details")


@SIZES
@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("run", ["failed", "killed", "large"])
def test_it_is_accessible_and_fits_the_screen(browser, request, run, size, scheme):
    with opened(browser, request.getfixturevalue(run), size, color_scheme=scheme) as page:
        page.click("#error summary")
        assert serious_violations(page) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
        assert page.locator("#list").bounding_box()["height"] >= 26 * min(9, len(labels(page)))


@SIZES
@pytest.mark.parametrize("run", ["failed", "killed", "large"])
def test_the_keyboard_moves_through_the_list_and_out_of_it(browser, request, run, size):
    with opened(browser, request.getfixturevalue(run), size) as page:
        page.focus("#order")
        for key in ("Tab", "End", "Enter"):
            page.keyboard.press(key)
        assert title(page) == labels(page)[-1]
        for key in ("Home", "ArrowDown", "ArrowDown", "ArrowUp", "Enter"):
            page.keyboard.press(key)
        assert (title(page), page.evaluate("document.activeElement.id")) == (
            labels(page)[1],
            "list",
        )
        page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.id") == "details"


@SIZES
@pytest.mark.parametrize(
    ("run", "label"), [("failed", "soft"), ("killed", "a[2]"), ("large", "a[9876]")]
)
def test_a_click_shows_the_job(browser, request, run, label, size):
    with opened(browser, request.getfixturevalue(run), size) as page:
        click(page, label)
        assert title(page).startswith(label)
        assert page.locator("#details h2").bounding_box()["y"] < size["height"]


def test_it_opens_on_the_failure_with_both_ends_of_its_output_as_a_terminal_shows_them(
    browser, failed
):
    with opened(browser, failed) as page:
        output = page.inner_text("#details .output")
        assert (title(page), output[:9], "left out" in output) == (
            "tests[2] (0: Test)",
            "the start",
            True,
        )
        assert (output.endswith("200000\n100%\nred the end\n"), page.inner_text(".colour-1")) == (
            True,
            "red",
        )
        assert page.locator(".output").evaluate("(pre) => pre.scrollTop") > 0


def test_the_runs_error_opens(browser, failed):
    with opened(browser, failed) as page:
        page.click("#error summary")
        assert "- tests[2] (0: Test) failed" in page.inner_text("#error pre")


def test_the_header_tells_which_run_it_is_and_what_it_cost(browser, failed):
    with opened(browser, failed) as page:
        assert re.fullmatch(
            r"\d{4}-\d\d-\d\d [\d:]+ UTC · run \S+ · commit \w{12}", page.inner_text("#origin")
        )
        assert re.search(
            r"\(1 tolerated\).*1 from the cache.*tokens in.*\$", page.inner_text("#figures")
        )


@pytest.mark.parametrize(
    ("label", "texts"),
    [
        ("retried", ["first try", "second try"]),
        ("fix@1", ["in round 0", "in round 1", "+new line"]),
        ("ask", ["<img src=x", "<b>bold</b>"]),
        ("later", ["tests failed"]),
    ],
)
def test_what_the_details_hold(browser, failed, label, texts):
    with opened(browser, failed) as page:
        details = click(page, label)
        assert ([text for text in texts if text not in details], page.locator("img").count()) == (
            [],
            0,
        )


def test_a_status_is_told_by_more_than_colour(browser, failed):
    with opened(browser, failed) as page:
        assert set(page.locator(".row .symbol").all_inner_texts()) == set("✓✕!↻–")
        assert page.get_by_role("option", name="soft, tolerated").count() == 1


@pytest.mark.parametrize(("words", "key"), [("needle", "tests[3]"), ("EXITED red", "tests[2]")])
def test_search_finds_whole_items_and_errors(browser, failed, words, key):
    with opened(browser, failed) as page:
        page.fill("#search", words)
        assert [label.split()[0] for label in labels(page)] == [key]


@pytest.mark.parametrize(
    ("order", "key"), [("by duration", "tests[1]"), ("by queue time", "tests[3]")]
)
def test_sorting(browser, failed, order, key):
    with opened(browser, failed) as page:
        page.fill("#search", "tests[")
        page.select_option("#order", order)
        assert labels(page)[0].startswith(key)


def test_a_new_filter_starts_at_the_top(browser, large):
    with opened(browser, large) as page:
        assert (title(page), len(labels(page)) < 50) == ("a[7777] (7777)", True)
        page.select_option("#only", "completed")
        assert (page.evaluate("list.box.scrollTop"), page.inner_text("#shown")) == (
            0,
            "9,999 of 10,000 jobs",
        )


def test_after_the_log_and_back_the_controls_match_the_list(browser, failed):
    with opened(browser, failed) as page:
        page.fill("#search", "tests")
        page.select_option("#only", "failed")
        assert page.get_attribute("#details a", "href").endswith("/logs/tests.2.log")
        page.goto("about:blank")
        page.go_back()
        controls = [page.input_value(name) for name in ("#search", "#only")]
        assert (controls, labels(page)) == (["tests", "failed"], ["tests[2] (0: Test)"])


def test_a_killed_run_shows_what_hung_and_what_never_started(browser, killed):
    with opened(browser, killed) as page:
        details = page.inner_text("#details")
        assert (labels(page), title(page)) == (["a[0] (x)", "a[1] (y)", "a[2] (z)"], "a[0] (x)")
        assert re.search(
            r"(?s)ran at least (9\d\dms|[\d.]+s).*waiting for the lock.*logs/a.0.log.*sleep 600",
            details,
        )


def test_a_click_on_the_chart_selects_and_a_drag_does_not(browser, failed):
    with opened(browser, failed, first=SPY) as page:
        box = page.locator("#lanes").bounding_box()
        x, y = box["x"] + page.evaluate("chart.x(run.rows[0].start)") + 1, box["y"] + 28
        page.mouse.click(x, y)
        page.mouse.move(x + 900, y)
        page.mouse.wheel(0, -600)
        page.wait_for_function("() => chart.span < total")
        before = page.evaluate("chart.view.from")
        page.mouse.down()
        page.mouse.move(x + 700, y, steps=4)
        page.mouse.up()
        assert (title(page), page.evaluate("chart.view.from") > before) == ("retried", True)


def test_a_thin_failed_bar_keeps_its_colour_when_selected(browser, large):
    colour = """() => {
        const [left, top, length, thickness] = chart.boxOf(chart.bars.at(-1));
        const pen = chart.canvas.getContext("2d");
        return [...pen.getImageData(left + length / 2, top + thickness / 2, 1, 1).data];
    }"""
    with opened(browser, large) as page:
        assert page.evaluate(colour) == [0xC2, 0x1C, 0x2C, 255]


def test_the_chart_follows_a_switch_to_dark_mode(browser, failed):
    with opened(browser, failed, color_scheme="dark") as page:
        dark = page.evaluate(PIXELS)
    with opened(browser, failed, color_scheme="light") as page:
        assert page.evaluate(PIXELS) != dark
        page.emulate_media(color_scheme="dark")
        wait_until(lambda: page.evaluate(PIXELS) == dark)


def test_the_axis_of_a_long_run_repeats_no_label_at_any_zoom(browser, failed, tmp_path):
    long = tmp_path / "long.html"
    long.write_text(re.sub(r'"seconds":[\d.]+', '"seconds":9000', failed.read_text()))
    with opened(browser, long, first=SPY) as page:
        for _ in range(22):
            page.press("#lanes", "+")
            axis = page.evaluate("axis")
            assert len(set(axis)) == len(axis) > 2
        assert axis[-1].startswith("1h15m0.00")

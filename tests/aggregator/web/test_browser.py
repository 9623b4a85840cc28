"""The report and the dashboard in headless Chromium."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import sync_playwright

from ctxcert.text.printable import printable
from ctxcert_aggregator.report import formats
from ctxcert_aggregator.report.comparison import NAMES, Comparison
from tests.support.changing_fleet import FIRST, Node, busy_fleet
from tests.support.dashboard import Dashboard, large_fleet
from tests.support.simulated_records import HOSTILE, finding, hostile_record, record
from tests.support.tools import need

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """It fails the test if the page logs an error, as a blocked style does, or asks for anything but itself."""
    page, trouble = browser.new_page(viewport={"width": 1200, "height": 800}), []
    page.on("console", lambda message: trouble.append(message.text))
    page.on("pageerror", trouble.append)
    page.on("request", lambda request: request.is_navigation_request() or trouble.append(request.url))
    yield page
    page.close()
    assert trouble == []


def show(page, path, html):
    path.write_text(html)
    page.goto(path.as_uri())


@pytest.mark.long
def test_the_report_works_offline_and_its_curve_crosses_the_budget_where_the_verdict_says(page, tmp_path):
    page.context.set_offline(True)
    show(page, tmp_path / "r.html", formats.as_html(finding()))
    chart = page.get_by_role("img", name="Cold first output by tier")
    budget = chart.locator(".limit").bounding_box()["y"]

    assert page.locator("h1").inner_text() == "Certified for 16k tokens of context, not 32k."
    assert [mark.bounding_box()["y"] < budget for mark in chart.locator(".mark").all()] == [False, False, False, True]
    assert page.locator("svg[role=img]").count() == 1 + 6 + 4 + 1
    assert page.locator("#gates tbody th").all_inner_texts()[:3] == ["32k", "32k", "128k"]

    clipped = """[...document.querySelectorAll("svg[role=img] text")].filter(text => {
        const inner = text.getBoundingClientRect(), outer = text.ownerSVGElement.getBoundingClientRect();
        return inner.left < outer.left - 1 || inner.right > outer.right + 1 || inner.top < outer.top - 1;
    }).map(text => text.textContent)"""
    assert page.evaluate(clipped) == []

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375

    def paper(**media):
        page.emulate_media(**media)
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    assert paper(color_scheme="dark") != paper(media="print") == "rgb(255, 255, 255)"


SMALLEST_CHART_TEXT_PX = """Math.min(...[...document.querySelectorAll("svg[role=img] text")].map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a))"""
HIDDEN_BY_SCROLLING = """[...document.querySelectorAll(".scroll")]
    .filter(part => /fail|pass|better|worse/.test(part.innerText) && part.scrollWidth > part.clientWidth)
    .map(part => part.ariaLabel)"""


@pytest.mark.long
def test_chart_text_is_readable_and_no_verdict_needs_scrolling_at_any_width(page, tmp_path):
    comparison = Comparison(finding(), finding(record(slowness=2.2)))
    for html in (formats.as_html(finding()), formats.comparison_as_html(comparison)):
        show(page, tmp_path / "r.html", html)
        for width in (340, 375, 760, 860, 1000, 1140):
            page.set_viewport_size({"width": width, "height": 700})

            assert page.evaluate(SMALLEST_CHART_TEXT_PX) >= 11, width
            assert page.evaluate(HIDDEN_BY_SCROLLING) == [], width


@pytest.mark.long
def test_every_record_of_a_full_comparison_has_curves_of_its_own_colour(page, tmp_path):
    baseline, second, *more = [finding(record(slowness=(1, 2.2)[index % 2])) for index in range(len(NAMES))]
    show(page, tmp_path / "r.html", formats.comparison_as_html(Comparison(baseline, second, more, tolerance=0.1)))
    curves = page.get_by_role("img", name="Warm turn time by tier").locator(".curve")

    assert len(set(curves.evaluate_all("all => all.map(each => getComputedStyle(each).stroke)"))) == len(NAMES)
    assert page.locator(".gate").all_inner_texts()[1] == "No regression in C (tolerance 10%)."
    assert page.locator(".stressed").first.inner_text() == "8k, worse"
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375


@pytest.mark.long
def test_a_page_that_outlives_its_record_stops_calling_it_certified(page, tmp_path, troubled):
    page.clock.install(time=datetime.now(UTC) + timedelta(days=31))
    both = formats.comparison_as_html(Comparison(finding(record(age_days=5)), finding()))

    for html in (formats.as_html(finding()), both):
        show(page, tmp_path / "r.html", html)
        assert "Not certified: this record is expired." in page.locator("header").inner_text()
        assert not re.search(r"Certified\W+(for )?\d|\(certified\)", page.locator("main").inner_text())

    page.clock.set_system_time(datetime.now(UTC))
    page.goto(f"{troubled.url}?node=healthy")
    assert page.locator(".entry").inner_text() == "16k certified, fits\xa064k"
    assert page.get_by_role("status").count() == 0
    page.clock.set_system_time(datetime.now(UTC) + timedelta(days=31))
    page.clock.run_for(60_000)
    assert page.locator(".entry").inner_text() == "expired"
    assert "what it shows may have ended since" in page.get_by_role("status").inner_text()


def test_hostile_text_stays_text_on_every_page(page, tmp_path, troubled):
    def check():
        assert printable(HOSTILE)[:80] in page.locator("main").text_content()
        assert page.evaluate("[window.hit, document.scripts.length, document.images.length]") == [None, 1, 0]

    hostile = finding(hostile_record())
    for html in (formats.as_html(hostile), formats.comparison_as_html(Comparison(finding(), hostile))):
        show(page, tmp_path / "r.html", html)
        check()
    page.goto(troubled.url)
    check()
    page.get_by_role("row", name="hostile").get_by_role("link", name="stale").click()
    check()
    page.goto(troubled.url)
    page.get_by_label("Label").fill(printable(HOSTILE))
    with page.expect_navigation():
        page.keyboard.press("Enter")
    assert page.get_by_label("Label").input_value() == printable(HOSTILE)


def test_the_words_alone_tell_each_cells_state(page, troubled):
    page.goto(troubled.url)
    rows = [" ".join(text.split()) for text in page.locator(".matrix tbody tr").all_inner_texts()]
    said = {row.split()[0]: row for row in rows}

    assert re.search(r"8k certified, fits 64k Downgraded from 16k Outlier: time per token", said["downgraded"])
    assert re.search(r"Expiring .* Queued \(renewal\): the node is not connected", said["expiring"])
    assert "16k provisional" in said["provisional"]
    assert "not measured Running (new)" in said["running"]
    assert "Silent: The agent last reported" in said["silent"]
    assert not re.search(r"\dk|certified", said["stale"] + said["expired"])


@pytest.mark.long
def test_a_thousand_nodes_by_keyboard(page, tmp_path):
    def tab_to(text):
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("text => (document.activeElement.name || document.activeElement.text) == text", text):
                assert page.evaluate("getComputedStyle(document.activeElement).outlineStyle") == "solid"
                return
        pytest.fail(f"{text!r} is over 30 tabs away")

    def enter():
        with page.expect_navigation():
            page.keyboard.press("Enter")

    def names():
        return [text.split()[0] for text in page.locator(".matrix tbody th").all_inner_texts()]

    with Dashboard(tmp_path, large_fleet) as dashboard:
        page.goto(dashboard.url)
        assert names() == [f"gpu-{number}" for number in range(1, 51)]
        assert page.get_by_role("link", name="999 certified").is_visible()

        tab_to("Last")
        enter()
        assert (names()[-1], page.get_by_text("Nodes 951 to 1,000 of 1,000").count()) == ("gpu-1000", 2)
        page.locator(".entry a").last.scroll_into_view_if_needed()
        assert 0 <= page.get_by_role("columnheader", name="coder-8b").bounding_box()["y"] < 800

        tab_to("1 provisional")
        enter()
        assert names() == ["gpu-777"]

        tab_to("Skip to the content")
        page.keyboard.press("Enter")
        tab_to("16k provisional")
        enter()
        assert page.locator("h1").inner_text() == "Not certified: provisionally 16k tokens of context, not 32k."
        assert page.get_by_role("img", name="Cold first output by tier").is_visible()
        assert page.get_by_role("region", name="History").get_by_text("777 (shown)").is_visible()


# The texts that reach past the right edge of the page, even where a box lets them be scrolled to.
CUT_OFF = """selector => [...document.querySelectorAll(selector)]
    .filter(each => each.getBoundingClientRect().right > document.documentElement.clientWidth + 1)
    .map(each => each.textContent)"""
A4_WIDTH = 718  # in CSS pixels, within margins of 1 cm


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    with Dashboard(tmp_path_factory.mktemp("busy"), busy_fleet) as dashboard:
        yield dashboard


def check_nothing_is_cut_off(page, selector):
    for width, media in ((360, "screen"), (1024, "screen"), (A4_WIDTH, "print"), (1900, "screen")):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.locator(selector).first.is_visible()
        assert page.evaluate(CUT_OFF, selector) == [], (width, media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.long
def test_an_operator_finds_the_nodes_that_serve_a_model_to_four_users(page, busy):
    page.goto(f"{busy.url}?per_page=120")
    page.get_by_role("textbox", name="Model").fill("coder-8b")
    page.get_by_label("Certified for at least").fill("8k")
    page.get_by_label("Users, at least").fill("4")
    page.get_by_label("Sort by").select_option(label="most context")
    with page.expect_navigation():
        page.get_by_role("button", name="Filter").click()

    # Of the odd nodes, the 20 that were upgraded are stale for four users. Of the even ones, gpu-2 has only 4k.
    claims = [" ".join(text.split(",")[0].split()) for text in page.locator(".entry").all_inner_texts()]
    assert claims == ["16k certified for 4 users"] * 80 + ["8k certified for 4 users"] * 40
    assert page.get_by_text("Nodes 1 to 120 of 179").count() == 2
    page.emulate_media(media="print")
    said = "Only: model coder-8b; certified for at least 8k; at least 4 users."
    assert page.locator("#filters").inner_text() == said


@pytest.mark.long
def test_the_overview_fills_a_wide_window_and_fits_a_phone_and_paper(page, busy):
    page.goto(busy.url)
    with page.expect_navigation():
        page.get_by_role("link", name="All on one page").first.click()

    check_nothing_is_cut_off(page, ".entry, .matrix tbody th")
    assert page.locator(".matrix tbody tr").count() == 200
    assert page.locator(".matrix").bounding_box()["width"] > 1800
    page.emulate_media(media="print")
    assert page.locator(".matrix .model").first.is_visible()


@pytest.mark.long
def test_a_node_with_sixty_models_shows_them_all(page, tmp_path):
    def fill(sql):
        node = Node(sql, "gpu-1")
        node.serves({FIRST: [node.record(model=f"{'long' * 20}-{number}") for number in range(60)]})

    with Dashboard(tmp_path, fill) as dashboard:
        page.goto(dashboard.url)

    check_nothing_is_cut_off(page, ".entry, .model")
    assert page.locator(".model:visible").count() == 60


@pytest.mark.long
def test_a_downgrade_leads_to_what_changed_and_to_the_cells_own_history(page, busy):
    page.goto(f"{busy.url}?node=gpu-1")
    page.get_by_role("link", name="from 32k").click()
    assert page.get_by_role("row", name="backend_version").inner_text().split()[1:] == ["b6100", "b6200"]

    page.get_by_role("link", name="B: record").click()
    history = page.get_by_role("region", name="History")
    assert "backend_version: b6100 → b6200" in history.inner_text()
    assert set(re.findall(r"http://\S+", history.inner_text())) == {FIRST}
    check_nothing_is_cut_off(page, ".past td")


@pytest.mark.long
def test_a_record_for_several_users_prints_with_its_verdicts(page, busy):
    page.goto(f"{busy.url}?node=gpu-2&model=coder-8b&min_users=4")
    page.get_by_role("link", name="4k certified").click()
    page.set_viewport_size({"width": A4_WIDTH, "height": 800})
    page.emulate_media(media="print")

    assert "For 4 users" in page.get_by_role("region", name="History").inner_text()
    assert page.evaluate(CUT_OFF, "td") == []

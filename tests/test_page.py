"""The article and JupyterLab, in Chromium."""

import csv
import os
import re
import shutil
import signal
import subprocess

import jinja2
import pytest
from axe_playwright_python.sync_playwright import Axe
from conftest import find_readme_commands
from playwright.sync_api import expect, sync_playwright

from sim2real_lib.methods import METHODS
from sim2real_lib.reporting.article import SOURCE_DIRECTORY

pytestmark = pytest.mark.slow

LOCAL_SCHEMES = "file:", "data:", "blob:"


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(params=[360, 1400], ids=["phone", "desktop"])
def page(browser, studies_directory, request):
    """Each test also fails on a console error, or on a request for anything but the file."""
    with browser.new_context(viewport={"width": request.param, "height": 800}) as context:
        page, errors = context.new_page(), []
        page.on("console", lambda line: line.type == "error" and errors.append(line.text))
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: request.url.startswith(LOCAL_SCHEMES) or errors.append(request.url),
        )
        page.goto((studies_directory / "site" / "index.html").as_uri())
        yield page
    assert not errors


def get_visible_sources(page, selector):
    return [image.get_attribute("src") for image in page.locator(f"{selector}:visible").all()]


def find_accessibility_violations(page):
    return {
        violation["id"]: violation["nodes"][0]["html"][:200]
        for violation in Axe().run(page).response["violations"]
        if violation["impact"] in ("serious", "critical")
    }


def test_the_page_fits_the_viewport_and_has_no_serious_accessibility_violation(page):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert page.evaluate("[...document.images].every((image) => image.naturalWidth)")
    assert not find_accessibility_violations(page)


def test_the_diagram_labels_fit_their_boxes(browser):
    templates = jinja2.Environment(loader=jinja2.FileSystemLoader(SOURCE_DIRECTORY))
    macros = vars(templates.get_template("diagrams.svg.jinja").module)
    find_overflows = """() => [...document.querySelectorAll("rect + text")].filter((text) => {
        const box = text.previousElementSibling.getBBox(), label = text.getBBox();
        return label.y > box.y && label.y < box.y + box.height && label.width > box.width - 6;
    }).map((text) => text.textContent)"""
    with browser.new_page() as page:
        for name in (name for name, method in METHODS.items() if method.is_learned):
            page.set_content(macros[f"draw_{name}"](METHODS[name].color))
            assert page.locator("rect + text").count() and not page.evaluate(find_overflows)


def test_the_slider_follows_pointer_and_keys(page):
    slider, before = page.get_by_label("How much of the simulated"), page.locator(".before")
    slider.click(position={"x": 1, "y": 20})
    expect(before).to_have_css("clip-path", "inset(0px 100% 0px 0px)")
    slider.press("End")
    expect(before).to_have_css("clip-path", "inset(0px 0% 0px 0px)")


def test_the_selector_changes_only_the_generated_column_and_its_caption(page):
    fixed_sources = get_visible_sources(page, ".selector img:not([data-method])")
    page.get_by_role("radio").first.check()
    for name, method in METHODS.items():
        visible = page.locator(".selector [data-method]:visible")
        assert [element.get_attribute("data-method") for element in visible.all()] == [name] * 4
        expect(visible.last).to_contain_text(f"Objective: {method.objective}.")
        assert get_visible_sources(page, ".selector img:not([data-method])") == fixed_sources
        page.keyboard.press("ArrowDown")


def test_the_scrubber_goes_from_the_first_checkpoint_to_the_last(page):
    steps, first = page.locator(".track small:visible"), get_visible_sources(page, ".track img")
    expect(steps.first).to_contain_text("step 2")
    page.get_by_label("Checkpoint", exact=True).press("End")
    expect(steps.first).to_contain_text("step 4")
    last = get_visible_sources(page, ".track img")
    assert len(first) == len(last) == 5 and first[0] != last[0]


def test_the_blind_test_hides_its_sources_and_saves_what_was_chosen(page):
    blind_test = page.locator(".blind")
    images = page.locator(".selector img:not([data-method=identity])").all()
    titles = {image.get_attribute("src"): image.get_attribute("data-title") for image in images}
    chosen = []
    for _ in range(12):
        assert not re.search("|".join(map(re.escape, titles.values())), blind_test.aria_snapshot())
        chosen.append(titles[get_visible_sources(page, ".blind img")[1]])
        blind_test.get_by_role("button", name="The right image").press("Enter")
    tally = [row.split("\t") for row in blind_test.locator("tbody tr").all_inner_texts()]
    assert all(int(count) == chosen.count(title) for title, count, _ in tally)
    assert sum(
        int(shown_count) for *_, shown_count in tally
    ) == 24 and not find_accessibility_violations(page)
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["chosen"] for row in rows] == chosen == [row["right"] for row in rows]
    assert len(set(chosen)) > 1 and all(row["left"] != row["right"] for row in rows)


def test_the_images_show_without_javascript(browser, studies_directory):
    with browser.new_context(java_script_enabled=False) as context:
        (page := context.new_page()).goto((studies_directory / "site" / "index.html").as_uri())
        page.get_by_label("U-Net", exact=True).check()
        counts = [
            len(get_visible_sources(page, f"{view} img"))
            for view in (".slider", ".selector", ".track")
        ]
        assert counts == [2, 9, page.locator(".track img").count()]
        assert not page.locator("input[type=range]:visible").count()


def test_the_slides_fit_and_the_notebooks_have_collapsed_answers(page, studies_directory):
    page.goto((studies_directory / "site" / "slides.html").as_uri())
    while not page.evaluate("Reveal.isLastSlide()"):
        page.keyboard.press("ArrowRight")
        assert page.evaluate("Reveal.getCurrentSlide().scrollHeight") <= 720, page.url
    page.goto((studies_directory / "site" / "notebooks" / "02_unet.html").as_uri())
    assert "image-alt" not in find_accessibility_violations(page)
    expect(page.locator("details pre").first).to_be_hidden()
    page.get_by_text("Answer", exact=True).first.click()
    expect(page.locator("details pre").first).to_be_visible()


def test_make_lab_opens_a_notebook_that_runs(browser, clone, tmp_path):
    (command,) = find_readme_commands("make lab")
    options = "--no-browser --allow-root --ip=127.0.0.1 --port=0 --IdentityProvider.token=t"
    directories = {
        f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_RUNTIME", "LAB_WORKSPACES")
    }
    with subprocess.Popen(
        [*command, f"LAB_OPTIONS={options}"],
        cwd=clone,
        env=os.environ | directories,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as lab:
        try:
            matches = (re.search(r"http://127\.0\.0\.1:[1-9]\d*", line) for line in lab.stderr)
            (page := browser.new_page()).goto(f"{next(filter(None, matches))[0]}/?token=t")
            page.get_by_text("01_data.py").dblclick()
            expect(page.get_by_text("| Idle")).to_be_visible(timeout=60_000)
            cell = page.locator(".jp-CodeCell").first
            cell.locator(".cm-content").click()
            page.keyboard.press("Control+End")
            page.keyboard.type("\nprofile.upper()")
            page.keyboard.press("Shift+Enter")
            expect(cell.locator(".jp-OutputArea")).to_contain_text("'QUICK'", timeout=60_000)
        finally:
            os.killpg(lab.pid, signal.SIGKILL)

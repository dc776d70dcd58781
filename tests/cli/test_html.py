import shutil

import pytest
import torch
from torch import nn

import npucc as api
from support import on_host, stateless

sync_api = pytest.importorskip("playwright.sync_api")
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="there is no Chromium on the PATH")

HOSTILE = "</script><!--<img src=x onerror=alert(1)>'\"\x1b[2J{script}"


@pytest.fixture(scope="module")
def browser():
    with sync_api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def opened(browser, npucc, tmp_path):
    """The page of a model. It must raise nothing, and ask for nothing but itself."""
    page, surprises = browser.new_page(), []
    page.on("pageerror", surprises.append)
    page.on("dialog", surprises.append)
    page.on("console", surprises.append)
    page.on("request", lambda each: each.url.endswith("/page.html") or surprises.append(each))

    def show(model, x):
        api.compile(model.eval(), (x,), quant="none", allocator="greedy").save("m.nxq")
        assert npucc("explain-coloring", "m.nxq", "--html", "page.html").status == 0
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not surprises


def block():
    return nn.Sequential(nn.Linear(64, 64), nn.Tanh(), stateless(on_host))


def test_blockers_search_modules_and_charts_all_lead_to_the_panel(opened):
    page = opened(nn.Sequential(*(block() for _ in range(3))), torch.randn(32, 64))
    chosen = page.locator("#panel h3")
    assert chosen.inner_text() == "special_i0e_0"
    page.click(".blocker")
    assert page.locator(".row").count() == 3
    page.fill("#search", "tanh 2.1")
    assert (chosen.inner_text(), page.locator(".row").count()) == ("tanh_2", 1)
    page.click("#panel >> text=linear_2")
    assert "npu:0, w8a16" in page.inner_text("#panel")
    page.click("text=collapse all")
    assert page.locator(".row.module").count() == page.locator(".row").count() == 3
    page.locator(".row.module").nth(1).click()
    page.click(".row.node >> text=tanh_1")
    assert chosen.inner_text() == "tanh_1"
    timeline = page.locator("#timeline")
    timeline.click(position={"x": timeline.bounding_box()["width"] - 1, "y": 8})
    assert chosen.inner_text() == "special_i0e_2"
    page.locator("#memory canvas").hover(position={"x": 4, "y": 116})
    assert "4 KiB at offset 0" in page.inner_text("#tip")


def test_names_stay_text(opened):
    model = nn.Sequential()
    model.add_module(HOSTILE, block())
    page = opened(model, torch.randn(32, 64))
    for part in ("#panel", "#blockers", "#graph"):
        assert HOSTILE.replace("\x1b", "\\u{1b}") in page.locator(part).text_content()
    assert page.locator("img").count() == 0


def test_a_long_module_is_drawn_a_page_at_a_time(opened):
    page = opened(nn.Sequential(*(nn.Tanh() for _ in range(700))), torch.randn(4))
    assert page.locator(".row").count() == 300
    page.click("text=later")
    assert "tanh_300" in page.locator(".row").first.inner_text()

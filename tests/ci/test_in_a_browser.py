"""The HTML report in Chromium. The screenshots are left in build/screenshots, to be looked at."""

import os
import re
import shutil

import pytest
from command import ROOT, torchdoctor

pytestmark = pytest.mark.slow
SCREENSHOTS = ROOT / "build" / "screenshots"
BLOCKS = "nn.TransformerEncoder(nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True), 4)"
DIVERGING = """\
import torch

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=30)
total = 0
for _ in range(40):
    optimizer.zero_grad()
    loss = model(torch.randn(8, 4)).square().mean()
    loss.backward()
    optimizer.step()
    total += loss
"""
# For each piece of text: its colour, and that of the nearest opaque thing behind it.
COLOURS = """
return [...document.querySelectorAll('body *')]
  .filter(e => e.checkVisibility() && [...e.childNodes].some(n => n.nodeType == 3 && n.data.trim()))
  .map(e => {
    let back = e;
    while (!getComputedStyle(back).backgroundColor.startsWith('rgb(')) back = back.parentElement;
    return [getComputedStyle(e).color, getComputedStyle(back).backgroundColor];
  })
"""


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium") or shutil.which("google-chrome")
    quiet = "gpu", "quic", "background-networking", "component-update", "sync"
    for flag in "headless", "no-first-run", *(f"disable-{feature}" for feature in quiet):
        options.add_argument(f"--{flag}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        driver.set_network_conditions(offline=True, latency=0, throughput=0)
        yield driver


@pytest.fixture(scope="module")
def pages(hostile, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    (folder / "train.py").write_text(DIVERGING)
    shutil.copy(hostile.folder / "report.html", folder / "hostile.html")
    models = "scenarios/attention/bug.py", "examples/next_token.py", "examples/model.py"
    torchdoctor("check", *models, "--diff", f"--report=html={folder / 'check.html'}")
    torchdoctor("run", "train.py", "--report=html=run.html", cwd=folder)
    plan = BLOCKS, "--input=f32[64,1024,1024]", "--gpu=t4"
    torchdoctor("memplan", *plan, "--report=html=memplan.html", cwd=folder)
    torchdoctor("memplan", *plan[:2], "--gpu=all", "--report=html=cards.html", cwd=folder)
    return folder


def show(browser, file, scheme="light", width=1200):
    browser.execute_cdp_cmd(
        "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
    )
    size = {"width": width, "height": 600, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
    browser.get(file.as_uri())
    height = browser.execute_script("return document.documentElement.scrollHeight")
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", {**size, "height": height})


def luminance(colour):
    parts = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
    linear = (part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts)
    return sum(weight * part for weight, part in zip((0.2126, 0.7152, 0.0722), linear, strict=True))


@pytest.mark.parametrize(("scheme", "width"), [("light", 1200), ("dark", 1200), ("light", 390), ("dark", 390)])
@pytest.mark.parametrize("name", ["check", "run", "memplan", "cards", "hostile"])
def test_browser_shows_a_legible_page_with_no_network(browser, pages, name, scheme, width):
    show(browser, pages / f"{name}.html", scheme, width)
    SCREENSHOTS.mkdir(parents=True, exist_ok=True)
    browser.save_screenshot(SCREENSHOTS / f"{name}-{scheme}-{width}.png")
    assert browser.get_log("browser") == []
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert all(path.size["width"] > 0 for path in browser.find_elements("css selector", "svg path"))
    assert name == "cards" or browser.find_elements("css selector", "svg path")
    colours = [tuple(map(luminance, pair)) for pair in browser.execute_script(COLOURS)]
    assert min((max(pair) + 0.05) / (min(pair) + 0.05) for pair in colours) >= 4.5  # WCAG AA
    assert (colours[0][1] < 0.1) == (scheme == "dark")


def test_browser_shows_markup_as_text_and_folds_the_tree(browser, pages):
    show(browser, pages / "hostile.html")
    assert browser.title.startswith("torchdoctor check: 2 errors")
    assert '<script>document.title="ran"</script>' in browser.find_element("css selector", ".source").text
    assert browser.find_element("css selector", "mark").text == "self.body(x).data"
    tree = browser.find_element("css selector", ".tree")
    assert "f32[4,8] → f32[4,64]" in tree.text
    tree.find_elements("css selector", "summary")[1].click()
    assert "f32[4,64]" not in tree.text

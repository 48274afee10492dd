"""The explorer's page."""

import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

import vlmlens
from tests.benchmarks.measuring import Timing, race, show, timed
from tests.benchmarks.subjects import SMALL
from vlmlens import HookedVLM, explore

PHOTOGRAPH = Path(__file__).parents[2] / "examples" / "photographs" / "coffee.jpg"
REQUEST = "Describe the image."
_DRAWN = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def explorer(device):
    """The explorer of one photograph, as one tile, and a 32-token answer on SmolVLM-256M"""
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()
    seconds, page = timed(lambda: explore(model, model.prepare(REQUEST, PHOTOGRAPH)))
    print(f"  {page} in {seconds:.0f} s; opens in {opening(page)}", flush=True)


def opening(page):
    """Until the first view has been drawn, each time in a new tab."""
    seconds = []
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        page.save(path := Path(folder, "page.html"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            tab = browser.new_context(offline=True).new_page()
            tab.goto(path.as_uri())
            seconds.append(tab.evaluate(_DRAWN) / 1000)
            assert tab.inner_text("#summary")
            tab.close()
    return Timing.of(seconds)


def saliency(device):
    """One word's saliency map on SmolVLM-256M, from the picture's file to its pixels' scores"""
    model = HookedVLM.from_pretrained(SMALL, device=device).without_splitting()

    def heatmap():
        inputs = model.prepare(REQUEST, PHOTOGRAPH, prefill="There is a")
        return vlmlens.saliency(model, inputs, metric=vlmlens.answer_logprob("spoon")).heatmap()

    show("vlmlens", race({"vlmlens": heatmap}, 3)[0]["vlmlens"])

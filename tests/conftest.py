import gc
import os
import shutil
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests import checkpoints
from tests.plain import Plain
from vlmlens import HookedVLM, cli

os.environ["OMP_NUM_THREADS"] = "1"  # for child processes; the tests run two at a time
torch.set_num_threads(1)
QUICK_FAMILIES = {"qwen2_vl", *checkpoints.EVERY_PART}


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """Even beside a GPU. The tests that want one ask for it."""
    with mock.patch("vlmlens._model.devices.default_device", return_value=None):
        yield


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda family, seed=0: str(checkpoints.build(family, tmp_path_factory.mktemp(family), seed=seed)))


@pytest.fixture(scope="session")
def load(checkpoint):
    return cache(lambda family: HookedVLM.from_pretrained(checkpoint(family)))


@pytest.fixture(scope="session")
def load_plain(checkpoint):
    return cache(lambda family: Plain.load(checkpoint(family)))


@pytest.fixture
def family():
    """Parametrize `family` to run a test on others."""
    return "qwen2_vl"


@pytest.fixture
def model(load, family):
    loaded = load(family)
    yield loaded
    assert not loaded.raw_hooks() and not loaded.edits


@pytest.fixture
def plain(load_plain, family):
    return load_plain(family)


@pytest.fixture
def vlmlens(monkeypatch, capsys, tmp_path):
    """Runs a command line in `tmp_path`. Returns its status, its output and its errors."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["vlmlens", *line.split()])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or 0, *capsys.readouterr()

    return call


@pytest.fixture(scope="session")
def shared():
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "checkpoint-configs").is_dir():
        pytest.skip("real configs and photographs are read from ../shared, which is absent")
    return folder


@pytest.fixture(scope="session")
def browse():
    """Opens a file in headless Chromium with no network, and hands the page to `check`."""
    if not (browser_path := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    from playwright.sync_api import sync_playwright

    def open_page(path, check):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=browser_path)
            page, problems = browser.new_context(offline=True).new_page(), []
            page.on("pageerror", lambda error: problems.append(str(error)))
            page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or problems.append(r.url))
            page.goto(Path(path).as_uri())
            check(page)
            browser.close()
        assert not problems

    return open_page


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make test` has every kind of part. The families that repeat those, and the browser, run in `make test-slow`."""
    for item in items:
        family = item.callspec.params.get("family", "qwen2_vl") if hasattr(item, "callspec") else "qwen2_vl"
        if family not in QUICK_FAMILIES or "browse" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    gc.freeze()  # or each full collection would walk all that the imports made

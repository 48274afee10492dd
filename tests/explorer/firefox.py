"""Debian's Firefox is too old for Playwright, so this speaks WebDriver BiDi to it."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect


@contextmanager
def opened_in_firefox(path):
    """Yields a function that gives the value of a JavaScript expression on the page."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("Firefox is not installed")
    (profile := path.with_name("profile")).mkdir()
    command = [program, "--headless", "--offline", "--profile", profile, "--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(found[0] for line in process.stderr if (found := re.search(r"ws://\S+", line)))
            with connect(f"{address}/session", proxy=None) as socket:

                def send(method, **params):
                    socket.send(json.dumps({"id": 1, "method": method, "params": params}))
                    return json.loads(socket.recv(120))["result"]

                def evaluate(expression):
                    found = send(
                        "script.evaluate",
                        expression=f"JSON.stringify({expression})",
                        target={"context": tab},
                        awaitPromise=False,
                    )
                    return json.loads(found["result"]["value"])

                send("session.new", capabilities={})
                tab = send("browsingContext.create", type="tab")["context"]
                send("browsingContext.navigate", context=tab, url=path.as_uri(), wait="complete")
                yield evaluate
        finally:
            process.terminate()

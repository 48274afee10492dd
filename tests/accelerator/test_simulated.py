"""Runs the `check_*.py` files, each in its own process, since a registered device cannot be taken back."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("group", ["public_surface", "studies", "habits"])
@pytest.mark.slow
def test_the_simulated_accelerator_agrees_with_the_cpu(group):
    checks = Path(__file__).with_name(f"check_{group}.py")
    command = [sys.executable, "-m", "pytest", str(checks), "-q", "--tb=short", "-p", "no:cacheprovider"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]

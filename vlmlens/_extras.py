"""Optional dependencies."""

from importlib.util import find_spec


def require(module: str, extra: str) -> None:
    """Say what to install if `module` is missing."""
    if find_spec(module) is None:
        raise ImportError(
            f'This needs {module}, which the "{extra}" extra installs: in a clone of vlmlens, run '
            f'pip install ".[{extra}]", or else pip install {module}.'
        )

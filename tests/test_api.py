"""The public names and signatures. Lines may be added to api.txt, or gain optional keywords; none may go."""

import importlib
import inspect
from enum import EnumType
from pathlib import Path

import typer

import vlmlens
from docs.reference import HIDDEN
from vlmlens import cli
from vlmlens.runs import Options

PINNED = Path(__file__).parent / "api.txt"
PACKAGES = [
    "",
    ".inputs.at",
    ".analysis",
    ".circuits",
    ".studies",
    ".plots",
    ".runs",
    ".tasks",
    ".binding",
    ".small_models",
    ".composition",
    ".composition.mechanisms",
    ".composition.detectors",
]


def spelled(name, value):
    if (
        not callable(value)
        or isinstance(value, EnumType)
        or (inspect.isclass(value) and not inspect.isfunction(value.__init__))
    ):
        return name
    signature = inspect.signature(value)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"


def public():
    for package in [*(f"vlmlens{name}" for name in PACKAGES), "vlmlens_adapters"]:
        module = importlib.import_module(package)
        for name in module.__all__:
            yield spelled(f"{package}.{name}", value := getattr(module, name))
            ours = [base for base in getattr(value, "__mro__", ()) if base.__module__.startswith("vlmlens")]
            for member in sorted({member for base in ours for member in vars(base) if not HIDDEN.search(member)}):
                yield spelled(f"{package}.{name}.{member}", getattr(value, member))
    yield from (f"study option {name}" for name in Options.__annotations__)
    for name, command in typer.main.get_command(cli.app).commands.items():
        yield from (f"vlmlens {name} {parameter.opts[0]}" for parameter in command.params)


def test_the_public_api_is_as_pinned():
    """`python -m tests.test_api` rewrites the file; its diff must then only add lines and options."""
    assert list(public()) == PINNED.read_text().splitlines()


def test_the_import_paths_in_the_released_manual_still_work():
    from vlmlens.interventions import lens
    from vlmlens.model.adapter import Adapter

    assert (lens.Lens, lens.DirectEffects) == (vlmlens.Lens, vlmlens.DirectEffects)
    assert hasattr(Adapter, "tower_blocks")


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public()))

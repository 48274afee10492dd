"""Thin commands over the studies. Imports wait inside the commands, so that --help answers at once."""

import difflib
import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from vlmlens import HookedVLM
    from vlmlens.runs.study import Study

app = typer.Typer(
    help="Hook points, exact patching sweeps and ready-made studies for vision-language models.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Preset = StrEnum("Preset", ["quick", "paper"])
Dtype = StrEnum("Dtype", ["float32", "bfloat16", "float16"])
DtypeOption = Annotated[Dtype | None, typer.Option(help="By default float32 on a CPU, else the checkpoint's.")]
DeviceOption = Annotated[
    str | None,
    typer.Option(help="cpu, cuda:N, or auto to spread the model. By default this process's GPU, if any."),
]


@app.command()
def run(
    study: Annotated[str, typer.Argument(help="A name from `vlmlens list`, or binding or composition for all.")],
    model: Annotated[str | None, typer.Option(help="A Hub name or a folder. By default a 500M model.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="Overrides the preset's counts.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path, typer.Option(file_okay=False, help="Results go in OUT/STUDY/.")] = Path("results"),
    preset: Annotated[Preset | None, typer.Option(help="By default quick; for circuit alone, paper.")] = None,
    scenes: Annotated[
        Path | None, typer.Option(exists=True, help="steer: COCO-format annotations with colours.")
    ] = None,
    coco: Annotated[Path | None, typer.Option(exists=True, help="coco, steer: a folder in COCO's layout.")] = None,
    grid: Annotated[int | None, typer.Option(min=2, max=3, help="rsa, entropy: only this grid size.")] = None,
    no_model: Annotated[bool, typer.Option("--no-model", help="composition: only the synthetic parts.")] = False,
    split_images: Annotated[bool, typer.Option("--split-images", help="Leave image splitting on.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Discard what OUT/STUDY/ holds.")] = False,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Run a study, or resume it, and write its results and report."""
    from vlmlens import binding, composition
    from vlmlens.runs.folder import REPORT
    from vlmlens.runs.processes import is_main
    from vlmlens.runs.report import INDEX

    suites: dict[str, Any] = {"binding": binding, "composition": composition}
    chosen = list(suites[study].STUDIES.values()) if study in suites else [_study(study, *suites)]
    given: dict[str, Any] = {name: x for name, x in {"scenes": scenes, "coco": coco, "grid": grid}.items() if x}
    for name in [*given, *["model"] * bool(model)]:
        if not any(own.accepts(name) for own in chosen):
            raise ValueError(f"{study} takes no --{name}.")
    if no_model and (model or chosen[0].name in binding.STUDIES):
        raise ValueError("--no-model goes with the composition studies, and without --model.")
    if any(own.accepts("model") for own in chosen) and not no_model:
        given["model"] = _load(model, dtype, device)

    options = {"trials": trials, "seed": seed, "preset": preset and preset.value, "out": out}
    given |= options | {"overwrite": overwrite, "split_images": split_images}
    results = suites[study].run_all(**given).values() if study in suites else [chosen[0].function(**given)]
    if is_main():
        print(*results, f"Report: {out / INDEX if study in suites else out / study / REPORT}", sep="\n")


@app.command("list")
def list_studies() -> None:
    """Name the studies."""
    from vlmlens import binding, composition

    for suite, studies in (("binding", binding.STUDIES), ("composition", composition.STUDIES)):
        print(
            f"{suite:<19}All of these:",
            *(f"  {name:<17}{own.title}" for name, own in studies.items()),
            sep="\n",
        )


@app.command()
def check(
    model: Annotated[str, typer.Argument(help="A Hub name or a folder.")],
    split_images: Annotated[bool, typer.Option("--split-images", help="Leave image splitting on.")] = False,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Compare a checkpoint with plain transformers, layer by layer. Exits with 1 if they differ."""
    from vlmlens import check_parity

    loaded = _load(model, dtype, device)
    comparisons = check_parity(loaded if split_images else loaded.without_splitting())
    print(loaded, f"{'case':<12}{'compared':<19}{'relative error':<16}{'limit':<8}", sep="\n")
    for case, what, error, tolerance in comparisons:
        print(f"{case:<12}{what:<19}{error:<16.1e}{tolerance:<8g}{'ok' if error <= tolerance else 'FAILED'}")
    failed = sum(not comparison.passed for comparison in comparisons)
    print(f"{failed} of {len(comparisons)} comparisons FAILED." if failed else "All comparisons passed.")
    raise typer.Exit(bool(failed))


@app.command()
def report(
    folder: Annotated[Path, typer.Argument(exists=True, file_okay=False, help="An --out folder, or one study's.")],
) -> None:
    """Redraw the reports from stored results, with no model."""
    from vlmlens.runs.report import write_index, write_report
    from vlmlens.runs.result import RESULTS, Result

    alone = (folder / RESULTS).exists()
    if not (found := [folder] if alone else sorted(path.parent for path in folder.glob(f"*/{RESULTS}"))):
        raise ValueError(f"{folder} holds no {RESULTS}. If a run was cut short, repeat its command to finish it.")
    for own in found:
        result = Result.load(own)
        print(write_report(_study(result.study), result, own))
    if not alone:
        print(write_index(folder))


def _study(name: str, *others: str) -> "Study":
    from vlmlens import binding, composition

    studies = binding.STUDIES | composition.STUDIES
    if name not in studies:
        nearest = difflib.get_close_matches(name, [*studies, *others], n=1, cutoff=0)[0]
        raise ValueError(f"There is no study {name!r}; the nearest is {nearest!r}. `vlmlens list` names them all.")
    return studies[name]


def _load(name: str | None, dtype: Dtype | None, device: str | None) -> "HookedVLM":
    import torch
    from vlmlens_adapters import DEFAULT_MODEL

    from vlmlens import HookedVLM

    gpus = torch.cuda.device_count()
    known = [
        "cpu",
        "auto",
        *["cuda"] * bool(gpus),
        *(f"cuda:{n}" for n in range(gpus)),
        *["mps"] * torch.mps.is_available(),
    ]
    if device is None and gpus:
        device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % gpus}"
    if device not in (None, *known):
        raise ValueError(f"There is no device {device!r} here; there are {', '.join(known)}.")
    return HookedVLM.from_pretrained(name or DEFAULT_MODEL, dtype=dtype and dtype.value, device_map=device)


def main() -> None:
    """A mistake gives one line. Set VLMLENS_TRACEBACK=1 to see where it arose."""
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="vlmlens", standalone_mode=False)
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer's own errors
        if os.environ.get("VLMLENS_TRACEBACK") or not (usage or isinstance(error, ValueError | OSError | ImportError)):
            raise
        print("vlmlens:", *(usage() if usage else str(error)).split(), file=sys.stderr)
        status = 2 if usage else 1
    if status == 130:
        print("vlmlens: Interrupted. The same command resumes from the finished trials.", file=sys.stderr)
    sys.exit(status)

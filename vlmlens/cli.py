"""Thin commands over the studies. Imports wait inside the commands, so that --help answers at once."""

import os
import sys
from enum import StrEnum
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vlmlens._errors import ListedError

if TYPE_CHECKING:
    from vlmlens import HookedVLM
    from vlmlens.runs._study import Study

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
    typer.Option(help="cpu, cuda:N, mps, or auto to spread the model. By default this process's GPU, if any."),
]
LoadOption = Annotated[
    list[Path] | None, typer.Option(exists=True, dir_okay=False, help="A Python file that registers your own studies.")
]


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def run(
    context: typer.Context,
    study: Annotated[str, typer.Argument(help="A study or a suite from `vlmlens list`, or your own FILE.py.")],
    model: Annotated[str | None, typer.Option(help="A Hub name or a folder. By default a 500M model.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, help="Overrides the preset's counts.")] = None,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    out: Annotated[Path, typer.Option(file_okay=False, help="Results go in OUT/STUDY/.")] = Path("results"),
    preset: Annotated[Preset | None, typer.Option(help="By default quick; for circuit alone, paper.")] = None,
    scenes: Annotated[
        Path | None, typer.Option(exists=True, help="steer: COCO-format annotations with colours.")
    ] = None,
    coco: Annotated[
        Path | None, typer.Option(exists=True, help="Studies of photographs: a folder in COCO's layout.")
    ] = None,
    grid: Annotated[int | None, typer.Option(min=2, max=3, help="rsa, entropy: only this grid size.")] = None,
    no_model: Annotated[bool, typer.Option("--no-model", help="composition: only the synthetic parts.")] = False,
    split_images: Annotated[bool, typer.Option("--split-images", help="Leave image splitting on.")] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace what OUT/STUDY/ holds.")] = False,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
    features: Annotated[
        Path | None, typer.Option(file_okay=False, help="Keep image features here between runs.")
    ] = None,
    load: LoadOption = None,
) -> None:
    """Run a study, or resume it, and write its results and report. A study's own options follow its name."""
    from vlmlens import binding, composition
    from vlmlens._work.processes import is_main
    from vlmlens.runs._folder import REPORT
    from vlmlens.runs._outside import options_from_flags
    from vlmlens.runs._report import INDEX
    from vlmlens.runs._study import studies_of
    from vlmlens.runs._suite import run_suite

    _register(load)
    chosen = list(studies_of(study).values()) or [_one_study(study)]
    named = {"model": model, "scenes": scenes, "coco": coco, "grid": grid}
    arguments: dict[str, Any] = {name: value for name, value in named.items() if value is not None}
    for name in arguments:
        if not any(name in each.parameters for each in chosen):
            raise ValueError(f"{study} takes no --{name}.")
    arguments |= options_from_flags(chosen, context.args, already=[*named, "circuit", "id_heads"])
    if study == "binding" and "k" in arguments:
        raise ValueError("K means something else in each study, so give --k to one study at a time.")
    for each in chosen:
        arguments = each.before_loading(arguments)
    with_model = [each.parameters["model"] for each in chosen if "model" in each.parameters]
    if no_model and (model or any(parameter.default is not None for parameter in with_model)):
        raise ValueError("--no-model goes with the composition studies, and without --model.")
    if with_model and not no_model:
        arguments["model"] = _load(model, dtype, device)

    options: Any = {
        "trials": trials,
        "seed": seed,
        "preset": preset and preset.value,
        "out": out,
        "overwrite": overwrite,
        "split_images": split_images,
        "features": features,
    }
    papers: dict[str, Any] = {"binding": binding, "composition": composition}
    if study in papers:
        results = list(papers[study].run_all(**arguments, **options).values())
    elif studies_of(study):
        results = list(run_suite(chosen, arguments, options).values())
    else:
        results = [chosen[0].function(**arguments, **options)]
    if is_main():
        page = out / INDEX if studies_of(study) else out / chosen[0].name / REPORT
        print(*results, f"Report: {page}", sep="\n")


@app.command()
def explore(
    image: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A picture, or a video with --video.")],
    prompt: Annotated[str, typer.Argument(help="What to ask about it.")],
    out: Annotated[Path, typer.Option(dir_okay=False, help="The page to write.")] = Path("explorer.html"),
    model: Annotated[str | None, typer.Option(help="A Hub name or a folder. By default a 500M model.")] = None,
    prefill: Annotated[str | None, typer.Option(help="The opening of the model's answer.")] = None,
    method: Annotated[str | None, typer.Option(help="The saliency method. By default attention_shift.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 32,
    video: Annotated[bool, typer.Option("--video", help="Read the file as a video.")] = False,
    split_images: Annotated[bool, typer.Option("--split-images", help="Leave image splitting on.")] = False,
    dtype: DtypeOption = None,
    device: DeviceOption = None,
) -> None:
    """Write one offline page that shows why the model wrote each word of its answer."""
    import vlmlens
    from vlmlens._saliency.saliency import DEFAULT_METHOD, method_named

    if out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out names the page to write, so it ends in .html; not {out}.")
    chosen = method_named(method or DEFAULT_METHOD)
    shown: Any = {"videos": vlmlens.load_video(image)} if video else {"images": vlmlens.load_image(image)}
    loaded = _load(model, dtype, device)
    loaded = loaded if split_images else loaded.without_splitting()
    inputs = loaded.prepare(prompt, **shown, prefill=prefill)
    vlmlens.explore(loaded, inputs, method=chosen, max_new_tokens=max_new_tokens).save(out)
    print(f"Page: {out}")


@app.command("list")
def list_studies(load: LoadOption = None) -> None:
    """Name the studies."""
    from vlmlens.runs._study import registered_studies

    _register(load)
    for suite, studies in groupby(registered_studies().values(), lambda study: study.suite):
        if suite:
            print(f"{suite:<18} All of these:")
        for study in studies:
            name = f"  {study.name}" if suite else study.name
            print(f"{name:<18} {study.title}")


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
    load: LoadOption = None,
) -> None:
    """Redraw the reports from stored results, with no model."""
    from vlmlens.runs._report import write_index, write_report
    from vlmlens.runs._result import RESULTS, Result
    from vlmlens.runs._study import study_named

    _register(load)
    is_one_study = (folder / RESULTS).exists()
    found = [folder] if is_one_study else sorted(path.parent for path in folder.glob(f"*/{RESULTS}"))
    if not found:
        raise ValueError(f"{folder} holds no {RESULTS}. If a run was cut short, repeat its command to finish it.")
    problems = []
    for study_folder in found:
        try:
            result = Result.load(study_folder)
            print(write_report(study_named(result.study), result, study_folder))
        except (ValueError, FileNotFoundError) as problem:
            problems.append(str(problem))
    if not is_one_study:
        print(write_index(folder))
    if problems:
        raise ValueError(" ".join(problems))


def _register(files: list[Path] | None) -> None:
    """A study registers itself when its module is imported."""
    from vlmlens import binding, composition, small_models, studies  # noqa: F401
    from vlmlens.runs._outside import load_studies

    for file in files or []:
        load_studies(file)


def _one_study(name: str) -> "Study":
    from vlmlens.runs._outside import load_studies
    from vlmlens.runs._study import study_named

    if not name.endswith(".py"):
        return study_named(name)
    studies = load_studies(Path(name))
    if len(studies) > 1:
        names = ", ".join(study.name for study in studies)
        raise ValueError(f"{name} registers {names}. Choose one with `vlmlens run STUDY --load {name}`.")
    return studies[0]


def _load(name: str | None, dtype: Dtype | None, device: str | None) -> "HookedVLM":
    from vlmlens_adapters import DEFAULT_MODEL

    from vlmlens import HookedVLM
    from vlmlens._model.devices import default_device

    return HookedVLM.from_pretrained(
        name or DEFAULT_MODEL, dtype=dtype and dtype.value, device=device or default_device()
    )


def _how_to_resume(words: list[str]) -> str:
    if "--overwrite" in words:
        return "To resume from the finished trials, repeat the command without --overwrite."
    return "The same command resumes from the finished trials."


def main() -> None:
    """A mistake gives one line, or one for each bad row. Set VLMLENS_TRACEBACK=1 to see where it arose."""
    try:
        status = app(args=sys.argv[1:] or ["--help"], prog_name="vlmlens", standalone_mode=False)
    except Exception as error:
        usage = getattr(error, "format_message", None)  # typer's own errors
        if os.environ.get("VLMLENS_TRACEBACK") or not (usage or isinstance(error, ValueError | OSError | ImportError)):
            raise
        lines = error.lines if isinstance(error, ListedError) else [usage() if usage else str(error)]
        print("vlmlens:", "\n  ".join(" ".join(line.split()) for line in lines), file=sys.stderr)
        status = 2 if usage else 1
    if status == 130:
        advice = _how_to_resume(sys.argv[1:]) if "run" in sys.argv[1:2] else ""
        print(f"vlmlens: Interrupted. {advice}".strip(), file=sys.stderr)
    sys.exit(status)

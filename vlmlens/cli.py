"""Thin commands over the studies. Imports wait inside the commands, so that --help answers at once."""

import difflib
import os
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import vlmlens
from vlmlens._errors import ListedError

if TYPE_CHECKING:
    from vlmlens import HookedVLM
    from vlmlens.runs._study import Study

_MODEL_HELP = "A Hub name or a folder."


class UsageError(ValueError):
    """The command line is wrong."""


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def run(given: Namespace, parse_again: Callable[[], tuple[Namespace, list[str]]]) -> int:
    """Run a study, or resume it, and write its results and report. A study's own options follow its name."""
    from vlmlens._work.processes import is_main
    from vlmlens.runs import Options, run_suite
    from vlmlens.runs._folder import REPORT
    from vlmlens.runs._outside import add_flags
    from vlmlens.runs._report import INDEX
    from vlmlens.runs._study import parameters_of, studies_of
    from vlmlens.runs._suite import SUITES

    _register(given.load)
    name = given.study
    chosen = list(studies_of(name).values()) or [_one_study(name)]
    functions = [SUITES[name]] if name in SUITES else [each.function for each in chosen]
    parameters = {key: parameter for function in functions for key, parameter in parameters_of(function).items()}
    own = add_flags(given.parser, parameters)
    if given.help:
        given.parser.print_help()
        return 0
    given, unknown = parse_again()
    if given.model and "model" not in parameters:
        unknown.append("--model")
    if unknown:
        flags = [f"--{key.replace('_', '-')}" for key in (*vars(given), *own)]
        near = [flag for flag in difflib.get_close_matches(unknown[0], flags, n=1, cutoff=0.8) if flag != unknown[0]]
        advice = f"Is it {near[0]}?" if near else f"`vlmlens run {name} --help` lists its options."
        raise UsageError(f"{name} takes no {unknown[0]}. {advice}")
    arguments = {key: value for key, value in vars(given).items() if key in own}
    for each in chosen:
        arguments = each.before_loading(arguments)
    if given.no_model and (given.model or ("model" in parameters and parameters["model"].default is not None)):
        raise UsageError("--no-model goes with a study that has synthetic parts, and without --model.")
    if "model" in parameters and not given.no_model:
        arguments["model"] = _load(given)

    options: Any = {key: getattr(given, key) for key in Options.__annotations__}
    if name in SUITES:
        results = list(SUITES[name](**arguments, **options).values())
    elif studies_of(name):
        results = list(run_suite(name, arguments, options).values())
    else:
        results = [chosen[0].function(**arguments, **options)]
    if is_main():
        print(
            *results, f"Report: {given.out / (INDEX if studies_of(name) else Path(chosen[0].name, REPORT))}", sep="\n"
        )
    return 0


def explore(given: Namespace) -> int:
    """Write one offline page that shows why the model wrote each word of its answer."""
    from vlmlens._saliency.saliency import DEFAULT_METHOD, method_named

    method = method_named(given.method or DEFAULT_METHOD)
    model, inputs = _for_a_page(given)
    vlmlens.explore(model, inputs, method=method, max_new_tokens=given.max_new_tokens).save(given.out)
    print(f"Page: {given.out}")
    return 0


def graph(given: Namespace) -> int:
    """Write one offline page with the attribution graph of the answer's next word."""
    model, inputs = _for_a_page(given)
    inputs = model.encode(inputs)
    answer = given.answer or vlmlens.exactly([int(model(inputs)[0, -1].argmax())])
    metric = vlmlens.logit_diff(answer, given.versus) if given.versus else vlmlens.logit_margin(answer)
    found = vlmlens.attribution_graph(model, inputs, metric=metric, size=given.size)
    vlmlens.graph_page(found).save(given.out)
    print(f"{found}\nPage: {given.out}")
    return 0


def _for_a_page(given: Namespace) -> tuple["vlmlens.HookedVLM", "vlmlens.Inputs"]:
    if given.out.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"--out names the page to write, so it ends in .html; not {given.out}.")
    shown: Any = (
        {"videos": vlmlens.load_video(given.image)} if given.video else {"images": vlmlens.load_image(given.image)}
    )
    model = _load(given) if given.split_images else _load(given).without_splitting()
    return model, model.prepare(given.prompt, **shown, prefill=given.prefill)


def list_studies(given: Namespace) -> int:
    """Name the studies."""
    from vlmlens.runs._study import registered_studies

    _register(given.load)
    for suite, studies in groupby(registered_studies().values(), lambda study: study.suite):
        if suite:
            print(f"{suite:<18} All of these:")
        for study in studies:
            name = f"  {study.name}" if suite else study.name
            print(f"{name:<18} {study.title}")
    return 0


def check(given: Namespace) -> int:
    """Compare a checkpoint with plain transformers, layer by layer. Exits with 1 if they differ."""
    model = _load(given)
    comparisons = vlmlens.check_parity(model if given.split_images else model.without_splitting())
    print(model, f"{'case':<12}{'compared':<19}{'relative error':<16}{'limit':<8}", sep="\n")
    for case, what, error, tolerance in comparisons:
        print(f"{case:<12}{what:<19}{error:<16.1e}{tolerance:<8g}{'ok' if error <= tolerance else 'FAILED'}")
    failed = sum(not comparison.passed for comparison in comparisons)
    print(f"{failed} of {len(comparisons)} comparisons FAILED." if failed else "All comparisons passed.")
    return int(bool(failed))


def report(given: Namespace) -> int:
    """Redraw the reports from stored results, with no model."""
    from vlmlens.runs._report import write_index, write_report
    from vlmlens.runs._result import RESULTS, Result
    from vlmlens.runs._study import study_named

    _register(given.load)
    folder = given.folder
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
    return 0


def parser() -> ArgumentParser:
    about = "Hook points, exact patching sweeps and ready-made studies for vision-language models."
    top = _Parser("vlmlens", description=about, allow_abbrev=False)
    commands = top.add_subparsers(dest="command", required=True)

    def command(name: str, function: Callable[..., int], *, loads_a_model: bool, **settings: Any) -> Any:
        own = commands.add_parser(
            name, help=function.__doc__, description=function.__doc__, allow_abbrev=False, **settings
        )
        own.set_defaults(function=function, parser=own)
        if loads_a_model:
            own.add_argument("--split-images", action="store_true", help="Leave image splitting on.")
            own.add_argument(
                "--dtype",
                choices=["float32", "bfloat16", "float16"],
                help="By default float32 on a CPU, else the checkpoint's.",
            )
            own.add_argument(
                "--device", help="cpu, cuda:N, mps, or auto to spread the model. By default this process's GPU, if any."
            )
        if function in (run, list_studies, report):
            own.add_argument(
                "--load", type=Path, action="append", default=[], help="A Python file that registers your own studies."
            )
        if function in (run, explore, graph):
            own.add_argument("--model", help=f"{_MODEL_HELP} By default a 500M model.")
        if function in (explore, graph):
            own.add_argument("image", type=Path, help="A picture, or a video with --video.")
            own.add_argument("prompt", help="What to ask about it.")
            own.add_argument("--prefill", help="The opening of the model's answer.")
            own.add_argument("--video", action="store_true", help="Read the file as a video.")
        return own.add_argument

    add = command("run", run, loads_a_model=True, add_help=False)
    add("study", nargs="?", help="A study or a suite from `vlmlens list`, or your own FILE.py.")
    add("-h", "--help", action="store_true", help="After a study's name, this also lists its own options.")
    add("--trials", type=_at_least(1), help="Overrides the preset's counts.")
    add("--seed", type=_at_least(0), default=0)
    add("--out", type=Path, default=Path("results"), help="Results go in OUT/STUDY/.")
    add("--preset", choices=["quick", "paper"], help="How many trials to run.")
    add("--no-model", action="store_true", help="Run only a study's synthetic parts.")
    add("--overwrite", action="store_true", help="Replace what OUT/STUDY/ holds.")
    add("--features", type=Path, help="Keep image features here between runs.")
    add = command("explore", explore, loads_a_model=True)
    add("--out", type=Path, default=Path("explorer.html"), help="The page to write.")
    add("--method", help="The saliency method. By default tower_gradient.")
    add("--max-new-tokens", type=_at_least(1), default=32, help="The longest answer.")
    add = command("graph", graph, loads_a_model=True)
    add("--out", type=Path, default=Path("graph.html"), help="The page to write.")
    add("--answer", help="The word to explain. By default the model's own next token.")
    add("--versus", help="The word to compare it with. By default its strongest rival.")
    add("--size", type=_at_least(1), default=100, help="How many nodes to keep.")
    command("list", list_studies, loads_a_model=False)
    command("check", check, loads_a_model=True)("model", help=_MODEL_HELP)
    command("report", report, loads_a_model=False)("folder", type=Path, help="An --out folder, or one study's.")
    return top


def execute(words: Sequence[str]) -> int:
    """Returns the exit status."""
    top = parser()
    given, _ = top.parse_known_args(words)
    if given.function is not run:
        return given.function(top.parse_args(words))
    if given.study is not None:
        return run(given, partial(top.parse_known_args, words))
    if not given.help:
        raise UsageError("Name a study to run. `vlmlens list` has them.")
    given.parser.print_help()
    return 0


def main() -> None:
    """A mistake gives one line, or one for each bad row. Set VLMLENS_TRACEBACK=1 to see where it arose."""
    try:
        status = execute(sys.argv[1:] or ["--help"])
    except (ValueError, OSError, ImportError) as error:
        if os.environ.get("VLMLENS_TRACEBACK"):
            raise
        lines = error.lines if isinstance(error, ListedError) else [str(error)]
        print("vlmlens:", "\n  ".join(" ".join(line.split()) for line in lines), file=sys.stderr)
        status = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        advice = " The same command resumes from the finished trials." if "run" in sys.argv[1:2] else ""
        print(f"vlmlens: Interrupted.{advice}", file=sys.stderr)
        status = 130
    sys.exit(status)


def _at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < minimum:
            raise ArgumentTypeError(f"it is at least {minimum}, not {text}")
        return int(text)

    return whole_number


def _register(files: Sequence[Path]) -> None:
    from vlmlens.runs._outside import load_studies
    from vlmlens.runs._study import register_built_in

    register_built_in()
    for file in files:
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


def _load(given: Namespace) -> "HookedVLM":
    from vlmlens_adapters import DEFAULT_MODEL

    return vlmlens.HookedVLM.from_pretrained(given.model or DEFAULT_MODEL, dtype=given.dtype, device=given.device)

"""One run of a study, from its options to its files."""

import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch

from vlmlens._activations.wiring import Wiring
from vlmlens._conversion import integer
from vlmlens._measurement import Measurement
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.identity import ModelIdentity, digests
from vlmlens._model.overflow import NonFiniteError, NonFiniteWarning
from vlmlens._work import journal
from vlmlens._work.processes import is_main, rank_and_count, wait_for_all
from vlmlens._work.sharing import alone
from vlmlens.runs._folder import Provenance, held, settle, trials_folder
from vlmlens.runs._report import refresh_index, write_report
from vlmlens.runs._result import Report, Result, as_json, flat_arrays, flat_headline
from vlmlens.runs._study import Options, Study, checked_options
from vlmlens.runs._trials import Compute, TrialFiles, Trials, run_trials

_CHUNKS_ON_AN_ACCELERATOR = 16  # computed in one call
_PACKAGES = ("vlmlens", "torch", "transformers", "transformer-lens", "scikit-learn")


class Run:
    """Holds a study's folder inside a `with` block, runs its stages, and writes its results.

    Args:
        study: What `register_study` returned.
        model: The model that the trials run on, or None for a synthetic study.
        options: The options that all studies take.
        trials: The default number of trials, for the "quick" preset and for the "paper" one.
        **settings: Whatever else the trials depend on. A folder that was begun with other settings is refused.
    """

    def __init__(
        self, study: Study, model: HookedVLM | None, options: Options, *, trials: tuple[int, int], **settings: Any
    ) -> None:
        self._study = study
        self._model = model
        self._options = checked_options(options)
        self._stages_run: set[Path] = set()
        self.seed = self._options.get("seed", 0)
        self.trials = self.count(*trials)
        settings = as_json({"trials": self.trials, "seed": self.seed, **settings})
        self._provenance = Provenance(None, None, settings)
        if model is not None:
            settings |= {"split_images": self._options.get("split_images", False), **digests(model)}
            self._provenance = Provenance(
                asdict(ModelIdentity.of(model)), str(model.dtype).removeprefix("torch."), settings
            )

    def count(self, quick: int, paper: int) -> int:
        """The number of trials that the user asked for, or else that of their preset."""
        return self._options.get("trials") or (paper if self._options.get("preset") == "paper" else quick)

    def __enter__(self) -> Self:
        out = self._options.get("out")
        if out is None and rank_and_count()[1] > 1:
            raise ValueError("Several processes share their trials through a folder; pass `out`.")
        with ExitStack() as stack:
            if torch.get_default_device().type != "cpu":  # see `default_device_set_aside`
                stack.enter_context(torch.device("cpu"))
            if out is None:
                out = stack.enter_context(tempfile.TemporaryDirectory())
            self._folder = Path(out).expanduser() / self._study.name
            overwriting_with = self._study.code_digest if self._options.get("overwrite") else None
            if is_main():
                stack.enter_context(held(self._folder, self._provenance, overwriting_with))
                refresh_index(self._folder.parent)
                stack.callback(refresh_index, self._folder.parent)
            wait_for_all()
            self._trials = trials_folder(self._folder, self._provenance, overwriting_with)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)

    def stage(
        self,
        name: str,
        count: int,
        compute: Compute,
        *,
        batch: int,
        given: Any = None,
        prepare: Callable[[range], None] | None = None,
    ) -> Trials:
        """Run `count` trials without gradients, keeping them on disk as they finish. An overflow stops the study.

        Args:
            name: Tells this stage's files from the other stages'.
            count: The number of trials.
            compute: Takes a range of trial numbers. Returns a dict of tensors and lists, each with one entry a trial.
                A trial's entries must depend on its number alone, and not on which trials share its range.
                A key may be any value, such as a `Condition`. Look it up in the result by that same value.
            batch: The trials in one file. An accelerator computes several files' worth at once.
            given: Results of earlier stages that these trials depend on. If they change, the trials are made anew.
            prepare: On an accelerator, this is told of the next range in advance; see `Lab.ahead`.
        """
        stage = TrialFiles(
            folder=self._trials,
            name=name,
            count=integer(count, "A stage's count", minimum=1),
            chunk_size=integer(batch, "`batch`", minimum=1),
            given=given,
            stamp=self._provenance.stamp(self._study.name),
        )
        if (files := stage.path(range(0))) in self._stages_run:
            raise ValueError(f"This run already has a stage named {name!r}. Give each stage its own name.")
        self._stages_run.add(files)
        with alone(), _stopping_at_an_overflow(f"The {name} stage of {self._study.name}"):
            if self._model is None or self._model.device.type == "cpu":
                return run_trials(stage, compute)
            return run_trials(stage, compute, chunks_at_once=_CHUNKS_ON_AN_ACCELERATOR, prepare=prepare)

    @contextmanager
    def resumable(self) -> Iterator[None]:
        """Inside this block, every method keeps its finished rows in the study's folder, and goes on from them.

        It is the other way to write a study: call `score_task`, `rank_units` and the like on all the rows at once.
        """
        with journal.kept_in(self._trials / "methods"), _stopping_at_an_overflow(self._study.name):
            yield

    def finish(self, report: Report, *, beside: Mapping[str, Measurement] | None = None) -> Result:
        """Write results.json, arrays.safetensors and report.html, if the run has an `out`, and return the result.

        Each result in `beside` is saved there too, as NAME.safetensors.
        """
        obstacles = [claim.obstacle for claim in report.claims if claim.obstacle]
        result = Result(
            study=self._study.name,
            title=self._study.title,
            model=self._model._name if self._model else None,
            versions={package: version(package) for package in _PACKAGES},
            headline=flat_headline(report.headline),
            claims=as_json(report.claims),
            cautions=list(dict.fromkeys([*obstacles, *report.cautions])),
            about=report.about,
            date=time.strftime("%Y-%m-%d"),
            findings=list(report.findings),
            tables=as_json(report.tables),
            records=as_json(report.records),
            wiring=as_json(asdict(Wiring.of(self._model.cfg))) if self._model else None,
            examples=list(report.examples),
            arrays=flat_arrays(report.arrays),
            **asdict(self._provenance),
        )
        if is_main() and self._options.get("out") is not None:
            result.save(self._folder)
            for name, found in (beside or {}).items():
                found.save(self._folder / f"{name}.safetensors")
            settle(self._folder, self._provenance, self._trials)
            write_report(self._study, result, self._folder)
        wait_for_all()
        return result


@contextmanager
def _stopping_at_an_overflow(what: str) -> Iterator[None]:
    try:
        with torch.no_grad(), warnings.catch_warnings(action="error", category=NonFiniteWarning):
            yield
    except NonFiniteWarning as warning:
        raise NonFiniteError(f"{what} stopped. {warning}") from None

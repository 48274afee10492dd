"""One run of a study, from its options to its files."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from vlmlens.analysis.intervals import Interval
from vlmlens.model.hooked import HookedVLM
from vlmlens.model.identity import ModelIdentity, digests
from vlmlens.runs.folder import TRIALS, claimed
from vlmlens.runs.processes import is_main, rank_and_count, wait_for_all
from vlmlens.runs.report import write_report
from vlmlens.runs.result import Result, Table, as_json, flat_arrays, flat_headline
from vlmlens.runs.study import Options, Study
from vlmlens.runs.trials import Compute, run_trials

_GPU_BATCHES = 16  # a chunk on a GPU holds this many of a CPU's


def check_options(options: Options) -> None:
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"There is no option {min(unknown)!r}. All studies take: {', '.join(Options.__annotations__)}.")
    if options.get("preset") not in (None, "quick", "paper"):
        raise ValueError(f"The preset is 'quick' or 'paper', not {options.get('preset')!r}.")
    if (trials := options.get("trials")) is not None and trials < 1:
        raise ValueError(f"A study needs at least 1 trial, not {trials}.")
    if options.get("seed", 0) < 0:
        raise ValueError(f"The seed is 0 or more, not {options.get('seed')}.")


class Run:
    """A context that holds the study's folder. `trials` is the default count for "quick" and for "paper"."""

    def __init__(
        self,
        study: Study,
        model: HookedVLM | None,
        options: Options,
        *,
        trials: tuple[int, int],
        **settings: Any,
    ) -> None:
        check_options(options)
        self.study, self.model, self.options = study, model, options
        self.seed, self.paper = options.get("seed", 0), options.get("preset") == "paper"
        self.trials = self.count(*trials)
        self.claim: dict[str, Any] = {
            "identity": model and asdict(ModelIdentity.of(model)),
            "dtype": model and str(model.cfg.dtype).removeprefix("torch."),
            "settings": as_json({"trials": self.trials, "seed": self.seed, **settings}),
        }
        if model:
            self.claim["settings"] |= {"split_images": options.get("split_images", False), **digests(model)}

    def count(self, quick: int, paper: int) -> int:
        return self.options.get("trials") or (paper if self.paper else quick)

    def __enter__(self) -> Self:
        out = self.options.get("out")
        if out is None and rank_and_count()[1] > 1:
            raise ValueError("Several processes share their trials through a folder; pass `out`.")
        with ExitStack() as stack:
            self.folder = Path(out or stack.enter_context(tempfile.TemporaryDirectory())).expanduser() / self.study.name
            if is_main():
                stack.enter_context(claimed(self.folder, self.claim, overwrite=self.options.get("overwrite", False)))
            wait_for_all()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._stack.close()

    def stage(self, name: str, count: int, compute: Compute, *, batch: int, given: Any = None) -> dict[str, Any]:
        """Per-trial tensors and lists, computed `batch` trials at a time and kept as they finish."""
        on_gpu = self.model is not None and self.model.cfg.device.type != "cpu"
        with torch.no_grad():
            return run_trials(
                self.folder / TRIALS, name, count, compute, batch * (_GPU_BATCHES if on_gpu else 1), given
            )

    def finish(
        self,
        *,
        headline: Mapping[str, Any],
        findings: Sequence[str],
        tables: Mapping[str, Table],
        arrays: Mapping[str, Tensor | Interval],
        records: Mapping[str, Any] | None = None,
        examples: Sequence[dict[str, str]] = (),
    ) -> Result:
        result = Result(
            study=self.study.name,
            title=self.study.title,
            model=self.model.cfg.model_name if self.model else None,
            versions={
                name: version(name) for name in ("vlmlens", "torch", "transformers", "transformer-lens", "scikit-learn")
            },
            headline=flat_headline(headline),
            findings=list(findings),
            tables=as_json(tables),
            records=as_json(records or {}),
            examples=list(examples),
            arrays=flat_arrays(arrays),
            **self.claim,
        )
        if is_main() and self.options.get("out") is not None:
            result.save(self.folder)
            write_report(self.study, result, self.folder)
        wait_for_all()
        return result

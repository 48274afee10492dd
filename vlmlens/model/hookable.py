"""Putting hooks and edits on the decoder, and taking them off again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol, Self

from torch import Tensor

from vlmlens.inputs.batch import Inputs
from vlmlens.model.decoder import Decoder
from vlmlens.model.hook_points import Hook, Names, attached, matching

# Takes one or more variants of a batch, and the columns of the batch that they hold.
ColumnHook = Callable[[Tensor, slice], Tensor]


class Compilable(Protocol):
    """An edit as the model sees it."""

    @property
    def touches_tower(self) -> bool: ...

    def fetched(self, model: Any) -> "Compilable":
        """This edit with the activations of any other run read now."""

    def compile(self, model: Any, inputs: Inputs) -> Iterable[tuple[str, ColumnHook]]:
        """The hooks that make this edit on `inputs`."""


class Hookable(Decoder):
    def __init__(self, hf: Any, processor: Any) -> None:
        super().__init__(hf, processor)
        self.edits: list[Compilable] = []

    def add_hook(self, name: Names, hook: Hook, dir: str = "fwd", *args: Any, **options: Any) -> None:
        """As in TransformerLens, but a name or filter that matches nothing is an error."""
        for found in matching(name, self.hook_dict):
            super().add_hook(found, hook, dir, *args, **options)

    @contextmanager
    def hooks(
        self,
        fwd_hooks: Iterable[tuple[Names, Hook]] = (),
        bwd_hooks: Iterable[tuple[Names, Hook]] = (),
        reset_hooks_end: bool = True,
        clear_contexts: bool = False,
    ) -> Iterator[Self]:
        """Keep `fn(tensor, hook)` hooks on inside a `with` block. Afterwards only these are removed."""
        forward, backward = (
            [(self.hook_dict[name], hook) for names, hook in hooks for name in matching(names, self.hook_dict)]
            for hooks in (fwd_hooks, bwd_hooks)
        )
        if not reset_hooks_end:
            for direction, hooks in (("fwd", forward), ("bwd", backward)):
                for point, hook in hooks:
                    point.add_hook(hook, dir=direction)
            forward, backward = [], []
        try:
            with attached(forward), attached(backward, direction="bwd"):
                yield self
        finally:
            if clear_contexts:
                self.clear_contexts()

    @contextmanager
    def edited(self, *edits: Compilable) -> Iterator[Self]:
        """Apply edits to every run, generation and sweep inside a `with` block.

        Runs that the edits patch from are made once, on entry, under the blocks already open.
        """
        outer = len(self.edits)
        self.edits += [edit.fetched(self) for edit in edits]
        try:
            yield self
        finally:
            del self.edits[outer:]

    @contextmanager
    def running(self, inputs: Inputs, extra: Iterable[tuple[str, ColumnHook]] = ()) -> Iterator[None]:
        """Point the cursor at `inputs`, with the open edits and then `extra` ahead of all other hooks."""
        self.check_inputs(inputs)
        self.check_adopted()
        compiled = [*(hook for edit in self.edits for hook in edit.compile(self, inputs)), *extra]
        cursor, before = self.cursor, (self.cursor.inputs, self.cursor.columns)
        hooks = [(self.hook_dict[name], lambda x, hook, edit=edit: edit(x, cursor.columns)) for name, edit in compiled]
        cursor.inputs, cursor.columns = inputs, slice(0, inputs.shape[1])
        try:
            with attached(hooks, prepend=True):
                yield
        finally:
            cursor.inputs, cursor.columns = before

    def encoded_if_possible(self, inputs: Inputs) -> Inputs:
        """`inputs` with their images encoded, unless a hook or an edit needs the tower to run."""
        if self.vision.hooked() or any(edit.touches_tower for edit in self.edits):
            return inputs
        return self.vision.encode(inputs, self.cfg.device, progress=True)

    def check_inputs(self, inputs: Inputs) -> None:
        if not isinstance(inputs, Inputs):
            raise TypeError(
                f"The model takes what `model.prepare` returns, not {type(inputs).__name__}: "
                "bare tokens or text would leave the images behind."
            )
        if any(row.tokenizer.backend_tokenizer is not self.tokenizer.backend_tokenizer for row in inputs.rows):
            raise ValueError("These inputs were prepared by another model; call this model's `prepare`.")
        if any(p.features is not None and p.encoder is not self.original_model for p in inputs.pictures):
            raise ValueError("These inputs were encoded by another model; call this model's `prepare` and `encode`.")

    def raw_hooks(self) -> list[str]:
        """Where forward hooks are attached, through TransformerLens or through torch."""
        return [
            name or "the model itself"
            for name, module in self.mod_dict.items()
            if (module._forward_hooks or module._forward_pre_hooks) and not name.startswith("original_model")
        ]

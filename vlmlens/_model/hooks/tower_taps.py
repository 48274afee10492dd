"""Routing the tensors of transformers' tower through hook points, as a left-padded batch of rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from vlmlens._inputs.batch import Inputs, left_padded
from vlmlens._model.adapter import Adapter
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.hooks.tower_attention import Attended, listening_to, mixed_values, pattern_of_rows


class TowerBlock(nn.Module):
    """The hook points of one of the tower's blocks."""

    def __init__(self, *, has_neurons: bool) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint()
        self.attn: Any = nn.ModuleDict({"hook_pattern": HookPoint(), "hook_z": HookPoint()})
        self.mlp: Any = nn.ModuleDict({"hook_post": HookPoint()} if has_neurons else {})
        self.hook_resid_post = HookPoint()


class Taps:
    """Shows hook points the tower's tensors for one batch, and notes which rows they change."""

    def __init__(self, inputs: Inputs, is_real: Bool[Tensor, " patch"] | None, device: torch.device) -> None:
        self.patch_counts = [sum(len(picture.patch_boxes) for picture in row.pictures) for row in inputs.rows]
        self.is_real = is_real
        self.row_changed = torch.zeros(len(inputs), dtype=torch.bool, device=device)

    @contextmanager
    def attached(self, adapter: Adapter, blocks: list[TowerBlock]) -> Iterator[None]:
        """Afterwards the tower's modules are as they were."""
        n_heads, _ = adapter.tower_shape()
        with ExitStack() as stack:

            def before(module: Any, function: Any, *arguments: Any) -> None:
                hook = partial(_on_the_stream, partial(function, *arguments))
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))

            for points, (block, projection) in zip(blocks, adapter.tower_blocks(), strict=True):
                before(block, self._on_input, points.hook_resid_pre, None)
                if points.attn.hook_pattern.active:
                    heard: list[Attended] = []
                    attention = next(module for module in block.modules() if projection in module.children())
                    stack.enter_context(listening_to(attention, heard))
                    before(projection, self._after_attention, points.attn.hook_pattern, heard)
                before(projection, self._on_input, points.attn.hook_z, n_heads)
                if points.mlp:
                    before(adapter.tower_mlp_output(block), self._on_input, points.mlp.hook_post, None)
                # First in line, because transformers collects hidden states with hooks of its own.
                stack.enter_context(
                    block.register_forward_hook(partial(self._on_output, points.hook_resid_post), prepend=True)
                )
            yield

    def shown(self, point: HookPoint, flat: Tensor, counts: list[int]) -> Tensor:
        if not point.active:
            return flat
        rows = flat.split(counts)
        hooked = _unpadded(point(left_padded(list(rows), 0)), counts)
        if point.may_change:
            differs = torch.stack([(new != old).any() for new, old in zip(hooked, rows, strict=True)])
            self.row_changed |= differs.to(self.row_changed.device)
        return torch.cat(hooked)

    def _on_input(self, point: HookPoint, n_heads: int | None, x: Tensor) -> Tensor:
        return self._tapped(point, x, n_heads)

    def _on_output(self, point: HookPoint, _: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self._tapped(point, output[0], None), *output[1:]
        return self._tapped(point, output, None)

    def _tapped(self, point: HookPoint, x: Tensor, n_heads: int | None) -> Tensor:
        if not point.active:
            return x
        flat = x.reshape(-1, x.shape[-1])
        if n_heads is not None:
            flat = flat.unflatten(1, (n_heads, -1))
        return self._with_real(flat, self.shown(point, self._real(flat), self.patch_counts)).view_as(x)

    def _after_attention(self, point: HookPoint, heard: list[Attended], x: Tensor) -> Tensor:
        """Show the hooks the pattern, and redo the output of each query whose pattern they change."""
        if not heard:
            raise ValueError(f"{point.name} cannot be shown: this tower does not use transformers' attention kernels.")
        counts = self.patch_counts
        unhooked = pattern_of_rows(heard, self.is_real, counts)
        values = self._real(torch.cat([sequence.values.transpose(0, 1) for sequence in heard]))
        heard.clear()
        pattern = point(unhooked.clone() if point.may_change else unhooked)
        if not (point.may_change or pattern.requires_grad):
            return x
        changed = (pattern != unhooked).any(-1).transpose(1, 2)[..., None]
        self.row_changed |= changed.flatten(1).any(1).to(self.row_changed.device)
        z = x.reshape(-1, *values.shape[1:])
        redone = mixed_values(pattern, left_padded(list(values.split(counts)), 0)).to(z.dtype)
        real = unless_changed(self._real(z), *(torch.cat(_unpadded(each, counts)) for each in (redone, changed)))
        return self._with_real(z, real).view_as(x)

    def _real(self, flat: Float[Tensor, "patch ..."]) -> Float[Tensor, "real ..."]:
        return flat if self.is_real is None else flat[self.is_real.to(flat.device)]

    def _with_real(self, flat: Float[Tensor, "patch ..."], real: Float[Tensor, "real ..."]) -> Tensor:
        return real if self.is_real is None else flat.index_put((self.is_real.to(flat.device),), real)


def _unpadded(batch: Tensor, counts: list[int]) -> list[Tensor]:
    return [row[len(row) - count :] for row, count in zip(batch, counts, strict=True)]


def _on_the_stream(change: Callable[[Tensor], Tensor], _: nn.Module, args: Any, options: dict[str, Any]) -> Any:
    if args:
        return (change(args[0]), *args[1:]), options
    return args, options | {"hidden_states": change(options["hidden_states"])}

"""transformers' own tower, with hook points of one form for every family."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from tqdm.auto import tqdm

from vlmlens.inputs.batch import Inputs, left_padded
from vlmlens.inputs.rows import Picture
from vlmlens.model.adapter import Adapter
from vlmlens.model.hook_points import HookPoint
from vlmlens.model.kernels import fast_linears

Features = Float[Tensor, "stream token d_model"]

_GPU_PATCHES = 32_768  # a tower call's worth on a GPU; on a CPU one image fills the cores


class TowerBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hook_resid_pre = HookPoint()
        self.attn = nn.ModuleDict({"hook_z": HookPoint()})
        self.hook_resid_post = HookPoint()


class Vision(nn.Module):
    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        self.blocks = nn.ModuleList(TowerBlock() for _ in adapter.tower_blocks())
        self.hook_projected = HookPoint()

    def hooked(self) -> list[str]:
        return [point.name for point in self.modules() if isinstance(point, HookPoint) and point.active]

    def forward(self, inputs: Inputs, device: torch.device) -> Features | None:
        """The features of all the batch's image tokens, in order."""
        if not (hooked := self.hooked()):
            features = [picture.features for picture in self.encode(inputs, device).pictures]
            return torch.cat([part.to(device) for part in features if part is not None], 1) if features else None
        if not runs_tower(inputs):
            cause = "these inputs are already encoded" if inputs.pictures else "there is no image"
            raise ValueError(
                f"{hooked[0]} is hooked, but the vision tower does not run: {cause}. Pass inputs straight "
                "from `prepare`, or narrow the filter to names that start with 'blocks.'."
            )
        pixels = self._pixels(inputs.pictures, device)
        pixels["pixel_values"].requires_grad_(torch.is_grad_enabled())
        with self._tapped(inputs, self.adapter.real_patches(pixels)), fast_linears():
            streams = self.adapter.embed(pixels).to(device)
        counts = [int((row.image_index >= 0).sum()) for row in inputs.rows]
        return torch.cat([_through(self.hook_projected, streams[0], counts)[None], streams[1:]])

    @torch.no_grad()
    def encode(self, inputs: Inputs, device: torch.device, *, progress: bool = False) -> Inputs:
        """Run the tower once on each distinct picture that has no features yet."""
        done = self._encode_pictures(inputs.pictures, device, progress=progress)
        rows = (replace(row, pictures=tuple(done[p.key] for p in row.pictures)) for row in inputs.rows)
        return replace(inputs, rows=tuple(rows))

    @torch.no_grad()
    def _encode_pictures(
        self, pictures: list[Picture], device: torch.device, *, progress: bool = False
    ) -> dict[str, Picture]:
        done = {picture.key: picture for picture in pictures if picture.features is not None}
        todo = list({picture.key: picture for picture in pictures if picture.key not in done}.values())
        largest = max((len(picture.patch_boxes) for picture in todo), default=1)
        size = 1 if device.type == "cpu" else max(1, _GPU_PATCHES // largest)
        for start in tqdm(range(0, len(todo), size), "Encoding", disable=not progress, delay=5, leave=False):
            group = todo[start : start + size]
            with fast_linears():
                features = self.adapter.embed(self._pixels(group, device))
            parts = features.split([len(picture.token_boxes) for picture in group], dim=1)
            for picture, part in zip(group, parts, strict=True):
                done[picture.key] = replace(picture, features=part.clone(), encoder=self.adapter.hf)
        return done

    def _pixels(self, pictures: list[Picture], device: torch.device) -> dict[str, Tensor]:
        pixels = self.adapter.collate([picture.pixels for picture in pictures])
        return {key: value.to(device) for key, value in pixels.items()}

    @contextmanager
    def _tapped(self, inputs: Inputs, real: Bool[Tensor, " patch"] | None) -> Iterator[None]:
        """Route the tower's tensors through the hook points, leaving its modules as they were."""
        counts = [sum(len(picture.patch_boxes) for picture in row.pictures) for row in inputs.rows]

        def tap(point: HookPoint, x: Tensor, heads: int | None = None) -> Tensor:
            if not point.active:
                return x
            flat = x.reshape(-1, x.shape[-1]) if heads is None else x.reshape(-1, heads, x.shape[-1] // heads)
            if real is None:
                return _through(point, flat, counts).view_as(x)
            kept = real.to(x.device)
            return flat.index_put((kept,), _through(point, flat[kept], counts)).view_as(x)

        def before(point: HookPoint, heads: int | None, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            return tap(point, args[0], heads), *args[1:]

        def after(point: HookPoint, _: nn.Module, args: Any, output: Tensor) -> Tensor:
            return tap(point, output)

        heads, _ = self.adapter.tower_shape()
        ours: Any
        with ExitStack() as stack:
            for ours, (block, projection) in zip(self.blocks, self.adapter.tower_blocks(), strict=True):
                stack.enter_context(block.register_forward_pre_hook(partial(before, ours.hook_resid_pre, None)))
                stack.enter_context(projection.register_forward_pre_hook(partial(before, ours.attn.hook_z, heads)))
                # First in line, because transformers collects hidden states with hooks of its own.
                stack.enter_context(block.register_forward_hook(partial(after, ours.hook_resid_post), prepend=True))
            yield


def runs_tower(inputs: Inputs) -> bool:
    return bool(inputs.pictures) and all(picture.features is None for picture in inputs.pictures)


def _through(point: HookPoint, flat: Tensor, counts: list[int]) -> Tensor:
    """Show a hook the rows' entries as a left-padded batch, and flatten what it returns."""
    batch = point(left_padded(list(flat.split(counts)), 0))
    return torch.cat([row[len(row) - count :] for row, count in zip(batch, counts, strict=True)])

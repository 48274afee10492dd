"""transformers' own vision tower, with hook points of one form for every family."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from vlmlens._inputs.batch import Inputs
from vlmlens._inputs.pictures import preprocessing_of
from vlmlens._inputs.rows import Encoder, Picture
from vlmlens._model.adapter import Adapter, one_tile_adapter
from vlmlens._model.checksums import (
    adapter_states,
    config_settings,
    digest,
    users_hooks,
    weights_digest,
    weights_stamp,
)
from vlmlens._model.devices import autocast_dtype
from vlmlens._model.feature_store import FeatureStore
from vlmlens._model.hooks.points import HookPoint, unless_changed
from vlmlens._model.hooks.tower_taps import Taps, TowerBlock
from vlmlens._model.kernels import fast_linears
from vlmlens._model.memory import is_out_of_memory
from vlmlens._work.progress import progress
from vlmlens._work.sharing import from_each_process, own_share

Features = Float[Tensor, "stream token d_model"]

_GPU_PATCHES = 32_768  # a tower call's worth on a GPU; on a CPU one image fills the cores


class Tower(nn.Module):
    """Turns pictures into *features*: the vectors that take the place of their tokens' embeddings."""

    def __init__(self, adapter: Adapter) -> None:
        super().__init__()
        self.adapter = adapter
        mlp_outputs = [adapter.tower_mlp_output(block) for block, _ in adapter.tower_blocks()]
        self.blocks: Any = nn.ModuleList(TowerBlock(has_neurons=output is not None) for output in mlp_outputs)
        self.d_mlp = max((_input_width(output) for output in mlp_outputs if output is not None), default=0)
        self.hook_projected = HookPoint()
        self._digest_by_stamp: dict[str, str] = {}
        self._held_encoder: list[Encoder] | None = None

    def hooked(self) -> list[str]:
        return [point.name for point in self.modules() if isinstance(point, HookPoint) and point.active]

    def features(self, inputs: Inputs, device: torch.device, *, needs_graph: bool) -> Features | None:
        """The features of all the batch's image tokens, in order."""
        hooked = self.hooked()
        if not hooked:
            return self._plain_features(inputs, device) if inputs.pictures else None
        if not runs_tower(inputs):
            cause = "these inputs are already encoded" if inputs.pictures else "there is no image"
            raise ValueError(
                f"{hooked[0]} is hooked, but the vision tower does not run: {cause}. Pass inputs straight "
                "from `prepare`, or narrow the filter to names that start with 'blocks.'."
            )
        if hooked != [self.hook_projected.name] and not all(len(picture.patch_boxes) for picture in inputs.pictures):
            raise ValueError(f"{hooked[0]} is hooked, but this model's videos pass through another tower.")
        return self._hooked_features(inputs, device, needs_graph)

    @torch.no_grad()
    def encode(self, inputs: Inputs, device: torch.device, *, store: FeatureStore | None = None) -> Inputs:
        """Give each picture the present tower's features, running it once for each distinct picture that lacks them."""
        if not inputs.pictures:
            return inputs
        encoder = self.encoder(device)
        store = None if encoder.is_hooked else store
        known = {picture.key: picture.features for picture in inputs.pictures if _is_current(picture, encoder)}
        missing = list({picture.key: picture for picture in inputs.pictures if picture.key not in known}.values())
        if store is not None:
            stored = {picture.key: store._features_of(picture, encoder) for picture in missing}
            known |= {key: features for key, features in stored.items() if features is not None}
            missing = [picture for picture in missing if picture.key not in known]
        share = missing if store else own_share(missing)  # processes may find different entries in a store

        def encode_share() -> dict[str, Features]:
            found = {}
            for picture, features in progress(
                "Encoding", self._encoded(share, device), total=len(share), unit="picture"
            ):
                found[picture.key] = features
                if store is not None:
                    store._keep_features(picture, encoder, features)
            return found

        for found in from_each_process(encode_share) if missing and not store else [encode_share()]:
            known |= found

        def encoded(picture: Picture) -> Picture:
            return replace(picture.without_pixels(), features=known[picture.key], encoder=encoder)

        return inputs._with_pictures(encoded)

    def encoder(self, device: torch.device) -> Encoder:
        """The tower as it is now: its weights, adapters, torch hooks, config and precision."""
        if self._held_encoder:
            return self._held_encoder[0]
        hf = self.adapter.hf
        modules = list(_modules_outside(hf, (hf.get_decoder(), hf.get_output_embeddings())))
        stamp = weights_stamp(modules)
        if stamp not in self._digest_by_stamp:
            self._digest_by_stamp = {stamp: weights_digest(modules)}
        state = digest(
            self._digest_by_stamp[stamp],
            adapter_states(modules),
            config_settings(hf.config, with_text=False),
            type(self.adapter).embed.__qualname__,
            autocast_dtype(device),
        )
        is_hooked = any(map(users_hooks, modules))
        if is_hooked:  # nothing tells what a hook will do next time, so its features serve for one call only
            state = secrets.token_hex(8)
        encoder = Encoder(hf.config.name_or_path, state, is_hooked)
        if self._held_encoder is not None:
            self._held_encoder.append(encoder)
        return encoder

    @contextmanager
    def assumed_unchanged(self) -> Iterator[None]:
        """Within one call of vlmlens nothing changes the tower, so it is looked at only once."""
        outer = self._held_encoder
        self._held_encoder = [] if outer is None else outer
        try:
            yield
        finally:
            self._held_encoder = outer

    def vouch_for(self, encoder: Encoder) -> None:
        """Inside `assumed_unchanged`: the caller has just checked that the tower is still this one."""
        if self._held_encoder == []:
            self._held_encoder.append(encoder)

    def _plain_features(self, inputs: Inputs, device: torch.device) -> Features:
        if runs_tower(inputs):  # these features are used at once, so nothing needs to know what made them
            distinct = {picture.key: picture for picture in inputs.pictures}
            by_key = {picture.key: features for picture, features in self._encoded(list(distinct.values()), device)}
            return torch.cat([by_key[picture.key] for picture in inputs.pictures], dim=1).to(device)
        pictures = self.encode(inputs._chunk(range(len(inputs))), device).pictures
        return torch.cat([picture.features for picture in pictures if picture.features is not None], dim=1).to(device)

    def _encoded(self, pictures: Sequence[Picture], device: torch.device) -> Iterator[tuple[Picture, Features]]:
        """Each picture's features. They wait on the CPU, so a large data set does not fill the accelerator."""
        largest = max((len(picture.patch_boxes) for picture in pictures), default=1)
        size = max(1, _GPU_PATCHES // largest) if device.type != "cpu" and self.adapter.encodes_in_groups else 1
        while pictures:
            group = pictures[:size]
            try:
                with torch.no_grad(), fast_linears():
                    features = self.adapter.embed(self._pixels(group, device))
            except RuntimeError as error:
                if len(group) == 1 or not is_out_of_memory(error):
                    raise
                size = len(group) // 2
                continue
            features = features if features.is_meta else features.cpu()
            parts = features.split([len(picture.token_boxes) for picture in group], dim=1)
            yield from zip(group, (part.clone() for part in parts), strict=True)
            pictures = pictures[len(group) :]

    def _hooked_features(self, inputs: Inputs, device: torch.device, needs_graph: bool) -> Features:
        """One call on all the pictures, since a hook expects the whole batch."""
        pixels = self._pixels(inputs.pictures, device)
        pixels |= {name: x.detach().requires_grad_(needs_graph) for name, x in pixels.items() if "pixel_values" in name}
        taps = Taps(inputs, self.adapter.real_patches(pixels), device)
        with taps.attached(self.adapter, self.blocks), fast_linears():
            streams = self.adapter.embed(pixels).to(device)
        token_counts = [int((row.image_index >= 0).sum()) for row in inputs.rows]
        streams = torch.cat([taps.shown(self.hook_projected, streams[0], token_counts)[None], streams[1:]])
        if len(inputs.pictures) == 1 or streams.is_meta or taps.row_changed.all():
            return streams
        # A plain run encodes in other groups, which rounds differently. Rows that were only watched get its numbers.
        rows = torch.repeat_interleave(torch.tensor(token_counts)).to(device)
        return unless_changed(self._plain_features(inputs, device), streams, taps.row_changed[rows, None])

    def _pixels(self, pictures: Sequence[Picture], device: torch.device) -> dict[str, Tensor]:
        pixels = self.adapter.collate([picture.pixels or self._preprocessed_again(picture) for picture in pictures])
        return {key: value.to(device) for key, value in pixels.items()}

    def _preprocessed_again(self, picture: Picture) -> dict[str, Tensor]:
        """The model and its `without_splitting` view share this tower, so the picture may come from either."""
        assert picture.preprocessing is not None
        alone = picture.preprocessing.alone
        for adapter in (self.adapter, one_tile_adapter(self.adapter)):
            if preprocessing_of(adapter, alone=alone) == picture.preprocessing:
                return adapter.pixels(adapter.processor, picture.image, alone=alone)
        raise ValueError(
            "The image processor's settings have changed since these inputs were made. Prepare them again."
        )


def runs_tower(inputs: Inputs) -> bool:
    return bool(inputs.pictures) and all(picture.features is None for picture in inputs.pictures)


def _input_width(projection: nn.Module) -> int:
    """Some towers wrap their linear layers."""
    linear: Any = next(module for module in projection.modules() if hasattr(module, "in_features"))
    return linear.in_features


def _is_current(picture: Picture, encoder: Encoder) -> bool:
    if picture.features is None or picture.encoder is None:
        return False
    if picture.encoder.digest != encoder.digest and picture.encoder.model_name != encoder.model_name:
        raise ValueError("These inputs were encoded by another model; call this model's `prepare` and `encode`.")
    return picture.encoder.digest == encoder.digest


def _modules_outside(module: nn.Module, excluded: Sequence[nn.Module]) -> Iterator[nn.Module]:
    if not any(module is other for other in excluded):
        yield module
        for child in module.children():
            yield from _modules_outside(child, excluded)

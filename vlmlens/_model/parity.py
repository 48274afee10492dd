"""The proof that a converted model computes what transformers does."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from vlmlens_adapters.parts import UnsupportedModelError
from vlmlens_adapters.towers import on_the_model
from vlmlens_adapters.twins import stream_in

from vlmlens._conversion import default_device_set_aside
from vlmlens._inputs.clips import Clip
from vlmlens._inputs.layout import ONE_IMAGE, SEVERAL_IMAGES, TEXT, VIDEO
from vlmlens._inputs.messages import conversations
from vlmlens._inputs.pictures import video_arguments
from vlmlens._inputs.template import rendered
from vlmlens._inputs.videos import load_video
from vlmlens._model.hooks.register import RESID_POST, RESID_PRE
from vlmlens._model.memory import is_out_of_memory

_QUESTION = "Describe it."
_TOLERANCE = {torch.bfloat16: 0.05, torch.float16: 0.01}  # rounding alone reaches a fraction of these
_IN_A_BATCH = "all of it in a batch"
_ROUNDINGS = 3  # how many times as far as transformers' own two kernels lie apart


class Comparison(NamedTuple):
    """The distance from transformers' vectors, as a share of their length.

    In float32 it is the worst token's. In half precision, where rounding may send one token to another expert, it is
    the mean token's.
    """

    case: str
    what: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


class _Run(NamedTuple):
    entering: list[Tensor]  # each layer's input
    leaving: list[Tensor]
    logits: Tensor


@torch.no_grad()
@default_device_set_aside
def check_parity(model: Any) -> list[Comparison]:
    """Compare a `HookedVLM`'s token ids, layers and logits with those of plain transformers.

    The cases are text alone, one image and two images; then all of them again as one padded batch. Each layer is given
    transformers' own input, so that rounding does not add up and a fault shows in its own layer. An error passes if it
    is small, or at most three times the difference between transformers' two attention kernels.
    """
    cases = {case: images for case, images in _cases(model.adapter).items() if case != VIDEO}
    batch = model.encode(model.prepare([_QUESTION] * len(cases), list(cases.values())))
    return [
        comparison
        for row, (case, images) in enumerate(cases.items())
        for comparison in _compared(model, case, images, batch, row)
    ]


@torch.no_grad()
@default_device_set_aside
def prove(model: Any) -> None:
    """Refuse a model that differs from transformers. A kind of prompt for which only it differs is refused later."""
    adapter = model.adapter
    view = model.without_splitting()

    def first_difference(case: str, shown: Any) -> Comparison | None:
        inputs = view.prepare(_QUESTION, videos=shown) if case == VIDEO else view.prepare(_QUESTION, shown)
        return next((each for each in _compared(view, case, shown, view.encode(inputs)) if not each.passed), None)

    cases = _cases(adapter)
    needed = ONE_IMAGE if adapter.takes_pictures else TEXT
    if failed := first_difference(needed, cases.pop(needed)):
        raise UnsupportedModelError(f"it differs from transformers at {failed.what}, by {failed.error:.2g}")
    for case, shown in cases.items():
        try:
            is_verified = not first_difference(case, shown)
        except (ValueError, TypeError, AttributeError, LookupError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            is_verified = False
        adapter.unverified |= set() if is_verified else {case}


def _cases(adapter: Any) -> dict[str, Any]:
    noise = np.random.default_rng(0).integers(0, 256, (2, 6, 8, 3), dtype=np.uint8)
    wide, tall = Image.fromarray(noise[0]).resize((168, 100)), Image.fromarray(noise[1]).resize((75, 115))
    cases: dict[str, Any] = {TEXT: []}
    if adapter.takes_pictures:
        cases |= {ONE_IMAGE: [wide], SEVERAL_IMAGES: [tall, wide]}
    if adapter.takes_video:
        cases[VIDEO] = load_video([wide, wide.rotate(180)] * 4)
    return {case: shown for case, shown in cases.items() if case not in adapter.unverified}


def _compared(model: Any, case: str, shown: Any, batch: Any, row: int = 0) -> Iterator[Comparison]:
    hf = model.original_model
    encoding = on_the_model(hf, _plain_encoding(model, shown))
    is_same = batch[row].tokens.equal(encoding["input_ids"].cpu())
    yield Comparison(case, "token ids", float(not is_same), 0)
    if not is_same:
        return
    theirs = _plain_run(hf, encoding)
    errors = _errors(_our_run(model, batch[row], 0, theirs.entering), theirs)
    if len(batch) > 1:
        errors[_IN_A_BATCH] = max(_errors(_our_run(model, batch, row, theirs.entering), theirs).values())
    floor = _TOLERANCE.get(model.dtype, 1e-4)
    rounding: dict[str, float] = {}
    if max(errors.values()) > floor:
        with _other_kernel(hf):
            rounding = _errors(_plain_run(hf, encoding, theirs.entering), theirs)
        rounding[_IN_A_BATCH] = max(rounding.values())
    for what, error in errors.items():
        yield Comparison(case, what, error, max(floor, _ROUNDINGS * rounding.get(what, 0)))


def _errors(ours: _Run, theirs: _Run) -> dict[str, float]:
    """What joins the stream between two layers counts with the first."""
    entering, leaving = (
        [_error(*pair) for pair in zip(*runs, strict=True)] for runs in zip(ours[:2], theirs[:2], strict=True)
    )
    layers = {f"layer {layer}": max([error, *entering[layer + 1 : layer + 2]]) for layer, error in enumerate(leaving)}
    return {"the embeddings": entering[0], **layers, "logits": _error(ours.logits, theirs.logits)}


def _our_run(model: Any, inputs: Any, row: int, given: Sequence[Tensor]) -> _Run:
    own = slice(row, row + 1), slice(-given[0].shape[1], None)
    entering: list[Tensor] = []
    leaving: list[Tensor] = []

    def enter(x: Tensor, hook: Any) -> Tensor:
        entering.append(x[own])
        x = x.clone()
        x[own] = given[hook.layer()].to(x)
        return x

    def leave(x: Tensor, hook: Any) -> None:
        leaving.append(x[own].clone())

    before, after = ([kind.hook_name(layer) for layer in range(len(given))] for kind in (RESID_PRE, RESID_POST))
    return _Run(entering, leaving, model.run_with_hooks(inputs, fwd_hooks=[(before, enter), (after, leave)])[own])


def _plain_run(hf: Any, encoding: Any, given: Sequence[Tensor] = ()) -> _Run:
    entering: list[Tensor] = []
    leaving: list[Tensor] = []

    def enter(layer: Any, args: Any, options: Any) -> Any:
        entering.append(stream_in(args, options).clone())
        return ((given[len(entering) - 1].clone(), *args[1:]), options) if given and args else None

    def leave(layer: Any, args: Any, output: Any) -> None:
        leaving.append((output[0] if isinstance(output, tuple) else output).clone())

    with ExitStack() as stack:
        for layer in hf.get_decoder().layers:
            stack.enter_context(layer.register_forward_pre_hook(enter, with_kwargs=True))
            stack.enter_context(layer.register_forward_hook(leave))
        return _Run(entering, leaving, hf(**encoding, use_cache=False).logits)


@contextmanager
def _other_kernel(hf: Any) -> Iterator[None]:
    config = hf.get_decoder().config
    own = config._attn_implementation
    config._attn_implementation_internal = "sdpa" if own == "eager" else "eager"
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def _plain_encoding(model: Any, shown: Any) -> dict[str, Tensor]:
    processor = model.processor
    is_clip = isinstance(shown, Clip)
    if not model.adapter.has_chat_turns:
        return dict(model.adapter.prefix(processor, _QUESTION, shown))
    (conversation,) = conversations(_QUESTION, None if is_clip else shown, None, shown if is_clip else None)
    text = rendered(processor, conversation, model._template_options)
    start = processor.tokenizer.bos_token
    media = model.adapter.image_arguments([] if is_clip else shown) | (video_arguments([shown]) if is_clip else {})
    encoding = processor(
        text=[text], add_special_tokens=not (start and text.startswith(start)), **media | {"return_tensors": "pt"}
    )
    return {name: x for name, x in encoding.items() if isinstance(x, Tensor)}


def _error(ours: Any, theirs: Tensor) -> float:
    by_token = (ours.float().cpu() - theirs.float().cpu()).norm(dim=-1) / theirs.float().cpu().norm(dim=-1).clamp(
        min=1e-30
    )
    return float((by_token.mean() if theirs.dtype in _TOLERANCE else by_token.max()).nan_to_num(torch.inf))

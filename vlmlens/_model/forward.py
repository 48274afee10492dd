"""The forward path, spelt once. Plain runs, recording, generation and sweeps all go through `Pass`.

    with Pass(parts, inputs) as run:      # the open edits are now compiled for these inputs
        embedded = run.embed()
        stream = run.through_blocks(embedded)

`through_blocks` runs everything by default. A `Segment` narrows it to some columns and layers, which is all
that generation and sweeps need.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import torch
from jaxtyping import Int
from torch import Tensor
from vlmlens_adapters.parts import Rotation

from vlmlens._inputs.batch import Inputs
from vlmlens._model.decoder.contrast import contrasted
from vlmlens._model.decoder.cuts import Cut
from vlmlens._model.decoder.decoder import Decoder
from vlmlens._model.decoder.span import DEFAULT_BLOCK_ENTRIES, Embedded, Outlook, Past, Residual, Span
from vlmlens._model.decoder.thinning import Drop, Thinning
from vlmlens._model.dropping import Dropping
from vlmlens._model.hooks.board import Change, Contrast, HookBoard, Repaint, Rewriter
from vlmlens._model.hooks.points import Cursor, Step
from vlmlens._model.hooks.tower import Tower
from vlmlens._model.linearized import HELD_HOOKS, Linearized
from vlmlens._model.overflow import Trace


class Model(Protocol):
    """The three things that a `HookedVLM` holds."""

    decoder: Decoder
    board: HookBoard
    vision: Tower


class Watcher(NamedTuple):
    """A step that reads the tensor at a hook point and hands it on."""

    hook_name: str
    step: Step
    before_edits: bool = False


@dataclass(frozen=True)
class Segment:
    """The part of a run to compute."""

    columns: slice = field(default_factory=lambda: slice(None))
    embeddings: Residual | None = None  # of those columns, in place of the batch's own
    tokens: Int[Tensor, "batch pos"] | None = None  # the ids that go with those embeddings
    residual: Residual | None = None  # what enters `first_layer`, for a run that resumes there
    first_layer: int = 0
    stop_layer: int | None = None
    pasts: Sequence[Past] | None = None  # for each layer, the keys and values of the earlier columns
    keep_keys: bool = False  # add this segment's keys and values to `pasts`, for the next step of a generation
    joining: Mapping[int, int] = field(default_factory=dict)  # by layer: how many copies of variant 0 join there
    watched_queries: Int[Tensor, "batch query"] | None = None  # see `Span`
    block_entries: int = DEFAULT_BLOCK_ENTRIES  # see `Span`


class Stream(NamedTuple):
    residual: Residual
    trace: Trace
    contrast: Contrast | None = None


class Pass:
    """One batch on its way through the model, with the open edits, then `changes`, then the raw hooks applied."""

    def __init__(
        self,
        model: Model,
        inputs: Inputs,
        *,
        changes: Iterable[Change] = (),
        watchers: Iterable[Watcher] = (),
        needs_graph: bool = False,
        linearized: bool = False,
    ) -> None:
        model.decoder.check_ready()
        self.model = model
        self.inputs = inputs
        open_changes = [change for edit in model.board.edits for change in edit._compile(model, inputs)]
        all_changes = [*open_changes, *changes]
        self.cuts = [change for change in all_changes if isinstance(change, Cut)]
        self.repaints = [change for change in all_changes if isinstance(change, Repaint)]
        self.dropping = Dropping([change for change in all_changes if isinstance(change, Drop)])
        self.cuts += self.dropping.listeners([sizes.n_heads for sizes in model.decoder.sizes])
        contrasts = [change for change in all_changes if isinstance(change, Contrast)]
        self.contrast = contrasts[0] if contrasts else None
        if len(contrasts) > 1:
            raise ValueError("A run's logits can be contrasted with one other run, and this has two `contrast_logits`.")
        rewriters = [change for change in all_changes if isinstance(change, Rewriter)]
        rewriters.sort(key=lambda rewriter: not rewriter.goes_first)

        before: dict[str, list[Step]] = defaultdict(list)
        after: dict[str, list[Step]] = defaultdict(list)
        for watcher in watchers:
            (before if watcher.before_edits else after)[watcher.hook_name].append(watcher.step)
        for name in model.board.points if linearized else ():
            if name.endswith(HELD_HOOKS):
                after[name].append(Tensor.detach)
        self.linearized = linearized
        for rewriter in rewriters:
            before[rewriter.hook_name].append(partial(_rewrite, rewriter, model.board.cursor, len(inputs)))
        self._cursor = Cursor(inputs, slice(0, inputs.shape[1]), dict(before), dict(after))

        # A trainable weight or an edit's value starts a graph by itself. Users' code might ask for any gradient.
        self.needs_graph = torch.is_grad_enabled() and (
            needs_graph
            or any(rewriter.calls_user_code for rewriter in rewriters)
            or bool(model.board.raw_hooks())
            or model.board.has_backward_hooks()
        )

    def __enter__(self) -> Self:
        shared = vars(self.model.board.cursor)
        self._outer = dict(shared)  # a hook may start a run of its own
        shared.update(vars(self._cursor))
        return self

    def __exit__(self, *error: Any) -> None:
        vars(self.model.board.cursor).update(self._outer)

    @cached_property
    def _is_unobserved(self) -> bool:
        cursor = self._cursor
        changes = cursor.before_raw_hooks, cursor.after_raw_hooks, self.cuts, self.contrast, self.dropping.drops
        return not (any(changes) or self.model.board.raw_hooks())

    @cached_property
    def _suits_inference_mode(self) -> bool:
        """Subclasses of tensors, such as quantised weights, may not work in it."""
        return all(type(weight) is torch.nn.Parameter for weight in self.model.decoder.language.parameters())

    def generation_step(self, embedded: Embedded, step: Segment) -> Stream:
        """If no hook or edit sees the run, it skips their checks and autograd's records, which rival its kernels."""
        if not self._is_unobserved:
            return self.through_blocks(embedded, step)
        self.model.board.cursor.is_idle = True
        try:
            with torch.inference_mode() if self._suits_inference_mode else nullcontext():
                return self.through_blocks(embedded, step)
        finally:
            self.model.board.cursor.is_idle = False

    def embed(self) -> Embedded:
        decoder = self.model.decoder
        shown = self.inputs
        for repaint in self.repaints:
            shown = repaint.apply(shown)
        if self.repaints:
            shown = shown._unencoded() if self.model.vision.hooked() else self.repaints[-1].encoded(shown)
        features = self.model.vision.features(shown, decoder.device, needs_graph=self.needs_graph)
        return decoder.embedded(self.inputs, features)

    def through_blocks(self, embedded: Embedded, segment: Segment | None = None) -> Stream:
        decoder = self.model.decoder
        segment = segment or Segment()
        cursor = self.model.board.cursor
        cursor.columns = slice(*segment.columns.indices(embedded.width)[:2])
        cursor.shows_every_query = segment.watched_queries is None
        cursor.thinning = None
        x = self._first_stream(embedded, segment) if segment.residual is None else segment.residual
        per_layer_inputs = self._per_layer_inputs(embedded, segment, x)
        whole = {outlook: self._span(embedded, segment, outlook, per_layer_inputs) for outlook in decoder.outlooks}
        spans, n_rows = dict(whole), len(embedded.tokens)

        traced = Tensor.detach if segment.keep_keys and x.shape[1] == 1 else _row_sums
        sums = [traced(x)]
        lent: dict[int, tuple[Past, Thinning | None]] = {}
        for layer in range(len(decoder.blocks))[segment.first_layer : segment.stop_layer]:
            block = decoder.blocks[layer]
            device = block.device
            x = x.to(device)
            if copies := segment.joining.get(layer):
                x = self._with_every_token(x)
                x = torch.cat([x, x[:n_rows].repeat(copies, 1, 1)])
            if (thinning := self.dropping.before(layer, cursor.columns, len(x))) is not cursor.thinning and thinning:
                x, cursor.thinning = thinning.thinned(self._with_every_token(x)), thinning
                spans = {outlook: thinning.span(span) for outlook, span in whole.items()}
            span = spans[block.attn.outlook]
            if span.cos.device != device:
                span = spans[block.attn.outlook] = span.to(device)
            past = segment.pasts[layer] if segment.pasts else Past()
            if block.keys_from is not None:
                past = _borrowed(*lent[block.keys_from], thinning).to(device)
            elif not segment.keep_keys:
                past = replace(past)
            if layer in decoder.lending_layers:
                lent[layer] = past, thinning
            x = block(x, span, past)
            sums.append(traced(x))
        return Stream(self._with_every_token(x), Trace(self.inputs, x.dtype, segment.first_layer, sums), self.contrast)

    def _with_every_token(self, x: Residual) -> Residual:
        cursor = self.model.board.cursor
        thinning, cursor.thinning = cursor.thinning, None
        return thinning.restored(x) if thinning else x

    def in_pieces(self, embedded: Embedded, segment: Segment, columns_at_once: int) -> Stream:
        """A whole run, made a few columns at a time. Each piece attends to the keys and values of the earlier ones."""
        width = embedded.width
        if columns_at_once >= width or self.dropping.drops:
            return self.through_blocks(embedded, segment)
        size = math.ceil(width / math.ceil(width / columns_at_once))
        starts = sorted(set(map(self.inputs._resumable_column, range(0, width, size))))
        segment = replace(segment, pasts=[Past() for _ in self.model.decoder.blocks], keep_keys=True)
        pieces = [
            self.through_blocks(embedded, replace(segment, columns=slice(*ends))) for ends in pairwise([*starts, width])
        ]
        return pieces[-1]._replace(residual=torch.cat([piece.residual for piece in pieces], dim=1))

    def _first_stream(self, embedded: Embedded, segment: Segment) -> Residual:
        x = embedded.embeddings[:, segment.columns] if segment.embeddings is None else segment.embeddings
        if self.needs_graph and not x.requires_grad:  # frozen weights would leave no graph
            x = x.detach().requires_grad_()
        return self.model.decoder.hook_embed(x.clone())  # a copy, so that an in-place hook cannot edit what is reused

    def _per_layer_inputs(self, embedded: Embedded, segment: Segment, x: Residual) -> Tensor | None:
        decoder = self.model.decoder
        if decoder.ends.per_layer_inputs is None:
            return None
        embeddings = x if segment.residual is None else self._first_stream(embedded, segment)
        tokens = embedded.tokens[:, segment.columns] if segment.tokens is None else segment.tokens
        return decoder.ends.per_layer_inputs(decoder.language, tokens, embeddings)

    def _span(self, embedded: Embedded, segment: Segment, outlook: Outlook, per_layer_inputs: Tensor | None) -> Span:
        columns = self.model.board.cursor.columns
        cos, sin = embedded.rotations[outlook]
        watched = segment.watched_queries
        return Span(
            columns=columns,
            cos=cos[:, columns],
            sin=sin[:, columns],
            query_scales=None if embedded.query_scales is None else embedded.query_scales[:, columns],
            deepstack=embedded.deepstack[:, :, columns],
            visibility=embedded.visibilities[outlook.sight],
            per_layer_inputs=per_layer_inputs,
            is_interleaved=outlook.rotation is not Rotation.HALVES,
            cuts=self.cuts,
            watched_queries=None if watched is None else watched.to(cos.device),
            block_entries=segment.block_entries,
            without_hook_points=Linearized if self.linearized else nullcontext,
        )


def final_normed(model: Model, stream: Stream, width: int | None = None) -> Residual:
    """The last columns after the final norm. Under a contrast, each also carries the other run's; see `contrasted`."""
    normed = model.decoder.ln_final(stream.residual if width is None else stream.residual[:, -width:])
    if (contrast := stream.contrast) is None:
        return normed
    with (
        torch.no_grad(),
        model.board.restored(contrast.setting),
        Pass(model, contrast.inputs, changes=contrast.changes) as run,
    ):
        other = model.decoder.ln_final(run.through_blocks(run.embed()).residual)
    n_columns = normed.shape[1]
    other = torch.nn.functional.pad(other[:, -n_columns:], (0, 0, max(0, n_columns - other.shape[1]), 0))
    pairs = zip(stream.trace.inputs.rows, contrast.inputs.rows, strict=True)
    n_alike = [len(ours) if ours.ids.equal(theirs.ids) else len(ours) - ours.n_prompt + 1 for ours, theirs in pairs]
    has_a_partner = torch.arange(n_columns, 0, -1) <= torch.tensor(n_alike)[:, None]
    copies = len(normed) // len(other)
    return contrasted(
        normed, other.repeat(copies, 1, 1), contrast.alpha, contrast.cutoff, has_a_partner.repeat(copies, 1)
    )


def _borrowed(past: Past, when_made: Thinning | None, now: Thinning | None) -> Past:
    if now is None or (when_made and when_made.is_dropped.equal(now.is_dropped)):
        return past
    if when_made:
        raise ValueError("Tokens cannot be dropped both before and after a layer whose keys later layers borrow.")
    return now.borrowed(past)


def _rewrite(rewriter: Rewriter, cursor: Cursor, n_rows: int, x: Tensor) -> Tensor:
    """Not a method: a `Pass` that referred to itself would hold its tensors until Python next collects cycles."""
    if rewriter.variants is None:
        return rewriter.apply(x, cursor.columns)
    entries = slice(rewriter.variants.start * n_rows, rewriter.variants.stop * n_rows)
    x[entries] = rewriter.apply(x[entries], cursor.columns)
    return x


def _row_sums(x: Residual) -> Tensor:
    return x.detach().sum((1, 2), dtype=torch.promote_types(x.dtype, torch.float32))

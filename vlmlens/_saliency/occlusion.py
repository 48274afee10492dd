"""Exact occlusion: tokens are replaced by their blanks, as edits that the sweep engine scores."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad

from vlmlens._activations.sites import Site
from vlmlens._edits.changes import Edit
from vlmlens._engine.gradients import embedded
from vlmlens._engine.job import Job
from vlmlens._engine.scoring import score_edits
from vlmlens._inputs.batch import Inputs, first_column, selected_columns
from vlmlens._inputs.rows import Row
from vlmlens._inputs.selectors import Mask, RowNumber, Selector
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter
from vlmlens._model.hooks.register import DEEPSTACK, EMBED, RESID_PRE
from vlmlens._saliency.embeddings import blanks, streams_of
from vlmlens._work.sharing import alone

_STARTING_TOGETHER = 12  # neighbours are rerun from one column, so that they share a batch and its unedited run


@dataclass(frozen=True, eq=False)
class Blanks:
    """Each row's blank for image tokens and for text, in every stream."""

    numbers: tuple[int, ...]
    image: Float[Tensor, "row stream d_model"]
    text: Float[Tensor, "row stream d_model"]
    is_resumable: bool  # nothing but the first block reads or edits the embeddings

    @classmethod
    @torch.no_grad()
    def of(cls, model: HookedVLM, inputs: Inputs) -> Self:
        image = []
        text = []
        for row in inputs.chunks(1):
            blank = blanks(row, streams_of(embedded(model, row)))[0].cpu()
            is_image = (row.image_index[0] >= 0).int()
            image.append(blank[:, is_image.argmax()].clone())
            text.append(blank[:, is_image.argmin()].clone())
        is_edited = any(site.kind is EMBED for edit in model.edits for site in edit.sites)
        is_resumable = model.decoder.ends.per_layer_inputs is None and not is_edited
        return cls(inputs.numbers, torch.stack(image), torch.stack(text), is_resumable)

    def edit(self, tokens: Bool[Tensor, "row pos"]) -> Edit:
        """An edit of these rows that gives some tokens their blanks."""
        reach = tokens.clone()
        reach[:, first_column(tokens) // _STARTING_TOGETHER * _STARTING_TOGETHER] = True
        where, rerun = (Selector("the occluded tokens", partial(self._marked, marks)) for marks in (tokens, reach))
        return Edit((Occlusion(where, rerun, self),))

    def _marked(self, tokens: Bool[Tensor, "row pos"], row: Row, place: RowNumber) -> Mask:
        return pad(tokens[self.numbers.index(place.number), -row.n_given :], (0, row.n_appended))


@dataclass(frozen=True, eq=False)
class Occlusion:
    """The part of an edit that gives the selected tokens their blanks."""

    where: Selector
    rerun: Selector  # those, and the earlier token from which a sweep reruns them
    blanks: Blanks
    verb = "occlude"

    @property
    def sites(self) -> list[Site]:
        first = RESID_PRE if self.blanks.is_resumable else EMBED
        later = [Site(DEEPSTACK.name, layers=layer, where=self.rerun) for layer in range(self.blanks.text.shape[1] - 1)]
        return [Site(first.name, layers=0, where=self.rerun), *later]

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        return self

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Rewriter]:
        rows = [self.blanks.numbers.index(number) for number in inputs.numbers]
        chosen = inputs.select(self.where)
        is_image = inputs.image_index >= 0
        for stream, site in enumerate(self.sites):
            name = site.hook_name(min(site.heads_by_layer(model)))
            for kind, blank in ((is_image, self.blanks.image), (~is_image, self.blanks.text)):
                yield Rewriter(name, partial(_replaced, chosen & kind, blank[rows, stream]), goes_first=True)


def occlusion(job: Job, scored: Bool[Tensor, "row pos"]) -> Float[Tensor, "row pos"]:
    """How far the metric falls when each scored token is blank. For a divergence, it is how far that rises."""
    inputs = job.encoded.base
    with alone():
        blank = Blanks.of(job.model, inputs)
    columns = selected_columns(scored)
    is_scored = scored.gather(1, columns)
    columns = columns.where(is_scored, columns[:, :1])  # a row that has run out of tokens repeats one
    changes = score_edits(
        job, [blank.edit(torch.arange(inputs.shape[1]) == column[:, None]) for column in columns.T]
    ).by_edit
    return torch.zeros(inputs.shape).scatter_add(
        1, columns, (changes if job.metric._relative else -changes).where(is_scored, 0)
    )


def _replaced(
    chosen: Bool[Tensor, "row pos"], blank: Float[Tensor, "row d_model"], x: Tensor, columns: slice
) -> Tensor:
    if not chosen[:, columns].any():
        return x
    by_variant = x.unflatten(0, (-1, len(chosen)))
    return torch.where(chosen[:, columns, None].to(x.device), blank[:, None].to(x), by_variant).flatten(0, 1)

"""A site as it falls on one batch, and the checks that other values line up with it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from vlmlens._activations.sites import Site
from vlmlens._inputs.alignment import is_base_of, partner_columns
from vlmlens._inputs.batch import Inputs, selected_columns
from vlmlens._inputs.selectors import AtRandom, SelectionError, parts_of
from vlmlens._model.hooked import HookedVLM


class Selection(NamedTuple):
    mask: Bool[Tensor, "row pos"]
    rank: Int[Tensor, "row pos"]  # each selected column's place among its row's selected tokens


@dataclass(frozen=True, eq=False)
class Target:
    """The tokens that a site selects in some inputs. All the site's layers share it, and its copy on a device."""

    model: HookedVLM
    site: Site
    inputs: Inputs
    mask: Bool[Tensor, "row pos"]
    dependences: dict[Any, Any] = field(default_factory=dict)  # what each `TokenFunction` has learnt of itself here
    marks: dict[Any, Tensor] = field(default_factory=dict)  # what a sweep's variants last changed here
    _on_device: dict[torch.device, Selection] = field(default_factory=dict)

    @classmethod
    def of(cls, model: HookedVLM, site: Site, inputs: Inputs) -> Self:
        return cls(model, site, inputs, site.select(inputs))

    @property
    def counts(self) -> Int[Tensor, " row"]:
        return self.mask.sum(1)

    @property
    def n_appended(self) -> Int[Tensor, " row"]:
        """How many columns at the end of each row hold tokens that were appended for this call."""
        return torch.tensor([0 if self.site.kind.in_tower else row.n_appended for row in self.inputs.rows])

    @property
    def reaches_appended(self) -> bool:
        return bool((self.mask & (self.columns_in_users_batch() >= self.users_width)).any())

    @property
    def users_width(self) -> int:
        return self.inputs._widths[self.site.kind.axis]

    def columns_in_users_batch(self) -> Int[Tensor, "row pos"]:
        """Where each column lies in the user's whole batch, whose padding a chunk or an appended answer shifts."""
        width = self.mask.shape[1]
        return torch.arange(width) + (self.users_width - width + self.n_appended)[:, None]

    def within(self, columns: slice) -> slice:
        """The part of the mask that a hook sees, when the decoder is at `columns`. The tower always sees it all."""
        return slice(0, self.mask.shape[1]) if self.site.kind.in_tower else columns

    def on(self, device: torch.device) -> Selection:
        if device not in self._on_device:
            mask = self.mask.to(device)
            self._on_device[device] = Selection(mask, (mask.cumsum(1) - 1).clamp(min=0))
        return self._on_device[device]

    def check_counts(self, source_counts: Int[Tensor, " row"]) -> None:
        pairs = zip(self.inputs.numbers, self.counts.tolist(), source_counts.tolist(), strict=True)
        for number, ours, theirs in pairs:
            if ours != theirs:
                goes_on = any(len(row) > row.n_prompt for row in self.inputs.rows)
                note = " (generated tokens and an answer's count; at.prompt leaves them out)" if goes_on else ""
                raise ValueError(
                    f"{self.site.where} selects {ours} tokens in row {number} of the base but {theirs} in the source"
                    f"{note}. Select as many in each, use a mean, or line them up with `Pairs.of`."
                )

    def meets_partners(self, source_site: Site, source: Inputs) -> bool:
        """In `Pairs`, each selected token meets its partner, unless the source has a selector of its own."""
        is_generating = self.reaches_appended and self.inputs.rows[0].is_generating
        is_read_alike = source_site._selector is self.site._selector and self.site.kind.axis == "token"
        return is_read_alike and not is_generating and all(map(is_base_of, self.inputs.rows, source.rows))

    def source_columns(self, source_site: Site, source: Inputs) -> Int[Tensor, "row selected"]:
        """The source's column for each selected token. `source` has a row for each of these."""
        if self.meets_partners(source_site, source):
            return partner_columns(self.inputs, source).gather(1, selected_columns(self.mask))
        self.check_pairs(source_site, source)
        return selected_columns(source_site.select(source))

    def check_pairs(self, source_site: Site, source: Inputs) -> None:
        """Tokens are paired in the prompt's order. Refuse a source that is written to pair them in another."""
        try:
            source_mask = source_site.select(source)
        except SelectionError as error:
            raise SelectionError(f"In the source, {error} `source_where` can select other positions there.") from None
        self.check_counts(source_mask.sum(1))
        if self.site.kind.is_map and _patch_counts(self.inputs) != _patch_counts(source):
            raise ValueError("A pattern can be patched only from a source whose pictures have as many patches.")
        if source_site._selector is self.site._selector:
            is_random = any(isinstance(part.rule, AtRandom) for part in parts_of(self.site._selector))
            if is_random and not source_mask.equal(self.mask):
                raise ValueError(
                    "at.random draws other tokens in the source than in the base. Make the rows Pairs, or select with "
                    "the mask that `base.select(...)` gives."
                )
            return
        axis = self.site.kind.axis
        ours = self.inputs._written_ranks(self.site._selector, axis, unions=True)
        if ours != source._written_ranks(source_site._selector, axis, unions=True):
            raise ValueError(
                f"Tokens are paired in the order of the prompt, but {self.site.where} and {source_site.where} list "
                "them in different orders. Write both in the prompt's order. To cross them, make one `patch` for each "
                "part, add those with +, and score the sum with `edit_grid`."
            )


def _patch_counts(inputs: Inputs) -> list[list[int]]:
    return [[len(picture.patch_boxes) for picture in row.pictures] for row in inputs.rows]

"""Contrastive decoding, as in VCD (Leng et al., 2024)."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from vlmlens._activations.sites import Site
from vlmlens._conversion import number, quoted
from vlmlens._edits.changes import Edit
from vlmlens._inputs.batch import Inputs
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Contrast, Setting
from vlmlens._model.hooks.register import EMBED


def contrast_logits(other: Inputs | Edit, *, alpha: float = 1.0, cutoff: float = 0.1) -> Edit:
    """Make the logits (1 + α) · logits − α · another run's logits.

    Args:
        other: Other inputs, one row for each or one for all; or an edit of the same inputs. That run is fed the same
            generated tokens, and gets none of the edits that this one is added to.
        alpha: How far to move away from it.
        cutoff: A token whose own probability is less than this share of the largest gets minus infinity. Use 0 with a
            metric such as `logit_diff`, which could otherwise be infinite.
    """
    if not isinstance(other, Inputs | Edit):
        raise TypeError(f"Logits are contrasted with those of other inputs or of an edit, not with {quoted(other)}.")
    if not 0 <= number(cutoff, "`cutoff`") <= 1:
        raise ValueError(f"`cutoff` is a share from 0 to 1, not {cutoff}.")
    source, edit = (other, Edit()) if isinstance(other, Inputs) else (None, other)
    if any(isinstance(part, Contrasted) for part in edit._bare):
        raise ValueError("The other run cannot itself have contrasted logits.")
    return Edit((Contrasted(source, edit, number(alpha, "`alpha`"), number(cutoff, "`cutoff`")),))


@dataclass(frozen=True, eq=False)
class Contrasted:
    source: Inputs | None
    edit: Edit
    alpha: float
    cutoff: float
    setting: Setting | None = None
    verb = "contrast_logits"

    @property
    def sites(self) -> list[Site]:
        return [Site(EMBED.name)]  # as a change there does, it needs a whole run

    def _fetched(self, model: HookedVLM, memory: int | None) -> Self:
        if self.setting is not None:
            return self
        source = self.source and model._encoded_if_possible(self.source)
        return replace(self, source=source, edit=self.edit._fetched(model, memory), setting=model.board.setting())

    def _compile(self, model: HookedVLM, inputs: Inputs) -> Iterator[Contrast]:
        assert self.setting is not None
        other = inputs._unencoded() if self.edit._touches_tower else inputs
        if self.source is not None:
            rows = []
            for ours, theirs in zip(inputs.rows, inputs._paired(self.source).rows, strict=True):
                theirs = theirs.extended(
                    ours.ids[ours.n_prompt + len(theirs) - theirs.n_prompt : ours.n_given].tolist()
                )
                rows.append(
                    replace(theirs.appended(ours.ids[ours.n_given :].tolist()), is_generating=ours.is_generating)
                )
            other = replace(inputs, rows=tuple(rows), _full_widths=None)
        yield Contrast(other, self.edit._compile(model, other), self.setting, self.alpha, self.cutoff)

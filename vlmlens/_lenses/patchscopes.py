"""Patchscopes: a state is put into another prompt, and the model says what it holds. Nothing is fitted."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from vlmlens import at
from vlmlens._activations.budget import Budget
from vlmlens._activations.collecting import collect
from vlmlens._activations.sites import Site
from vlmlens._conversion import integer
from vlmlens._edits.verbs import patch
from vlmlens._engine.generation import generate
from vlmlens._engine.job import NO_METRIC, Job
from vlmlens._engine.prefix import Prefix
from vlmlens._inputs.batch import Inputs, first_column
from vlmlens._inputs.selectors import Where
from vlmlens._lenses.logit_lens import States, Unembedding
from vlmlens._model.generation import Ending
from vlmlens._model.hooked import HookedVLM
from vlmlens._model.hooks.board import Rewriter, Setting
from vlmlens._model.hooks.register import RESID_POST
from vlmlens._model.methods import method

_QUESTION_MARK = at.text("?", occurrence=-1)[-1]


@dataclass(frozen=True, eq=False)
class Patchscope:
    """A prompt with no picture, in which a state takes the place of the token `slot`, in the state's own layer.

    Pass it to `logit_lens` as `through=`. The default prompt asks the model to repeat the token. It is run on the plain
    model, whatever edits or hooks made the state.
    """

    text: str = "Repeat each word."
    _: KW_ONLY
    prefill: str = "cat -> cat\n135 -> 135\nhello -> hello\n? ->"
    slot: Where = _QUESTION_MARK
    name: str = "patchscope"

    def layers_in(self, model: HookedVLM) -> list[int]:
        """Every layer."""
        return list(range(len(model.blocks)))

    @torch.no_grad()
    def logits(self, model: HookedVLM, states: States, layer: int) -> Float[Tensor, "token vocab"]:
        """The prediction at the prompt's end, with each of some states in the slot."""
        prompt = self._prompt(model)
        slot = first_column(prompt.select(self.slot))
        budget = Budget.of(model.cfg, None)
        finals = []
        with model.board.restored(Setting()):
            prefix = Prefix(model, prompt, layer, slot, budget)
            for part in states.split(budget.count(prefix.layer_bytes)):
                change = Rewriter(RESID_POST.hook_name(layer), partial(_placed, part, slot))
                with prefix.resumed([change], variants=len(part)) as stream:
                    finals.append(stream.residual[:, -1].clone())
            return Unembedding().logits(model, torch.cat(finals), layer)

    @method
    def describe(
        self, model: HookedVLM, inputs: Inputs, *, layer: int, where: Where = at.last, max_new_tokens: int = 8
    ) -> list[list[str]]:
        """For each row and selected token, what the model writes with that token's state in the slot."""
        layer = integer(layer, "`layer`")
        states = collect(model, inputs, Site(RESID_POST.name, layers=layer, where=where))
        assert states.counts is not None
        counts = states.counts.tolist()
        slot = Site(RESID_POST.name, layers=layer, where=self.slot)
        edits = {
            (row, token): patch(slot, states.values[row, 0, token])
            for row, count in enumerate(counts)
            for token in range(count)
        }
        ending = Ending.of(model, ())
        with model.board.restored(Setting()):
            written = generate(Job.of(model, self._prompt(model), metric=NO_METRIC), edits, max_new_tokens, ending)
        return [[ending.text(written[row, token][0]) for token in range(count)] for row, count in enumerate(counts)]

    def _prompt(self, model: HookedVLM) -> Inputs:
        prompt = model.prepare(self.text, prefill=self.prefill)
        if (count := int(prompt.select(self.slot).sum())) != 1:
            raise ValueError(f"A patchscope's slot is one token, but {self.slot} selects {count}.")
        return prompt


def _placed(states: States, column: int, x: Tensor, columns: slice) -> Tensor:
    x = x.clone()
    x[:, column - columns.start] = states.to(x)
    return x

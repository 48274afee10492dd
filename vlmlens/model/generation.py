"""Choosing tokens one step at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float, Int
from torch import Tensor
from tqdm.auto import tqdm
from transformers import TopKLogitsWarper, TopPLogitsWarper

from vlmlens.model.block import Residual
from vlmlens.model.decoder import Decoder
from vlmlens.model.span import Embedded, Past

Logits = Float[Tensor, "batch vocab"]
Choose = Callable[[Logits], Int[Tensor, " batch"]]


def chooser(temperature: float = 0, top_k: int | None = None, top_p: float | None = None, seed: int = 0) -> Choose:
    """Greedy at temperature 0. The checkpoint's own sampling settings and penalties are never used."""
    if temperature < 0 or (temperature == 0 and (top_k is not None or top_p is not None)):
        raise ValueError("Sampling, with or without top_k and top_p, needs a temperature above 0.")
    if temperature == 0:
        return lambda logits: logits.argmax(-1)
    filters = [TopKLogitsWarper(top_k)] if top_k is not None else []
    filters += [TopPLogitsWarper(top_p)] if top_p is not None else []
    generator = torch.Generator().manual_seed(seed)

    def sample(logits: Logits) -> Int[Tensor, " batch"]:
        scores = logits.float().cpu() / temperature
        for narrow in filters:
            scores = narrow(None, scores)
        return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0].to(logits.device)

    return sample


@dataclass(frozen=True)
class Generated:
    tokens: Int[Tensor, "batch new"]  # a row that has stopped runs on until all have
    texts: list[str]


@torch.no_grad()
def continue_from(
    model: Decoder,
    embedded: Embedded,
    x: Residual,
    columns: slice,
    pasts: Sequence[Past] | None,
    *,
    choose: Choose,
    stop: Sequence[str] = (),
    progress: bool = False,
) -> Generated:
    """Generate from the embeddings `x` of `columns` until `embedded` is full or every row has stopped.

    Without `pasts`, each step reruns the whole sequence.
    """
    enders = _end_tokens(model)
    written: list[list[int]] = [[] for _ in x]
    running, steps = set(range(len(x))), []
    ends = range(columns.stop, embedded.cos.shape[1] + 1)
    for end in tqdm(ends, "Generating", disable=not progress, delay=5, leave=False):
        model.cursor.columns = columns
        # The copy keeps an in-place hook from editing what later steps reuse.
        final = model.ln_final(model.run_blocks(x.clone(), embedded.span(columns), pasts))
        steps.append(choose(model.all_logits(final[:, -1])))
        for row, token in enumerate(steps[-1].tolist()):
            if row in running and token not in enders:
                written[row].append(token)
            if token in enders or (stop and any(s in model.tokenizer.decode(written[row]) for s in stop)):
                running.discard(row)
        if not running:
            break
        new = model.embed(steps[-1][:, None].to(x.device))
        x, columns = (new, slice(end, end + 1)) if pasts else (torch.cat([x, new], 1), slice(0, end + 1))

    texts = [model.tokenizer.decode(tokens, skip_special_tokens=True) for tokens in written]
    cut = [text[: min((text.index(s) for s in stop if s in text), default=None)] for text in texts]
    return Generated(torch.stack(steps, dim=1).cpu(), cut)


def _end_tokens(model: Decoder) -> set[int]:
    ids = model.original_model.generation_config.eos_token_id
    ids = model.tokenizer.eos_token_id if ids is None else ids
    return set(ids) if isinstance(ids, list) else {ids}

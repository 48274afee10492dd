"""What a random case should give, from plain transformers: one row at a time, with no cache and no padding."""

from contextlib import ExitStack
from functools import cache, partial

import torch

from tests.properties.drawing import Tokens


class Oracle:
    def __init__(self, case):
        self.case = case
        self.plain = case.plain
        self.base = [self.plain.encode(*prompt) for prompt in case.base]
        self.source = [self.plain.encode(*prompt) for prompt in case.source]
        self.recorded = cache(self._recorded)
        self.logits = cache(self._logits)

    def score(self, row, *, edited):
        run = partial(self.logits, row, edited=edited)
        name = self.case.metric_name
        answer = self._ids(self.case.answers[row])
        rival = self._ids(self.case.rivals[row])
        if name == "logit_diff":
            return run()[-1, answer[0]] - run()[-1, rival[0]]
        if name == "logit_margin":
            return run()[-1, answer[0]] - run()[-1].index_fill(0, torch.tensor(answer[0]), -torch.inf).max()
        if name == "function":
            return run()[-1, 30 + row]
        if name == "kl_divergence":
            before = self.logits(row, edited=False)[-1].log_softmax(-1)
            return (before.exp() * (before - run()[-1].log_softmax(-1))).sum()
        score = _logprob(run(answer[:-1]), answer)
        if name == "recovery":
            return (score - _logprob(self.logits(row, answer[:-1], edited=False), answer)) / self.gap(row)
        return score

    def gap(self, row):
        answer = self._ids(self.case.answers[row])
        at_source = _logprob(self.plain.logits(self.plain.continued(self.source[row], answer[:-1]))[0], answer)
        return at_source - _logprob(self.logits(row, answer[:-1], edited=False), answer)

    def text(self, row, count):
        """The greedy text, or None where two tokens nearly tie or a random model writes an image's placeholder."""
        written = ()
        while len(written) < count and self.plain.processor.tokenizer.eos_token_id not in written:
            top = self.logits(row, written, edited=True)[-1].topk(2)
            if top.values[0] - top.values[1] < 1e-3 or top.indices[0] == self.plain.hf.config.image_token_id:
                return None
            written += (int(top.indices[0]),)
        return self.plain.text(list(written))

    def _ids(self, words):
        return tuple(self.plain.processor.tokenizer.encode(f"a {words}", add_special_tokens=False)[1:])

    def _tokens(self, row, more):
        ids = self.base[row]["input_ids"][0].tolist()
        return Tokens(row, ids, [token == self.plain.hf.config.image_token_id for token in ids], len(ids) + len(more))

    def _recorded(self, row, more):
        return self.plain.record(self.plain.continued(self.source[row], more), self.case.activation)

    def _logits(self, row, more=(), *, edited):
        case = self.case
        encoding = self.plain.continued(self.base[row], more)
        if not edited:
            return self.plain.logits(encoding)[0]
        tokens = self._tokens(row, more)
        if case.verb != "knock_out":
            for needed in [(row, more), *((other, ()) for other in range(len(self.base)))]:
                self.recorded(*needed)  # now, while no hook is on
            hooks = [(case.activation, layer, partial(self._edit, layer, tokens, more)) for layer in case.layers]
            return self.plain.logits(encoding, *hooks)[0]
        with ExitStack() as stack:
            for layer in case.layers:
                attention = self.plain.layers[layer].self_attn
                stack.enter_context(
                    attention.register_forward_pre_hook(partial(self._cut, layer, tokens), with_kwargs=True)
                )
            return self.plain.logits(encoding)[0]

    def _cut(self, layer, tokens, module, args, kwargs):
        visible = torch.ones(1, 4, tokens.length, tokens.length, dtype=torch.bool).tril()
        if (given := kwargs["attention_mask"]) is not None:
            visible = (given if given.dtype == torch.bool else given == 0).repeat(1, 4, 1, 1)
        for head in self.case.heads[layer] if self.case.heads else range(4):
            for query in self.case.where.columns(tokens):
                visible[0, head, query, : len(tokens.ids)] &= ~torch.tensor(tokens.is_image)
        return args, kwargs | {"attention_mask": torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)}

    def _edit(self, layer, tokens, more, x):
        columns = self.case.where.columns(tokens)
        changed = x.clone()
        changed[0, columns] = self._formula(x[0, columns], layer, tokens.row, columns, more)
        heads = self.case.heads[layer] if self.case.heads else slice(None)
        x[:, :, heads] = changed[:, :, heads]

    def _formula(self, x, layer, row, columns, more):
        case = self.case
        unit = case.vector / case.vector.norm()
        match case.verb:
            case "zero":
                return 0 * x
            case "add":
                return x + case.strengths[row] * case.vector
            case "project_out":
                return x - (x @ unit)[..., None] * unit
            case "transform":
                return x.tanh() * case.strengths[row]
            case "mean":
                places = [case.where.columns(self._tokens(other, ())) for other in range(len(self.base))]
                means = [self.recorded(other, ())[layer][0, place].mean(0) for other, place in enumerate(places)]
                return torch.stack(means).mean(0)
        source = self.recorded(row, more)[layer][0, columns]
        if case.verb == "patch":
            return source
        return x + (source - x) @ torch.linalg.pinv(case.basis) @ case.basis


def _logprob(logits, answer):
    return logits[-len(answer) :].log_softmax(-1)[range(len(answer)), answer].sum()

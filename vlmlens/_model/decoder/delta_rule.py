"""The arithmetic of linear attention: the gated delta rule.

Each head keeps a *state*, a matrix that maps keys to values. At each token the state decays, and is then corrected
so that the token's key gives more nearly its value. The head's output is what the state gives for the query.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

State = Float[Tensor, "batch head d_key d_value"]
Outputs = Float[Tensor, "batch head pos d_value"]

TOKENS_AT_ONCE = 64


class Updates(NamedTuple):
    """What each token does to the state, in float32."""

    keys: Float[Tensor, "batch head pos d_key"]
    values: Float[Tensor, "batch head pos d_value"]
    write_gates: Float[Tensor, "batch head pos 1"]
    log_decays: Float[Tensor, "batch head pos 1"]

    def at(self, tokens: slice) -> "Updates":
        return Updates(*(x[:, :, tokens] for x in self))


def stepped(state: State, token: Updates) -> State:
    """The state after one more token."""
    state = state * token.log_decays.exp()
    return state + token.keys.mT @ (token.write_gates * (token.values - token.keys @ state))


def scanned(state: State, queries: Float[Tensor, "batch head pos d_key"], updates: Updates) -> tuple[Outputs, State]:
    """Every token's output, and the last state."""
    if queries.shape[2] == 1:
        state = stepped(state, updates)
        return queries @ state, state
    outputs = []
    for start in range(0, queries.shape[2], TOKENS_AT_ONCE):
        tokens = slice(start, start + TOKENS_AT_ONCE)
        output, state = _scanned_together(state, queries[:, :, tokens], updates.at(tokens))
        outputs.append(output)
    return torch.cat(outputs, dim=2), state


def _scanned_together(state: State, queries: Tensor, updates: Updates) -> tuple[Outputs, State]:
    """Each token's correction depends linearly on the earlier ones, so one triangular system gives them all."""
    keys, values, write_gates, log_decays = updates
    kept_of_state = log_decays.cumsum(2).exp()
    # Summed for each pair of tokens, since a difference of two running sums would lose the small terms.
    kept_of_token = log_decays.expand(-1, -1, -1, keys.shape[2]).tril(-1).cumsum(2).exp().tril()

    overlaps = write_gates * (keys @ keys.mT) * kept_of_token
    errors = write_gates * (values - kept_of_state * (keys @ state))
    corrections = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)

    outputs = kept_of_state * (queries @ state) + (queries @ keys.mT * kept_of_token) @ corrections
    state = kept_of_state[:, :, -1:] * state + (keys.mT * kept_of_token[:, :, -1:]) @ corrections
    return outputs, state

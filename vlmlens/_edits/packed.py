"""An edit laid over packed rows, so that what they share is run once under the edit too."""

from dataclasses import replace

import torch

from vlmlens import at
from vlmlens._activations.packing import PackedBatch
from vlmlens._edits.changes import Edit, EditPart, Rewrite
from vlmlens._edits.operands import Given, Operand, Recorded, Strength
from vlmlens._edits.units import ACTIVATION_OF, UnitPatch
from vlmlens._inputs.batch import Inputs


def over_packs(edit: Edit, rows: Inputs, packed: PackedBatch) -> Edit | None:
    """None unless it does the same to a shared token in every row. `rows` may have room after what was packed."""
    width = packed.nodes.shape[1]
    is_real = rows.select(at.all)[:, :width]
    packs = packed.pack_of_row[:, None].expand(-1, width)
    parts: list[EditPart] = []
    for part in edit._bare:
        if isinstance(part, UnitPatch) and part.source is None and part.units.kind in ACTIVATION_OF:
            parts.append(part)
            continue
        if not (isinstance(part, Rewrite) and _is_alike_in_every_row(part)):
            return None
        mask = part.site.select(rows)[:, :width]
        on_nodes = torch.zeros(packed.inputs.shape, dtype=torch.bool)
        on_nodes[packs[mask], packed.nodes[mask]] = True
        if not (on_nodes.any(1).all() and (on_nodes[packs, packed.nodes] == mask)[is_real].all()):
            return None
        parts.append(replace(part, site=replace(part.site, where=on_nodes)))
    return Edit(tuple(parts))


def _is_alike_in_every_row(part: Rewrite) -> bool:
    def is_one_value(operand: Operand) -> bool:
        if isinstance(operand, Recorded):
            return len(operand.activations) == 1 and operand.activations.counts is None
        if isinstance(operand, Given):
            return operand.values.ndim <= 1 + part.site.has_heads
        return isinstance(operand, Strength) and operand.values.numel() == 1

    is_by_token = part.site._in_blocks and not (part.site.kind.is_map or part.rule.calls_user_code)
    return is_by_token and all(map(is_one_value, part.operands))

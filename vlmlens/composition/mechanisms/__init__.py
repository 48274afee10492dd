"""Ways to bind a list of vectors, behind one interface: `bind` and `read`."""

from vlmlens.composition.mechanisms._additive import Slots, Sum, Tree
from vlmlens.composition.mechanisms._base import Mechanism
from vlmlens.composition.mechanisms._multi_token import Pointers, RelationalEmbedding, SharedIds
from vlmlens.composition.mechanisms._products import Convolution, OuterProduct, Xor

__all__ = [
    "Convolution",
    "Mechanism",
    "OuterProduct",
    "Pointers",
    "RelationalEmbedding",
    "SharedIds",
    "Slots",
    "Sum",
    "Tree",
    "Xor",
]

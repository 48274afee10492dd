import pytest
import torch
import torchhd

from tests.plain import close
from vlmlens.composition import mechanisms as m
from vlmlens.composition._sampling import seeded, unit_vectors

ITEMS = unit_vectors(seeded(9), 2, 3, 4, 64)
X, Y = ITEMS[0, :, 0], ITEMS[0, :, 1]


@pytest.mark.parametrize(
    "kind", [m.Slots, m.Tree, m.OuterProduct, m.Convolution, m.Xor, m.Pointers, m.SharedIds, m.RelationalEmbedding]
)
def test_each_item_reads_back_in_its_place(kind):
    items, mechanism = unit_vectors(seeded(9), 2, 3, 4, 512), kind(512, 4, seed=1)
    assert ((mechanism.read(mechanism.bind(items)) @ items.mT).argmax(-1) == torch.arange(4)).all()
    with pytest.raises(ValueError, match="binds"):
        mechanism.bind(items[..., :3, :])


@pytest.mark.parametrize("kind", [m.Sum, m.Slots, m.Tree, m.OuterProduct, m.Convolution])
def test_linear_mechanisms_add_and_all_but_the_sum_keep_order(kind):
    mechanism = kind(64, 4)
    close(mechanism.bind(ITEMS[0] + 2 * ITEMS[1]), mechanism.bind(ITEMS[0]) + 2 * mechanism.bind(ITEMS[1]))
    assert torch.allclose(mechanism.bind(ITEMS), mechanism.bind(ITEMS.flip(-2)), atol=1e-5) == (kind is m.Sum)


def test_slots_and_trees_follow_their_formulas():
    slots, tree, (a, b, c, d) = m.Slots(64, 2), m.Tree(64, 4), ITEMS[0, 0]
    close(slots.bind(torch.stack([a, b])), a + slots.matrices[1] @ b)
    close(slots.matrices[1].T @ slots.matrices[1], torch.eye(64))
    close(
        tree.bind(ITEMS[0, 0]),
        tree.left @ (tree.left @ a + tree.right @ b) + tree.right @ (tree.left @ c + tree.right @ d),
    )


def test_products_undo_exactly():
    close(m.OuterProduct(64, 1).pair(X, Y)[1], torch.outer(X[1], Y[1]).flatten())
    close(m.OuterProduct(64, 1).unpair(m.OuterProduct(64, 1).pair(3 * X, Y), 3 * X), Y)
    close(m.Convolution(64, 1).read(m.Convolution(64, 1).bind(Y[:, None]))[:, 0], Y)
    xor = m.Xor(64, 1)
    assert (
        xor.unpair(xor.pair(X, Y), X).equal(Y > 0) and xor.pair(X, X).any() and not xor.pair(X, Y).equal(xor.pair(Y, X))
    )


def test_against_torch_hd():
    convolution, xor, items = m.Convolution(64, 4), m.Xor(64, 3), ITEMS[0, :, :3]
    roles, hrr = (torchhd.ensure_vsa_tensor(x, "HRR") for x in (convolution.roles, ITEMS[0]))
    code = torchhd.hash_table(roles.expand_as(hrr), hrr)
    close(convolution.bind(ITEMS[0]), torch.Tensor(code))
    close(convolution.read(convolution.bind(ITEMS[0])), torch.Tensor(torchhd.bind(code[:, None], roles.inverse())))
    close(m.Sum(64, 4).bind(ITEMS[0]), torch.Tensor(torchhd.multiset(hrr)))
    keys, values = (
        torchhd.ensure_vsa_tensor(x > 0, "BSC") for x in (xor.roles.expand_as(items), items[..., xor.permutation])
    )
    assert xor.bind(items).bool().tolist() == torchhd.hash_table(keys, values).tolist()


def test_multi_token_codes_hold_their_relations():
    relation, pointers, ids = m.RelationalEmbedding(64, 4), m.Pointers(64, 4), m.SharedIds(64, 4)
    close(relation.bind(ITEMS)[..., :4, :], ITEMS @ relation.matrix.T + relation.offset)
    close(pointers.read(pointers.bind(ITEMS)), ITEMS)
    holders, tokens = (ids.bind(ITEMS) @ ids.id_map.T).chunk(2, dim=-2)
    close(holders[..., ids.order, :], tokens)
    assert (holders[0, 0] - holders[0, 1]).abs().max() > 0.1  # IDs belong to a context

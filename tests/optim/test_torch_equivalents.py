"""The manual's settings for torch's optimizers, against torch."""

import pytest
from numpy.testing import assert_allclose

from fastemb import optim
from tests.optim.helpers import build, check_equivalent, equivalents, zero_table

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("theirs", "ours", "absent_rows"), equivalents("torch"))
def test_manual_line(theirs, ours, absent_rows):
    def their_trainer(start):
        weight = torch.tensor(start, requires_grad=True)
        optimizer = build(theirs, torch=torch, params=[weight])

        def their_step(keys, grads):
            optimizer.zero_grad()
            rows = torch.nn.functional.embedding(
                torch.tensor(keys), weight, sparse="Sparse" in theirs
            )
            rows.backward(torch.tensor(grads))
            optimizer.step()
            return weight.detach().numpy()

        return their_step

    check_equivalent(ours, absent_rows, their_trainer)


def test_adagrad_matches_where_epsilon_matters():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.tensor([1e-9])
    torch.optim.Adagrad([weight], 0.1).step()
    table = zero_table(optim.Adagrad(0.1, initial_accumulator=0))
    table.apply_gradients([1], [[1e-9]])
    assert_allclose(table.lookup([1])[0], weight.detach(), rtol=1e-6)

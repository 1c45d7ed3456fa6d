"""Files that the first release wrote load whole, and train on as they did then."""

from pathlib import Path

import pytest

from tests.torch.helpers import assert_same_state, torch
from tests.torch.released.write import new_model, new_optimizers, train

FOLDER = Path(__file__).with_name("released")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def from_states():
    model = new_model()
    model["frozen"].requires_grad_(False)
    optimizers = new_optimizers(model)
    for part, state in zip((model, *optimizers), torch.load(FOLDER / "states.pt"), strict=True):
        part.load_state_dict(state)
    return model, optimizers


def from_pickle():
    return torch.load(FOLDER / "objects.pt", weights_only=False)


@pytest.mark.parametrize("load", [from_states, from_pickle])
def test_a_released_run_goes_on(load):
    model, optimizers = load()
    saved = torch.load(FOLDER / "states.pt")
    torch.testing.assert_close(model.state_dict(), saved[0], rtol=0, atol=0)
    assert optimizers[1].state_dict() == saved[2]
    train(model, optimizers, range(3, 6))
    expected = torch.load(FOLDER / "three_steps_later.pt")
    torch.testing.assert_close(model.state_dict(), expected, rtol=1e-5, atol=1e-6)


def test_released_states_fit_modules_with_stand_ins():
    model, _ = from_pickle()
    module = type(model["bag"])(new_model()["bag"].table, as_parameter=True)
    module.load_state_dict(model["bag"].state_dict())
    assert_same_state(module, model["bag"])

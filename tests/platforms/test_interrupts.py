"""Each Python handles signals at other bytecodes: 3.14 does between `__enter__` and the body."""

import contextlib
import signal
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from fastemb import Table, init, optim
from fastemb._checkpoint.live import workers
from tests.platforms.interrupting import interrupted

pytestmark = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
KEYS, GRADS = np.arange(8), np.full((8, 4), -1, np.float32)


def look_up_and_step(table):
    table.lookup(KEYS)
    table.apply_gradients(KEYS, GRADS)


def borrow(table):
    with table.borrow(KEYS) as block:
        block.values[:] += 1


def ends_on_another_thread(action, table):
    thread = threading.Thread(target=action, args=(table,), daemon=True)
    thread.start()
    thread.join(120)
    return not thread.is_alive()


@pytest.mark.parametrize("count", [2000, pytest.param(20_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("action", [look_up_and_step, borrow])
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finalizer
def test_ctrl_c_leaves_whole_steps_and_nothing_locked(action, count):
    table = Table(4, optimizer=optim.SGD(1.0), initializer=init.Constant(0))

    def loop():
        for _ in range(100):
            action(table)

    loop()  # compiles
    errors = []  # a prompt keeps the last one too, with its frames
    for delay in np.random.default_rng(0).uniform(5e-5, 4e-4, count):
        errors.append(interrupted(delay, loop))
        step = table.step
        assert ends_on_another_thread(action, table)
        assert table.step == step + 1 and (table.lookup(KEYS) == table.step).all()
    assert sum(error is not None for error in errors) > count // 2


def test_ctrl_c_while_a_save_starts_its_threads_leaves_none_behind(monkeypatch):
    started = []

    def start(function, arguments):
        started.append(threading.Thread(target=function, args=arguments, daemon=True))
        started[-1].start()
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(workers, "_thread", SimpleNamespace(start_new_thread=start))
    monkeypatch.setattr(workers, "threads_for", lambda work: 3)
    with contextlib.suppress(KeyboardInterrupt), workers.Workers(1 << 30, backlog=1):
        pass
    for thread in started:
        thread.join(60)
    assert [thread.is_alive() for thread in started] == [False, False]

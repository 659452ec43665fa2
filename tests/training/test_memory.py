import threading

import jax
import numpy as np
import pytest

from turing_jax.runtime import heap
from turing_jax.runtime.devices import local_mesh, on_cpu
from turing_jax.training.memory import in_little_memory


@pytest.mark.skipif(not on_cpu(), reason="an accelerator's memory is left alone")
def test_growth_is_watched_beside_the_steps_until_training_ends_in_any_way(monkeypatch):
    watchers, checked = set(), threading.Event()

    def check(_):
        watchers.add(threading.current_thread())
        checked.set()

    monkeypatch.setattr(heap.Scratch, "release_if_grown", check)
    with pytest.raises(KeyboardInterrupt), in_little_memory(jax.jit(abs), local_mesh(1)) as run:
        assert [int(run(np.int32(x))) for x in (-2, -3)] == [2, 3]
        assert checked.wait(60)
        raise KeyboardInterrupt
    assert [watcher.is_alive() for watcher in watchers] == [False]

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clipld.data import thread_random
from clipld.data.thread_random import seed_current_thread

# Each takes the `random` module, or the proxy that replaces it in a transform's module.
DRAW_FUNCTIONS = {
    "rand": lambda _: torch.rand(3).tolist(),
    "randn": lambda _: torch.randn(3).tolist(),
    "randint": lambda _: torch.randint(0, 1000, (3,)).tolist(),
    "randperm": lambda _: torch.randperm(9).tolist(),
    "uniform_": lambda _: torch.empty(3).uniform_(-1, 2).tolist(),
    "normal_": lambda _: torch.empty(3).normal_().tolist(),
    "random": lambda module: module.random(),
    "choice": lambda module: module.choice(range(1000)),
}


def draw_values(names, random_module):
    return [DRAW_FUNCTIONS[name](random_module) for name in names]


# Hypothesis cannot see references from objects that conftest.py moved out of the collector.
@pytest.mark.filterwarnings("ignore:It looks like `register_random`")
@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 2**63 - 1), st.lists(st.sampled_from(list(DRAW_FUNCTIONS)), min_size=1))
def test_thread_seed_matches_global_seed_and_preserves_global_state(seed, names):
    def draw_seeded_values():
        with seed_current_thread(seed):
            return draw_values(names, thread_random._random_proxy)

    torch.manual_seed(seed)
    random.seed(seed)
    expected = draw_values(names, random)
    torch_state, python_state = torch.get_rng_state(), random.getstate()
    assert draw_seeded_values() == expected
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(draw_seeded_values) for _ in range(4)]
    assert [future.result() for future in futures] == [expected] * 4
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state


def test_thread_seed_does_not_affect_other_threads():
    def draw_global_values():
        torch.manual_seed(1)
        random.seed(1)
        return draw_values(DRAW_FUNCTIONS, thread_random._random_proxy)

    expected = draw_global_values()
    with seed_current_thread(2), ThreadPoolExecutor(1) as executor:
        assert executor.submit(draw_global_values).result() == expected
    assert draw_global_values() == expected

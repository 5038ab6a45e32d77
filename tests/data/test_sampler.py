from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from clipld.data.indexing import index_blocks, make_blocks
from clipld.data.sampler import build_sampler, compute_epoch_order
from clipld.data.skipped import SkipLog


@pytest.mark.parametrize("is_labelled", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_epoch_order_is_a_stratified_permutation(seed, is_labelled):
    groups = np.random.default_rng(seed).geometric(0.1, 500)
    pairs = [
        (str(row), str(group)) if is_labelled else (str(group), str(row))
        for row, group in enumerate(groups)
    ]
    blocks = make_blocks(({"name": image}, [text]) for image, text in pairs)
    index = index_blocks(blocks, Path(), ("{}",) * is_labelled, SkipLog(0))
    order = compute_epoch_order(index, seed, 0)
    assert sorted(order) == list(range(500))
    assert (order != compute_epoch_order(index, seed, 1)).mean() > 0.9
    first_half_counts = np.bincount(groups[order[:250]], minlength=groups.max() + 1)
    assert np.abs(first_half_counts - np.bincount(groups) / 2).max() <= 2


@pytest.mark.parametrize("seed", range(5))
def test_weighted_sampler_draws_rows_in_proportion_and_evenly(seed):
    rng = np.random.default_rng(seed)
    sizes, weights = rng.multinomial(54, [0.6, 0.3, 0.1]) * 10 + 20, rng.uniform(0.2, 5, 3)
    sources = np.arange(3).repeat(sizes)
    blocks = make_blocks(({"name": str(row)}, [str(row)]) for row in range(600))
    index = replace(index_blocks(blocks, Path(), (), SkipLog(0)), row_weights=weights[sources])
    sampler = build_sampler(index, 60, seed)
    batches = [sampler.get_row_indices(step) for step in range(50)]
    expected_counts = 60 * sizes * weights / (sizes @ weights)
    for batch in batches:
        assert np.abs(np.bincount(sources[batch], minlength=3) - expected_counts).max() < 3
    row_counts = np.bincount(np.concatenate(batches), minlength=600)
    assert all(np.ptp(row_counts[sources == source]) <= 1 for source in range(3))
    assert build_sampler(index, 60, seed).get_row_indices(37).tolist() == batches[37].tolist()

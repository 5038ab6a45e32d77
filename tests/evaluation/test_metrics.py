import pytest
import torch
import torch.nn.functional as F

from clipld.evaluation.metrics import (
    compute_accuracy_metrics,
    compute_match_ranks,
    compute_retrieval_metrics,
)


def test_perfect_embeddings_score_100_with_shared_captions():
    # 20 groups, each of 3 images that all have the same 5 captions.
    pairs = [(3 * g + i, 5 * g + c) for g in range(20) for i in range(3) for c in range(5)]
    images, texts = torch.eye(20).repeat_interleave(3, 0), torch.eye(20).repeat_interleave(5, 0)
    metrics = compute_retrieval_metrics(images, texts, *torch.tensor(pairs * 2).T)
    assert set(metrics.values()) == {100}


@pytest.mark.parametrize("compute_metrics", [compute_retrieval_metrics, compute_accuracy_metrics])
@pytest.mark.parametrize("value", [0.0, 0.5, torch.nan, torch.inf])
@pytest.mark.parametrize("corrupted", ["images", "texts", "both"])
def test_tied_or_non_finite_embeddings_score_at_most_chance(compute_metrics, value, corrupted):
    valid, constant, ids = torch.eye(50), torch.full((50, 50), value), torch.arange(50)
    images, texts = (
        valid if corrupted == "texts" else constant,
        valid if corrupted == "images" else constant,
    )
    assert compute_metrics(images, texts, ids, ids)["score"] <= 100 / 50


def test_nan_is_miss_with_fewer_than_k_candidates():
    ids = torch.arange(3)
    images = torch.full((3, 3), torch.nan)
    assert compute_retrieval_metrics(images, torch.eye(3), ids, ids)["score"] == 0


@pytest.mark.parametrize("seed", range(20))
def test_blocked_ranks_match_full_sort(seed, monkeypatch):
    monkeypatch.setattr("clipld.evaluation.metrics.MAX_BLOCK_ELEMENTS", 1 + 37 * seed)
    torch.manual_seed(seed)
    queries, candidates = F.normalize(torch.randn(24, 4)), F.normalize(torch.randn(31, 4))
    query_ids = torch.cat([torch.randperm(24), torch.randint(24, (40,))])
    candidate_ids = torch.randint(31, (64,))
    matches = set(zip(query_ids.tolist(), candidate_ids.tolist(), strict=True))
    expected = [
        next(rank for rank, candidate in enumerate(order) if (query, candidate) in matches)
        for query, order in enumerate((queries @ candidates.T).argsort(descending=True).tolist())
    ]
    assert compute_match_ranks(queries, candidates, query_ids, candidate_ids).tolist() == expected


def test_full_similarity_matrix_is_never_allocated():
    features, ids = F.normalize(torch.randn(6000, 8)), torch.arange(6000)
    with torch.profiler.profile(profile_memory=True) as profile:
        compute_retrieval_metrics(features, features, ids, ids)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest < 6000 * 6000 * 4 / 4

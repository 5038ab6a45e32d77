"""Recall and accuracy, in percent, from unit-length embeddings. Ties and NaN count as misses."""

import torch
from torch import Tensor

type Metrics = dict[str, float]

MAX_BLOCK_ELEMENTS = 1 << 22  # similarities held in memory at once


def compute_retrieval_metrics(
    images: Tensor, texts: Tensor, image_ids: Tensor, text_ids: Tensor, rows: Tensor | None = None
) -> Metrics:
    """Return recall@k in both directions. `images[image_ids[i]]` matches text `text_ids[i]`.

    The embedding of text j is `texts[rows[j]]`, or without `rows`, `texts[j]`.
    """
    queries = texts if rows is None else texts[rows]
    ranks = {
        "image_to_text": compute_match_ranks(images, texts, image_ids, text_ids, rows),
        "text_to_image": compute_match_ranks(queries, images, text_ids, image_ids),
    }
    recalls = {
        f"{name}_R@{k}": _compute_top_k(ranks[name], k) for name in ranks for k in (1, 5, 10)
    }
    return {"score": sum(recalls.values()) / len(recalls), **recalls}


def compute_accuracy_metrics(
    images: Tensor, classes: Tensor, image_ids: Tensor, labels: Tensor, rows: Tensor | None = None
) -> Metrics:
    """Return top-1 and top-5 accuracy. `images[image_ids[i]]` belongs to class `labels[i]`."""
    ranks = compute_match_ranks(images, classes, image_ids, labels, rows)
    top1 = _compute_top_k(ranks, 1)
    return {"score": top1, "top1": top1, "top5": _compute_top_k(ranks, 5)}


def compute_match_ranks(
    queries: Tensor,
    candidates: Tensor,
    query_ids: Tensor,
    candidate_ids: Tensor,
    rows: Tensor | None = None,
) -> Tensor:
    """Return the 0-based rank of each query's best match among the non-matching candidates.

    Candidates with equal `rows` tie exactly; a matrix product may round equal columns differently.
    """
    count = len(candidates if rows is None else rows)
    query_ids, order = query_ids.long().to(queries.device).sort()
    candidate_ids = candidate_ids.long().to(queries.device)[order]
    block_size = max(1, MAX_BLOCK_ELEMENTS // count)
    starts = torch.arange(0, len(queries) + block_size, block_size, device=queries.device)
    bounds = torch.searchsorted(query_ids, starts).tolist()
    ranks = torch.empty(len(queries), device=queries.device)
    for index, block in enumerate(queries.split(block_size)):
        start, pairs = index * block_size, slice(bounds[index], bounds[index + 1])
        matches = query_ids[pairs] - start, candidate_ids[pairs]
        similarity = block @ candidates.T  # (block_size, candidates)
        similarity = similarity if rows is None else similarity[:, rows]
        best = block.new_full((len(block),), -torch.inf)
        best.scatter_reduce_(0, matches[0], similarity[matches], "amax")
        similarity[matches] = -torch.inf
        # Count the lower similarities and subtract, because every comparison with NaN is false.
        block_ranks = count - (similarity < best[:, None]).sum(dim=1)
        ranks[start : start + block_size] = block_ranks.where(best.isfinite(), torch.inf)
    return ranks


def _compute_top_k(ranks: Tensor, k: int) -> float:
    return 100 * int((ranks < k).sum()) / len(ranks)

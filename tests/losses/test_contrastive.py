import math

import pytest
import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss, SigLipLoss

from clipld.losses import contrastive
from clipld.losses.base import Embeddings, Targets
from clipld.runtime.distributed import Ranks

SCALE, BIAS = torch.tensor(2.0), torch.tensor(-3.0)


def compute_loss_and_gradients(embeddings, targets, bias):
    """Return the LossOutput, and the gradients of `embeddings`, the log scale and any `bias`."""
    leaves = [x.detach().requires_grad_() for x in (*embeddings, SCALE, bias) if x is not None]
    loss_class = contrastive.SoftmaxLoss if bias is None else contrastive.SigmoidLoss
    output = loss_class(tuple(leaves[3:]), Ranks()).compute_loss(Embeddings(*leaves[:3]), targets)
    return output, torch.autograd.grad(output.loss, leaves)


def compute_pair_loss(images, texts, image_ids, text_ids, bias):
    """Like `compute_loss_and_gradients`, without extra classes or their gradient."""
    targets = Targets(torch.stack([image_ids, text_ids], dim=1), text_ids[:0])
    output, gradients = compute_loss_and_gradients([images, texts, texts[:0]], targets, bias)
    return output, [*gradients[:2], *gradients[3:]]


@pytest.mark.parametrize("block_elements", [1, 20, 1000])
@pytest.mark.parametrize("bias", [None, BIAS])
def test_loss_and_gradients_match_open_clip_at_any_block_size(bias, block_elements, monkeypatch):
    monkeypatch.setattr(contrastive, "MAX_BLOCK_ELEMENTS", block_elements)
    torch.manual_seed(0)
    images, texts, ids = (
        F.normalize(torch.randn(9, 8)),
        F.normalize(torch.randn(9, 8)),
        torch.arange(9),
    )
    output, gradients = compute_pair_loss(images, texts, ids, ids, bias)

    leaves = [t.clone().requires_grad_() for t in (images, texts, SCALE, bias) if t is not None]
    reference_loss = ClipLoss() if bias is None else SigLipLoss()
    expected = reference_loss(*leaves[:2], leaves[2].exp(), *leaves[3:])
    torch.testing.assert_close(output.loss, expected.detach())
    torch.testing.assert_close(gradients, list(torch.autograd.grad(expected, leaves)))


@pytest.mark.parametrize("bias", [None, BIAS])
@pytest.mark.parametrize("shared_id", ["image", "text"])
def test_rows_with_equal_ids_are_positives(bias, shared_id):
    groups, rows = torch.tensor([0, 0, 1, 2]), torch.arange(4)

    def compute_derivative(image_ids, text_ids):
        """Differentiate the loss with respect to the similarity of image 0 and text 1."""
        return compute_pair_loss(torch.eye(4), torch.eye(4), image_ids, text_ids, bias)[1][0][0, 1]

    assert (
        compute_derivative(*((groups, rows) if shared_id == "image" else (rows, groups)))
        < 0
        < compute_derivative(rows, rows)
    )


@pytest.mark.parametrize("is_sigmoid", [False, True])
def test_identical_embeddings_give_chance_loss(is_sigmoid):
    identical, classes = F.normalize(torch.ones(6, 3)), torch.tensor([0, 0, 1, 1, 2, 2])
    optimal_bias = math.log(1 / 2) - SCALE.exp() if is_sigmoid else None
    output, _ = compute_pair_loss(identical, identical, torch.arange(6), classes, optimal_bias)
    torch.testing.assert_close(output.loss, output.chance_loss)
    assert output.image_variance == output.text_variance == 0


@pytest.mark.parametrize("bias", [None, BIAS])
@pytest.mark.parametrize("seed", range(5))
def test_each_class_counts_once_regardless_of_repeats(bias, seed):
    torch.manual_seed(seed)
    images, classes = F.normalize(torch.randn(8, 4)), F.normalize(torch.randn(7, 4))
    labels, extra_class_ids = (
        torch.randint(4, (8,)),
        torch.cat([torch.randperm(7), torch.randint(7, (3,))]),
    )
    ids = torch.stack([torch.arange(8), labels], dim=1)
    embeddings = [images, classes[labels], classes[extra_class_ids]]
    _, gradients = compute_loss_and_gradients(embeddings, Targets(ids, extra_class_ids), bias)

    logits = SCALE.exp() * images.requires_grad_() @ classes.requires_grad_().T
    matches = (labels[:, None] == labels).float()
    if bias is None:
        to_images = F.cross_entropy(logits.T[labels], matches / matches.sum(1, keepdim=True))
        expected = (F.cross_entropy(logits, labels) + to_images) / 2
    else:
        columns = torch.cat([labels, torch.tensor([c for c in range(7) if c not in labels])])
        signs = 2 * (labels[:, None] == columns) - 1
        expected = -F.logsigmoid(signs * (logits[:, columns] + bias)).sum() / 8
    expected.backward()
    class_gradients = (
        torch.zeros(7, 4)
        .index_add(0, labels, gradients[1])
        .index_add(0, extra_class_ids, gradients[2])
    )
    torch.testing.assert_close([gradients[0], class_gradients], [images.grad, classes.grad])

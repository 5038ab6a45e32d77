import pytest
import tiny
import torch
import torch.nn.functional as F

from clipld.model.encoder import DualEncoder
from clipld.model.fast.backward_skip import apply_linear
from clipld.model.fast.images import set_backward_skip
from clipld.model.fast.packing import Packing


def build_packing(image_count, k):
    return Packing(image_count, torch.arange(image_count), backward_token_count=k)


@pytest.mark.parametrize("seed", range(20))
def test_gradient_uses_top_k_tokens_of_each_image(seed):
    torch.manual_seed(seed)
    image_count, token_count = 1 + seed % 4, 2 + seed
    k = int(torch.randint(token_count, ())) + 1
    row_count = image_count * token_count
    shapes = (row_count, 5), (7, 5), 7
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in shapes)
    output_gradient = torch.randn(row_count, 7) * torch.rand(row_count, 1) ** 3
    actual = apply_linear(x, weight, bias, build_packing(image_count, k))
    expected = F.linear(x, weight, bias)
    assert torch.equal(actual, expected)

    norms = output_gradient.norm(dim=1).view(image_count, token_count)
    norm_ranks = norms.argsort(descending=True).argsort()
    masked = output_gradient * (norm_ranks < k).view(-1, 1)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, weight, bias), output_gradient),
        (*torch.autograd.grad(expected, (x, weight), masked), output_gradient.sum(dim=0)),
    )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_non_finite_token_is_never_skipped(value):
    weight, output_gradient = torch.randn(3, 3, requires_grad=True), torch.randn(8, 3)
    output_gradient[5, 1] = value
    output = apply_linear(torch.randn(8, 3), weight, torch.zeros(3), build_packing(1, 1))
    output.backward(output_gradient)
    assert not weight.grad.isfinite().all()


@pytest.mark.parametrize("quick_gelu", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_backward_skip_preserves_features_and_gradient_direction(tmp_path, quick_gelu, dtype):
    vision = {"layers": 3, "image_size": 32 if quick_gelu else [32, 32]}
    model = tiny.load_model(tiny.write_model(tmp_path, vision, quick_gelu=quick_gelu))
    encoder = DualEncoder(model, torch.device("cpu"), fast_path=True).train()
    first_block = model.clip.visual.transformer.resblocks[0]
    matrices = [p for p in first_block.parameters() if p.ndim == 2]
    torch.manual_seed(0)
    images, direction = torch.randn(4, 3, 32, 32), torch.randn(4, model.architecture["embed_dim"])

    def run_forward_backward(images, fraction):
        set_backward_skip(model.clip, fraction)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            (features,) = encoder(images)
        return features, torch.autograd.grad(features, matrices, direction)

    (features, full_gradients), (same_features, partial_gradients) = (
        run_forward_backward(images, 0),
        run_forward_backward(images, 0.75),
    )
    assert torch.equal(features, same_features)
    for a, b in zip(full_gradients, partial_gradients, strict=True):
        assert 0.5 < F.cosine_similarity(a.flatten(), b.flatten(), dim=0) < 1
    small_images = images[..., :16, :16]
    assert all(
        map(
            torch.equal,
            run_forward_backward(small_images, 0)[1],
            run_forward_backward(small_images, 0.75)[1],
        )
    )

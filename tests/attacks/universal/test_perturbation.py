from math import inf
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import topk
from topk.attacks.universal.perturbation import generate_random_signs
from topk.core.ranking import compute_ranks

ROOT = Path(__file__).parents[3]


@pytest.fixture
def perturbation():
    return topk.Perturbation(generate_random_signs((3, 8, 8), 60 / 255), "=mine", 2, 60 / 255)


def test_save_and_load_round_trip(perturbation, tmp_path):
    perturbation.save(tmp_path / "p")
    loaded = topk.load_perturbation(tmp_path / "p")
    assert torch.equal(loaded.values, perturbation.values)
    assert (loaded.model, loaded.k, loaded.eps, loaded.norm) == ("=mine", 2, 60 / 255, inf)


def test_invalid_file_raises_value_error(perturbation, tmp_path):
    path = tmp_path / "p"
    perturbation.save(path)
    content = path.read_bytes()
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = {"perturbation": perturbation.values}
    for corrupt_file, message in [
        (lambda: path.write_bytes(content[:-9]), "damaged"),
        (lambda: path.write_bytes(content[:-1] + b"\0"), "checksum"),
        (lambda: torch.save(tensors, path), "not a topk perturbation"),
        (lambda: save_file(tensors, path), "not a topk perturbation"),
        (lambda: save_file(tensors, path, metadata | {"format": "2"}), "version 2"),
        (path.unlink, "does not exist"),
    ]:
        corrupt_file()
        with pytest.raises(ValueError, match=message):
            topk.load_perturbation(path)


def test_uint8_images_move_by_exactly_its_levels(perturbation, images):
    stored = (255 * images).byte()
    expected = (stored + (255 * perturbation.values).round()).clamp(0, 255).byte()
    assert torch.equal(perturbation.apply(stored), expected)


def test_rounding_never_takes_l2_past_its_budget():
    torch.manual_seed(0)
    values, grey = 0.6 / 255 * torch.randn(3, 8, 8), torch.full((1, 3, 8, 8), 128).byte()
    eps = float(values.norm())
    assert ((255 * values).round() / 255).norm() > eps
    difference = topk.Perturbation(values, "any", 1, eps, 2).apply(grey) / 255 - grey / 255
    assert 0.9 * eps < difference.norm() <= eps


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.float64]
)
@pytest.mark.parametrize(("eps", "norm"), [(1.6 / 255, inf), (0.1, inf), (0.02, 2), (1.0, 2)])
def test_apply_never_exceeds_eps(images, dtype, eps, norm):
    values = torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(0)).sign()
    values *= (1 + 5e-6) * eps / values.flatten().norm(norm)  # Within the accepted tolerance.
    scale = 255 if dtype == torch.uint8 else 1
    clean = (scale * images).to(dtype)
    perturbed = topk.Perturbation(values, "any", 1, eps, norm).apply(clean)
    sizes = (perturbed.double() - clean.double()).flatten(1).norm(norm, 1) / scale
    assert perturbed.dtype == dtype
    assert 0 < sizes.max() <= eps


@pytest.mark.parametrize("norm", [inf, 2])
def test_budget_below_one_level_is_refused_for_uint8_images(images, norm):
    perturbation = topk.Perturbation(torch.zeros(3, 8, 8), "any", 1, 0.5 / 255, norm)
    with pytest.raises(ValueError, match="8-bit level"):
        perturbation.apply((255 * images).byte())


def test_l2_values_below_half_a_level_keep_their_component_on_uint8_images():
    values = 0.1 / 255 * torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(0))
    grey = torch.full((1, 3, 32, 32), 128).byte()
    difference = topk.Perturbation(values, "any", 1, 0.1, 2).apply(grey) / 255 - grey / 255
    assert not (255 * values).round().any()
    assert (difference * values).sum() / values.square().sum() == pytest.approx(1, abs=0.02)


def test_evaluate_ranks_the_images_that_apply_returns(perturbation, network, images):
    result = perturbation.evaluate(network, images, batch_size=4)
    assert torch.equal(result.images, perturbation.apply(images))
    network.eval()
    assert torch.equal(
        result.rank, compute_ranks(network(result.images), network(images).argmax(1))
    )
    assert result.rank.any()


def test_wrong_size_or_budget_raises_value_error(perturbation, images):
    with pytest.raises(ValueError, match="3 x 8 x 8 but the images have 3 x 8 x 5"):
        perturbation.apply(images[..., :5])
    with pytest.raises(ValueError, match="not within eps"):
        topk.Perturbation(perturbation.values, "any", 2)


def test_the_committed_perturbations_open():
    files = list((ROOT / "perturbations").glob("*.safetensors"))
    assert files
    for file in files:
        loaded = topk.load_perturbation(file)
        assert (loaded.values.shape, loaded.k, loaded.eps) == ((3, 224, 224), 3, 10 / 255)

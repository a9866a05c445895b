"""What every attack promises, whatever its mathematics."""

from copy import deepcopy
from math import inf

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import topk
from topk.core.geometry import to_unit_range
from topk.core.ranking import compute_ranks
from topk.lab.models import affine


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    norm=st.sampled_from([2, inf]),
    dtype=st.sampled_from(
        [torch.uint8, torch.float16, torch.bfloat16, torch.float32, torch.float64]
    ),
    k=st.integers(1, 9),
    batch_size=st.integers(2, 5),
    seed=st.integers(0, 1000),
)
def test_min_norm_always_fools_an_affine_model(norm, dtype, k, batch_size, seed):
    model, images = affine.generate_problem("unequal lengths", 4, seed)
    images = (10 * images - 4.5).clamp(0, 1)
    images = (255 * images).to(dtype) if dtype == torch.uint8 else images.to(dtype)
    assert topk.min_norm(model, images, k=k, norm=norm, batch_size=batch_size).success.all()


def test_success_survives_another_batch_size(attack, trained):
    model, images = trained
    for batch in images, images / 255:
        result = attack(model, batch, k=3)
        alone = torch.cat([model(to_unit_range(image[None])) for image in result.images])
        assert (compute_ranks(alone, result.labels) >= 3).all()


def test_a_label_already_outside_comes_back_unchanged(attack, network, images):
    logits = network.eval()(images)
    labels = logits.argmax(1)
    labels[2] = logits[2].argmin()
    result = attack(network, images, labels, k=3)
    assert torch.equal(result.images[2], images[2])
    assert (result.distance > 0).tolist() == [True, True, False, True, True, True]
    assert result.success.all()


@pytest.mark.parametrize("broken", [lambda x: x.round(), lambda x: (x - x.detach()).sqrt() + x])
def test_a_zero_or_nan_gradient_is_a_status_of_that_image_alone(attack, broken):
    linear, images = affine.generate_problem("independent", 3, seed=0)
    images[1] = images[1] / 10

    def model(x):
        return linear(torch.stack([broken(each) if each.mean() < 0.2 else each for each in x]))

    result = attack(model, images, k=2)
    assert result.success.tolist() == [True, False, True]
    assert result.zero_gradient.tolist() == result.distance.isnan().tolist() == [False, True, False]
    assert torch.equal(result.images[1], images[1])
    assert torch.allclose(
        result.distance[::2], attack(linear, images[::2], k=2).distance, rtol=0.01
    )


def test_classes_disabled_with_minus_infinity(attack):
    linear, images = affine.generate_problem("independent", 3, seed=0)
    mask = torch.tensor([0.0] * 5 + [-inf] * 5)
    assert attack(lambda x: linear(x) + mask, images, k=4).success.all()
    impossible = attack(lambda x: linear(x) + mask, images, k=5)
    assert not impossible.success.any()
    assert not impossible.zero_gradient.any()
    assert impossible.images.isfinite().all()


def test_classes_disabled_with_a_large_number_do_not_inflate_the_margin(attack):
    linear, images = affine.generate_problem("independent", 3, seed=0)
    mask = torch.tensor([0.0] * 5 + [-1e4] * 5)
    expected = attack(lambda x: linear(x)[:, :5], images, k=2).distance
    assert torch.allclose(
        attack(lambda x: linear(x) + mask, images, k=2).distance, expected, rtol=0.01
    )


def test_the_batch_shrinks_when_memory_runs_out(attack):
    linear, images = affine.generate_problem("independent", 9, seed=0)
    calls = []

    def model(x):
        calls.append(len(x))
        if len(x) > (5 if len(calls) < 16 else 2):  # Tighter once the attack is under way.
            raise torch.OutOfMemoryError
        return linear(x)

    finished = []
    result = attack(model, images, k=3, progress=finished.append)
    assert torch.allclose(result.distance, attack(linear, images, k=3).distance, rtol=0.01)
    assert sum(finished) == 9


def test_finished_images_leave_the_batch():
    linear, images = affine.generate_problem("independent", 12, seed=0)
    sizes = []
    topk.kfool(lambda x: sizes.append(len(x) * x.requires_grad) or linear(x), images, k=3)
    assert len(set(sizes) - {0, 1, 12}) > 1


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_ignores_the_callers_mode_and_memory_format(attack, network, images, mode):
    expected = attack(network, images, k=2)
    with mode():
        inputs = images.clone(memory_format=torch.channels_last)
        result = attack(network, inputs, expected.labels.clone(), k=2)
    assert torch.equal(result.images, expected.images)


def test_no_images(attack, network, images):
    result = attack(network, images[:0], k=2)
    assert result.images.shape == (0, 3, 8, 8)
    assert topk.fooling_rate(result).n == 0


def test_a_result_displays_as_a_picture(network, images):
    result = topk.kfool(network, images[:2], k=2)
    assert result._repr_png_().startswith(b"\x89PNG")
    assert repr(result).startswith("Result(2 of 2 labels out of the top 2")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_success_on_cuda_holds_on_the_cpu(attack, trained, device):
    model, images = trained
    result = attack(deepcopy(model).cuda(), images.to(device), k=3)
    assert result.images.device.type == result.distance.device.type == device
    assert (compute_ranks(model(result.images.cpu() / 255), result.labels.cpu()) >= 3).all()

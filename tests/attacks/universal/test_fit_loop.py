"""What `kuap`, `uap` and `universal` share."""

import copy
import weakref
from functools import partial
from math import inf

import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import topk

METHODS = {
    "kuap": partial(topk.kuap, k=2, passes=2, least_gain=-1, inner_steps=2),
    "uap": partial(topk.uap, passes=2, least_gain=-1, inner_steps=4),
    "universal": partial(topk.universal, k=2, steps=10, batch_size=4),
}


@pytest.fixture(params=METHODS)
def fit(request):
    return METHODS[request.param]


class RandomDataset(Dataset):
    """Has a random transform, and counts how many of its images are in memory at once."""

    def __init__(self, size):
        self.size, self.live_count, self.peak_count = size, 0, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        values = torch.rand(3, 8, 8).numpy().copy()
        self.live_count += 1
        self.peak_count = max(self.peak_count, self.live_count)
        weakref.finalize(values, lambda: setattr(self, "live_count", self.live_count - 1))
        return torch.from_numpy(values), index


class UnsizedDataset(IterableDataset):
    def __init__(self, images):
        self.images = images

    def __iter__(self):
        return iter(self.images)


SOURCES = {
    "tensor": lambda images: images,
    "random-dataset": lambda images: RandomDataset(len(images)),
    "shuffled-loader": lambda images: DataLoader(TensorDataset(images), 4, shuffle=True),
    "iterable": UnsizedDataset,
}


@pytest.mark.parametrize(("eps", "norm"), [(10 / 255, inf), (0.022, inf), (0.3, 2)])
def test_the_result_is_within_its_budget(fit, network, images, eps, norm):
    v = fit(network, images, eps=eps, norm=norm)
    assert v.shape == images.shape[1:] and v.dtype == torch.float32
    assert 0 < v.flatten().norm(norm) <= eps
    if norm == inf:
        assert torch.equal((255 * v).round() / 255, v)


def test_a_dataset_and_uint8_give_what_their_tensor_gives(fit, network, images):
    stored = (255 * images).byte()
    expected = fit(network, stored / 255)
    assert torch.equal(fit(network, stored), expected)
    assert torch.equal(fit(network, TensorDataset(stored, torch.zeros(len(stored)))), expected)


def test_seed_determines_the_result_and_global_state_is_unchanged(fit, network, images):
    loader = SOURCES["shuffled-loader"](images)
    weights, generator = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    first = fit(network, loader, seed=1)
    assert torch.equal(torch.get_rng_state(), generator)
    torch.rand(1)
    with torch.inference_mode():
        assert torch.equal(fit(network, loader, seed=1), first)
    assert not torch.equal(fit(network, loader, seed=2), first)
    assert network.training and all(p.grad is None for p in network.parameters())
    assert all(torch.equal(weights[name], value) for name, value in network.state_dict().items())


@pytest.mark.parametrize("source", SOURCES)
def test_an_interrupted_fit_resumes_to_the_same_result(fit, network, images, source, tmp_path):
    data, unbroken, resumed = SOURCES[source](images), [], []
    expected = fit(network, data, observe=unbroken.append)

    def interrupt_fit(snapshot):
        if snapshot.images == unbroken[-3].images:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(network, data, checkpoint=tmp_path / "fit", observe=interrupt_fit)
    result = fit(network, data, checkpoint=tmp_path / "fit", observe=resumed.append)
    assert torch.equal(result, expected)
    assert len(resumed) == 3 and resumed[-1].gradients == unbroken[-1].gradients
    assert torch.equal(fit(network, data, checkpoint=tmp_path / "fit", observe=pytest.fail), result)
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_another_fits_checkpoint_or_a_damaged_one_is_refused(fit, network, images, tmp_path):
    path = tmp_path / "fit"
    fit = partial(fit, checkpoint=path)
    fit(network, images)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another eps"):
        fit(network, images, eps=0.1)
    with pytest.raises(ValueError, match="another first image"):
        fit(network, 1 - images)
    with pytest.raises(ValueError, match="another model"):
        fit(lambda x: 2 * network(x), images)
    assert path.read_bytes() == before
    path.write_bytes(before[:-1] + bytes([before[-1] ^ 1]))
    with pytest.raises(ValueError, match="damaged"):
        fit(network, images)


@pytest.mark.parametrize("source", ["tensor", "shuffled-loader", "iterable"])
def test_checkpoint_is_refused_if_any_image_that_was_read_differs(
    network, images, source, tmp_path
):
    fit = partial(METHODS["universal"], network, checkpoint=tmp_path / "fit")
    fit(SOURCES[source](images))
    for index in range(len(images)):
        changed = images.clone()
        changed[index, 0, 0, 0] = 1 - changed[index, 0, 0, 0]
        with pytest.raises(ValueError, match=r"another (first image|set of images)"):
            fit(SOURCES[source](changed))


def test_checkpoint_is_refused_for_a_model_that_agrees_on_the_first_image(
    network, images, tmp_path
):
    fit = partial(METHODS["universal"], images=images[:1], checkpoint=tmp_path / "fit")
    fit(network)

    def apply_other_model(batch):
        return network(batch) + (batch - images[0]).flatten(1)[:, :10]

    with pytest.raises(ValueError, match="another model"):
        fit(apply_other_model)


def test_streamed_images_are_not_retained(network):
    for fit, options in (METHODS["uap"], {"passes": 1}), (METHODS["universal"], {"steps": 40}):
        data, counts = RandomDataset(120), []
        fit(network, data, progress=counts.append, **options)
        assert sum(counts) >= 120 and 1 < data.peak_count <= 50


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {"images": x[:0]}, "no images"),
        (lambda x: {"images": x[0]}, "N x C x H x W"),
        (lambda x: {"images": "photos/"}, "load_photos"),
        (lambda x: {"images": iter(x)}, "only once"),
        (lambda x: {"images": [{"image": x[0]}]}, "yields dict"),
        (lambda x: {"images": DataLoader([x[0], x[1, :, :4]])}, "differ in shape"),
        (lambda x: {"images": DataLoader(x - 0.5)}, "normalised"),
        (lambda x: {"eps": 10}, "10/255"),
        (lambda x: {"eps": 0.001}, "one 8-bit level"),
        (lambda x: {"eps": float("nan")}, "positive"),
        (lambda x: {"norm": 1}, "norm must be"),
        (lambda x: {"seed": -1}, "seed must be"),
    ],
)
def test_invalid_argument_raises_value_error(network, images, change, message):
    with pytest.raises(ValueError, match=message):
        METHODS["universal"](network, **{"images": images} | change(images))


def test_model_with_a_zero_gradient_is_refused(fit, network, images):
    with pytest.raises(ValueError, match="no gradient"):
        fit(lambda x: network(0 * x), images)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_model_on_the_gpu_takes_images_from_the_cpu(fit, network, images):
    v = fit(network.cuda(), images)
    assert v.device.type == "cpu" and 0 < v.abs().max() <= 10 / 255

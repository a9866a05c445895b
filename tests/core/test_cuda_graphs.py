from copy import deepcopy
from functools import partial
from math import inf

import pytest
import torch

import topk
from topk.core import cuda_graphs, loop, probe
from topk.core.adapter import open_adapter
from topk.core.batching import is_launch_bound, is_tuned
from topk.core.counting import count_gradients
from topk.core.cuda_graphs import SynchronizationDetector, capture_model

ATTACKS = {
    "kfool": partial(topk.kfool, k=3),
    "min_norm": partial(topk.min_norm, k=3),
    "min_norm-inf": partial(topk.min_norm, k=3, norm=inf),
    "label set": lambda m, x: topk.min_norm(m, x, torch.eye(10)[[0] * len(x)].bool(), k=3),
    "targets": partial(topk.min_norm, k=3, targets=[[1, 2]]),
    "ordered": partial(topk.min_norm, k=3, targets=[[1, 2]], ordered=True),
    "pgd": partial(topk.pgd, steps=10),
    "pgd-2": partial(topk.pgd, norm=2, eps=1, steps=10, k=2, targets=[[1, 2]]),
    "recolor": partial(topk.pgd, threat="recolor", steps=10),
    "sparse": topk.sparse,
}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def enable_tuned_cuda(monkeypatch):
    monkeypatch.delenv("TOPK_TUNED_CUDA", raising=False)


def test_the_tuned_cuda_path_is_the_default_and_can_be_turned_off(monkeypatch):
    assert is_launch_bound(1, torch.device("cuda"))
    monkeypatch.setenv("TOPK_TUNED_CUDA", "0")
    assert not is_tuned(torch.device("cuda")) and not is_launch_bound(1, torch.device("cuda"))


# kFool's late steps amplify any difference in rounding.
@pytest.mark.parametrize(("name", "tolerance"), [("kfool", 0.1), ("min_norm", 0.03)])
def test_a_float16_search_on_copies_finds_float32s_norms(name, tolerance, trained, monkeypatch):
    """Runs the tuned CUDA path's arithmetic on the CPU."""
    model, images = trained[0], trained[1][:8] / 255
    expected = ATTACKS[name](model, images)
    dtypes = set()
    monkeypatch.setattr(probe, "get_search_dtype", lambda *_: torch.float16)
    monkeypatch.setattr("topk.core.adapter.is_launch_bound", lambda *_: True)
    with model.network[2].register_forward_hook(lambda *call: dtypes.add(call[2].dtype)):
        result = ATTACKS[name](model, images)
    assert result.success.all() and torch.float16 in dtypes
    assert (result.distance / expected.distance).median() == pytest.approx(1, abs=tolerance)


@pytest.mark.parametrize("name", [*ATTACKS, "uap"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_a_step_reads_no_value_and_has_no_data_dependent_shape(
    name, dtype, network, images, monkeypatch
):
    """Meta tensors have shapes and no values, so such a step cannot run on them."""

    def step_on_meta_device(attack, adapter):
        def take_step(state):
            state = state.unflatten(tensor.to("meta") for tensor in state.flatten())
            network.to("meta")
            adapter.device, adapter.fast_layers = torch.device("meta"), None
            attack.take_step(adapter, state)  # Fills the caches that `initialize` does on a GPU.
            with SynchronizationDetector(adapter.device) as detector:
                following, _ = attack.take_step(adapter, state)
            assert not detector.operators
            assert [t.shape for t in following.flatten()] == [t.shape for t in state.flatten()]
            raise InterruptedError

        return take_step

    network[1] = torch.nn.Identity()  # Buffers could not be restored from the meta device.
    monkeypatch.setattr(loop, "create_stepper", step_on_meta_device)
    images = (255 * images).byte() if dtype == torch.uint8 else images
    with pytest.raises(InterruptedError):
        ATTACKS.get(name, topk.uap)(network.eval().requires_grad_(False), images)


@pytest.mark.parametrize("operation", [float, lambda x: x[x > 0], lambda x: x + torch.tensor([1])])
def test_synchronization_is_detected(operation):
    with SynchronizationDetector(torch.device("cpu")) as detector:
        operation(torch.ones(1))
    assert detector.operators


@needs_gpu
@pytest.mark.parametrize("name", ATTACKS)
def test_a_replayed_attack_agrees_with_an_eager_one(name, trained, monkeypatch):
    model, images = deepcopy(trained[0]).cuda(), trained[1].cuda()
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(replay(g)))
    replayed = ATTACKS[name](model, images)
    monkeypatch.setattr(cuda_graphs, "WARMUP_CALLS", inf)
    eager = ATTACKS[name](model, images)
    both = replayed.success & eager.success
    assert replays and both.sum() >= max(1, eager.success.sum() - 1)
    assert abs(replayed.distance[both].mean() / eager.distance[both].mean() - 1) < 0.05


@needs_gpu
def test_a_model_that_synchronizes_runs_eagerly(trained):
    model = deepcopy(trained[0]).cuda()
    assert topk.min_norm(lambda x: model(x.cpu().cuda()), trained[1].cuda(), k=3).success.all()


@needs_gpu
def test_a_captured_model_has_the_adapters_gradients(trained):
    model, images = deepcopy(trained[0]).cuda(), trained[1].cuda() / 255
    with open_adapter(model, images[:1]) as adapter, count_gradients() as counter:
        captured, points = capture_model(adapter, images), images[:7].flip(3).requires_grad_()
        logits = [function(points) for function in (captured, adapter)]
        captured(images)
        gradients = [torch.autograd.grad(each[:, 0].sum(), points)[0] for each in logits]
    assert torch.allclose(*logits, atol=0.05) and counter.count == 14
    assert (gradients[0] - gradients[1]).norm() < 0.1 * gradients[1].norm()

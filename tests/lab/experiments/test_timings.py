import pytest
import torch

from topk.cli.main import main
from topk.lab.experiments import commands, timer
from topk.lab.experiments.config import ExperimentConfig
from topk.lab.experiments.timings import measure_timing


@pytest.fixture
def base(tmp_path):
    return ExperimentConfig(
        model="convnet", data="cifar10-tiny", k=3, count=4, scale="quick", directory=tmp_path
    )


def test_the_model_timer_sums_both_passes_and_nothing_between(monkeypatch):
    clock = [0]
    monkeypatch.setattr(timer, "read_device_clock", lambda: clock[0])

    def advance_clock(seconds):
        clock[0] += seconds

    def model(images):
        advance_clock(1)
        hidden = 2 * images
        hidden.register_hook(lambda _: advance_clock(10))
        return hidden.flatten(1) + 1

    model_timer, images = timer.ModelTimer(model), torch.rand(3, 1, 2, 2, requires_grad=True)
    logits = model_timer(images)
    for _ in range(2):
        advance_clock(100)
        torch.autograd.grad(logits.sum(), images, retain_graph=True)
    assert model_timer.seconds == 21


@pytest.mark.parametrize("criterion", ["label", "label set", "targets"])
def test_a_function_timing_excludes_the_warmup(base, criterion):
    options = {"criterion": criterion, "steps": 2, "eps": 1e-5, "repeats": 2}
    rows = measure_timing(base, "function_timing", "pgd", **options)
    assert len(rows) == 2 and rows.gradients.nunique() == 1
    assert base.count <= rows.gradients[0] <= 4 * base.count


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_the_book_scale_does_not_time_a_gpu_row_on_a_cpu(base):
    assert measure_timing(base.replace(scale="book"), "pass_timing", device_type="cuda") is None
    assert measure_timing(base, "pass_timing", device_type="cuda").tuned[0] > 0


@pytest.mark.parametrize(
    ("method", "arguments"),
    [("attack", []), ("apply", []), ("universal", ["--steps", "1"]), ("evaluate", [])],
)
def test_each_command_accepts_its_prepared_inputs(base, tmp_path, method, arguments):
    words = commands.prepare_command(base.define("command", method), tmp_path)
    assert main([*words, *arguments]) == 0 and list(tmp_path.glob("output*"))

import pytest
import torch

import topk

CASES = {
    "already normalised": lambda m, x: (m, (x - 0.5) / 0.25, {}),
    "divide by 255": lambda m, x: (m, x * 255, {}),
    "clamp": lambda m, x: (m, x * 1.05, {}),
    r"images\[None\]": lambda m, x: (m, x[0], {}),
    "permute": lambda m, x: (m, x.permute(0, 2, 3, 1), {}),
    "images contain NaN": lambda m, x: (m, x.index_fill(3, torch.tensor([1]), torch.nan), {}),
    "torch.Tensor, not ndarray": lambda m, x: (m, x.numpy(), {}),
    "convert them to uint8": lambda m, x: (m, x.long(), {}),
    "size and number of channels": lambda m, x: (m, x[:, :1], {}),
    "on cpu: it needs the device": lambda m, x: (lambda z: m(z + z.to("meta")), x, {}),
    "use k <= 9": lambda m, x: (m, x, {"k": 10}),
    "k must be a whole number": lambda m, x: (m, x, {"k": 0}),
    "batch_size must": lambda m, x: (m, x, {"batch_size": 0}),
    "steps must": lambda m, x: (m, x, {"steps": 2.5}),
    "norm must be 2": lambda m, x: (m, x, {"norm": 1}),
    "from 0 to 9": lambda m, x: (m, x, {"labels": [10] * 6}),
    "out of range": lambda m, x: (m, x, {"labels": [-1] * 6}),
    "one class index for each": lambda m, x: (m, x, {"labels": torch.eye(10)[:6]}),
    r"labels.long\(\)": lambda m, x: (m, x, {"labels": torch.zeros(6)}),
    "remove its final softmax": lambda m, x: (lambda z: m(z).softmax(1), x, {}),
    "no gradient": lambda m, x: (torch.no_grad()(m), x, {}),
    "detach": lambda m, x: (lambda z: m(z.detach()), x, {}),
    "NumPy": lambda m, x: (lambda z: m(torch.from_numpy(z.numpy())), x, {}),
    "returned tuple": lambda m, x: (lambda z: (m(z),), x, {}),
    "N x classes": lambda m, x: (lambda z: m(z).argmax(1), x, {}),
    "logits on the clean images": lambda m, x: (lambda z: m(z) * torch.nan, x, {}),
    "rounding": lambda m, x: (lambda z: m((255 * z).round() / 255), x, {}),
    "saturated": lambda m, x: (lambda z: m(torch.sigmoid(1e9 * (z - 0.5))), x, {}),
    "final sigmoid": lambda m, x: (lambda z: m(z)[:, 0].sigmoid(), x, {"k": 1}),
    "classification head": lambda m, x: (m[:6], x, {}),
    "other images in its batch": lambda m, x: (lambda z: m(z - z.mean()), x, {}),
}


@pytest.mark.parametrize("name", ["kfool", "min_norm"])
@pytest.mark.parametrize("message", CASES)
def test_bad_input_names_its_cause(name, message, network, images):
    model, images, options = CASES[message](network.eval(), images)
    with pytest.raises(ValueError, match=message):
        getattr(topk, name)(model, images, **{"k": 2, **options})


@pytest.mark.filterwarnings("ignore:.*(quantiz|deprecated)")
def test_a_dynamically_quantized_model_is_refused(network, images):
    quantized = torch.ao.quantization.quantize_dynamic(network.eval(), {torch.nn.Linear})
    with pytest.raises(ValueError, match=r"dynamic quantization|no gradient"):
        topk.min_norm(quantized, images, k=1)


def test_a_timm_backbone_is_refused(network, images):
    network.num_classes = 0
    with pytest.raises(ValueError, match="classification head"):
        topk.min_norm(network, images, k=1)


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.full((8, 8), 0.5), "threshold"),
        (torch.ones(4, 4), "does not broadcast"),
        (torch.ones(6, 8, 8), "for each image or for each channel"),
    ],
)
def test_bad_masks(network, images, mask, message):
    with pytest.raises(ValueError, match=message):
        topk.min_norm(network, images, k=2, mask=mask)

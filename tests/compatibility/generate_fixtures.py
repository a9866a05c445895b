"""Write fixtures/ with an earlier version: PYTHONPATH=CHECKOUT python generate_fixtures.py."""

import json
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

import topk

FIXTURES = Path(__file__).parent / "fixtures"
FITS = {
    "uap": partial(topk.uap, passes=2, least_gain=-1),
    "kuap": partial(topk.kuap, k=2, passes=2, least_gain=-1),
    "universal": partial(topk.universal, k=2, steps=6, batch_size=2),
}
INTERRUPTED_AFTER_VISITS = 4


def build_network():
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, 10)).eval()


def load_inputs():
    """Return the network and the images that the fixtures were fitted on."""
    network, tensors = build_network(), load_file(FIXTURES / "inputs.safetensors")
    images = tensors.pop("images")
    network.load_state_dict(tensors)
    return network, images


def interrupt_fit(snapshot):
    if snapshot.images > INTERRUPTED_AFTER_VISITS:
        raise InterruptedError


def extract_examples(checkout):
    """Return the manual's Python blocks by page, and its commands from `topk` onwards."""
    blocks, commands = {}, []
    for path in checkout / "README.md", *sorted(checkout.glob("book/*.md")):
        text = path.read_text()
        if found := re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            blocks[path.name] = "\n".join(found)
        for block in re.findall(r"```bash\n(.*?)```", text, re.DOTALL):
            commands += re.findall(r"topk (?:attack|universal|apply)[^#\n]*", block)
    return {"python": blocks, "commands": sorted({command.strip() for command in commands})}


def write_fixtures():
    torch.manual_seed(0)
    images = torch.randint(256, (6, 3, 16, 16), dtype=torch.uint8)
    save_file(build_network().state_dict() | {"images": images}, FIXTURES / "inputs.safetensors")
    network, images = load_inputs()
    for name, fit in FITS.items():
        path = FIXTURES / f"{name}.checkpoint"
        path.unlink(missing_ok=True)
        with suppress(InterruptedError):
            fit(network, images, checkpoint=path, observe=interrupt_fit)
    perturbation = topk.Perturbation(FITS["universal"](network, images), "convnet", 2)
    perturbation.save(FIXTURES / "perturbation.safetensors")
    masks = topk.fit_masks(network, images, steps=3)
    masks.save(FIXTURES / "masks.safetensors")
    outputs = {"perturbed": perturbation.apply(images), "log_odds": masks.log_odds(images)}
    save_file(
        {n: t.detach().contiguous() for n, t in outputs.items()}, FIXTURES / "outputs.safetensors"
    )
    examples = extract_examples(Path(topk.__file__).parents[1])
    (FIXTURES / "examples.json").write_text(json.dumps(examples, indent=1) + "\n")


if __name__ == "__main__":
    write_fixtures()

"""Train a model of weights/ from its recipe: `python -m topk.lab.training NAME`."""

import argparse
import json
import math
import time
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm.auto import trange

from topk.core.adapter import compute_logits
from topk.core.geometry import to_unit_range
from topk.core.precision import has_native_bfloat16
from topk.io.files import write_atomically
from topk.lab.data import datasets
from topk.lab.models import adversaries, bayesian, recipes, zoo
from topk.lab.models.recipes import RECIPES, Recipe
from topk.lab.paths import get_build_directory

BATCH_SIZE = 128
MAX_LEARNING_RATE = 5e-3
WEIGHT_DECAY = 0.05  # A mean-field network has its prior instead.
CHECKPOINT_INTERVAL_SECONDS = 20.0


def train_model(
    recipe: Recipe, images: Tensor, labels: Tensor, checkpoint_directory: Path, seed: int = 0
) -> nn.Module:
    """Train with one-cycle AdamW. An interrupted run resumes from the end of a recent epoch."""
    torch.manual_seed(seed)
    device = zoo.get_device()
    identity = repr((replace(recipe, architecture=recipe.architecture.__name__), seed, device))  # type: ignore[arg-type]
    checksum = zlib.crc32(images.contiguous().numpy(), zlib.crc32(identity.encode()))
    checkpoint_path = checkpoint_directory / f"{checksum:08x}.pt"
    images, labels = images.to(device), labels.to(device)
    model = recipe.build_model().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    weight_decay = 0 if recipe.prior else WEIGHT_DECAY
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=weight_decay, fused=True)
    step_count = recipe.epochs * math.ceil(len(images) / BATCH_SIZE)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LEARNING_RATE, step_count)
    components = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    first_epoch = _load_checkpoint(checkpoint_path, components) if checkpoint_path.exists() else 0
    use_bfloat16 = has_native_bfloat16(device)

    def compute_loss(batch: Tensor, targets: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            logits = model(batch.contiguous(memory_format=torch.channels_last))
        return F.cross_entropy(logits.float(), targets)

    saved_at = time.monotonic()
    for epoch in trange(first_epoch, recipe.epochs, unit="epoch", disable=None):
        for indices in torch.randperm(len(images)).to(device).split(BATCH_SIZE):
            batch = _augment_batch(to_unit_range(images[indices]), recipe)
            batch_loss = partial(compute_loss, targets=labels[indices])
            eps = recipe.eps * min(1, (scheduler.last_epoch + 1) / max(1, recipe.ramp * step_count))
            if recipe.spatial:
                batch = adversaries.run_stadv(batch, batch_loss, eps, recipe.steps)
            elif eps:
                batch = adversaries.run_pgd(batch, batch_loss, eps, recipe.steps, recipe.norm)
            loss = batch_loss(batch)
            if recipe.prior:
                loss = loss + recipe.prior * bayesian.compute_kl_divergence(model) / len(images)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
        if time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_SECONDS:
            _save_checkpoint(checkpoint_path, components, epoch + 1)
            saved_at = time.monotonic()
    checkpoint_path.unlink(missing_ok=True)
    return model.eval()


def _augment_batch(batch: Tensor, recipe: Recipe) -> Tensor:
    """Translate the batch, and flip a random half of it horizontally unless it holds digits."""
    height, width = batch.shape[2:]
    top, left = torch.randint(2 * recipe.max_shift + 1, (2,)).tolist()
    batch = F.pad(batch, (recipe.max_shift,) * 4, "replicate")
    batch = batch[..., top : top + height, left : left + width]
    if recipe.data == "mnist":
        return batch
    is_flipped = torch.rand(len(batch), 1, 1, 1, device=batch.device) < 0.5
    return torch.where(is_flipped, batch.flip(3), batch)


def _save_checkpoint(path: Path, components: dict, epoch_count: int) -> None:
    state = {name: component.state_dict() for name, component in components.items()}
    state |= {"epoch_count": epoch_count, "rng": torch.get_rng_state()}
    if torch.cuda.is_available():
        state["cuda_rng"] = torch.cuda.get_rng_state()
    with write_atomically(path) as partial_path:
        torch.save(state, partial_path)


def _load_checkpoint(path: Path, components: dict) -> int:
    """Restore `components` and the random generators, and return the completed epochs."""
    state = torch.load(path, map_location="cpu", weights_only=True)
    for name, component in components.items():
        component.load_state_dict(state[name])
    torch.set_rng_state(state["rng"])
    if "cuda_rng" in state:
        torch.cuda.set_rng_state(state["cuda_rng"])
    return state["epoch_count"]


def retrain_model(name: str) -> dict[str, int]:
    """Train a model, save it in weights/, and return the saved weights' score on test images."""
    recipe = RECIPES[name]
    examples = datasets.load_dataset(recipe.data, "train", recipe.images)
    images, labels = datasets.load_dataset(recipe.data, "test")
    model = train_model(recipe, *examples, get_build_directory("training"))
    state = {key: value.cpu().contiguous() for key, value in model.state_dict().items()}
    state |= {key: state[key].to(recipe.storage_dtype) for key, _ in model.named_parameters()}
    model.load_state_dict(state)
    predictions = compute_logits(model, images.to(zoo.get_device()), draws=1).argmax(1).cpu()
    record = {"test_images": len(labels), "correct": int((predictions == labels).sum())}
    with write_atomically(recipes.get_weights_path(name)) as partial_path:
        save_file(state, partial_path, {"record": json.dumps(record)})
    return record


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=RECIPES)
    for name in parser.parse_args().names:
        print(name, retrain_model(name), flush=True)


if __name__ == "__main__":
    main()

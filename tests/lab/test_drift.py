"""The stored results must be what the current code computes.

The cheapest stored experiment of each method and variant is repeated on a few images; for kFool
and min_norm in L2, on each data set. The stored rows may be from another device, whose rounding can
change an image's trajectory, so medians are compared.
"""

import dataclasses
import re
from contextlib import suppress

import numpy as np
import pytest
import torch

import topk
from topk.lab import maintenance, store
from topk.lab.baselines import registry
from topk.lab.experiments import universal
from topk.lab.experiments.benchmark import is_gpu
from topk.lab.experiments.cache import STORED_ONLY_VARIABLE, compute_rows
from topk.lab.experiments.config import get_kind
from topk.lab.models import zoo
from topk.lab.paths import get_results_directory

DIRECTORY = get_results_directory("book")
STORED = {path: store.read(path) for path in maintenance.list_results(DIRECTORY)}
LAST_FORMAT_1_DATE = "2027-01-06"  # Format 1 also stored rows from uncommitted code.
VARIANT_PARAMETERS = ("norm", "uint8", "threat", "region")
FAMILIES_BY_COST = ("", "mnist", "cifar10", "stl10", "imagenet")
ADV_LIB_METHODS = {*registry.PEER_METHODS, "superdeepfool", "apgd", "apgd_trial"}
IMAGE_COUNTS = {"files": 1, "ordered": 1}  # For the costliest kinds.
COST_COLUMNS = {"seconds", "gradients"}
SAMPLED_COLUMNS = re.compile("^(surrogate|mean_field)_|_divergence$")  # Of a device's random draws.


@pytest.fixture(autouse=True)
def forbid_storing(monkeypatch):
    monkeypatch.setenv(STORED_ONLY_VARIABLE, "1")


def estimate_cost(config, rows):
    """A stochastic model sorts last: its draws differ between devices."""
    is_stochastic = getattr(zoo.RECIPES.get(config.model), "prior", 0) > 0
    gradient_count = rows["gradients"].mean() if "gradients" in rows else 0
    return is_stochastic, FAMILIES_BY_COST.index(config.family), gradient_count, -len(rows)


def get_variant_name(config):
    """Of the experiments that share a name, only the cheapest is repeated."""
    parameters = config.parameters
    if parameters.get("lpips"):
        return "lpips"
    if config.method in registry.PEER_METHODS and parameters.get("uint8"):
        return f"{config.kind}-peer-uint8"  # All peers get the same quantizing classifier.
    variant = [str(parameters.get(name) or "") for name in VARIANT_PARAMETERS]
    is_library_attack = config.kind == "attack" and config.method in registry.LIBRARY_METHODS
    if is_library_attack and parameters["norm"] == 2 and not parameters["uint8"]:
        variant.append(config.family)
    return "-".join(filter(None, [config.kind, config.method, *variant]))


def parametrize_cheapest(is_selected):
    cheapest = {}
    for config, rows in sorted(STORED.values(), key=lambda stored: estimate_cost(*stored)):
        if is_selected(config, rows) and maintenance.resolve_config(config):
            cheapest.setdefault(get_variant_name(config), (config, rows))
    return pytest.mark.parametrize(("config", "stored"), cheapest.values(), ids=list(cheapest))


def format_advice(config):
    names = " or ".join(map(repr, dict.fromkeys([config.method, *config.revisions])))
    return (
        f"{config.key} has drifted: if that is intended, raise the revision of {names} in "
        "topk/lab/experiments/revisions.py and run `make reproduce SCALE=book`"
    )


def compute_median_error(fresh, stored):
    """The median relative error, in which two zeros or two NaNs agree."""
    fresh, stored = fresh.astype(float), stored.astype(float)
    is_equal = np.isclose(fresh, stored, rtol=0, atol=1e-6, equal_nan=True)
    return (fresh / stored - 1).abs().fillna(np.inf).mask(is_equal, 0).median()


def get_norm_tolerance(stored_device):
    """kFool's late steps amplify any difference in rounding, such as that of bfloat16 gradients."""
    local_device = store.describe_device(zoo.get_device())
    if is_gpu(stored_device) != is_gpu(local_device):
        return 0.1
    return 0.02 if ("bfloat16" in stored_device) == ("bfloat16" in local_device) else 0.05


def repeat_rows(config, stored, count):
    count = min(count, len(stored))
    if config.method in ADV_LIB_METHODS and config.parameters.get("library") != "foolbox":
        pytest.importorskip("adv_lib")
    return compute_rows(dataclasses.replace(config, count=count)), stored[:count]


def have_similar_outcomes(fresh, stored):
    """Rounding may flip one outcome, if there are at least three."""
    return (fresh != stored).sum() <= (len(fresh) >= 3)


def test_every_file_has_the_current_weights_revisions_and_parameters():
    assert STORED
    for path, (config, _) in STORED.items():
        current = maintenance.resolve_config(config)
        assert current, f"{path} is stale: compute it again and run `python -m topk.lab prune`"
        assert str(path).startswith(str(DIRECTORY / current.key)), "run python -m topk.lab migrate"


def test_every_row_since_format_2_is_from_committed_code():
    for path, (_, rows) in STORED.items():
        commits = rows.commit[rows.date > LAST_FORMAT_1_DATE]
        assert commits.str.fullmatch("[0-9a-f]{7,40}").all(), path


@parametrize_cheapest(lambda config, _: config.kind == "attack")
def test_attacks_have_not_drifted(config, stored, require_data):
    require_data(config.data)
    count = 12 if stored.gradients.mean() < 200 else 6
    fresh, stored = repeat_rows(config, stored, 3 if config.family == "imagenet" else count)
    assert fresh.predicted.tolist() == stored.predicted.tolist(), format_advice(config)
    outcomes = [rows["rank"] >= config.k for rows in (fresh, stored)]
    assert have_similar_outcomes(*outcomes), format_advice(config)
    column = f"l{config.parameters['norm']:g}"
    error = compute_median_error(fresh[column], stored[column])
    assert error < get_norm_tolerance(stored.device[0]), format_advice(config)


@parametrize_cheapest(
    lambda config, _: get_kind(config.kind).per_image and config.kind not in ("attack", "ranks")
)
def test_other_per_image_experiments_have_not_drifted(config, stored, require_data):
    require_data("imagenet" if config.parameters.get("lpips") else config.data)
    fresh, stored = repeat_rows(
        config, stored, IMAGE_COUNTS.get(config.kind, 3 if config.family == "imagenet" else 6)
    )
    if "rank" in fresh:
        outcomes = [rows["rank"] >= config.k for rows in (fresh, stored)]
        assert have_similar_outcomes(*outcomes), format_advice(config)
    columns = set(fresh.select_dtypes(["number", "bool"])) - COST_COLUMNS - {"rank"}
    for column in sorted(name for name in columns if not SAMPLED_COLUMNS.search(name)):
        message = f"{column}: {format_advice(config)}"
        if fresh[column].dtype == bool:
            assert have_similar_outcomes(fresh[column], stored[column]), message
        else:
            assert compute_median_error(fresh[column], stored[column]) < 0.15, message


def is_repeatable_fit(config, rows):
    """An L-infinity inner attack steps by signs, so rounding soon decorrelates two of its fits."""
    if config.kind != "fit" or rows.images[0] != universal.DRIFT_TEST_VISITS:
        return False
    return config.parameters["seed"] == 0 and config.parameters.get("inner_norm", 2) == 2


@parametrize_cheapest(is_repeatable_fit)
def test_fits_have_not_drifted(config, stored, require_data):
    require_data(config.data)
    snapshots = []

    def stop_at_first_stored_snapshot(snapshot):
        snapshots.append(snapshot)
        if snapshot.images >= stored.images[0]:
            raise InterruptedError

    function = getattr(topk, config.method)
    options = {n: v for n, v in config.parameters.items() if n in function.__kwdefaults__}
    options |= {} if config.method == "uap" else {"k": config.k}
    with suppress(InterruptedError):
        inputs = config.load_model(), config.load_data()[0]
        function(*inputs, observe=stop_at_first_stored_snapshot, **options)
    fresh = snapshots[-1].perturbation.flatten().cpu()
    expected = universal.get_perturbation(stored.iloc[0]).flatten()
    # Each step starts from the last, so another device's rounding accumulates.
    assert torch.cosine_similarity(fresh, expected, dim=0) > 0.8, format_advice(config)
    assert 0.9 < fresh.norm() / expected.norm() < 1.1, format_advice(config)


def find_fitted_ranks():
    """The cheapest stored ranks whose perturbation is a stored fit's, with that perturbation."""
    ranks = {config.key: rows for config, rows in STORED.values() if config.kind == "ranks"}
    for fit, rows in sorted(STORED.values(), key=lambda stored: estimate_cost(*stored)):
        if fit.kind == "fit":
            perturbation = universal.get_perturbation(rows.iloc[-1])
            base = dataclasses.replace(fit, split="test", k=1)
            config = base.define("ranks", perturbation=perturbation)
            if config.key in ranks:
                return config, ranks[config.key]
    raise AssertionError("no stored fit has stored ranks")


def test_ranks_have_not_drifted(require_data):
    config, stored = find_fitted_ranks()
    require_data(config.data)
    fresh, stored = repeat_rows(config, stored, 16)
    assert (fresh["rank"] >= 3).tolist() == (stored["rank"] >= 3).tolist(), format_advice(config)

"""Reading the experiment of a results file of format 1, which had a layout for each kind."""

import json
from typing import Any

from topk.lab.experiments.config import ExperimentConfig

_TIMING_KINDS = {"passes": "pass", "helpers": "helper", "steps": "step"}


def convert_experiment(text: str | bytes) -> ExperimentConfig:
    """Convert `topk.experiment`. Format 1 recorded no defaults, weights or revisions."""
    fields = json.loads(text)
    if isinstance(fields, list):
        trial_text, bayesian, attacked = fields
        trial = convert_experiment(trial_text)
        parameters = {n: v for n, v in trial.parameters.items() if n not in ("region", "density")}
        parameters |= {"bayesian": bayesian, "attacked": attacked}
        changes: dict[str, Any] = {"kind": "agreement", "parameters": parameters}
        return ExperimentConfig(**vars(trial) | changes)
    common = {n: fields.pop(n) for n in ("method", "model", "data", "split", "k") if n in fields}
    parameters = fields.pop("options", {})
    if "device" in fields:
        probe = common["method"]
        common |= {"kind": f"{_TIMING_KINDS.get(probe, probe)}_timing", "timed": True}
        common |= {"count": fields["images"], "method": parameters.pop("name", probe)}
    elif "digest" in fields:
        common |= {"kind": "ranks", "method": "ranks"}
        common["k"] = 1
        digest = fields["digest"] and f"tensor:{fields['digest']}"
        parameters = {"precise": fields["precise"], "perturbation": digest or None}
    elif "eps" in fields:
        common |= {"kind": "fit", "split": "train", "count": fields.pop("images")}
        parameters |= fields
    elif "region" in fields:
        common["kind"] = "trial"
        mask = fields.pop("mask")
        parameters |= {name: value for name, value in fields.items() if value}
        parameters |= {"masks": _convert_masks(common, mask)} if "images" in mask else mask
    else:
        common["kind"] = "attack"
        parameters |= fields
    for name in {"norm", "inner_norm"} & set(parameters):
        parameters[name] = float(parameters[name])
    return ExperimentConfig(**common, parameters=parameters)


def _convert_masks(trial: dict[str, Any], options: dict[str, Any]) -> ExperimentConfig:
    count = options.pop("images")
    changes = {"kind": "masks", "method": "masks", "split": "train", "count": count}
    return ExperimentConfig(**trial | changes, parameters=options)

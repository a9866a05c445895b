"""What determines an experiment's results: its configuration, and the registry of kinds."""

import dataclasses
import hashlib
import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor

from topk.core.adapter import Model
from topk.core.validation import check_count
from topk.lab.data import datasets
from topk.lab.experiments.revisions import get_revision
from topk.lab.models import zoo
from topk.lab.paths import check_scale

# Arguments of a method that the compute function supplies, or that do not affect the results.
_UNKEYED_ARGUMENTS = {"k", "labels", "mask", "progress", "observe", "checkpoint"}
# The fields that select rows or a directory, and so are not in the cache key.
_LOCATION_FIELDS = {"scale", "tracked", "directory"}


@dataclass(frozen=True)
class ExperimentKind:
    """A compute function and its options, which `register_experiment` describes."""

    compute: Callable[..., Any] | None
    per_image: bool = True
    get_method: Callable[[str], Callable] | None = None
    model_parameters: Sequence[str] = ()
    revisions: Sequence[str] = ()
    timed: bool = False


# "external" has no compute function: a script outside the project calls `cache.import_results`.
KINDS = {"external": ExperimentKind(None, per_image=False)}


def register_experiment[F: Callable](name: str, **options: Any) -> Callable[[F], F]:
    """Register the decorated function as the compute function of the kind `name`.

    The function's keyword-only parameters are the kind's parameters. It returns a DataFrame, or
    a dict of columns (tensors, sequences or scalars).

    Args:
        name: The kind's name, and its subdirectory of results/.
        per_image: If true, the function is called as `(config, model, images, labels)` on each
            chunk of uint8 images and returns one row for each. Otherwise it gets only `config`.
        get_method: Maps `config.method` to the function whose defaults fill `**options`.
        model_parameters: Parameters that name further models, whose weights enter the key.
        revisions: Further methods that the function runs, whose revisions enter the key.
        timed: Whether every experiment of this kind is timed.
    """

    def register(compute: F) -> F:
        KINDS[name] = ExperimentKind(compute, **options)
        return compute

    return register


def get_kind(name: str) -> ExperimentKind:
    if name not in KINDS:
        for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
            import_module(f"{__package__}.{module.name}")
    if name not in KINDS:
        raise ValueError(f"unknown kind of experiment {name!r}: choose from {', '.join(KINDS)}")
    return KINDS[name]


@dataclass(frozen=True, kw_only=True, eq=False)
class ExperimentConfig:
    """A model, a data set, k and a number of images; after `define`, a whole experiment.

    Attributes:
        count: The number of images. A longer per-image run extends a shorter one unless timed.
        tracked: Whether the book scale may use results/; false for a notebook's custom run.
        directory: Replaces the results directory that `scale` and `tracked` select.
        parameters: Every parameter of the kind and of the method, defaults included.
        timed: Whether the results include times, which belong to one device.
        weights: The digest of each model involved.
        revisions: The revision of the kind and of each method involved.
    """

    model: str = ""
    data: str = ""
    split: str = "test"
    k: int = 1
    count: int = 1
    scale: str = "book"
    tracked: bool = True
    directory: Path | None = None
    kind: str = ""
    method: str = ""
    parameters: Mapping[str, Any] = field(default_factory=dict)
    timed: bool = False
    weights: Mapping[str, str] = field(default_factory=dict)
    revisions: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_scale(self.scale)
        check_count("k", self.k)
        check_count("the number of images", self.count)

    def define(
        self, kind: str, method: str = "", /, *, timed: bool = False, **parameters: Any
    ) -> Self:
        """Return the experiment `kind` on this model and data, with every default resolved."""
        specification, method = get_kind(kind), method or kind
        parameters = _resolve_parameters(specification, method, parameters)
        models = [self.model, *(parameters[name] for name in specification.model_parameters)]
        return dataclasses.replace(
            self,
            kind=kind,
            method=method,
            parameters=parameters,
            timed=timed or specification.timed,
            weights={name: zoo.get_weights_digest(name) for name in models if name},
            revisions={n: get_revision(n) for n in (kind, method, *specification.revisions)},
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with other fields. The quick scale's stand-in replaces a model."""
        changed = dataclasses.replace(self, **changes)
        changed = dataclasses.replace(
            changed, model=zoo.get_model_name(changed.model, changed.scale)
        )
        if not changed.kind:
            return changed
        return changed.define(
            changed.kind, changed.method, timed=changed.timed, **changed.parameters
        )

    def limit(self, count: int) -> Self:
        """Return a copy with at most `count` images."""
        return dataclasses.replace(self, count=min(count, self.count))

    def load_model(self) -> Model:
        return zoo.load_model(self.model)

    def load_data(self) -> tuple[Tensor, Tensor]:
        """The uint8 images and their labels, on the CPU."""
        return datasets.load_dataset(self.data, self.split, self.count)

    @property
    def family(self) -> str:
        return datasets.get_family(self.data)

    @property
    def title(self) -> str:
        return f"{datasets.TITLES[self.family]}, {self.model_title}"

    @property
    def model_title(self) -> str:
        return zoo.TITLES.get(self.model, self.model)

    @property
    def short_name(self) -> str:
        """The model's name without its patch size or its weights' tag."""
        return self.model.split(".")[0].split("_patch")[0]

    @property
    def dependencies(self) -> list["ExperimentConfig"]:
        return [value for value in self.parameters.values() if isinstance(value, ExperimentConfig)]

    @property
    def key(self) -> str:
        """The results' path in their directory, without the device and the extension."""
        digest = hashlib.sha256(self.to_json().encode()).hexdigest()[:12]
        return f"{self.kind}/{self.data or 'synthetic'}-{self.method}-k{self.k}-{digest}"

    def to_json(self) -> str:
        return json.dumps(_serialize(self)["experiment"], sort_keys=True, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        def deserialize(value: dict) -> Any:
            return cls(**value["experiment"]) if set(value) == {"experiment"} else value

        return cls(**json.loads(text, object_hook=deserialize))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ExperimentConfig) and self._identify() == other._identify()

    def __hash__(self) -> int:
        return hash(self._identify())

    def _identify(self) -> tuple:
        return self.to_json(), self.count, self.scale, self.tracked, self.directory


def _resolve_parameters(kind: ExperimentKind, method: str, given: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults to `given`. The compute function's take precedence over the method's."""
    if kind.compute is None:
        return given
    declared = list(signature(kind.compute).parameters.values())
    accepts_any = any(p.kind is Parameter.VAR_KEYWORD for p in declared)
    declared = [p for p in declared if p.kind is Parameter.KEYWORD_ONLY]
    if kind.get_method:
        inherited = list(signature(kind.get_method(method)).parameters.values())
        accepts_any = any(p.kind is Parameter.VAR_KEYWORD for p in inherited)
        declared[:0] = [
            p
            for p in inherited
            if p.name not in _UNKEYED_ARGUMENTS
            and (p.default is not p.empty or p.kind is Parameter.KEYWORD_ONLY)
        ]
    defaults = {p.name: p.default for p in declared}
    if not accepts_any and (unknown := sorted(set(given) - set(defaults))):
        raise ValueError(
            f"{method} has no parameter {', '.join(unknown)}: it has {', '.join(defaults)}"
        )
    resolved = defaults | given
    if missing := [name for name, value in resolved.items() if value is Parameter.empty]:
        raise ValueError(f"{method} requires the parameter {', '.join(missing)}")
    return resolved


def _serialize(value: Any) -> Any:
    """Convert `value` to JSON types, so that equal values (2 and 2.0) have equal text."""
    match value:
        case ExperimentConfig():
            is_extensible = value.kind and get_kind(value.kind).per_image and not value.timed
            omitted = _LOCATION_FIELDS | ({"count"} if is_extensible else set())
            fields = {name: item for name, item in vars(value).items() if name not in omitted}
            return {"experiment": _serialize(fields)}
        case Tensor():
            return f"tensor:{hashlib.sha256(value.cpu().numpy().tobytes()).hexdigest()[:16]}"
        case np.generic():
            return _serialize(value.item())
        case Mapping():
            return {name: _serialize(item) for name, item in value.items()}
        case list() | tuple() | range():
            return [_serialize(item) for item in value]
        case float() if value.is_integer():
            return int(value)
        case None | bool() | int() | float() | str():
            return value
    raise ValueError(f"an experiment's parameter cannot be a {type(value).__name__}: {value!r}")


def check_notebook_parameters(
    data: str | Sequence[str], model: str | None, known: Sequence[str], **counts: int | None
) -> list[str]:
    """Validate a notebook's parameters, and return the families of data sets that `data` names."""
    families = [data] if isinstance(data, str) else list(data)
    if not families or set(families) - set(known):
        raise ValueError(f"data must be one or more of {', '.join(known)}, not {data!r}")
    if model is not None and len(families) > 1:
        raise ValueError(
            f"say which data set {model} classifies: set data to one of {', '.join(families)}"
        )
    for name, value in counts.items():
        if value is not None:
            check_count(name, value)
    return families

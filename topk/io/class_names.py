"""Reading a model's class names, and matching the user's names to its class indices."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from torch import nn

Names = Sequence[tuple[str, ...]]  # For each class: its display name, then its synonyms.

MAX_LISTED_NAMES = 8  # In an error message.


def parse_descriptions(descriptions: Sequence[str]) -> Names:
    """Return names for texts like "apple, scab". ImageNet's are shortened and gain WordNet ids."""
    names = [(text, *_split_synonyms(text)) for text in descriptions]
    if len(names) == 1000:
        pairs = list(zip(load_imagenet_names("imagenet-1k"), names, strict=True))
        if sum(given[1] in imagenet for imagenet, given in pairs) > 950:
            return [(imagenet[0], *given, *imagenet[1:]) for imagenet, given in pairs]
    return names


def load_imagenet_names(subset: str) -> Names:
    """Return each class's first synonym, with its WordNet id if another class has the same."""
    from timm.data import ImageNetInfo

    info = ImageNetInfo(subset)
    names = [
        (*_split_synonyms(text), text, wordnet_id)
        for text, wordnet_id in zip(info.label_descriptions(), info.label_names(), strict=True)
    ]
    counts = Counter(synonyms[0] for synonyms in names)
    return [(f"{s[0]} ({s[-1]})", *s) if counts[s[0]] > 1 else s for s in names]


def _split_synonyms(description: str) -> list[str]:
    return [part.strip() for part in description.split(",")]


def find_class_names(model: Any) -> Names:
    """Return the names in a `classes` list, or in the timm or transformers configuration.

    They may be on `model` or a submodule. A configuration outlives the head that it describes,
    so it counts only if it has one name for each output of the last linear layer.
    """
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    widths = [part.out_features for part in parts if isinstance(part, nn.Linear)]
    for part in parts:
        if isinstance(listed := getattr(part, "classes", None), list | tuple):
            return parse_descriptions([str(name) for name in listed])
        timm_config = getattr(part, "pretrained_cfg", None) or {}
        listed = getattr(getattr(part, "config", None), "id2label", timm_config.get("label_names"))
        if isinstance(listed, Mapping):  # JSON turns the indices into strings.
            by_index = {int(index): name for index, name in listed.items()}
            listed = [by_index.get(index, index) for index in range(max(by_index, default=-1) + 1)]
        if not listed or listed[0] == "LABEL_0" or (widths and len(listed) != max(2, widths[-1])):
            continue
        descriptions = timm_config.get("label_descriptions") or {}
        names = parse_descriptions([str(descriptions.get(name, name)) for name in listed])
        return [(*synonyms, str(name)) for synonyms, name in zip(names, listed, strict=True)]
    return []


def normalize_name(name: str) -> str:
    """Return `name` without differences in case, separators and Unicode form."""
    if wordnet_id := re.match(r"n\d{8}(?!\d)", name):  # Also as in n02085620-Chihuahua.
        return wordnet_id[0]
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFC", name).casefold().strip()))


def find_classes(queries: Iterable[str], names: Names) -> dict[str, set[int]]:
    """Return the class indices that each query can mean. A display name overrides a synonym."""
    by_display_name, by_synonym = defaultdict(set), defaultdict(set)
    for index, synonyms in enumerate(names):
        by_display_name[normalize_name(synonyms[0])].add(index)
        for name in synonyms:
            by_synonym[normalize_name(name)].add(index)
    keys = {query: normalize_name(query) for query in dict.fromkeys(queries)}
    return {query: by_display_name[key] or by_synonym[key] for query, key in keys.items()}


def match_classes(queries: Sequence[str], names: Names) -> list[int]:
    """Return the class index of each query. An unknown or ambiguous name is a ValueError."""
    matches = find_classes(queries, names)
    if unknown := [query for query, indices in matches.items() if not indices]:
        display_names = [synonyms[0] for synonyms in names]
        similar = get_close_matches(unknown[0], display_names)
        hint = f"The most similar are {_quote_names(similar)}. " if similar else ""
        raise ValueError(
            f"the model has no class named {_quote_names(unknown)}. {hint}Its classes are "
            f"{_quote_names(display_names)}"
        )
    for query, indices in matches.items():
        if len(indices) > 1:
            meanings = _quote_names([names[index][-1] for index in sorted(indices)])
            raise ValueError(f"{query!r} matches several classes: name it as one of {meanings}")
    return [min(matches[query]) for query in queries]


def _quote_names(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_LISTED_NAMES
    quoted = ", ".join(map(repr, names[:MAX_LISTED_NAMES]))
    return f"{quoted} and {omitted_count} more" if omitted_count > 0 else quoted

"""True labels from class directories and Parquet, matched by name and never by sort order."""

import json
from collections.abc import Sequence
from pathlib import Path

import pyarrow.parquet as pq

from topk.io.class_names import Names, match_classes, normalize_name
from topk.io.images import ImageSources, count_images, is_parquet


def read_labels(sources: ImageSources, names: Names) -> list[int | None]:
    """Return the class index of each image in `sources`, or None where it has no label."""
    groups = sources.group_files()
    return [label for root, files in groups for label in read_path_labels(root, files, names)]


def read_path_labels(root: Path, files: Sequence[Path], names: Names) -> Sequence[int | None]:
    """Return the labels of the images in `files`, which were found under the path `root`."""
    if root.is_file():
        return _read_parquet_labels(root, names) if is_parquet(root) else [None]
    paths = [file.relative_to(root).parts for file in files]
    unlabelled = [parts[0] for parts in paths if len(parts) == 1]
    if len(unlabelled) == len(paths):
        return [None] * len(paths)
    if unlabelled:
        raise ValueError(
            f"{root} has class directories, and {len(unlabelled)} image(s) outside them, such as "
            f"{unlabelled[0]!r}"
        )
    return match_classes([parts[0] for parts in paths], names)


def _read_parquet_labels(file: Path, names: Names) -> Sequence[int | None]:
    schema = pq.read_schema(file)
    if "label" not in schema.names:
        return [None] * count_images(file)
    column = pq.read_table(file, columns=["label"])["label"].to_pylist()
    labels = [label for label in column if label not in (None, -1)]  # -1: Hugging Face's "none".
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    listed = metadata.get("info", {}).get("features", {}).get("label", {}).get("names")
    class_count = len(listed or names)
    if all(isinstance(label, str) for label in labels):
        indices = match_classes(labels, names)
    elif invalid := [label for label in labels if label not in range(class_count)]:
        raise ValueError(
            f"{file} has the label {invalid[0]!r}: labels must be from 0 to {class_count - 1}"
        )
    elif not listed or _has_same_order(listed, names):
        indices = [int(label) for label in labels]
    else:
        indices = match_classes([listed[label] for label in labels], names)
    remaining = iter(indices)
    return [None if label in (None, -1) else next(remaining) for label in column]


def _has_same_order(listed: Sequence[str], names: Names) -> bool:
    """Return whether 99% of the names agree index by index, as ImageNet's spellings do.

    A model without class names is taken to have the order of a list of its own length.
    """
    match_count = sum(
        normalize_name(name) in map(normalize_name, synonyms) or synonyms == (str(index),)
        for index, (name, synonyms) in enumerate(zip(listed, names, strict=False))
    )
    return len(listed) == len(names) and match_count > 0.99 * len(names)

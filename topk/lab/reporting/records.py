"""Dataclass records in a notebook's output metadata, from which the book builds its summaries."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from IPython.display import HTML, display

_METADATA_KEY = "topk"


def display_records(html: str, records: Sequence[Any]) -> None:
    """Display `html`, and store the dataclass instances `records` in the output's metadata."""
    entries = [{"type": type(record).__name__, "fields": asdict(record)} for record in records]
    display(HTML(html), metadata={_METADATA_KEY: entries})


def read_records[Record](notebook: Any, record_type: type[Record]) -> list[Record]:
    """Return the records of `record_type` in an executed notebook, in order."""
    return [
        record_type(**entry["fields"])
        for cell in notebook.cells
        for output in cell.get("outputs", ())
        for entry in output.get("metadata", {}).get(_METADATA_KEY, ())
        if entry["type"] == record_type.__name__
    ]

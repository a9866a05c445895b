"""The values that the two papers report, from book/published.csv."""

from functools import cache

import pandas as pd

from topk.lab.paths import ROOT


@cache
def _read_published() -> dict[tuple[str, ...], float]:
    table = pd.read_csv(ROOT / "book" / "published.csv", keep_default_na=False)
    return {tuple(key): value for *key, value in table.itertuples(index=False)}


def get_published(
    item: str, data: str, method: str, metric: str, paper: str = "topk"
) -> float | None:
    """Return a published value, or None if `paper` has no such cell."""
    return _read_published().get((paper, item, data, method, metric))

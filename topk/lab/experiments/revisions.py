"""The revision of each method and each kind of experiment, which is part of the cache key.

Raise an entry whenever a change alters the results, so that no stored file outlives its code.
"""

# A name that is absent has revision 1.
REVISIONS = {
    "affine_criteria": 3,
    "command": 2,
    "ddn": 2,
    "evaluate_robustness": 2,
    "fmn": 2,
    "function_timing": 2,
    "kfool": 1,
    "kuap": 1,
    "masks": 1,
    "min_norm": 2,
    "ordered": 4,
    "pgd": 1,
    "robust_accuracy": 2,
    "sparse": 4,
    "uap": 2,
    "universal": 1,
}


def get_revision(name: str) -> int:
    return REVISIONS.get(name, 1)

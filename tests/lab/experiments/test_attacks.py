import pytest

from topk.lab.experiments.attacks import build_configs


@pytest.mark.parametrize(
    ("scale", "data", "expected"),
    [
        ("quick", ["cifar10", "imagenet"], ["cifar10"]),
        ("quick", "imagenet", ["imagenet"]),
        ("book", ["cifar10", "imagenet"], ["cifar10", "imagenet"]),
    ],
)
def test_only_the_quick_scale_omits_imagenet_and_only_beside_other_data(scale, data, expected):
    configs = build_configs(scale, data, quick_imagenet=False)
    assert [config.family for config in configs] == expected

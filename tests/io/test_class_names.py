from types import SimpleNamespace

import pytest
from torch import nn

from topk.io.class_names import find_class_names, load_imagenet_names, match_classes


def build_model(class_count, id2label):
    backbone = nn.Sequential(nn.Linear(2, class_count))
    backbone.config = SimpleNamespace(id2label=id2label)
    return nn.Sequential(nn.Flatten(), backbone)


def list_display_names(model):
    return [synonyms[0] for synonyms in find_class_names(model)]


@pytest.mark.parametrize("make_key", [int, str])
def test_id2label_is_ordered_by_index(make_key):
    id2label = {make_key(index): f"bird {index}" for index in reversed(range(11))}
    assert list_display_names(build_model(11, id2label)) == [f"bird {i}" for i in range(11)]


def test_placeholder_names_and_names_of_a_replaced_head_are_ignored():
    assert not find_class_names(build_model(2, {"0": "LABEL_0", "1": "LABEL_1"}))
    model = build_model(3, dict(enumerate("abc")))
    assert list_display_names(model) == ["a", "b", "c"]
    assert not find_class_names(model.append(nn.Linear(3, 2)))


def test_commas_do_not_shorten_names_outside_imagenet():
    model = nn.Identity()
    model.classes = ["maize, rust", "maize, blight"]
    assert list_display_names(model) == model.classes
    assert match_classes(["Maize,_blight", "rust"], find_class_names(model)) == [1, 0]


def test_imagenet_names_are_short_and_distinct_and_gain_wordnet_ids():
    descriptions = [synonyms[-2] for synonyms in load_imagenet_names("imagenet-1k")]
    names = find_class_names(build_model(1000, dict(enumerate(descriptions))))
    assert names[281][0] == "tabby" and len({synonyms[0] for synonyms in names}) == 1000
    assert match_classes(["n02123045", "tabby cat", names[517][0]], names) == [281, 281, 517]

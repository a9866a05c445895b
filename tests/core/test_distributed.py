import pytest

from topk.core.distributed import ProcessGroup


@pytest.mark.parametrize("count", [0, 1, 2, 7])
def test_shards_cover_each_item_once(count):
    items = list(range(20))
    shards = [items[ProcessGroup(rank, 3).get_shard(count, start=4)] for rank in range(3)]
    assert [item for shard in shards for item in shard] == items[4 : 4 + count]
    assert max(map(len, shards)) - min(map(len, shards)) <= 1

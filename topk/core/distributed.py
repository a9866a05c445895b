"""Sharing work between the processes that torchrun starts."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

# One process may finish hours before another. If one dies, torchrun stops the rest.
TIMEOUT = timedelta(days=7)


@dataclass(frozen=True)
class ProcessGroup:
    """This process's rank among those that share a job. By default it is the only one."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_shard(self, count: int, start: int = 0) -> slice:
        """Return this process's part of `count` items from `start` on. It may be empty."""
        first, last = (-(-count * rank // self.size) for rank in (self.rank, self.rank + 1))
        return slice(start + first, start + last)

    def gather(self, local: T) -> list[T]:
        """Return every process's object, in the order of their ranks."""
        gathered: list[Any] = [local] * self.size
        if self.size > 1:
            dist.all_gather_object(gathered, local)
        return gathered

    def all_reduce(self, local: Tensor) -> Tensor:
        """Sum every process's tensor, in place."""
        if self.size > 1:
            dist.all_reduce(local)
        return local

    def barrier(self) -> None:
        """Block until every process has called this method."""
        self.all_reduce(torch.zeros(1))


def get_process_group() -> ProcessGroup:
    """The processes of torch.distributed's default group, or this one alone."""
    joined = dist.is_available() and dist.is_initialized()
    return ProcessGroup(dist.get_rank(), dist.get_world_size()) if joined else ProcessGroup()


def get_launched_group() -> ProcessGroup:
    """The processes that torchrun started, whether or not they have joined."""
    if not dist.is_available() or not dist.is_torchelastic_launched():
        return ProcessGroup()
    return ProcessGroup(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))


def join_process_group(job: str, cuda: bool = True) -> None:
    """Under torchrun, join the default group and select this process's GPU, if `cuda` allows one.

    One launch can run several jobs in turn, if their names differ.
    """
    if get_launched_group().size == 1:
        return
    cuda = cuda and torch.cuda.is_available()
    if cuda:
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise ValueError("each process needs a GPU of its own: use --nproc-per-node gpu")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    store, rank, size = next(dist.rendezvous("env://"))
    store.set_timeout(TIMEOUT)
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT")
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if cuda else "gloo",
        store=dist.PrefixStore(f"{job}/{attempt}", store),
        rank=rank,
        world_size=size,
        timeout=TIMEOUT,
    )


def leave_process_group() -> None:
    if get_process_group().size > 1:
        dist.destroy_process_group()

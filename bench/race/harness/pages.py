"""Reads or writes shuffled pages of host memory through NIXL or Mooncake.

It does what `cambric-bench-service --race` does, and prints the same JSON.
"""

import argparse
import ctypes
import importlib
import json
import mmap
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

POOL = 64 << 20
TRANSFER = 8 << 20

Places = NDArray[np.int32]
Move = Callable[[bool], None]
"""Moves one transfer's pages. It reads them if its argument is true, and else writes them."""


class Pool:
    """Touched memory, in huge pages where the kernel has them."""

    def __init__(self, page_len: int) -> None:
        memory = mmap.mmap(-1, POOL, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        self.page_len = page_len
        self.pages = np.frombuffer(memory, np.uint8).reshape(-1, page_len)
        self.pages.fill(0xFF)
        self.start: int = self.pages.ctypes.data


class Engine(Protocol):
    """One end of a rival, with its pool registered."""

    is_pinned: bool

    def describe(self) -> Any:
        """What the other end needs to reach the pool."""

    def connect(self, description: Any) -> None:
        """Learns of the other end's pool."""

    def prepare(self, local: Places, remote: Places) -> Move:
        """Names the pages of one transfer."""

    def serve(self) -> None:
        """Answers the other end, for ever."""


class Nixl:
    """Its UCX back end, with lists of all pages prepared once. The target polls."""

    is_pinned = True

    def __init__(self, name: str, pool: Pool) -> None:
        nixl = importlib.import_module("nixl_cu12")
        self.agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False))
        self.agent.register_memory([(pool.start, POOL, 0, "")], "DRAM")
        self.pool = pool

    def describe(self) -> Any:
        return self.agent.get_agent_metadata(), self.pool.start

    def connect(self, description: Any) -> None:
        metadata, start = description
        self.local = self.list_pages("", self.pool.start)
        self.remote = self.list_pages(self.agent.add_remote_agent(metadata), start)

    def list_pages(self, agent: str, start: int) -> Any:
        page_len = self.pool.page_len
        pages = [(at, page_len, 0) for at in range(start, start + POOL, page_len)]
        return self.agent.prep_xfer_dlist(agent, pages, "DRAM")

    def prepare(self, local: Places, remote: Places) -> Move:
        def move(reads: bool) -> None:
            way = "READ" if reads else "WRITE"
            request = self.agent.make_prepped_xfer(way, self.local, local, self.remote, remote)
            state = self.agent.transfer(request)
            while state == "PROC":
                state = self.agent.check_xfer_state(request)
            if state != "DONE":
                raise RuntimeError("a transfer failed")
            request.release()

        return move

    def serve(self) -> None:
        while True:
            self.agent.get_new_notifs()


class Mooncake:
    """Its TCP transport on loopback, with no metadata server. Its own thread serves."""

    # Its caller spins beside that thread, and pinning the caller halves its speed.
    is_pinned = False

    def __init__(self, _name: str, pool: Pool) -> None:
        self.engine = importlib.import_module("mooncake.engine").TransferEngine()
        if self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""):
            raise RuntimeError("Mooncake did not start")
        if self.engine.register_memory(pool.start, POOL):
            raise RuntimeError("Mooncake did not register the pool")
        self.pool = pool

    def describe(self) -> Any:
        return f"127.0.0.1:{self.engine.get_rpc_port()}", self.pool.start

    def connect(self, description: Any) -> None:
        self.peer, self.remote_start = description

    def prepare(self, local: Places, remote: Places) -> Move:
        page_len = self.pool.page_len
        here = [self.pool.start + place * page_len for place in local.tolist()]
        there = [self.remote_start + place * page_len for place in remote.tolist()]
        lens = [page_len] * len(here)

        def move(reads: bool) -> None:
            engine = self.engine
            call = engine.batch_transfer_sync_read if reads else engine.batch_transfer_sync_write
            if call(self.peer, here, there, lens):
                raise RuntimeError("a transfer failed")

        return move

    def serve(self) -> None:
        time.sleep(3600)


def pin(engine: Engine, end: int) -> None:
    """Pins this thread to the first or the second CPU. A rival's own threads may run on any."""
    cpus = sorted(os.sched_getaffinity(0))
    if engine.is_pinned:
        os.sched_setaffinity(0, [cpus[end % len(cpus)]])


ENGINES: dict[str, Callable[[str, Pool], Engine]] = {"nixl": Nixl, "mooncake": Mooncake}


def be_target(rival: str, page_len: int, pipe: Connection) -> None:
    """Serves a pool until its parent ends."""
    set_parent_death_signal, kill = 1, 9
    ctypes.CDLL(None).prctl(set_parent_death_signal, kill)
    engine = ENGINES[rival]("target", Pool(page_len))
    pipe.send(engine.describe())
    pin(engine, 1)
    engine.serve()


def measure(rival: str, reads: bool, page_len: int, seconds: float) -> float:
    """The median speed of a transfer, in GB/s."""
    context = multiprocessing.get_context("fork")
    near, far = context.Pipe()
    context.Process(target=be_target, args=(rival, page_len, far), daemon=True).start()
    far.close()
    pool = Pool(page_len)
    engine = ENGINES[rival]("initiator", pool)
    engine.connect(near.recv())

    random, count = np.random.default_rng(1), len(pool.pages)
    local, remote = (
        random.permutation(count).astype(np.int32).reshape(POOL // TRANSFER, -1) for _ in range(2)
    )
    moves = [engine.prepare(here, there) for here, there in zip(local, remote, strict=True)]
    filling = (np.arange(count) % 251).astype(np.uint8)[:, np.newaxis]
    pool.pages[:] = filling
    for move in moves:
        move(False)
    pin(engine, 0)

    speeds: list[float] = []
    stop = time.perf_counter() + seconds
    while len(speeds) < 3 or time.perf_counter() < stop:
        start = time.perf_counter()
        moves[len(speeds) % len(moves)](reads)
        speeds.append(TRANSFER / 1e9 / (time.perf_counter() - start))

    pool.pages.fill(0xFF)
    for move in moves:
        move(True)
    if (
        not (pool.pages.min(axis=1) == filling.ravel()).all()
        or not (pool.pages.max(axis=1) == filling.ravel()).all()
    ):
        raise RuntimeError("the data is damaged")
    return statistics.median(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rival", choices=ENGINES)
    parser.add_argument("test", choices=["bandwidth"])
    parser.add_argument("--size", type=int, required=True, help="of a page")
    parser.add_argument("--seconds", type=float, required=True)
    way = parser.add_mutually_exclusive_group(required=True)
    way.add_argument("--read", action="store_true")
    way.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if options.size < 1 or TRANSFER % options.size:
        parser.error("a page's length must divide 8 MiB")
    try:
        value = measure(options.rival, options.read, options.size, options.seconds)
        print(json.dumps({"version": 1, "results": [{"value": value}]}), flush=True)
    except (RuntimeError, EOFError) as error:
        print(f"{options.rival}: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
    # NIXL may crash in its exit handlers.
    os._exit(0)


if __name__ == "__main__":
    main()

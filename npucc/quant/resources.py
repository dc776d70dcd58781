"""What calibration may use: memory, a scratch folder, cores and perhaps a GPU.

None of them changes the result, except the GPU. How a kernel splits its work over threads changes
its rounding, so kernels run on one thread each, and whole tasks are spread over the cores.
"""

from __future__ import annotations

import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from npucc.util.files import scratch_folder
from npucc.util.heap import heap
from npucc_ir.diagnostics import Code, error

T = TypeVar("T")
R = TypeVar("R")


class _Thread(threading.local):
    is_worker = False


_thread = _Thread()


class Resources:
    def __init__(
        self, pool: ThreadPoolExecutor, workers: int, scratch: Path, room: int, device: torch.device
    ) -> None:
        self.device = device
        self._pool = pool
        self._workers = workers
        self._scratch = scratch
        self._room = room  # bytes that held tensors may still take
        self._room_lock = threading.RLock()
        self._file_numbers = itertools.count()

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Run tasks on the workers, in order and few at a time. Nested tasks run in place."""

        def task(item: T) -> R:
            result = function(item)
            heap.trim_if_grown()
            return result

        items = list(items)
        if len(items) == 1 or self._workers == 1 or _thread.is_worker:
            yield from map(task, items)
            return
        running: deque[Future[R]] = deque()
        for item in items:
            running.append(self._pool.submit(task, item))
            if len(running) > self._workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    def each(self, function: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Like `map`, for many short tasks whose results are all kept.

        Each worker takes the next item until none is left. Of several failures, the first counts.
        """
        waiting = deque(enumerate(items))
        results: dict[int, R] = {}
        failures: dict[int, Exception] = {}

        def work(_: int) -> None:
            while not failures:
                try:
                    number, item = waiting.popleft()
                except IndexError:
                    return
                try:
                    results[number] = function(item)
                except Exception as failure:
                    failures[number] = failure
                heap.trim_if_grown()

        deque(self.map(work, range(min(self._workers, len(items)))), maxlen=0)
        if failures:
            raise failures[min(failures)]
        return [results[number] for number in range(len(items))]

    def soon(self, job: Callable[[], R]) -> Callable[[], R]:
        """Start a job on a worker, and give the function that waits for its result."""
        return job if self._workers == 1 else self._pool.submit(job).result

    @contextmanager
    def beside(self) -> Iterator[Callable[[Callable[[], None], bool], None]]:
        """Give a function that starts a job beside the caller's work, told whether it is large.

        Two small jobs may run at once, and a large one runs alone. A job may use the workers.
        While it computes by itself, they are free for the others.
        """
        if self._workers == 1:
            yield lambda job, _: job()
            return
        running: deque[tuple[Future[None], bool]] = deque()

        def wait(left: int = 0) -> None:
            while len(running) > left:
                future, _ = running.popleft()
                if future.exception():  # a later job's failure must not take its place
                    running.clear()
                future.result()

        def start(job: Callable[[], None], is_large: bool) -> None:
            wait(0 if is_large or any(large for _, large in running) else 1)
            running.append((threads.submit(job), is_large))

        with ThreadPoolExecutor(2, initializer=_start_thread) as threads:
            try:
                yield start
            except Exception:
                wait()  # the jobs came first, and so do their failures
                raise
            wait()

    def hold(self, tensor: Tensor) -> Spillable:
        """Keep a tensor in memory while there is room, and otherwise in the scratch folder."""
        with self._room_lock:
            fits = tensor.nbytes <= max(self._room, 0)
            if fits:
                self._room -= tensor.nbytes
                heap.note_held(tensor.nbytes)
        # Strides steer kernels, so they are the same in memory and on disk.
        tensor = tensor.resolve_conj().resolve_neg()
        if not tensor.is_contiguous(memory_format=torch.channels_last):
            tensor = tensor.contiguous()
        if fits:
            held = Spillable(lambda: tensor)
            weakref.finalize(held, self._release, tensor.nbytes)
            return held
        path = self._scratch / str(next(self._file_numbers))
        shape, strides, dtype, size = tensor.shape, tensor.stride(), tensor.dtype, tensor.nbytes
        try:
            path.write_bytes(in_memory_order(tensor).view(torch.uint8).numpy().data)
        except OSError as failure:
            message = f"can't write scratch data in {self._scratch.parent}: {failure.strerror}"
            raise error(
                Code.WRITE_FAILED, message, help="free some space, or raise --memory-limit"
            ) from None

        def mapped() -> Tensor:
            data = torch.from_file(str(path), size=size, dtype=torch.uint8)
            return data.view(dtype).as_strided(shape, strides)

        held = Spillable(mapped)
        weakref.finalize(held, path.unlink, missing_ok=True)
        return held

    def _release(self, size: int) -> None:
        with self._room_lock:
            self._room += size
            heap.note_held(-size)


class Spillable:
    """A tensor that may be on disk. It is mapped only while the result of `get` lives."""

    def __init__(self, get: Callable[[], Tensor]) -> None:
        self.get = get


def in_memory_order(x: Tensor) -> Tensor:
    """A tensor's elements along one axis, without a copy if it is one that `hold` has kept."""
    if x.is_contiguous(memory_format=torch.channels_last):
        return x.movedim(1, -1).view(-1)
    return x.reshape(-1)


@contextmanager
def single_threaded_kernels() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def open_resources(room: int, workers: int, device: str, near: Path | None) -> Iterator[Resources]:
    """Start the workers, with a scratch folder `near` the output, where there is known space."""
    with (
        scratch_folder(near) as folder,
        heap.reusing_freed_pages(),
        ThreadPoolExecutor(workers, initializer=_start_worker) as pool,
        torch.inference_mode(False),
        torch.no_grad(),
        nullcontext() if device == "cpu" else _without_tf32(),
        torch.autocast("cpu", enabled=False),
    ):
        yield Resources(pool, workers, Path(folder), room, torch.device(device))


@contextmanager
def _without_tf32() -> Iterator[None]:
    """A GPU would by default round convolutions' operands to 10 bits, fewer than the NPU's 16."""
    backends: list[Any] = [
        torch.backends.cuda.matmul,
        *map(partial(getattr, torch.backends.cudnn), ("conv", "rnn")),
    ]
    before = [each.fp32_precision for each in backends]
    try:
        for each in backends:
            each.fp32_precision = "ieee"
        yield
    finally:
        for each, precision in zip(backends, before, strict=True):
            each.fp32_precision = precision


def _start_worker() -> None:
    _thread.is_worker = True
    _start_thread()


def _start_thread() -> None:
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)

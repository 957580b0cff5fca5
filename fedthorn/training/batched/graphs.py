"""A CUDA stream on which each piece of work is captured once and then replayed in one launch."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress

import torch


class CaptureError(RuntimeError):
    """Work that cannot be replayed, most often because it reads a tensor's value in Python."""


class Stream:
    """Does work as it comes, which is all that a CPU needs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @contextmanager
    def current(self) -> Iterator[None]:
        """Send this block's work to the stream."""
        yield

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        """Do `work`. Work with the same key must be the same operations on the same memory."""
        work()

    def fork(self, version: int) -> None:
        """Wait for the caller's stream. A new `version` means that the work's inputs have moved."""

    def join(self) -> None:
        """Make the caller's stream wait for this one."""


class GraphStream(Stream):
    """Has its own random generator, so that streams which run side by side never share draws."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)
        self._default_generator = torch.cuda.default_generators[self._stream.device_index]
        self.generator = self._default_generator.clone_state()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._version: int | None = None

    @contextmanager
    def current(self) -> Iterator[None]:
        shared = self._default_generator.graphsafe_get_state()
        self._default_generator.graphsafe_set_state(self.generator)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            self._default_generator.graphsafe_set_state(shared)

    def run(self, key: Hashable, work: Callable[[], None]) -> None:
        if key in self._graphs:
            self._graphs[key].replay()
            return
        try:
            # Capturing executes nothing, so this first pass is both the work and the warm-up.
            with _without_waiting():
                work()
            self._graphs[key] = self._capture(work)
        except RuntimeError as error:
            raise CaptureError(str(error).partition("\n")[0]) from error

    def fork(self, version: int) -> None:
        if version != self._version:
            self._stream.synchronize()
            self._graphs.clear()
            self._pool = torch.cuda.graph_pool_handle()
            self._version = version
        self._stream.wait_stream(torch.cuda.current_stream(self.device))

    def join(self) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self._stream)

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with _without_collection():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph


@contextmanager
def _without_waiting() -> Iterator[None]:
    """Raise where the host would wait for the device, which would spoil a capture half way."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The garbage collector might free an old graph, which is not allowed during a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()

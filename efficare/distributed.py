"""Collective operations with one interface for a single process, horovodrun and torchrun."""

import json
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from efficare.utils.workers import get_cpu_count


def serialize_message(value: Any) -> bytes:
    """Serialize JSON values, arrays and tensors without pickle. Tuples and dataclasses become lists."""
    arrays: dict[str, np.ndarray] = {}

    def encode_array(item: Any) -> Any:
        if is_dataclass(item):
            return list(vars(item).values())
        if not isinstance(item, np.ndarray | torch.Tensor):
            raise TypeError(f"cannot serialize a {type(item).__name__} to send between ranks")
        name = str(len(arrays))
        is_tensor = isinstance(item, torch.Tensor)
        arrays[name] = np.array(item.numpy(force=True) if isinstance(item, torch.Tensor) else item, order="C")
        return {"$array": name, "is_tensor": is_tensor}

    text = json.dumps(value, default=encode_array).encode()
    return safetensors.numpy.save(arrays | {"json": np.frombuffer(text, np.uint8)})


def deserialize_message(message: bytes) -> Any:
    arrays = safetensors.numpy.load(message)

    def decode_array(item: dict[str, Any]) -> Any:
        if "$array" not in item:
            return item
        array = arrays[item["$array"]]
        return torch.from_numpy(array) if item["is_tensor"] else array

    return json.loads(arrays["json"].tobytes(), object_hook=decode_array)


HEARTBEAT_SECONDS = 1.0
GATHER_BATCH_SIZE = 32


class ProcessGroup:
    """A single-process group, and the launchers' base class. Only rank 0, the main process, writes and logs."""

    launcher = "none"
    rank = 0
    size = 1
    local_rank = 0
    local_size = 1
    device = torch.device("cpu")
    reduces_on_gpu = False

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @property
    def cpu_count(self) -> int:
        """The number of CPU cores available to this rank."""
        return max(1, get_cpu_count() // self.local_size)

    def set_device(self, device: torch.device) -> None:
        self.device = device
        is_gpu = self.device.type == "cuda"
        if is_gpu:
            torch.cuda.set_device(self.device)
        # NCCL needs one GPU per rank. Ranks that share a GPU reduce their gradients on the CPU.
        has_dedicated_gpu = is_gpu and self.local_size <= torch.cuda.device_count()
        self.reduces_on_gpu = all(self.all_gather_object(has_dedicated_gpu and self.has_nccl()))

    def has_nccl(self) -> bool:
        return False

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        """Start an in-place sum of `tensor` across ranks, and return a function that waits for completion."""
        return lambda: None

    def all_to_all_object(self, values: Sequence[Any]) -> list[Any]:
        """Send `values[i]` to rank i and return the value from each rank. Supports JSON values, arrays and tensors."""
        if self.size == 1:
            return list(values)
        sent = list(map(serialize_message, values))
        received = self.all_to_all(torch.frombuffer(bytearray().join(sent), dtype=torch.uint8), list(map(len, sent)))
        return [deserialize_message(part.numpy().tobytes()) for part in received]

    def all_to_all(self, sent: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
        """Split a vector by `sizes`, send part i to rank i, and return the part received from each rank."""
        return [sent]

    def all_gather_object(self, value: Any) -> list[Any]:
        """Return the `value` of every rank, in rank order."""
        return self.all_to_all_object([value] * self.size)

    def gather_to_main_process(self, results: Iterable[Any]) -> Iterator[Any]:
        """Yield the results of round-robin jobs in job order on the main process, and nothing on other ranks."""
        if self.size == 1:
            yield from results
            return
        results = iter(results)
        while True:
            local_results = list(islice(results, GATHER_BATCH_SIZE))
            # Other ranks receive only a flag that indicates whether results remain.
            parts = self.all_to_all_object([local_results, *[bool(local_results)] * (self.size - 1)])
            if not any(parts):
                return
            if self.is_main_process:
                yield from (part[index] for index in range(len(local_results)) for part in parts if index < len(part))

    def close(self) -> None:
        """Shut down the process group. This is a no-op for a single process."""

    def run_on_main_process[Result](self, function: Callable[[], Result]) -> Result:
        """Run `function` on the main process and broadcast its result or failure to all ranks.

        A heartbeat prevents collective timeouts while it runs. It runs on the main thread, so that Ctrl-C
        interrupts it.
        """
        if self.size == 1:
            return function()
        if not self.is_main_process:
            while (state := self.all_gather_object(None)[0]) == "working":
                pass
            if state == "failed":
                raise SystemExit(1)  # the main process reports the error
            return self.all_gather_object(None)[0]

        finished = threading.Event()
        state = "failed"

        def send_heartbeats() -> None:
            with suppress(RuntimeError):  # a failed rank raises again in the next collective operation
                while not finished.wait(HEARTBEAT_SECONDS):
                    self.all_gather_object("working")
                self.all_gather_object(state)

        heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
        heartbeat_thread.start()
        try:
            result = function()
            state = "done"
        finally:
            finished.set()
            heartbeat_thread.join()
        self.all_gather_object(result)
        return result


SINGLE_PROCESS = ProcessGroup()

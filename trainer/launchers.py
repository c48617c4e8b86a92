"""Process groups for the horovodrun and torchrun launchers."""

import os
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed

from efficare.distributed import ProcessGroup
from efficare.utils.errors import InputError

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "HOROVOD_GLOO_IFACE", "NCCL_SOCKET_IFNAME")
# Horovod's ranks negotiate in every cycle. The default cycle of 1 ms uses a sixth of a core on each rank.
CYCLE_MILLISECONDS = "5"
MIN_POLL_SECONDS = 0.0002
MAX_POLL_SECONDS = 0.02


class HorovodProcessGroup(ProcessGroup):
    launcher = "horovodrun"

    def __init__(self) -> None:
        try:
            import horovod.torch
        except ImportError as error:
            raise InputError(f"Horovod does not load ({error}); build it with build_horovod.sh") from None
        bind_to_loopback("HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE")
        if not torch.cuda.device_count():
            os.environ.setdefault("HOROVOD_CYCLE_TIME", CYCLE_MILLISECONDS)
        self.horovod = horovod.torch
        self.horovod.init()
        self.rank = self.horovod.rank()
        self.size = self.horovod.size()
        self.local_rank = self.horovod.local_rank()
        self.local_size = self.horovod.local_size()

    def has_nccl(self) -> bool:
        return bool(self.horovod.nccl_built())

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        buffer = tensor if self.reduces_on_gpu else tensor.cpu()
        handle = self.horovod.allreduce_async_(buffer, op=self.horovod.Sum, name="gradient")
        return lambda: tensor.copy_(self.wait_for_handle(handle))

    def all_to_all(self, sent: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
        received, received_sizes = self.wait_for_handle(self.horovod.alltoall_async(sent, sizes, name="messages"))
        return received.split(received_sizes.tolist())

    def wait_for_handle(self, handle: int) -> Any:
        """Poll with backoff, because Horovod's wait spins and takes a core from the ranks that are computing."""
        start_time = time.monotonic()
        while not self.horovod.poll(handle):
            time.sleep(min(MAX_POLL_SECONDS, MIN_POLL_SECONDS + (time.monotonic() - start_time) / 20))
        return self.horovod.synchronize(handle)

    def close(self) -> None:
        self.horovod.shutdown()


class TorchProcessGroup(ProcessGroup):
    launcher = "torchrun"
    all_reduce_group: Any = None

    def __init__(self) -> None:
        bind_to_loopback("WORLD_SIZE", "LOCAL_WORLD_SIZE")
        torch.distributed.init_process_group("gloo")
        self.rank = torch.distributed.get_rank()
        self.size = torch.distributed.get_world_size()
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])

    def set_device(self, device: torch.device) -> None:
        super().set_device(device)
        self.all_reduce_group = torch.distributed.new_group(backend="nccl") if self.reduces_on_gpu else None

    def has_nccl(self) -> bool:
        return torch.distributed.is_nccl_available()

    def all_reduce_async(self, tensor: torch.Tensor) -> Callable[[], object]:
        buffer = tensor if self.reduces_on_gpu else tensor.cpu()
        work: Any = torch.distributed.all_reduce(buffer, group=self.all_reduce_group, async_op=True)

        def wait_for_result() -> None:
            work.wait()
            tensor.copy_(buffer)

        return wait_for_result

    def all_to_all(self, sent: torch.Tensor, sizes: list[int]) -> Sequence[torch.Tensor]:
        received_counts = torch.empty(self.size, dtype=torch.int64)
        torch.distributed.all_to_all_single(received_counts, torch.tensor(sizes))
        received = sent.new_empty(int(received_counts.sum()))
        torch.distributed.all_to_all_single(received, sent, received_counts.tolist(), sizes)
        return received.split(received_counts.tolist())

    def close(self) -> None:
        torch.distributed.destroy_process_group()


def bind_to_loopback(size_variable: str, local_size_variable: str) -> None:
    """Bind single-host jobs to the loopback interface, because ranks do not authenticate each other."""
    if size_variable in os.environ and os.environ[size_variable] == os.environ.get(local_size_variable):
        for variable in INTERFACE_VARIABLES:
            os.environ[variable] = socket.if_indextoname(1)


def init_process_group() -> ProcessGroup:
    """Return the process group of the launcher that the environment variables indicate."""
    if "HOROVOD_RANK" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
        return HorovodProcessGroup()
    return TorchProcessGroup() if "LOCAL_WORLD_SIZE" in os.environ else ProcessGroup()

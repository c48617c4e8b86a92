"""Triton checks that run in separate processes, since Triton selects its interpreter or compiler on import."""

import sys
from dataclasses import replace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from efficare.data.collate import collate_stays
from efficare.data.store import NO_DROPOUT, DeviceEventStore
from efficare.distributed import SINGLE_PROCESS
from efficare.models.devices import check_backend
from efficare.models.kernels import triton_kernels, triton_statistics
from tests.support.loaders import make_dataloader, make_loss, make_store
from tests.support.stays import make_tiny_network, make_tiny_slots, make_tiny_stays, make_tiny_vocabulary
from trainer.optim import Optimizer
from trainer.resident_step import ResidentStep

ARGUMENT_TYPES = {
    "token": "*i32",
    "bins": "*u8",
    **dict.fromkeys(("segment_offsets", "stay_offsets", "hour", "output_index"), "*i64"),
    **dict.fromkeys(("slot_of_token", "counter_of_token", "total_of_slot", "counter_of_slot"), "*i64"),
    **dict.fromkeys(("row_count", "hour_count", "slot_count", "source_count"), "i32"),
    **dict.fromkeys(("long_decay", "short_decay"), "fp32"),
}


def check_padded_step(network, store):
    loss = make_loss(network)
    optimizer = Optimizer(network, loss.recipe, 0.001, SINGLE_PROCESS)
    plan = replace(make_dataloader(loss, store, len(store.stays)).plan_epoch(1), dropout=NO_DROPOUT)
    expected = optimizer.compute_gradient(lambda: loss(plan.build_microbatch(store, 0, len(store.stays))))
    network.backend = "triton"
    next(ResidentStep(optimizer, loss, store, DeviceEventStore(store, torch.device("cpu"))).run_steps(plan))
    torch.testing.assert_close(optimizer.reduce_buffer, expected, atol=2e-4, rtol=1e-3)


def check_backends():
    """Compare backends on empty hours, an empty source, tied maxima, and hours with more events than one block."""
    for preset, hours, events_per_hour in (("paper", [6, 1], 1), ("paper", [2], 40), ("default", [5, 3], 3)):
        network = make_tiny_network(preset)
        store = make_store(*make_tiny_stays(hours, 0, events_per_hour), make_tiny_vocabulary())
        check_backend(network, store.select_batch(np.arange(len(hours))), "triton")
        check_padded_step(network, store)
    stays, events = make_tiny_stays([30, 1, 12], 1, 2)
    batch = collate_stays(stays, events, make_tiny_vocabulary(), stays.bucket_counts)
    rows = np.arange(2, len(batch.hour), 3)
    two_block_config = replace(network.config, slot_tokens=tuple(make_tiny_slots() * 6))
    statistics = two_block_config.build_running_statistics(make_tiny_vocabulary())
    torch.testing.assert_close(statistics(batch, rows, "triton"), statistics(batch, rows, "torch"))
    print("The backends agree")


def compile_kernels():
    for kernel in (
        *(triton_kernels.pool_forward, triton_kernels.pool_backward),
        *(triton_kernels.scan_forward, triton_kernels.scan_backward),
        *(triton_statistics.sum_slot_events, triton_statistics.compute_statistics_kernel),
    ):
        signature = {argument: ARGUMENT_TYPES.get(argument, "*fp32") for argument in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature)
        for capability in (80, 90):
            compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": 2})
            print(f"{kernel.__name__}: {len(compiled.asm['cubin'])} bytes for sm_{capability}")


if __name__ == "__main__":
    torch.manual_seed(0)
    {"run": check_backends, "compile": compile_kernels}[sys.argv[1]]()

"""A kernel's launch: a card's limits first, and then it is captured, skipped or run."""

import ctypes
import math
from typing import NamedTuple

import torch

from vgpu._cuda import cards, errors
from vgpu._cuda.device_code import launch as launches
from vgpu._cuda.device_code.launch import Buffer, Coverage, Launch
from vgpu._cuda.extensions import toolkit
from vgpu._cuda.extensions.runtime import addresses, findings, native, operands, properties, streams
from vgpu._cuda.graphs import capture

peers: set[tuple[int, int]] = set()  # a card, and one whose memory it has been allowed to use


class Call(NamedTuple):
    kernel: native.Kernel
    arguments: bytes
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int  # the dynamic bytes
    is_cooperative: bool = False

    @property
    def name(self) -> str:
        return str(self.kernel.name.decode())

    @property
    def resident_blocks(self) -> int:
        return cards.profile.multiprocessors * properties.blocks_per_multiprocessor(math.prod(self.block), self.shared)


def check_limits(call: Call) -> None:
    """Raises a card's error for a bad configuration."""

    def refuse(code: int, reason: str) -> Exception:
        return errors.cuda_error(code, f"The kernel {call.name} was launched with {reason}.")

    # CUDA 13 calls a bad configuration an invalid argument.
    bad_size = errors.INVALID_CONFIGURATION if toolkit.cuda_version() < (13, 0) else errors.INVALID_VALUE
    for what, size, largest in (
        ("grid", call.grid, properties.LARGEST_GRID),
        ("block", call.block, properties.LARGEST_BLOCK),
    ):
        if not all(0 < length <= most for length, most in zip(size, largest, strict=True)):
            raise refuse(bad_size, f"the {what} {size}, which must be from (1, 1, 1) to {largest}")
    if (threads := math.prod(call.block)) > properties.MOST_THREADS:
        raise refuse(bad_size, f"{threads} threads in a block, and the most is {properties.MOST_THREADS}")
    if threads > call.kernel.max_threads:
        raise refuse(
            errors.INVALID_VALUE,
            f"{threads} threads in a block, past its __launch_bounds__ of {call.kernel.max_threads}",
        )
    allowed = properties.DEFAULT_SHARED if call.kernel.max_dynamic_shared < 0 else call.kernel.max_dynamic_shared
    if call.shared > allowed:
        raise refuse(
            errors.INVALID_VALUE,
            f"{call.shared} bytes of dynamic shared memory, and more than {allowed} need cudaFuncSetAttribute",
        )
    if call.is_cooperative and math.prod(call.grid) > call.resident_blocks:
        raise refuse(
            errors.COOPERATIVE_TOO_LARGE,
            f"{math.prod(call.grid)} blocks, and {call.resident_blocks} fit the card at once",
        )


def _pointed_to(call: Call, work: Launch) -> list[tuple[operands.Pointer, Buffer]]:
    """By the arguments themselves."""
    pointers = operands.in_arguments(call.kernel, call.arguments)
    return [(pointer, buffer) for pointer in pointers if (buffer := work.find(pointer.address))]


def _execute(call: Call, work: Launch) -> native.Job:
    buffers = sorted(work.buffers, key=lambda buffer: buffer.start)
    entries = [native.Operand(each.start, each.end - each.start, each.name.encode()) for each in buffers]
    for entry in entries if len(cards.visible) > 1 else ():
        card = addresses.card_holding(entry.address)
        entry.foreign_card = 0 if card == work.device or (work.device, card) in peers else card + 1
    is_allowed_more = call.kernel.max_dynamic_shared >= 0
    job = native.Job(
        kernel=ctypes.pointer(call.kernel),
        arguments=call.arguments,
        grid=native.Dimensions(*call.grid),
        block=native.Dimensions(*call.block),
        dynamic_shared=call.shared,
        shared_limit=cards.profile.shared_memory_per_block if is_allowed_more else properties.DEFAULT_SHARED,
        operands=(native.Operand * len(entries))(*entries),
        operand_count=len(entries),
        cores=torch.get_num_threads(),
        resident_blocks=cards.machine.profile.multiprocessors * 32,
        is_cooperative=call.is_cooperative,
    )
    if failure := native.runtime().vgpu_run(job):
        raise MemoryError(failure.decode())
    for buffer, used in zip(buffers, job.operands[: len(buffers)], strict=True):
        buffer.read, buffer.written = range(used.read_begin, used.read_end), range(used.write_begin, used.write_end)
        buffer.coverage = Coverage.ENDS
    if not call.kernel.is_checked:  # then nothing is known but the parameters' types
        for buffer in buffers:
            buffer.read, buffer.coverage = range(buffer.start, buffer.end), Coverage.SOME
        for pointer, buffer in _pointed_to(call, work):
            buffer.written = buffer.written if pointer.flags & native.TO_CONSTANT else buffer.read
    return job


def _dry_run(call: Call, work: Launch) -> None:
    """A launch on small tensors is executed, since the program may go by its results.

    On placeholders it may stray, and so only a checked one is.
    """
    try:
        with work:
            operands.gather(work, call.kernel, call.arguments)
            on_placeholders = operands.have_placeholders(work)
            if call.kernel.is_checked or not on_placeholders:
                job = _execute(call, work)
                if not on_placeholders:
                    return findings.report(job)
                written = [operands.tensor_of(each) for each in work.buffers if each.written]
                if not findings.has_fault(job):
                    return launches.mark_skipped(written, fill=False)
    except launches.UnmaterializedError:
        pass
    found = _pointed_to(call, work)
    tensors = {buffer: operands.tensor_of(buffer) for _, buffer in found}
    written = [tensors[buffer] for each, buffer in found if not each.flags & native.TO_CONSTANT]
    launches.skip(call.name, list(tensors.values()), written, coverage=Coverage.SOME)


def _run(call: Call) -> None:
    device = torch.cuda.current_device()
    work = Launch(call.name, device, torch._C._cuda_getCurrentRawStream(device))
    if launches.is_dry_run():
        return _dry_run(call, work)
    with work:
        operands.gather(work, call.kernel, call.arguments)
        job = _execute(call, work)
    findings.report(job)


def submit(call: Call, stream: int) -> None:
    with streams.using(stream):
        if (graph := capture.current()) is None:
            return _run(call)
        # The graph learns only of sure inputs, and of no write: a guess would give false alarms at each replay.
        found = _pointed_to(call, Launch(call.name, 0, 0))
        graph.add_call(
            lambda _: lambda: _run(call), [operands.tensor_of(buffer) for each, buffer in found if each.flags]
        )

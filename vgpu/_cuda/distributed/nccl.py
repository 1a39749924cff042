"""The c10d ops as torch's NCCL backend does them.

Each function checks and pins its operands on the caller's thread, and returns the step that talks to the other ranks.
It is named after its op, and takes the op's arguments in their order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from vgpu._cuda.distributed.collective import Collective, as_bytes
from vgpu._cuda.distributed.p2p import Transfer
from vgpu._cuda.distributed.queues import Step
from vgpu._cuda.distributed.reductions import reduction_of

_Tensors = Sequence[Tensor]


def _only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(
            "Expecting one tensor only but got multiple. You are probably using multiple devices under one thread."
        )
    return items[0]


def _in_turn(steps: Sequence[Step]) -> Step:
    return lambda: [step() for step in steps]


def _check_list(call: Collective, tensors: _Tensors, like: Tensor, *, one_size: bool) -> None:
    if len(tensors) != call.size:
        raise ValueError(f"Incorrect tensor list size {len(tensors)}. It should be {call.size}, the size of the group.")
    for position, tensor in enumerate(tensors):
        if tensor.dtype != like.dtype:
            raise TypeError(f"invalid tensor type at index {position} (expected {like.dtype}, got {tensor.dtype})")
        if (one_size or position == call.rank) and tensor.numel() != like.numel():
            raise ValueError(
                f"invalid tensor size at index {position} (expected {tuple(like.shape)}, got {tuple(tensor.shape)})"
            )


def _packed(alias: Tensor) -> Tensor:
    return as_bytes(alias.contiguous())


def _unpack(alias: Tensor, data: Tensor) -> None:
    if alias.numel() and alias.data_ptr() != data.data_ptr():
        alias.copy_(data.view(alias.dtype).view(alias.shape))


def _room_for(alias: Tensor) -> Tensor:
    return as_bytes(alias) if alias.is_contiguous() else alias.new_empty(alias.nbytes, dtype=torch.uint8)


def broadcast_(call: Collective, tensors: _Tensors, root: int, *_: Any) -> Step:
    call.check_rank(root)
    data = call.buffer(_only(tensors), writable=root != call.rank)
    return lambda: call.broadcast(data, root)


def allreduce_(call: Collective, tensors: _Tensors, op: Any, *_: Any) -> Step:
    if _only(tensors).is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors. Please use dense tensors instead.")
    data, reduction = call.buffer(tensors[0], writable=True), reduction_of(op, tensors[0].dtype, call.size)
    return lambda: call.all_reduce(data, reduction)


def allreduce_coalesced_(call: Collective, tensors: _Tensors, op: Any, *_: Any) -> Step:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError("Tensors must have identical type")
    datas = [call.message(tensor, writable=True) for tensor in tensors]
    reduction = reduction_of(op, tensors[0].dtype, call.size)
    return _in_turn([partial(call.all_reduce, data, reduction) for data in datas])


def reduce_(call: Collective, tensors: _Tensors, op: Any, root: int, *_: Any) -> Step:
    call.check_rank(root)
    data = call.buffer(_only(tensors), writable=root == call.rank)
    reduction = reduction_of(op, tensors[0].dtype, call.size)
    return lambda: call.reduce(data, data, root, reduction)


def _allgather_base_(call: Collective, target: Tensor, source: Tensor, *_: Any) -> Step:
    whole, own = call.buffer(target, writable=True), call.buffer(source)
    if target.dtype != source.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if target.numel() != source.numel() * call.size:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    return lambda: call.all_gather(whole.tensor_split(call.size), own)


def allgather_into_tensor_coalesced_(call: Collective, targets: _Tensors, sources: _Tensors, *_: Any) -> Step:
    return _in_turn([_allgather_base_(call, *pair) for pair in zip(targets, sources, strict=True)])


def allgather_(call: Collective, lists: Sequence[_Tensors], sources: _Tensors, *_: Any) -> Step:
    targets, source = _only(lists), _only(sources)
    call.buffer(source)
    _check_list(call, targets, source, one_size=False)
    own, aliases = call.entry(source), [call.entry(target, writable=True) for target in targets]
    if len({target.shape for target in targets}) == 1:
        # Torch gathers these in one buffer on the card, which is also the value of the future.
        call.pending.results = [source.new_empty((call.size, *targets[0].shape))]
        parts = list(call.buffer(call.pending.results[0], writable=True).tensor_split(call.size))
    else:
        parts = [_room_for(alias) for alias in aliases]

    def step() -> None:
        call.all_gather(parts, _packed(own))
        for alias, part in zip(aliases, parts, strict=True):
            _unpack(alias, part)

    return step


def _reduce_scatter_base_(call: Collective, target: Tensor, source: Tensor, op: Any, *_: Any) -> Step:
    own, whole = call.buffer(target, writable=True), call.buffer(source)
    if target.dtype != source.dtype:
        raise TypeError("input tensor must be the same type as the output tensor.")
    if source.numel() != target.numel() * call.size:
        raise ValueError("input tensor must be the same size as output size times world size")
    reduction = reduction_of(op, source.dtype, call.size)
    parts = enumerate(whole.tensor_split(call.size))
    return _in_turn([partial(call.reduce, own, part, root, reduction) for root, part in parts])


def reduce_scatter_tensor_coalesced_(call: Collective, targets: _Tensors, sources: _Tensors, op: Any, *_: Any) -> Step:
    pairs = zip(targets, sources, strict=True)
    return _in_turn([_reduce_scatter_base_(call, target, source, op) for target, source in pairs])


def reduce_scatter_(call: Collective, targets: _Tensors, lists: Sequence[_Tensors], op: Any, *_: Any) -> Step:
    target, sources = _only(targets), _only(lists)
    call.buffer(target)
    _check_list(call, sources, target, one_size=False)
    own, aliases = call.entry(target, writable=True), [call.entry(source) for source in sources]
    reduction = reduction_of(op, target.dtype, call.size)

    def step() -> None:
        room = _room_for(own)
        for root, alias in enumerate(aliases):
            call.reduce(room, _packed(alias), root, reduction)
        _unpack(own, room)

    return step


def gather_(call: Collective, lists: Sequence[_Tensors], sources: _Tensors, root: int, *_: Any) -> Step:
    call.check_rank(root)
    own, targets = call.entry(_only(sources)), _only(lists) if root == call.rank else []
    if root == call.rank:
        _check_list(call, targets, own, one_size=True)
    aliases = [call.entry(target, writable=True) for target in targets]

    def step() -> None:
        parts = [_room_for(alias) for alias in aliases]
        call.gather(parts, _packed(own), root)
        for alias, part in zip(aliases, parts, strict=True):
            _unpack(alias, part)

    return step


def gather_into_tensor_(call: Collective, target: Tensor, source: Tensor, root: int, *_: Any) -> Step:
    call.check_rank(root)
    own = call.buffer(source)
    if root != call.rank:
        return lambda: call.gather([], own, root)
    if target.dtype != source.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if target.numel() != source.numel() * call.size:
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    parts = call.buffer(target, writable=True).tensor_split(call.size)
    return lambda: call.gather(parts, own, root)


def scatter_(call: Collective, targets: _Tensors, lists: Sequence[_Tensors], root: int, *_: Any) -> Step:
    call.check_rank(root)
    own, sources = call.entry(_only(targets), writable=True), _only(lists) if root == call.rank else []
    if root == call.rank:
        _check_list(call, sources, own, one_size=True)
    aliases = [call.entry(source) for source in sources]

    def step() -> None:
        room = _room_for(own)
        call.scatter(room, [_packed(alias) for alias in aliases], root)
        _unpack(own, room)

    return step


def _split_bytes(call: Collective, tensor: Tensor, splits: list[int]) -> list[int]:
    rows = tensor.size(0)
    if not splits and rows % call.size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    if splits and len(splits) != call.size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if splits and (sum(splits) != rows or min(splits) < 0):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")
    return [count * (tensor.nbytes // max(rows, 1)) for count in splits or [rows // call.size] * call.size]


def alltoall_base_(
    call: Collective, target: Tensor, source: Tensor, received: list[int], sent: list[int], *_: Any
) -> Step:
    into, out_of = call.buffer(target, writable=True), call.buffer(source)
    if received or sent:
        received, sent = _split_bytes(call, target, received), _split_bytes(call, source, sent)
    elif source.nbytes != target.nbytes or source.numel() % call.size:
        raise RuntimeError("all_to_all_single needs an input and output of one size, that the group's size divides")
    in_place = target.untyped_storage() is source.untyped_storage()
    return lambda: call.all_to_all(into, out_of.clone() if in_place else out_of, received, sent)


def alltoall_(call: Collective, targets: _Tensors, sources: _Tensors, *_: Any) -> Step:
    if len(targets) != call.size or len(sources) != call.size:
        raise ValueError(f"all_to_all needs {call.size} input and output tensors, one for each rank")
    into, out_of = [call.buffer(t, writable=True) for t in targets], [call.buffer(t) for t in sources]
    received, sent = [part.numel() for part in into], [part.numel() for part in out_of]

    def step() -> None:
        whole = into[0].new_empty(sum(received))
        call.all_to_all(whole, torch.cat(out_of), received, sent)
        for part, data in zip(into, whole.split(received), strict=True):
            part.copy_(data)

    return step


def barrier(call: Collective, _: Tensor, cards: list[int], *__: Any) -> Step:
    call.pending.results = []
    if cards:
        call.device = torch.device("cuda", cards[0])
    return call.barrier


def _transfer(is_send: bool, call: Collective, tensors: _Tensors, peer: int, *_: Any) -> Step:
    call.check_rank(peer)
    transfer = Transfer(is_send, call.message(_only(tensors), writable=not is_send))
    if call.backend.batch is not None:
        call.backend.claim(tensors[0].device.index)
        route = peer, is_send or peer == call.rank  # a copy to this rank needs both of its ends
        call.backend.batch.transfers.setdefault(route, []).append(transfer)
        call.pending.aliases.clear()  # the batch unpins it
        call.work_queue = None
        return lambda: peer
    if peer == call.rank:
        raise torch.distributed.DistBackendError(
            f"Trying to {'send to' if is_send else 'recv from'} self without a matching call: "
            "put both in one batch_isend_irecv"
        )
    link = call.backend.link(peer)
    call.work_queue = link.queue_for(is_send)
    return lambda: link.exchange(call.backend, [transfer])


def _refusal(name: str) -> Callable[..., Step]:
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(f"ProcessGroupNCCL does not support {name}")

    return refuse


send, recv_ = partial(_transfer, True), partial(_transfer, False)
recv_any_source_, allgather_coalesced_ = _refusal("recvAnysource"), _refusal("allgather_coalesced")

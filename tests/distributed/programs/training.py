"""Each way to train on two ranks, against the whole batch on the CPU."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe, ScheduleInterleaved1F1B
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor import rand as distributed_rand
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.programs.common import FOLDER, RANK, SIZE, close, equal, main

BATCHES = torch.randn(3, 8, 16, generator=torch.Generator().manual_seed(1))


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 512), *(middle or [nn.Tanh()]), nn.Linear(512, 5))


def own_part(batch):
    return batch.chunk(SIZE)[RANK].cuda()


def train(model, part=own_part, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for batch in BATCHES:
        optimizer.zero_grad()
        model(part(batch)).square().mean().backward()
        optimizer.step()
    return optimizer


def reference(*middle):
    train(model := network(*middle), part=lambda batch: batch)
    assert not torch.allclose(model[0].weight, network()[0].weight, rtol=1e-3, atol=1e-4)
    return model.state_dict()


def whole(tensor):
    return tensor.cuda().full_tensor() if isinstance(tensor, DTensor) else tensor


def matches(state, expected):
    assert state.keys() == expected.keys()
    for name, tensor in state.items():
        close(whole(tensor), expected[name])


def sharded(model, **options):
    fully_shard(model[0], **options)
    return fully_shard(model, **options)


def check_ddp():
    for options in ({}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}, {"static_graph": True}):
        model = network().cuda()
        model[0].bias.data += RANK  # DDP starts every rank from rank 0's
        train(DistributedDataParallel(model, device_ids=[RANK], bucket_cap_mb=0.01, **options))
        matches(model.state_dict(), reference())


def check_ddp_hooks():
    model = DistributedDataParallel(network().cuda())
    model.register_comm_hook(None, default_hooks.allreduce_hook)
    train(model)
    matches(model.module.state_dict(), reference())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    for hook in ((None, default_hooks.fp16_compress_hook), (state, powerSGD_hook.powerSGD_hook)):
        model = DistributedDataParallel(network().cuda(), bucket_cap_mb=0.01)
        model.register_comm_hook(*hook)
        train(model)
        dist.broadcast(first := model.module[0].weight.detach().clone(), 0)
        equal(model.module[0].weight, first)
        torch.testing.assert_close(first.cpu(), reference()["0.weight"], rtol=0, atol=2e-3)


def check_ddp_with_uneven_inputs_and_zero():
    model = DistributedDataParallel(network().cuda())
    train(model, optimizer=ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.01, momentum=0.9))
    matches(model.module.state_dict(), reference())
    with model.join():
        for batch in BATCHES[: RANK + 1]:
            model(own_part(batch)).sum().backward()
    matches(model.module.state_dict(), reference())


def check_sync_batch_norm():
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d(512))).cuda()
    train(DistributedDataParallel(model, device_ids=[RANK]))
    matches(model.state_dict(), reference(nn.BatchNorm1d(512)))


def check_fsdp():
    for use_orig_params in (False, True):
        model = FullyShardedDataParallel(
            network(), auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), device_id=RANK, use_orig_params=use_orig_params
        )
        train(model)
        matches(model.state_dict(), reference())


def check_fsdp2():
    for options in ({}, {"offload_policy": CPUOffloadPolicy()}):
        train(model := sharded(network(), **options))
        assert model[0].weight.to_local().shape == (256, 16)
        matches(model.state_dict(), reference())
    train(model := sharded(network(), mp_policy=MixedPrecisionPolicy(torch.bfloat16)))
    torch.testing.assert_close(whole(model[0].weight).cpu(), reference()["0.weight"], rtol=0, atol=1e-4)


def check_tensor_parallelism():
    mesh = init_device_mesh("cuda", (1, SIZE), mesh_dim_names=("data", "tensor"))
    assert dist.get_backend(mesh.get_group("data")) == "nccl"
    model = parallelize_module(network().cuda(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    train(model, part=torch.Tensor.cuda)
    assert model[2].weight.to_local().shape == (5, 256)
    matches(model.state_dict(), reference())
    rows = distribute_tensor(BATCHES[0].cuda(), mesh["tensor"], [Shard(0)])
    equal(rows.redistribute(placements=[Shard(1)]).to_local(), BATCHES[0].chunk(SIZE, 1)[RANK])
    noise = distributed_rand(2, 8, device_mesh=mesh["tensor"], placements=[Shard(0)]).full_tensor()
    assert not torch.equal(noise[0], noise[1])


def check_split_groups_are_nccl():
    for _ in range(3):  # each has the name of the one before
        group = dist.split_group(split_ranks=[[1, 0]])
        assert isinstance(group._get_backend(torch.device("cuda")), dist.ProcessGroupNCCL)
        dist.all_reduce(tensor := torch.full((2,), 2.0 * RANK, device="cuda"), dist.ReduceOp.AVG, group)
        equal(tensor, [1, 1])
        for bound in (group, dist.group.WORLD):
            with pytest.raises(dist.DistBackendError, match="not on device passed to init_process_group"):
                dist.all_reduce(tensor.to(1 - RANK), group=bound)
        dist.destroy_process_group(group)


def check_pipeline():
    middle, loss = (nn.Tanh(), nn.Softsign()), nn.functional.mse_loss
    loss((expected := network(*middle))(BATCHES[0]), BATCHES[1, :, :5]).backward()
    for kind, count in [(ScheduleGPipe, 2), (Schedule1F1B, 2), (ScheduleInterleaved1F1B, 4)]:
        model, layers = network(*middle).cuda(), 4 // count
        stages = [
            PipelineStage(model[index * layers : (index + 1) * layers], index, count, torch.device("cuda", RANK))
            for index in range(RANK, count, SIZE)
        ]
        schedule = kind(stages if count > SIZE else stages[0], 4, loss_fn=loss)
        schedule.step(BATCHES[0].cuda()) if RANK == 0 else schedule.step(target=BATCHES[1, :, :5].cuda())
        close(model[-RANK].weight.grad, expected[-RANK].weight.grad)


def check_checkpoints():
    optimizer = train(model := sharded(network()))
    saved = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    checkpoints.save(saved, checkpoint_id=FOLDER / "checkpoint")
    gloo = dist.new_group(backend="gloo")
    checkpoints.async_save(saved, checkpoint_id=FOLDER / "later", process_group=gloo).result()

    other = sharded(network())
    other_optimizer = torch.optim.SGD(other.parameters(), lr=0.01, momentum=0.9)
    loaded = dict(zip(("model", "optimizer"), get_state_dict(other, other_optimizer), strict=True))
    checkpoints.load(loaded, checkpoint_id=FOLDER / "checkpoint")
    set_state_dict(other, other_optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    train(model, optimizer=optimizer)
    train(other, optimizer=other_optimizer)
    equal(whole(other[0].weight), whole(model[0].weight))

    plain = {"model": copy.deepcopy(network().state_dict())}
    checkpoints.load(plain, checkpoint_id=FOLDER / "later", no_dist=True)
    matches(plain["model"], reference())


main(globals(), device_id=torch.device("cuda", RANK))

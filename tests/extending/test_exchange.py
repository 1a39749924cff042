import gc

import numpy as np
import pytest
import torch
import tvm_ffi
from torch.utils import dlpack

import vgpu
from tests.helpers import MiB


def resident(facade):
    facade.ones(1).item()  # any op lets the pager evict
    return facade.vram.stats()["resident"]


@pytest.fixture
def named_vgpu(facade):
    if facade.device().type == "cuda":
        pytest.skip("a card's tensors are not exported as host memory")
    return facade


def test_host_view_is_the_pools_memory(facade):
    tensor = facade.zeros(MiB)
    with vgpu.host_view(tensor) as array:
        assert array.ctypes.data == tensor.data_ptr() and resident(facade) >= 4 * MiB
        array[:] = 3
        tensor += 1
        assert array[-1] == 4
        array[0] = 5
    assert resident(facade) == 0 and tensor[0].item() == 5 and tensor[1:].eq(4).all()


@pytest.mark.parametrize("release", ["delete", "resize"])
def test_a_kept_array_never_sees_reused_memory(facade, release):
    tensor = facade.full((MiB,), 3.0)
    with vgpu.host_view(tensor) as array:
        part = array[::2]
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 1
    tensor = tensor.untyped_storage().resize_(0) if release == "resize" else None
    del array
    assert facade.vram.stats()["allocated"] == 0
    others = [facade.full((MiB,), 8.0) for _ in range(3)]
    facade.vram.empty_cache()
    assert (part == 3).all()
    part[:] = 1
    assert all(other.eq(8).all() for other in others)


def test_host_view_of_any_layout(device):
    base = torch.arange(24.0).view(2, 3, 4)
    for view in (lambda t: t[1, :, 1::2].T, lambda t: t[0, 0, 1], lambda t: t[:0], lambda t: t[:1].expand(5, 3, 4)):
        with vgpu.host_view(view(base.to(device).requires_grad_()), readonly=True) as array:
            assert np.array_equal(array, view(base).numpy()) and not array.flags.writeable
    with (
        torch.inference_mode(),
        torch.device(device),
        vgpu.host_view(flags := torch.zeros(2, dtype=torch.bool)) as array,
    ):
        array[1] = True
    assert flags.tolist() == [False, True]


def test_host_view_refusals(device):
    freed = torch.ones(4, device=device)
    freed.untyped_storage().resize_(0)
    for value, error, text in [
        ([1], TypeError, "not list"),
        (torch.ones(1), ValueError, "not on cpu"),
        (torch.ones(1, device=device).bfloat16(), TypeError, r"view\(torch.uint16\)"),
        (torch.ones(1, device=device).to_sparse(), ValueError, "sparse"),
        (torch.ones(1, device=device).cfloat().conj(), ValueError, "resolve_conj"),
        (torch._subclasses.FakeTensorMode().from_tensor(torch.ones(1, device=device)), ValueError, "no memory"),
        (freed, RuntimeError, "resized or freed"),
    ]:
        with pytest.raises(error, match=text), vgpu.host_view(value):
            pass


CONSUMERS = {
    "numpy": np.from_dlpack,
    "torch": lambda tensor: torch.from_dlpack(tensor).numpy(),
    "capsule": lambda tensor: torch.from_dlpack(dlpack.to_dlpack(tensor)).numpy(),
    "tvm_ffi": lambda tensor: np.from_dlpack(tvm_ffi.from_dlpack(tensor)),
    "tvm_ffi_call": lambda tensor: tvm_ffi.get_global_func("testing.echo")(tensor).numpy(),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_an_export_is_pinned_until_the_consumer_lets_go(named_vgpu, consumer):
    tensor = named_vgpu.zeros(2, MiB)
    array = CONSUMERS[consumer](tensor[1, ::2])
    assert array.ctypes.data == tensor[1].data_ptr() and 4 * MiB <= resident(named_vgpu) < 5 * MiB
    tensor += 2
    assert array.shape == (MiB // 2,) and (array == 2).all()
    del tensor
    other = named_vgpu.full((2, MiB), 9.0)
    assert (array == 2).all() and other.eq(9).all()
    del array
    gc.collect()
    assert resident(named_vgpu) == 0
    assert CONSUMERS[consumer](named_vgpu.ones(0, 2)).shape == (0, 2)
    assert CONSUMERS[consumer](torch.ones(1)).tolist() == [1]


def test_a_consumers_writes_survive_eviction(named_vgpu):
    tensor = named_vgpu.zeros(MiB)
    np.from_dlpack(tensor)[:] = 1
    torch.from_dlpack(tvm_ffi.from_dlpack(tensor)).add_(2)
    np.from_dlpack(tensor, copy=True)[:] = 9
    assert resident(named_vgpu) == 0 and tensor.eq(3).all()


def test_exports_that_are_refused(named_vgpu):
    with pytest.raises(BufferError, match="require gradient"):
        np.from_dlpack(named_vgpu.ones(1, requires_grad=True))
    with pytest.raises(BufferError, match="resolve_neg"):
        np.from_dlpack(named_vgpu.ones(1, dtype=torch.cfloat).conj().imag)


@pytest.mark.skipif(not hasattr(dlpack, "ReadOnlyTensorWrapper"), reason="this torch has no read-only exports")
def test_read_only_exports(named_vgpu):
    for tensor in (named_vgpu.ones(2), torch.ones(2)):
        wrapper = dlpack.ReadOnlyTensorWrapper(tensor)
        assert wrapper.__dlpack_device__() == (1, 0) and not np.from_dlpack(wrapper).flags.writeable
        assert np.from_dlpack(tvm_ffi.from_dlpack(wrapper)).tolist() == [1, 1]


def test_imports(device):
    array = np.arange(4.0)
    for source in (array, tvm_ffi.from_dlpack(array)):
        tensor = torch.from_dlpack(source, device=device)
        assert tensor.device == device and tensor.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="without copying"):
        torch.from_dlpack(array, device=device, copy=False)
    same, copied = (torch.from_dlpack(tensor, device=device, copy=copy) for copy in (False, True))
    tensor += 1
    assert same.device == copied.device == device and (same[0].item(), copied[0].item()) == (1, 0)


def test_a_card_round_trips_inside_torch_only(facade):
    if facade.device().type != "cuda":
        pytest.skip("needs a card")
    tensor = facade.zeros(4, MiB)
    assert tensor.__dlpack_device__() == (dlpack.DLDeviceType.kDLCUDA, 0)
    echo = tvm_ffi.get_global_func("testing.echo")
    twins = [torch.from_dlpack(tensor[1]), dlpack.from_dlpack(dlpack.to_dlpack(tensor[1])), echo(tensor[1])]
    for twin in twins:
        twin += 1
    assert tensor[:, 0].tolist() == [0, 3, 0, 0] and all(twin.is_cuda for twin in twins)
    with pytest.raises((BufferError, RuntimeError), match="Unsupported device"):
        np.from_dlpack(tensor)
    assert np.from_dlpack(tensor, device="cpu")[1, 0] == 3
    del tensor
    assert facade.ones(4, MiB).all() and twins[0].eq(3).all()

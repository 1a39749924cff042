"""The last step of activation, once all of torch is imported."""

import torch

from vgpu import _patching
from vgpu._backend import adapters as shared_adapters
from vgpu._backend import autograd, composites, pools, refusals, routes
from vgpu._backend.adapters import custom_factories, dlpack, torch_compile
from vgpu._cuda import cards, device_code, distributed, inductor, libraries, own_extensions, races, tools
from vgpu._cuda.adapters import adam, extensions, precision, storage
from vgpu._cuda.kernels import cudnn_rnn
from vgpu._cuda.kernels.attention import choice
from vgpu._cuda.routing import callbacks, recipes
from vgpu._cuda.runtime import streams


def install() -> None:
    pools.cards_vram = cards.vram
    in_place_of_nvml = {
        "_raw_device_count_nvml": lambda: cards.machine.gpus,
        "_raw_device_uuid_nvml": cards.uuids,
    }
    for name, function in in_place_of_nvml.items():
        _patching.replace(torch.cuda, name, function, "the same answers as through NVML, without loading it")
    refusals.install()
    storage.install()
    adam.install()
    precision.install()
    choice.install()
    callbacks.install()
    streams.install_gpu_trace()
    tools.install()
    races.install()
    distributed.install()
    routes.register(recipes.for_cards(), "CUDA")
    composites.install("CUDA", cudnn_rnn.kernels())
    autograd.install()
    custom_factories.install()
    dlpack.adapt_c_tables()
    torch_compile.install()
    inductor.install()
    extensions.install()
    own_extensions.install()
    device_code.install()
    libraries.install()
    shared_adapters.install_for_cards()

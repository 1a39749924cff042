"""The last step of activation, once all of torch is imported."""

import torch

from vgpu._backend import adapters as shared_adapters
from vgpu._backend import autograd, composites, pools, routes
from vgpu._backend.adapters import custom_factories, dlpack, torch_compile
from vgpu._cuda import cards, distributed, unsupported
from vgpu._cuda.adapters import adam, extensions, inductor, storage
from vgpu._cuda.kernels import cudnn_rnn
from vgpu._cuda.kernels.attention import choice
from vgpu._cuda.routing import callbacks, recipes


def install() -> None:
    pools.cards_vram = cards.vram
    # Torch asks the management library, which would tell of a real card.
    vars(torch.cuda).update(
        _raw_device_count_nvml=lambda: cards.machine.gpus,
        _raw_device_uuid_nvml=cards.uuids,
        _get_pynvml_handler=unsupported.refusal("NVML (a card's utilization, temperature, power and clocks)"),
    )
    storage.install()
    adam.install()
    choice.install()
    callbacks.install()
    distributed.install()
    routes.register(recipes.for_cards(), "CUDA")
    composites.install("CUDA", cudnn_rnn.kernels())
    autograd.install()
    custom_factories.install()
    dlpack.adapt_c_tables()
    torch_compile.install()
    inductor.install()
    extensions.install()
    shared_adapters.install_for_cards()

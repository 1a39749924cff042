"""The last step of activation, once all of torch is imported."""

import torch

from vgpu._backend import autograd, composites, custom_factories, exchange, pools, routes, tracing
from vgpu._backend import libraries as shared_adapters
from vgpu._cuda import (
    adam,
    attention_choice,
    cards,
    compiler,
    cudnn_rnn,
    distributed,
    listeners,
    native_code,
    recipes,
    storage,
)
from vgpu._cuda.runtime import unsupported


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
    attention_choice.install()
    listeners.install()
    distributed.install()
    routes.register(recipes.for_cards(), "CUDA")
    composites.install("CUDA", cudnn_rnn.kernels())
    autograd.install()
    custom_factories.install()
    exchange.adapt_c_tables()
    tracing.install()
    compiler.install()
    native_code.install()
    shared_adapters.install_for_cards()

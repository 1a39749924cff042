"""Changes to torch and other libraries that the device needs. Those to another library wait for its import."""

from vgpu import _patching
from vgpu._backend.adapters import hub_kernels, safetensors_files, trainer


def install() -> None:
    _patching.on_import("kernels", hub_kernels.adapt)
    _patching.on_import("safetensors", safetensors_files.adapt_loading)
    _patching.on_import("transformers.training_args", trainer.adapt)
    install_for_cards()


def install_for_cards() -> None:
    _patching.on_import("safetensors.torch", safetensors_files.adapt_saving)

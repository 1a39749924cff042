"""Adapts libraries that keep their own list of device types, whenever they are imported."""

from wrapt import register_post_import_hook

from vgpu._backend.adapters import hub_kernels, safetensors_files, trainer


def install() -> None:
    register_post_import_hook(hub_kernels.adapt, "kernels")
    register_post_import_hook(safetensors_files.adapt_loading, "safetensors")
    register_post_import_hook(trainer.adapt, "transformers.training_args")
    install_for_cards()


def install_for_cards() -> None:
    register_post_import_hook(safetensors_files.adapt_saving, "safetensors.torch")

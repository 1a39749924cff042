"""Hugging Face's libraries on the device."""

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from tests.device.compare import assert_identical


def tiny_gpt2():
    torch.manual_seed(0)
    dropout = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=32, n_positions=8, **dropout)
    return transformers.GPT2LMHeadModel(config)


def test_trainer_uses_the_device_unless_told_not_to(vgpu, tmp_path):
    def train(**options):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, optim="adamw_torch", report_to=[], **options)
        model, data = tiny_gpt2(), [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return model

    on_device, on_cpu = train(), train(use_cpu=True)
    assert (on_device.device.type, on_cpu.device.type) == ("vgpu", "cpu")
    assert_identical(on_device.state_dict(), on_cpu.state_dict())


def assorted(device):
    torch.manual_seed(0)
    return {
        "large": torch.randn(3, 700_000, device=device),
        "bf16 \N{SNOWMAN}": torch.randn(3, device=device).bfloat16(),
        "flags": torch.ones(5, dtype=torch.bool, device=device),
        "scalar": torch.tensor(7, device=device),
        "strided_single": torch.arange(9.0, device=device)[::9],
        "empty": torch.empty(0, 2, device=device),
        "host": torch.nn.Parameter(torch.ones(2)),
    }


@pytest.mark.parametrize("metadata", [None, {"format": "pt"}])
def test_a_streamed_file_is_the_librarys_own(any_vgpu, tmp_path, metadata):
    save_file(assorted("vgpu"), tmp_path / "file", metadata)
    assert (tmp_path / "file").read_bytes() == save(assorted("cpu"), metadata)
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_safetensors_keeps_its_refusals(vgpu, tmp_path):
    x = vgpu.ones(2, 2)
    with pytest.raises(RuntimeError, match="share memory"):
        save_file({"a": x, "b": x}, tmp_path / "file")
    with pytest.raises(ValueError, match="non contiguous"):
        save_file({"a": x.T}, tmp_path / "file")


def test_safetensors_loads_by_device_name(any_vgpu, second, tmp_path):
    save_file(expected := assorted("cpu"), tmp_path / "file")
    loaded = load_file(tmp_path / "file", device="vgpu")
    assert_identical([loaded[name] for name in expected], list(expected.values()))
    assert all(tensor.is_vgpu for tensor in loaded.values())
    with safe_open(tmp_path / "file", framework="pt", device="vgpu:1") as file:
        part = file.get_slice("large")
        assert (
            part.get_shape() == [3, 700_000] and part[1:].device == file.get_tensor("flags").device == second.device()
        )

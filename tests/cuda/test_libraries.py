"""Other people's programs, unchanged, and checked to have used a card."""

import os
import re

import pytest
import torch
import transformers

from tests.helpers import python

pytestmark = pytest.mark.filterwarnings("ignore")


def test_pipeline():
    texts = []
    for device in ("cpu", "cuda"):
        try:
            generate = transformers.pipeline("text-generation", "distilbert/distilgpt2", device=device)
        except OSError as error:
            pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
        texts.append(generate("The capital of France is", max_new_tokens=8, do_sample=False))
    assert texts[0] == texts[1] and generate.model.device.type == "cuda"


def test_trainer_in_fp16_resumes_exactly(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=50, n_positions=16, n_embd=32, n_layer=1, n_head=2)
        data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(50, (32, 16))]
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, fp16=True, per_device_train_batch_size=2, report_to=[]
        )
        arguments._n_gpu = 1  # under DataParallel, Trainer restores the first card's generator only
        trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data)
        trainer.train(**options)
        assert trainer.model.device.type == "cuda" and trainer.accelerator.scaler.is_enabled()
        return trainer.model.state_dict()

    whole, resumed = train(), train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_safetensors_go_to_and_from_a_card(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"x": torch.arange(3, device="cuda")}, tmp_path / "file")
    x = load_file(tmp_path / "file", device="cuda:1")["x"]
    assert x.device == torch.device("cuda:1") and x.tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["new", "old", "link", "absent/file", "folder"])
def test_save_file_does_to_a_path_what_it_does_for_cpu_tensors(tmp_path, name):
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    def outcome(device):
        folder = tmp_path / device
        (folder / "folder").mkdir(parents=True), (folder / "old").touch(0o640), (folder / "link").symlink_to("old")
        try:
            save_file({"x": torch.arange(3, device=device)}, folder / name)
        except SafetensorError as error:
            return re.search(r"os error \d+", str(error))[0], sorted(os.listdir(folder))
        return {path.name: (path.lstat().st_mode, path.is_file() and path.read_bytes()) for path in folder.iterdir()}

    assert outcome("cuda") == outcome("cpu")


def test_accelerates_own_test_script():
    result = python("""
        import runpy, torch
        runpy.run_module("accelerate.test_utils.scripts.test_script", run_name="__main__")
        print("allocations", torch.cuda.memory_stats()["allocation.all.allocated"])
    """)
    assert "Device: cuda" in result.stdout and int(result.stdout.rpartition("allocations")[2]) > 1000

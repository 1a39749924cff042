"""AdamW steps of a Llama 3 in bfloat16 on 2,048 tokens, for `vgpu fit`. Among several ranks it uses FSDP2."""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"8B": (4096, 14336, 32, 32), "70B": (8192, 28672, 80, 64)}


def sharded(config):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    torch.distributed.init_process_group("nccl")
    with torch.device("meta"):
        model = LlamaForCausalLM(config)
    for part in (*model.model.layers, model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    return model.to_empty(device="cuda")


def train(size, steps):
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = LlamaConfig(vocab_size=128_256, num_key_value_heads=8, **dict(zip(names, SIZES[size], strict=True)))
    with torch.device("cuda"):
        model = sharded(config) if "RANK" in os.environ else LlamaForCausalLM(config).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        tokens = torch.randint(config.vocab_size, (1, 2048), device="cuda")
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    train(sys.argv[1], int(sys.argv[2]))

"""Two cards in one process."""

import sys

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

torch.manual_seed(0)
model, batch = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(5, 4)
expected = torch.autograd.grad(model(batch).square().sum(), list(model.parameters()))
devices = []
model[1].register_forward_hook(lambda module, inputs, output: devices.append(str(output.device)))
nn.DataParallel(model.cuda())(batch.cuda()).square().sum().backward()
torch.testing.assert_close([parameter.grad.cpu() for parameter in model.parameters()], list(expected))
print("DataParallel on", *sorted(devices))

config = transformers.LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2
)
llama, tokens = transformers.LlamaForCausalLM(config).eval(), torch.randint(64, (1, 6))
llama.save_pretrained(sys.argv[1])
spread = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="auto")
torch.testing.assert_close(spread(tokens.cuda()).logits.cpu(), llama(tokens).logits)
print("device_map on", *sorted({str(parameter.device) for parameter in spread.parameters()}))

dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=64)
dist.all_gather_into_tensor(whole := torch.zeros(64, device="cuda"), torch.ones(1, device="cuda"))
wrapped = nn.parallel.DistributedDataParallel(model)
wrapped(batch.cuda()).sum().backward()
print("fake group of", dist.get_world_size())

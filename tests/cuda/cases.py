"""What the cases share. None has run on a real card: they are model-written from bug reports and torch's source."""

import contextlib
import io
import json
import textwrap

import torch
from torch import nn

from tests.helpers import vgpu_command

# The text after this fragment differs by operator and by torch version.
MIXED = "Expected all tensors to be on the same device"
CARD0 = torch.device("cuda:0")
CARD1 = torch.device("cuda:1")


@contextlib.contextmanager
def deterministic(**kwargs):
    torch.use_deterministic_algorithms(True, **kwargs)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def saved(obj):
    buffer = io.BytesIO()
    torch.save(obj, buffer)
    buffer.seek(0)
    return buffer


def adam_after_one_cpu_step(**kwargs):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), **kwargs)
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def answer_on(card, source, **variables):
    """What `source` leaves in `answer`, in a new process with two such cards."""
    code = f"import json, torch\n{textwrap.dedent(source)}\nprint(json.dumps(answer))"
    printed = vgpu_command("run", "--card", card, "--gpus", "2", "-c", code, env=variables).stdout
    return json.loads(printed.splitlines()[-1])

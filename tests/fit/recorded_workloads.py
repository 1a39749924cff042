"""The jobs behind the `wedsonlin-*` and `magma-lm` recordings: the same ops, on tensors with the same lifetimes.

Both train the language model of Stanford's CS336 course, which is written in elementary ops. Run as a script with
a recording's name, this prints the two peaks over the step that was recorded.
"""

import json
import sys

import torch
from torch import nn

VOCABULARY = 10_000


def weight(*shape):
    return nn.Parameter(torch.empty(shape))


def project(x, matrix):
    return torch.einsum("...i,oi->...o", x, matrix)


def normalize(x, gain):
    dtype, x = x.dtype, x.float()
    factor = (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()
    x = x * factor
    return (gain * x).to(dtype)


def rotate(x, table):
    even, odd = x.unflatten(-1, (-1, 2)).movedim(-1, 0).unbind()
    cos, sin = table.unbind()
    halves = (cos * even - sin * odd, sin * even + cos * odd)
    return torch.cat(halves, -1)


def softmax(scores):
    shifted = scores - scores.max(-1, keepdim=True).values
    powers = shifted.exp()
    return powers / powers.sum(-1, keepdim=True)


def attend(query, key, value, visible):
    scores = torch.einsum("...qd,...kd->...qk", query, key) / query.size(-1) ** 0.5
    scores = torch.where(visible, scores, -torch.inf)
    shares = softmax(scores)
    return torch.einsum("...qk,...kd->...qd", shares, value)


def gate(x):
    return x * x.sigmoid()


class Layer(nn.Module):
    def __init__(self, width, heads, hidden):
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (weight(width, width) for _ in range(4))
        self.gated, self.down, self.up = weight(hidden, width), weight(width, hidden), weight(hidden, width)
        self.first_gain, self.second_gain = weight(width), weight(width)

    def mix(self, x, table):
        query, key, value = (project(x, matrix) for matrix in (self.query, self.key, self.value))
        query, key, value = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (query, key, value))
        query = rotate(query, table)
        key = rotate(key, table)
        places = torch.arange(x.size(1), device=x.device)
        visible = places[:, None] >= places
        mixed = attend(query, key, value, visible[None])
        mixed = mixed.transpose(1, 2).flatten(2).contiguous()
        return project(mixed, self.out)

    def feed(self, x):
        return project(gate(project(x, self.gated)) * project(x, self.up), self.down)

    def forward(self, x, table):
        mixed = self.mix(normalize(x, self.first_gain), table)
        middle = x + mixed
        fed = self.feed(normalize(middle, self.second_gain))
        return middle + fed


class Model(nn.Module):
    def __init__(self, length, width, layers, heads, hidden):
        super().__init__()
        self.first = nn.ParameterList([weight(VOCABULARY, width)])
        self.angles = nn.Module()
        self.angles.register_buffer("table", torch.empty(2, length, width // heads // 2))
        self.layers = nn.ModuleList(Layer(width, heads, hidden) for _ in range(layers))
        self.last = nn.ParameterList([weight(width), weight(VOCABULARY, width)])

    def forward(self, tokens):
        embedded = self.first[0][tokens, :]  # stays alive to the end
        x = embedded
        for layer in self.layers:
            x = layer(x, self.angles.table)
        x = normalize(x, self.last[0])
        return project(x, self.last[1])


def log_softmax(logits):
    highest = logits.max(-1, keepdim=True).values
    shifted = logits - highest
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def loss_of(logits, targets):
    surprises = -log_softmax(logits)
    return surprises.gather(-1, targets[..., None]).mean()


@torch.no_grad()
def adamw(model, state):
    """Out of place, and with fresh zeros at every step, as in the recorded program."""
    for parameter in model.parameters():
        gradient = parameter.grad
        parameter -= 1e-5 * parameter
        old_mean = state.get((parameter, "mean"), torch.zeros_like(gradient))
        old_square = state.get((parameter, "square"), torch.zeros_like(gradient))
        mean = 0.9 * old_mean + 0.1 * gradient
        square = 0.999 * old_square + 0.001 * gradient.square()
        parameter -= 1e-3 * mean / (square.sqrt() + 1e-8)
        state[parameter, "mean"], state[parameter, "square"] = mean, square


def tokens(*shape):
    return torch.randint(VOCABULARY, shape, device="cuda")


def wedsonlin(mode, length):
    model = Model(length, 1024, 24, 16, 4096).cuda()
    inputs = [*tokens(5, 4, length), *tokens(1, 4, length)]
    if mode == "infer":
        for step, batch in enumerate(inputs):
            if step == 5:
                torch.cuda.reset_peak_memory_stats()
            with torch.inference_mode():
                model(batch)
        return
    targets, state = [*tokens(5, 4, length), *tokens(1, 4, length)], {}
    for step in range(6):
        if step == 5:
            logits = loss = None
            torch.cuda.reset_peak_memory_stats()
        with torch.autocast("cuda", torch.bfloat16, enabled=length > 128):  # as the recordings' sizes show
            logits = model(inputs[step])
            loss = loss_of(logits, targets[step])
        loss.backward()
        adamw(model, state)
        model.zero_grad()


def magma():
    model = Model(256, 768, 12, 12, 3072).cuda()
    inputs, targets = tokens(32, 256), tokens(32, 256)
    for step in range(6):
        if step == 5:
            torch.cuda.reset_peak_memory_stats()
        logits = model(inputs)
        loss = loss_of(logits, targets)
        loss.backward()


if __name__ == "__main__":
    owner, *options = sys.argv[1].split("-")
    magma() if owner == "magma" else wedsonlin(options[0], int(options[1]))
    print(json.dumps([torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()]))

"""Snapshots for the tests, made by running small programs on a ledger."""

import json
import pickle
from types import FunctionType

from tests.helpers import GiB, MiB
from vgpu.cli import main
from vram import OutOfMemoryError
from vram._ledger._ledger_handles import Ledger, snapshot

TORCH = "/env/site-packages/torch"


def recording_ledger(total=1024 * GiB, *arguments, **options):
    ledger = Ledger(total, *arguments, **options)
    ledger.record_history()
    return ledger


def as_torch_writes(*ledgers):
    """Without the block sizes that only a ledger puts in its events."""
    data = snapshot(ledgers)
    for trace in data["device_traces"]:
        for event in trace:
            event.pop("block_size", None)
    return data


def book_at(ledger, nbytes, *places):
    """Book from inside these (file, function) frames, outermost first."""
    call = ledger.book
    for filename, name in reversed(places):
        code = compile("lambda nbytes: inner(nbytes)", filename, "eval").co_consts[0].replace(co_name=name)
        call = FunctionType(code, {"inner": call})
    return call(nbytes)


def train(ledger, unit=100 * MiB):
    """Two steps. The peak has 2 units of parameters, 4 of state, 5 of activations, 2 of gradients and 1 more."""
    script, state = ("/home/me/train.py", "main"), None
    held = [book_at(ledger, 2 * unit, script, (f"{TORCH}/nn/modules/module.py", "_apply"))]
    for _ in range(2):
        activations = book_at(ledger, 5 * unit, script, ("/env/site-packages/zoo/net.py", "forward"))
        backward = [book_at(ledger, n * unit, script, (f"{TORCH}/_tensor.py", "backward")) for n in (2, 1)]
        backward.pop().refund()
        activations.refund()
        state = state or book_at(ledger, 4 * unit, script, (f"{TORCH}/optim/adam.py", "step"))
        book_at(ledger, 2 * unit, script, (f"{TORCH}/optim/adam.py", "step")).refund()
        backward.pop().refund()
    return [*held, state]


def fragment_until_it_fails(ledger):
    """It needs 13 GiB at most, but its first GiB pins a segment of 12."""
    ledger.book(12 * GiB).refund()
    pins = [ledger.book(GiB)]
    try:
        pins.append(ledger.book(12 * GiB))
    except OutOfMemoryError:
        return pins
    raise AssertionError("the card was large enough")


class Replay:
    """Runs `vgpu replay` on some data."""

    def __init__(self, folder, capsys):
        self.path, self.capsys = folder / "memory.pickle", capsys

    def __call__(self, data, *options):
        self.path.write_bytes(data if isinstance(data, bytes) else pickle.dumps(data))
        status = main(["replay", str(self.path), *map(str, options)])
        return status, *self.capsys.readouterr()

    def json(self, data, *options):
        status, out, err = self(data, "--json", *options)
        assert err == ""
        report = json.loads(out)
        assert status == (report["fits"] is False)
        assert sum(report["split"].values()) == report["peak_reserved"]
        return report

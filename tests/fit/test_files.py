"""`vgpu fit` leaves the user's files as they were, and none of its own checkpoints."""

import os
import signal
import subprocess
import sys

import pytest

from tests.fit.test_fit import fit
from tests.helpers import vgpu_command, write


def plant(folder, names):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("trained")


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_symlink() or path.is_file()]
    return {str(path.relative_to(folder)): path.read_bytes()[:20] for path in paths if path.name != "job.py"}


SAVING = """
    from shutil import rmtree
    rmtree("early")
    import io, os, pathlib, pickle, shutil, tempfile, numpy, torch, safetensors.torch
    import torch.distributed.checkpoint
    from torch import save

    layer = torch.nn.Linear(1024, 1024).cuda()
    state = layer.state_dict()
    save(state, "plain")
    assert torch.load("plain")["weight"].shape == (1024, 1024)
    with open("opened", "wb") as file:
        torch.save(state, file)
    torch.save(state, f="new.tmp")
    os.replace("replaced", "replaced.old"), os.replace("new.tmp", "replaced"), os.remove("replaced.old")
    safetensors.torch.save_file(state, "safe")
    torch.jit.script(layer).save("scripted")
    numpy.save("array.npy", state["weight"].cpu().numpy())
    pathlib.Path("pickled").write_bytes(pickle.dumps(state))
    for copy in (shutil.copy, shutil.copy2, shutil.copyfile):
        copy("plain", "copied"), copy("plain", "fresh copy")
    pathlib.Path("touched").touch(), save(state, "touched")
    pathlib.Path("removed").unlink(), os.symlink("plain", "removed"), rmtree("folder"), os.makedirs("folder")
    torch.export.save(torch.export.export(layer, (state["bias"],)), "exported.pt2")
    torch.jit.trace(lambda x: x + 1, state["bias"]).save("traced")
    torch.save(state, "fresh.tmp"), os.rename("fresh.tmp", "fresh")
    assert os.path.exists("fresh")
    os.mkdir("step.tmp"), pathlib.Path("step.tmp/config").write_text("{}"), save(state, "step.tmp/weights")
    os.rename("step.tmp", "step")
    pathlib.Path("log").write_text("a new file")
    os.symlink("fresh", "latest"), os.link("fresh", "best"), os.system("cp fresh by-shell && ln -s by-shell last")
    os.remove("emptied/inner"), os.rmdir("emptied")
    torch.distributed.checkpoint.save(state, checkpoint_id="sharded")
    buffer = io.BytesIO()
    save(state, buffer), pathlib.Path("buffered").write_bytes(buffer.getvalue())
    descriptor, name = tempfile.mkstemp(dir=".")
    with os.fdopen(descriptor, "wb") as file:
        save(state, file)
    os.replace(name, "atomic")
"""


def test_pythons_ways_to_save(tmp_path):
    names = "plain opened replaced safe scripted array.npy pickled copied removed touched exported.pt2 traced".split()
    names += ["folder/inner", "early/inner", "emptied/inner"]
    plant(tmp_path, names)
    report, _ = fit(tmp_path, SAVING)
    assert contents(tmp_path) == dict.fromkeys(names, b"trained") | {"log": b"a new file"}
    kept, new = report["notes"][-2:]
    assert kept.startswith("These were left as they were: array.npy, copied") and new.endswith("not real: log.")


COMMANDS = """
    echo new > new && echo new > spare && mkdir made
    rm -f -- *.pt spare
    rm -rf folder
    mv moved elsewhere
    mv new replaced
    cp new copied
    cp -t made new copied
    cp made/copied folder
    (cd made && cp -f ../new inner && mv inner ../folder/)
    ln -sfn made latest
    ln linked twin && env -i PATH="$PATH" rm linked
"""


def test_the_shells_ways(tmp_path):
    names = "a.pt b.pt folder/inner moved replaced copied linked".split()
    plant(tmp_path, names)
    (tmp_path / "latest").symlink_to("folder")
    stderr = vgpu_command("fit", "sh", "-ec", COMMANDS, cwd=tmp_path, status=3).stderr
    assert "no tensor on a card" in stderr and os.readlink(tmp_path / "latest") == "folder"
    (tmp_path / "latest").unlink()
    trained = dict.fromkeys([*names, "made/copied", "folder/copied", "twin"], b"trained")
    assert contents(tmp_path) == trained | dict.fromkeys(["new", "made/new", "made/inner"], b"new\n")


ORDINARY = """
    import os, tempfile
    for make in (tempfile.NamedTemporaryFile, tempfile.TemporaryFile, tempfile.TemporaryDirectory):
        with make(dir="."):
            pass
    os.mkdir("loops")
    for number in range(40):
        os.symlink(".", f"loops/{number}")
    print("done")
"""


def test_work_that_harms_nothing_goes_on(tmp_path):
    plant(tmp_path, ["older"])
    report, stderr = fit(tmp_path, ORDINARY, status=3)
    assert stderr.startswith("done") and "no tensor" in report["error"]


STUBBORN = """
    import os, time
    from vgpu._fit import files
    with files.install().saving("checkpoint"), open("checkpoint", "w") as file:
        file.write("uncomputed")
    while True:
        try:
            print(os.getpid(), flush=True), time.sleep(600)
        except KeyboardInterrupt:
            pass
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 3), (signal.SIGHUP, 3)])
def test_an_interrupted_run_leaves_no_script_and_no_checkpoint(tmp_path, number, status):
    start = f"import signal as s, sys, vgpu.cli; s.signal({number}, s.default_int_handler); sys.exit(vgpu.cli.main())"
    command = [sys.executable, "-c", start, "fit", write(tmp_path / "job.py", STUBBORN)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as process:
        script = int(process.stdout.readline())
        process.send_signal(number)
    assert process.returncode == status and contents(tmp_path) == {}
    with pytest.raises(ProcessLookupError):
        os.kill(script, signal.SIGKILL)

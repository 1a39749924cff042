"""Native code that goes to the CUDA driver without torch."""

import ctypes
import importlib.util
import pickle
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.helpers import python, write
from vram._driver import _libcuda

NATIVE = Path(__file__).with_name("native")


def compile_c(source, library, *flags):
    command = ["cc", "-shared", "-fPIC", "-O2", "-w", f"-I{sysconfig.get_path('include')}", source, *flags]
    subprocess.run([*command, "-o", library], check=True)
    return str(library)


def refused(library):
    return pytest.raises(NotImplementedError, match=f"CUDA driver.*{Path(library).name}")


def import_file(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return compile_c(NATIVE / "plain.c", tmp_path_factory.mktemp("plain") / "plain.so", '-DDRIVER="libcuda.so.1"')


@pytest.fixture
def fresh(plain, tmp_path):
    """A copy that has not looked for the driver yet."""
    return str(shutil.copy(plain, tmp_path))


@pytest.mark.parametrize(
    "find",
    [
        lambda path: ctypes.CDLL(path).launch,
        lambda path: ctypes.cdll.LoadLibrary(path)["launch"],
        lambda path: ctypes.PyDLL(path).launch,
        lambda path: ctypes.CFUNCTYPE(ctypes.c_int)(("launch", ctypes.CDLL(path))),
        lambda path: ctypes.CFUNCTYPE(None)(ctypes.cast(ctypes.CDLL(path).launch, ctypes.c_void_p).value),
        lambda path: ctypes.CDLL(path).launch_on_a_thread,
        lambda path: ctypes.CDLL(path).launch_or_exit,
        lambda path: ctypes.PyDLL(path).launch_or_exit,
        lambda path: ctypes.CDLL(path).launch_or_exit_at_once,
        lambda path: ctypes.CDLL(path).launch_or_abort,
        lambda path: ctypes.CDLL(path).launch_and_crash,
        lambda path: import_file(path).ignore,
        lambda path: import_file(path).complain,
        lambda path: import_file(path).leave,
        lambda path: import_file(path).Kernel().leave,
        lambda path: lambda: import_file(path).Kernel().value,
    ],
)
def test_every_call_is_refused_and_host_functions_go_on_working(fresh, find):
    function = find(fresh)
    for _ in range(3):
        with refused(fresh):
            function()
        assert ctypes.CDLL(fresh).add(1, 2) == 3


def test_cffi(fresh):
    ffi = pytest.importorskip("cffi").FFI()
    ffi.cdef("int launch(); void launch_or_exit(); int add(int, int);")
    library = ffi.dlopen(fresh)
    for function in (library.launch, library.launch_or_exit):
        with refused(fresh):
            function()
    assert library.add(1, 2) == 3


def test_the_error_is_an_ordinary_one_at_the_call(fresh):
    def catch():
        try:
            return ctypes.CDLL(fresh).launch()
        except NotImplementedError as error:
            return error

    tracer = sys.gettrace()
    with ThreadPoolExecutor(1) as thread:
        errors = [catch(), thread.submit(catch).result()]
    for error in errors:
        assert fresh in str(error) == str(pickle.loads(pickle.dumps(error)))
    assert sys.gettrace() is tracer


def import_source(folder, source):
    return import_file(write(folder / "user.py", f"import ctypes, torch\n{source}"))


def test_a_probe_at_import_finds_no_driver_and_later_calls_are_refused(fresh, tmp_path):
    assert import_source(tmp_path, f"status = ctypes.CDLL({fresh!r}).launch()").status == 35
    with refused(fresh):
        ctypes.CDLL(fresh).launch()


@pytest.mark.parametrize("source", ["x = torch.ones(1).cuda(); library.launch()", "library.launch_or_exit()"])
def test_more_than_a_probe_at_import_is_refused(fresh, tmp_path, source):
    with refused(fresh):
        import_source(tmp_path, f"library = ctypes.CDLL({fresh!r}); {source}")


def test_a_probe_from_a_constructor_does_not_hide_later_calls(tmp_path):
    path = compile_c(NATIVE / "plain.c", tmp_path / "eager.so", '-DDRIVER="libcuda.so.1"', "-DPROBE_ON_LOAD")
    library = import_source(tmp_path, f"library = ctypes.CDLL({path!r})").library
    assert library.add(1, 2) == 3
    with refused(path):
        library.launch()


def test_a_real_driver_is_never_loaded(tmp_path):
    source = write(tmp_path / "driver.c", "int cuInit() { abort(); } int cuMemsetD8_v2() { abort(); }")
    driver = compile_c(source, tmp_path / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-include", "stdlib.h")
    by_path = compile_c(NATIVE / "plain.c", tmp_path / "by_path.so", f'-DDRIVER="{driver}"')
    source = write(tmp_path / "linked.c", "int cuMemsetD8_v2(); int launch() { return cuMemsetD8_v2(); }")
    linked = compile_c(source, tmp_path / "linked.so", driver, f"-Wl,-rpath,{tmp_path}")
    for path in (by_path, linked):
        with refused(path):
            ctypes.CDLL(path).launch()
    for name in (driver, "libcuda.so.1"):
        with refused("libcuda.so.1") as caught:
            ctypes.CDLL(name).cuInit(0)
        assert isinstance(caught.value, OSError)  # as a probe expects
    assert driver not in Path("/proc/self/maps").read_text()


def test_the_drivers_functions_have_all_their_spellings():
    driver = ctypes.CDLL(_libcuda.__file__)
    for name in ("cuInit", "cuMemAlloc_v2", "cuLaunchKernel_ptsz", "cuMemcpyHtoD_v2_ptds", "cuTensorMapEncodeTiled"):
        with refused("libcuda.so.1"):
            driver[name]()


def test_an_exit_for_another_reason_still_ends_the_process(fresh):
    source = f"""
        import contextlib, ctypes, torch
        library = ctypes.CDLL({fresh!r})
        with contextlib.suppress(NotImplementedError):
            library.launch_or_exit()
        library.only_exit()
    """
    assert python(source, check=False).returncode == 7


@pytest.mark.parametrize("runtime", ["static", "shared"])
def test_real_cuda_code(runtime, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    path = str(tmp_path / "kernels.so")
    command = ["nvcc", "-shared", "-O2", "-Xcompiler=-fPIC", f"-cudart={runtime}", NATIVE / "kernels.cu", "-o", path]
    subprocess.run(command, check=True)
    try:
        user = import_source(tmp_path, f"library = ctypes.CDLL({path!r}); count = library.count_cards()")
    except OSError as error:
        pytest.skip(f"needs the shared CUDA runtime, which torch's CUDA build brings: {error}")
    x = torch.zeros(4, device="cuda")
    for name in ("launch", "launch_or_exit", "clear_or_throw", "clear", "count_cards", "launch"):
        with refused(path):
            user.library[name](ctypes.c_void_p(x.data_ptr()))
    assert (user.count, user.library.add(1, 2), x.tolist()) == (0, 3, [0] * 4)


def test_the_runtime_called_directly(tmp_path):
    loaded = [line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if "libcudart" in line]
    if not loaded:
        pytest.skip("needs torch's CUDA build")
    runtime, number = ctypes.CDLL(loaded[0]), ctypes.c_int64()
    for function in (runtime.cudaMalloc, runtime.cudaGetDeviceCount, runtime.cudaMalloc):
        with refused("libcudart"):
            function(ctypes.byref(number), 8)
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    assert runtime.cudaGetErrorString(2) == b"out of memory"
    assert import_source(tmp_path, f"status = ctypes.CDLL({loaded[0]!r}).cudaFree(0)").status != 0
    with refused("libcudart"):
        import_source(tmp_path, f"ctypes.CDLL({loaded[0]!r}).cudaMemset(0, 0, 0)")

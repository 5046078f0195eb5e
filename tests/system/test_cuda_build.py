"""Compiling the CUDA kernels without a toolkit, choosing them for a card, and launching them.

NVRTC is the real one. The driver and NVML are the stand-ins in cuda_driver/, so nothing here runs
on a GPU.
"""

import importlib.metadata
import itertools
import json
import os
import re
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

from bucketred import _C
from bucketred._build import extension, images, loader, nvrtc
from support import commands

ROOT = Path(__file__).resolve().parents[2]
TYPES = ["f16", "bf16", "f32", "f64"]
KERNELS = {
    "_".join(parts)
    for parts in itertools.product(["bucketred"], ["pack", "unpack", "add"], TYPES, TYPES)
}

# What an import does for the kernels, without the seconds that torch takes.
OBTAIN = """
import json, sys
from pathlib import Path
package, cuda, csrc, cache, *cards = sys.argv[1:]
sys.path.append(package)
from _build import extension, images
extension.source_root, extension.say = lambda: Path(csrc).parent, print
found = images.obtain(cuda, Path(cache))
assert "libcuda.so" not in Path("/proc/self/maps").read_text()
reasons = [found.why_none_for(int(card)) for card in cards]
print(json.dumps([[str(path) for path in found.files.values()], reasons]))
"""


@pytest.fixture(scope="module")
def cuda():
    """Torch's version of CUDA, or beside a CPU build that of the `test` extra's NVRTC."""
    return extension.Torch.find().cuda or importlib.metadata.version("nvidia-cuda-nvrtc")


@pytest.fixture(autouse=True)
def no_list_of_architectures(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)


@pytest.fixture(scope="module")
def stand_ins(cuda, tmp_path_factory):
    """A folder with the driver, NVML, and a program that launches every kernel."""
    folder, sources = tmp_path_factory.mktemp("driver"), ROOT / "tests/cuda_driver"
    homes = (*nvrtc.pip_folders(cuda, "cuda_runtime"), *nvrtc.toolkit_folders())
    headers = next(home / "include" for home in homes if (home / "include/cuda.h").exists())
    flags = ["-std=c++20", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/csrc", f"-isystem{headers}"]
    flags.append(f"-isystem{extension.Torch.find().folder}/include")
    for name, arguments in {
        "libcuda.so.1": ["-shared", "-fPIC", sources / "driver.cpp"],
        "libnvidia-ml.so.1": ["-shared", "-fPIC", sources / "nvml.cpp"],
        "launch": [sources / "launch.cpp", ROOT / "csrc/kernels/cuda_module.cpp"],
    }.items():
        command = [*extension.find_compiler().split(), *flags, *arguments, "-ldl", "-pthread"]
        subprocess.run([*command, "-o", folder / name], check=True, timeout=300)
    return folder


@pytest.fixture
def small_csrc(tmp_path):
    """Sources with one empty kernel, which compiles in a moment."""
    shutil.copytree(ROOT / "csrc/kernels", tmp_path / "csrc/kernels")
    (tmp_path / "csrc/kernels/cuda.cu").write_text('extern "C" __global__ void nothing() {}\n')
    return tmp_path / "csrc"


@pytest.fixture
def host(cuda, stand_ins, small_csrc, tmp_path):
    """Returns the images of a host with those cards, its reasons for each, and what it said."""

    def obtain(*cards, ask=None, cuda=cuda, cache=tmp_path / "cache", **variables):
        result = commands.python(
            *["-c", OBTAIN, extension.PACKAGE, cuda, small_csrc, cache, *(ask or cards)],
            CARDS=" ".join(map(str, cards)),
            LD_LIBRARY_PATH=str(stand_ins),
            **variables,
        )
        assert result.returncode == 0, result.stderr
        *said, last = result.stdout.splitlines()
        paths, reasons = json.loads(last)
        return [compiled_for(Path(path)) for path in paths], reasons, "\n".join(said)

    return obtain


def compiled_for(path):
    """By the file's contents, and not by its name."""
    data = path.read_bytes()
    if not data.startswith(b"\x7fELF"):
        return "PTX " + re.search(rb"\.target (sm_\w+)", data)[1].decode()
    (flags,) = struct.unpack_from("<I", data, 48)
    return f"sm_{(flags if data[8] < 8 else flags >> 8) & 0xFF}"  # Byte 8 is the ABI's version.


def launch(stand_ins, card):
    variables = {**os.environ, "CARDS": f"70 {card}", "LD_LIBRARY_PATH": str(stand_ins)}
    command = [stand_ins / "launch", "1"]
    return subprocess.run(
        command, env=variables, check=True, capture_output=True, text=True, timeout=60
    ).stdout


def test_the_real_kernels_compile_and_are_what_the_launcher_expects(
    cuda, stand_ins, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "Turing")
    found = images.obtain(cuda, tmp_path, werror=True)
    cubin, ptx = found.files.values()
    assert [compiled_for(cubin), compiled_for(ptx)] == ["sm_75", "PTX sm_75"]
    output, text = launch(stand_ins, 80), ptx.read_text()
    assert set(re.findall(r"finds (\w+)", output)) == KERNELS
    assert set(re.findall(r"\.text\.(\w+)", cubin.read_text("latin-1"))) == KERNELS
    size = re.search(r"an argument of (\d+) bytes", output)[1]
    entries = re.findall(r"\.entry (\w+)\(\s*\.param \.align 8 \.b8 \w+\[(\d+)\]\s*\)", text)
    assert set(entries) == {(name, size) for name in KERNELS}
    # It rounds as the CPU does, and no thread has a copy of the argument.
    assert "fma." not in text and ".local" not in text


@pytest.mark.parametrize(("card", "image"), [(80, "for 80"), (89, "for 86"), (121, "for 100")])
def test_each_kernel_is_launched_in_its_devices_context_on_the_stream_given(stand_ins, card, image):
    output = launch(stand_ins, card)
    assert re.findall(r"device (\d) loads (.*)", output) == [("1", image)]
    assert re.findall(r"device (\d) launches on (.*)", output) == [("1", "0x5150")] * 2 * 48
    assert "48 right" in output
    assert output.rindex("finds") < output.index("launches")


@pytest.mark.parametrize(
    ("card", "words"),
    [(90, "c.ptx: cuModuleLoadData returned CUDA error 222 (the PTX is too new)")]
    + [(75, "no image for sm_75"), ("", "cuDeviceGet returned CUDA error 101")],
)
def test_a_load_that_fails_gives_the_drivers_reason(stand_ins, card, words):
    assert f"threw: {words}" in launch(stand_ins, card)


@pytest.mark.skipif(not extension.Torch.find().cuda, reason="needs a CUDA build of torch")
def test_an_import_hands_its_kernels_to_the_driver_only_when_they_are_needed(stand_ins):
    program = """
import torch, bucketred
print("imported", flush=True)
print([bucketred._C.is_fused(torch.device("cuda", index)) for index in range(2)])
print(bucketred._C.cuda_failure(1))
"""
    result = commands.python("-c", program, CARDS="90 61", LD_LIBRARY_PATH=str(stand_ins))
    before, _, after = result.stdout.partition("imported")
    assert "cuInit" not in before and "device 0 loads a cubin" in after, result.stderr
    assert "[True, False]" in after and "no image for sm_61" in after


@pytest.mark.parametrize(
    "text",
    ["8.0", "7.5;8.6+PTX", "8.0 9.0a 12.0+PTX", "9.0a+PTX;9.0", "Ampere;Hopper", "Ampere+Tegra"]
    + ["Blackwell", "Turing Ada", "Pascal;Volta+Tegra;Blackwell+Tegra"],
)
def test_a_list_of_architectures_means_what_it_means_to_torch(text, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    theirs = [flag.rpartition("code=")[2] for flag in cpp_extension._get_cuda_arch_flags()]
    assert sorted(map(str, images.parse(text))) == sorted(theirs)


@pytest.mark.parametrize("text", ["90", "sm_90", "8.0,9.0", "9.0+ptx", "hopper", "8.0;native"])
def test_a_list_with_nonsense_raises_before_anything_is_compiled(text, cuda, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", text)
    with pytest.raises(ImportError, match='TORCH_CUDA_ARCH_LIST is .*as in "8.0;9.0.PTX"'):
        images.obtain(cuda, tmp_path)
    assert not list(tmp_path.iterdir())


def test_hosts_that_share_a_cache_each_get_the_images_of_their_own_cards(host):
    assert host(75)[:2] == (["sm_75"], [None])
    assert host(90, 0, 86, 90, ask=[86, 90])[:2] == (["sm_90", "sm_86"], [None, None])
    assert host(80, TORCH_CUDA_ARCH_LIST="native")[0] == ["sm_80"]
    assert host(89, TORCH_CUDA_ARCH_LIST=" ") == (["sm_86", "sm_80"], [None], "")
    assert host(75) == (["sm_75"], [None], "")


def test_a_host_without_cards_compiles_for_all_from_t4_to_blackwell(host, cuda):
    if 120 not in nvrtc.Nvrtc.find(cuda).capabilities():
        pytest.skip("this CUDA is older than Blackwell")
    assert host()[0] == ["sm_120", "sm_100", "sm_90", "sm_80", "sm_75", "PTX sm_75"]
    cards = {75: 75, 80: 80, 86: 80, 89: 80, 90: 90, 100: 100, 103: 100, 120: 120, 121: 120}
    for card, cubin in cards.items():
        assert host(card) == ([f"sm_{cubin}", "PTX sm_75"], [None], "")


def test_the_list_decides_whatever_cards_are_present_or_cached(host):
    host(90)
    found, (ampere, hopper), said = host(86, 90, TORCH_CUDA_ARCH_LIST="6.1 8.0 99.9")
    assert found == ["sm_80"] and ampere is None
    assert "leaves out this card. Add 9.0 to it" in hopper
    assert "leaving out sm_61" in said and "leaving out sm_999" in said
    assert host(90, TORCH_CUDA_ARCH_LIST="8.0+PTX")[:2] == (["sm_80", "PTX sm_80"], [None])


def test_a_card_that_is_newer_than_the_compiler_gets_ptx(host, cuda):
    newest = max(nvrtc.Nvrtc.find(cuda).capabilities())
    assert host(250)[:2] == ([f"PTX sm_{newest}"], [None])
    assert str(images.best_for(103, [75, 90, 100, 120])) == "sm_100"


def test_ranks_that_import_together_compile_each_image_once(host):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(host, [90] * 4))
    assert all(found == ["sm_90"] for found, _, _ in results)
    assert sum("compiling the CUDA kernels for sm_90" in said for _, _, said in results) == 1


@pytest.mark.parametrize("has_checksums", [True, False])
def test_truncated_images_are_compiled_again(host, has_checksums, tmp_path):
    whole = host(90, TORCH_CUDA_ARCH_LIST="9.0+PTX")[0]
    for path in [] if has_checksums else tmp_path.glob("cache/*/*.crc32"):
        path.unlink()
    assert host(90, TORCH_CUDA_ARCH_LIST="9.0+PTX") == (whole, [None], "")
    files = [*tmp_path.glob("cache/*/*.cubin"), *tmp_path.glob("cache/*/*.ptx")]
    before = [path.read_bytes() for path in files]
    for path in files:
        os.truncate(path, path.stat().st_size - 8)
    assert host(90, TORCH_CUDA_ARCH_LIST="9.0+PTX")[:2] == (whole, [None])
    assert len(files) == 2 and [path.read_bytes() for path in files] == before


@pytest.mark.parametrize("kills", [1, 2])
def test_a_compiler_that_is_killed_is_tried_again(kills, cuda, small_csrc, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    run, deaths = subprocess.run, [["sh", "-c", "kill -9 $$"]] * kills
    monkeypatch.setattr(
        subprocess,
        "run",
        lambda words, **options: run(deaths.pop() if deaths else words, **options),
    )
    monkeypatch.setattr(extension, "source_root", lambda: small_csrc.parent)
    assert bool(images.obtain(cuda, tmp_path).files) == (kills == 1)
    assert images.obtain(cuda, tmp_path).why_none_for(90) is None


def test_an_edit_to_any_file_that_the_kernels_include_compiles_them_again(host, small_csrc):
    included, left = set(), ["cuda.cu"]
    while left:
        included.add(name := left.pop())
        left += re.findall(r'#include "kernels/(.*)"', (ROOT / "csrc/kernels" / name).read_text())
    host(90)
    for name in included:
        with open(small_csrc / "kernels" / name, "a") as file:
            file.write("\n")
        assert "compiling" in host(90)[2], name


def test_a_card_without_kernels_is_told_the_true_reason(host, cuda, small_csrc, tmp_path):
    def reason(*cards, **options):
        found, (why,), _ = host(*cards, **options)
        assert not found
        return why

    assert "7.0 or later, not 6.1" in reason(61)
    if 70 not in nvrtc.Nvrtc.find(cuda).capabilities():
        assert re.search("compute capability 7.0, only for 7.5.* an older CUDA", reason(70))
    assert "a newer CUDA" in reason(250, TORCH_CUDA_ARCH_LIST="25.0")
    assert 'pip install "nvidia-cuda-nvrtc==99.1.*"' in reason(90, cuda="99.1")
    (tmp_path / "file").touch()
    assert "Set BUCKETRED_CACHE" in reason(90, cache=tmp_path / "file/cache")
    assert "NVML did not show this card" in host(75, ask=[90])[1][0]
    (small_csrc / "kernels/cuda.cu").write_text("#error planted\n")
    assert re.search("failed to compile the kernels for sm_90.*planted", reason(90), re.DOTALL)


def test_a_warning_fails_only_the_build_that_has_warnings_as_errors(cuda, small_csrc, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "9.0")
    (small_csrc / "kernels/cuda.cu").write_text("__global__ void kernel() { int unused; }\n")
    monkeypatch.setattr(extension, "source_root", lambda: small_csrc.parent)
    strict, lenient = (
        images.obtain(cuda, small_csrc.parent, werror=werror) for werror in (True, False)
    )
    assert "never referenced" in strict.why_none_for(90)
    assert lenient.why_none_for(90) is None


def test_the_warning_names_rocm_another_device_the_list_or_the_driver(monkeypatch):
    card = torch.device("cuda", 0)
    assert "not for xpu devices" in loader.why_no_kernels(torch.device("xpu", 0))
    found = images.Images({images.Target(90): Path("sm_90.cubin")}, {}, "9.0")
    monkeypatch.setattr(loader, "cuda_kernels", lambda: found)
    monkeypatch.setattr(_C, "cuda_failure", {0: "out of memory"}.get)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert "driver did not load the kernels: out of memory" in loader.why_no_kernels(card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    assert "Add 8.6 to it" in loader.why_no_kernels(card)
    monkeypatch.setattr(torch.version, "hip", "7.1")
    assert "for ROCm 7.1, and the kernels are for CUDA only" in loader.why_no_kernels(card)

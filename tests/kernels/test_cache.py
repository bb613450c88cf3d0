"""Compiled kernels are kept on disk by their content."""

import multiprocessing
from unittest import mock

import pytest

from torch_cudnnrnn._scan.errors import KernelError
from torch_cudnnrnn._scan.targets.cuda import nvrtc as compiler

SOURCE = 'extern "C" __global__ void run(float* x) { *x = 1; }'


@pytest.fixture(autouse=True)
def folder(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDNNRNN_CACHE", str(tmp_path / "new" / "folder"))
    return tmp_path / "new" / "folder"


@pytest.fixture
def compiles():
    with mock.patch.object(compiler, "compiled", wraps=compiler.compiled) as counted:
        yield counted


def test_each_source_and_architecture_is_compiled_once(compiles):
    recipes = [(SOURCE, 90), (SOURCE, 75), (SOURCE.replace("1", "2"), 90)]
    first, second = ([compiler.cubin_of(*recipe) for recipe in recipes] for _ in range(2))
    assert first == second and len(set(first)) == compiles.call_count == 3


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-1] + b"\7"])
def test_a_damaged_file_is_made_again(folder, compiles, damage):
    cubin = compiler.cubin_of(SOURCE, 90)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.cubin_of(SOURCE, 90) == compiler.cubin_of(SOURCE, 90) == cubin
    assert compiles.call_count == 2


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.parent.write_text("a file")
    assert compiler.cubin_of(SOURCE, 90).startswith(b"\x7fELF")


@pytest.mark.slow
def test_processes_share_the_folder(folder):
    recipes = [(SOURCE.replace("1", str(i // 4)), 90) for i in range(48)]
    with multiprocessing.get_context("spawn").Pool(4) as pool:
        found = pool.starmap(compiler.cubin_of, recipes, chunksize=1)
    assert found == [compiler.compiled(*recipe).cubin for recipe in recipes]
    assert len([*folder.iterdir()]) == 12


def test_a_failed_compile_says_why_and_leaves_nothing(folder):
    with pytest.raises(KernelError, match=r"NVRTC_ERROR_COMPILATION.*undefined"):
        compiler.cubin_of(SOURCE.replace("1", "y"), 90)
    assert not folder.exists()

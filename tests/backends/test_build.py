"""setup.py with compilers that lack something. The sources are empty, so that a build takes a moment."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from astm_fast.backends.cpu_variants import unavailable_variants
from astm_fast.bindings import extensions

ROOT = Path(__file__).parents[2]
needs_compiler = pytest.mark.skipif(not shutil.which("c++"), reason="needs a C++ compiler")


@pytest.fixture
def build(tmp_path, monkeypatch):
    """Builds with the given compiler, and gives the folder of the results, from which modules then load."""
    for name in ("setuptools", "ninja", "pybind11"):
        pytest.importorskip(name)
    shutil.copy(ROOT / "setup.py", tmp_path)
    (tmp_path / "csrc/cpu/simd").mkdir(parents=True)
    (tmp_path / "csrc/cpu/simd/kernel.cpp").touch()
    folder = tmp_path / "lib" / "astm_fast"
    monkeypatch.setenv("ASTM_FAST_EXTENSIONS", str(folder))

    def run(compiler):
        environment = os.environ | {"CXX": str(compiler), "ASTM_FAST_NO_CUDA": "1"}
        command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", "lib"]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
        return folder

    return run


def compiler_without(folder, *flags):
    script = folder / "limited-c++"
    refusals = [f'case " $* " in *" {flag} "*) echo "no {flag}" >&2; exit 1;; esac' for flag in flags]
    script.write_text("\n".join(["#!/bin/sh", *refusals, 'exec c++ "$@"']))
    script.chmod(0o755)
    return script


def why_not_built():
    return extensions._load.__wrapped__("_cpu")


def test_without_a_compiler_the_build_succeeds_and_keeps_the_reason(build):
    build("no-such-compiler")
    assert "no C++ compiler was found (`no-such-compiler`" in why_not_built()


@needs_compiler
@pytest.mark.skipif(sys.platform != "linux", reason="on macOS, OpenMP comes from the process")
def test_a_compiler_without_openmp_is_told_how_to_get_it(build, tmp_path):
    build(compiler_without(tmp_path, "-l:libgomp.so.1", "-fopenmp"))
    assert "finds no OpenMP library (no -fopenmp)" in why_not_built()
    assert "apt install libomp-dev" in why_not_built()


@needs_compiler
@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has variants with flags of their own")
def test_an_old_compiler_leaves_out_only_the_variant_that_it_cannot_build(build, tmp_path):
    folder = build(compiler_without(tmp_path, "-mavx512bf16"))
    reasons = json.loads((folder / "_cpu.json").read_text())
    built = {"baseline", "avx2", "avx512", "baseline_bf16"}
    assert {name for name in reasons if not (reasons[name] or name.endswith("_dot"))} == built
    assert {file.parent.name for file in tmp_path.rglob("kernel.o")} == built
    assert "no -mavx512bf16" in reasons["avx512_bf16"]
    assert list(folder.glob("_cpu*.so"))


def test_each_variant_that_cannot_run_has_its_reason(tmp_path, monkeypatch):
    module = SimpleNamespace(__file__=tmp_path / "_cpu.so", baseline=object())
    monkeypatch.setattr(extensions, "load", lambda name: module)
    assert unavailable_variants() == {}
    (tmp_path / "_cpu.json").write_text(json.dumps({"baseline": None, "avx2": None, "avx512": "too old"}))
    assert unavailable_variants() == {"avx2": "this processor lacks it", "avx512": "not built: too old"}


def test_only_the_runtime_starts_threads():
    """Clang would turn a parallel pragma into calls of libomp, which the module does not link."""
    sources = [file for file in (ROOT / "csrc").rglob("*") if file.is_file()]
    lines = {line.strip() for file in sources for line in file.read_text(encoding="utf-8").splitlines()}
    assert {line for line in lines if line.startswith("#pragma omp")} == {"#pragma omp simd"}

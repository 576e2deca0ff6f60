"""Builds `astm_fast._cpu` and `astm_fast._cuda` with ninja. Neither links torch.

ASTM_FAST_NO_CUDA=1 skips the CUDA module, ASTM_FAST_SANITIZE=1 builds with ASan and UBSan.
CXX, CXXFLAGS, LDFLAGS, CUDA_HOME and MAX_JOBS have their usual meanings.

Importing this file builds nothing: runtime/setup.py uses `NinjaBuild` for a `_cpu` of its own.
"""

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path(__file__).resolve().parent / "csrc"
SANITIZE = os.environ.get("ASTM_FAST_SANITIZE") == "1"

MACOS = sys.platform == "darwin"
# A cross build names its target in Python's own variable, as in _PYTHON_HOST_PLATFORM=linux-aarch64.
_TARGET = os.environ.get("_PYTHON_HOST_PLATFORM", platform.machine()).rpartition("-")[2]
MACHINE = _TARGET.lower().replace("amd64", "x86_64").replace("aarch64", "arm64")


class Variant(NamedTuple):
    """One copy of the kernels in cpu/simd: its compiler flags, and the kind of processor that it is for."""

    flags: str
    machine: str = MACHINE


AVX512 = "-mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw"
BFLOAT16 = "-DASTM_BFLOAT16 -fno-strict-aliasing"
# Baseline comes first, also in the link: of an inline function in several objects, the first copy is kept.
VARIANTS = {
    "baseline": Variant(""),
    "avx2": Variant("-mavx2 -mfma", "x86_64"),
    "avx512": Variant(AVX512, "x86_64"),
    "neon": Variant("", "arm64"),
    "baseline_bf16": Variant(f"{BFLOAT16} -O1"),  # only for tests, so it is built in haste
    "avx512_bf16": Variant(f"{BFLOAT16} {AVX512} -mavx512bf16", "x86_64"),
    # Only cpu/simd/dot, which joins the variant that the name starts with.
    "avx2_dot": Variant("-mavx2 -mfma -mavxvnni", "x86_64"),
    "avx512_dot": Variant(f"{AVX512} -mavx512vnni", "x86_64"),
    "neon_dot": Variant("-march=armv8.2-a+dotprod", "arm64"),
}

NVCC_TARGETS = (
    "-gencode arch=compute_75,code=compute_75 -gencode arch=compute_80,code=sm_80 "
    "-gencode arch=compute_90,code=sm_90 -gencode arch=compute_90,code=compute_90"
)

# What to compile: the source, its object's name, and the command without its inputs and outputs.
Unit = tuple[Path, str, str]


class NotBuilt(Exception):
    """A tool is missing or a module is switched off, which never fails a build."""


def cxx() -> str:
    command = os.environ.get("CXX", "c++")
    if os.name != "posix" or not shutil.which(shlex.split(command)[0]):
        raise NotBuilt(f"no C++ compiler was found (`{command}`; GCC or Clang on Linux or macOS is needed)")
    return command


def nvcc() -> str:
    if os.environ.get("ASTM_FAST_NO_CUDA") == "1" or SANITIZE:
        raise NotBuilt("ASTM_FAST_NO_CUDA or ASTM_FAST_SANITIZE was set")
    home = os.environ.get("CUDA_HOME")
    found = shutil.which(f"{home}/bin/nvcc" if home else "nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    if not found:
        raise NotBuilt("nvcc was not found")
    return shlex.quote(found)


def host_compile() -> str:
    system = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    checks = "-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer"
    return " ".join(
        [
            cxx(),
            "-std=c++17 -fPIC -fvisibility=hidden -Wall -Wextra -Wno-psabi",
            "-ffp-contract=fast -fno-math-errno -fno-trapping-math",
            f"-O1 -g1 {checks}" if SANITIZE else "-O3 -DNDEBUG",
            shlex.join([f"-I{CSRC}", *system]),
            os.environ.get("CXXFLAGS", ""),
        ]
    )


def compiler_error(flags: str) -> str | None:
    """The compiler's first error if it cannot make an empty library with these flags, and otherwise None."""
    command = [cxx(), "-fPIC -shared", flags, os.environ.get("CXXFLAGS", ""), os.environ.get("LDFLAGS", "")]
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "empty.cpp")
        source.touch()
        files = [source, "-o", source.with_suffix(".so")]
        done = subprocess.run([*shlex.split(" ".join(command)), *files], capture_output=True, text=True)
    return (done.stderr.strip().partition("\n")[0] or "it gives no reason") if done.returncode else None


def openmp_library() -> str:
    """The link flags that supply the threads: the library that PyTorch uses if possible, to share them."""
    for flags in ["-lomp"] if MACOS else ["-Wl,--no-as-needed -l:libgomp.so.1", "-fopenmp"]:
        if not (error := compiler_error(flags)):
            return f"{flags} -pthread"
    raise NotBuilt(
        f"`{cxx()}` finds no OpenMP library ({error}). Install GCC's libgomp or Clang's libomp, as with "
        "`apt install libgomp1`, `apt install libomp-dev` or `brew install libomp`, and then install again"
    )


def cpu_recipe(variants: list[str], threads: str | None) -> tuple[list[Unit], str]:
    """cpu/*.cpp once, cpu/simd/*.cpp once for each of these variants, and the link command.

    `threads` are the link flags that supply OpenMP. With None, the kernels run on the calling thread.
    """
    has = [*variants, *["threads"] * (threads is not None)]
    common = " ".join([host_compile(), "-fopenmp-simd", *(f"-DASTM_HAS_{name.upper()}" for name in has)])
    units = [(source, source.stem, common) for source in sorted(CSRC.glob("cpu/*.cpp"))]
    units += [
        (
            source,
            f"{name}/{source.stem}",
            f"{common} -DASTM_ISA={name.removesuffix('_dot')} {VARIANTS[name].flags}",
        )
        for name in variants
        for source in sorted(CSRC.glob("cpu/simd/dot/*.cpp" if name.endswith("_dot") else "cpu/simd/*.cpp"))
        if not (name.endswith("_bf16") and source.stem == "high_order_features")  # which has no product
    ]
    sanitizers = "-fsanitize=address,undefined" if SANITIZE else ""
    python = "-undefined dynamic_lookup" if MACOS else ""  # its symbols come from the process
    link = [cxx(), "-shared", python, threads or "", sanitizers, os.environ.get("LDFLAGS", "")]
    return units, " ".join(link)


def cuda_recipe() -> tuple[list[Unit], str]:
    """nvcc links, with a static runtime, so that the module imports on a machine without a GPU."""
    device = f"{nvcc()} -std=c++17 -O3 {NVCC_TARGETS} -Xcompiler -fPIC,-fvisibility=hidden"
    commands = {".cpp": host_compile(), ".cu": f"{device} {shlex.quote(f'-I{CSRC}')}"}
    sources = sorted(path for path in CSRC.glob("cuda/*") if path.suffix in commands)
    units = [(source, source.name, commands[source.suffix]) for source in sources]
    return units, f"{nvcc()} -shared -cudart static {NVCC_TARGETS}"


def run_ninja(folder: Path, units: list[Unit], link: str) -> Path:
    """Brings `folder`/module.so up to date."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "build.ninja", "w", encoding="utf-8") as file:
        writer = ninja.Writer(file)
        writer.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", "$in", depfile="$out.d", deps="gcc")
        writer.rule("link", "$tool $in -o $out", "link")
        for source, name, tool in units:
            writer.build(f"{name}.o", "compile", str(source), variables={"tool": ninja.escape(tool)})
        objects = [f"{name}.o" for _, name, _ in units]
        writer.build("module.so", "link", objects, variables={"tool": ninja.escape(link)})
    program = shutil.which("ninja") or os.path.join(ninja.BIN_DIR, "ninja")
    jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
    subprocess.run([program, "-C", folder, "-j", jobs], check=True)
    return folder / "module.so"


class NinjaBuild(build_ext):
    """An install survives a failed build and keeps the reason in `<module>.txt`, for the first use to tell.

    `_cpu.json` lists every variant of the CPU kernels, with the reason if it is left out.
    Run by hand, `build_ext` stops at a compiler error in `_cpu`.
    """

    objects = CSRC.parent / "build"  # not `build_temp`, which an editable install throws away

    def run(self) -> None:
        variant = f"{sysconfig.get_platform()}-{sys.implementation.cache_tag}{'-sanitized' * SANITIZE}"
        self.folder = self.objects / f"temp.{variant}"
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "lock", "w") as lock:
            if os.name == "posix":
                import fcntl

                fcntl.flock(lock, fcntl.LOCK_EX)  # two builds in one checkout take turns
            for extension in self.extensions:
                self.build_extension(extension)

    def why_left_out(self, name: str) -> str | None:
        """Why this variant is not built here, or None if it is."""
        if VARIANTS[name].machine != MACHINE:
            return f"it is for {VARIANTS[name].machine} processors"
        error = compiler_error(VARIANTS[name].flags)
        return error and f"it needs a newer compiler than `{cxx()}` ({error})"

    def thread_flags(self) -> str | None:
        """On macOS, OpenMP's symbols come from the process, where torch has loaded its own libomp."""
        return "" if MACOS else openmp_library()

    def build_cpu(self, target: Path) -> Path:
        if error := compiler_error("-std=c++17"):
            raise NotBuilt(f"`{cxx()}` cannot build C++17 ({error})")
        reasons = {name: self.why_left_out(name) for name in VARIANTS}
        recipe = cpu_recipe([name for name in reasons if not reasons[name]], self.thread_flags())
        built = run_ninja(self.folder / "_cpu", *recipe)
        target.with_name("_cpu.json").write_text(json.dumps(reasons), encoding="utf-8")
        return built

    def build_extension(self, ext: Any) -> None:
        name = ext.name.rpartition(".")[2]
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        reason = target.with_name(f"{name}.txt")
        by_hand = "build_ext" in self.distribution.commands
        try:
            built = (
                self.build_cpu(target) if name == "_cpu" else run_ninja(self.folder / name, *cuda_recipe())
            )
        except (NotBuilt, subprocess.CalledProcessError) as error:
            skipped = isinstance(error, NotBuilt)
            if by_hand and not skipped and name == "_cpu":
                raise SystemExit(f"building {ext.name} failed") from None
            why = str(error) if skipped else "compiling it failed (`pip install -v` shows the errors)"
            self.warn(f"{ext.name} is not built: {why}")
            if not (by_hand and skipped):
                target.unlink(missing_ok=True)
            if not target.exists():
                reason.write_text(why, encoding="utf-8")
        else:
            # A rename, so that a process that has the old module loaded keeps running.
            os.replace(shutil.copy2(built, target.with_suffix(".new")), target)
            reason.unlink(missing_ok=True)


if __name__ == "__main__":
    setup(
        # astm_fast/kernels is a link to kernels/, so that a checkout imports and type-checks like an install.
        packages=sorted({*find_packages(include=["astm_fast", "astm_fast.*"]), "astm_fast.kernels"}),
        package_dir={"astm_fast.kernels": "kernels"},
        ext_modules=[Extension(f"astm_fast.{name}", [], optional=True) for name in ("_cpu", "_cuda")],
        cmdclass={"build_ext": NinjaBuild},
    )

"""Packages `astm-fast-runtime`: the part of ../astm_fast that runs an export, built by ../setup.py's code."""

import re
import runpy
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_py import build_py
from setuptools.errors import CompileError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent
if not (ROOT / "csrc").is_dir():
    sys.exit("the runtime is built within a clone of astm-fast, by `pip install ./runtime` or `pip wheel`")

full: Any = SimpleNamespace(**runpy.run_path(str(ROOT / "setup.py")))
contents: Any = SimpleNamespace(**runpy.run_path(str(HERE / "contents.py")))
MODULES = contents.modules()
# Later releases bring pydantic, whose 10 MB take the install over 100 MB.
SMALL_TYPER = "typer<0.29"


class RuntimeModules(build_py):
    def run(self) -> None:
        shutil.rmtree(self.build_lib, ignore_errors=True)  # an earlier build may have held other modules
        super().run()

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        return [
            (package, module, file)
            for _, module, file in super().find_package_modules(package, package_dir)
            if f"{package}.{module}".removesuffix(".__init__") in MODULES
        ]


class RuntimeKernels(full.NinjaBuild):
    """No PyTorch stands in for the kernels here, or lends them its threads."""

    objects = HERE / "build"

    def why_left_out(self, name: str) -> str | None:
        # An export has no bfloat16, and runs on the best instruction set. Every arm64 processor has NEON.
        if name.endswith("_bf16") or (name == "baseline" and full.MACHINE == "arm64"):
            return "astm-fast-runtime has no use for it"
        return super().why_left_out(name)

    def thread_flags(self) -> str | None:
        try:
            return full.openmp_library()
        except full.NotBuilt as error:
            self.warn(f"the kernels will run on one thread: {error}")
            return None

    def build_extension(self, ext: Any) -> None:
        super().build_extension(ext)
        reason = Path(self.get_ext_fullpath(ext.name)).with_name("_cpu.txt")
        if reason.exists():
            raise CompileError(f"the runtime needs its C++ kernels, but {reason.read_text(encoding='utf-8')}")


def among(requirements: list[str], *names: str) -> list[str]:
    """The requirement for each of these libraries, with its bounds."""
    by_name = {re.split(r"[^\w-]", requirement)[0]: requirement for requirement in requirements}
    return [by_name[name] for name in names]


if __name__ == "__main__":
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    # The full package has Pillow anyway; here only an overlay needs it.
    video = [*project["optional-dependencies"]["video"], *among(project["dependencies"], "pillow")]
    setup(
        name="astm-fast-runtime",
        version=runpy.run_path(str(ROOT / "astm_fast" / "__init__.py"))["__version__"],
        description="Runs astm-fast's exported action recognizers, without PyTorch",
        python_requires=project["requires-python"],
        install_requires=[*among(project["dependencies"], *contents.LIBRARIES.values()), SMALL_TYPER],
        extras_require={"video": video, "formats": project["optional-dependencies"]["formats"]},
        entry_points={"console_scripts": [f"{name} = {call}" for name, call in project["scripts"].items()]},
        packages=sorted(name for name in MODULES if ROOT.joinpath(*name.split(".")).is_dir()),
        package_dir={"astm_fast": "../astm_fast"},
        ext_modules=[Extension("astm_fast._cpu", [])],
        cmdclass={"build_py": RuntimeModules, "build_ext": RuntimeKernels},
    )

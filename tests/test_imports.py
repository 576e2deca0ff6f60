"""Imports point one way, and the paths that released docs have shown stay valid."""

import ast
import graphlib
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import astm_fast.kernels

PACKAGE = Path(astm_fast.__file__).parent
KERNELS = Path(astm_fast.kernels.__path__[0])
# Each may import only those before it.
LAYERS = [
    *("files", "devices", "distributed", "layouts", "bindings", "kernels", "backends", "ops", "nn", "models"),
    *("testing", "data", "video", "runs", "checkpoint", "engines", "inference", "evaluation"),
    *("repetitions", "export", "training", "sklearn", "report", "cli", "__main__"),
]
# Within data/, making batches and reading files know nothing of each other.
APART = [("data.pipeline", "data.readers"), ("data.pipeline", "data.loading")]

RELEASED = {
    "astm_fast": "Recognizer create_model list_models train use_backend ops report training",
    "astm_fast.backends.cpu": "active_isa pool_usage release_memory supported_isas",
    "astm_fast.data": "Clip ClipStore NobodyError as_clip list_clips load_clips open_dataset prepare "
    "read_clip",
    "astm_fast.data.augmentation": "Augmentation",
    "astm_fast.data.batches": "Batcher",
    "astm_fast.data.preprocessing": "Preprocessing preprocess",
    "astm_fast.data.synthetic": "synthetic_clips",
    "astm_fast.inference.export": "Pipeline export export_program",
    "astm_fast.layouts": "get_layout",
    "astm_fast.models": "AGCN ASTMNet EMSAGCN MBAGCN STGCN count_flops freeze",
    "astm_fast.nn": "ASGM TMGM AdaptiveGraphConv Block MaskedGraphConv TemporalConv synchronize_norms",
    "astm_fast.ops": "adaptive_graph graph_aggregate high_order_features temporal_branches",
    "astm_fast.report": "adaptive_graphs class_accuracy clip_gif clip_svg confusion_matrix learning_curves "
    "robustness static_graphs strongest_links write_report",
    "astm_fast.training": "Run TrainingStep evaluate load_checkpoint save_checkpoint",
    "astm_fast.training.metrics": "confusion_matrix",
}


def source_files():
    """Each module's file, by its name within the package. In a checkout, kernels/ lies outside it."""
    files = {file.relative_to(PACKAGE): file for file in PACKAGE.rglob("*.py")}
    files |= {Path("kernels", file.name): file for file in KERNELS.glob("*.py")}
    names = {".".join(path.with_suffix("").parts): file for path, file in files.items()}
    return {name.removesuffix(".__init__"): file for name, file in names.items() if name != "__init__"}


def imported_by(file, modules):
    """Every import counts, wherever it stands: in a function too, or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{file} has a relative import"
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for path in paths:
            package, _, name = path.partition(".")
            if package != "astm_fast" or name in ("__version__", "NEEDS_FULL_PACKAGE", "_cpu", "_cuda"):
                continue
            module = name if name in modules else name.rpartition(".")[0]
            assert module in modules, f"{file} takes {path} from the top level, which imports everything"
            yield module


@pytest.fixture(scope="module")
def imports():
    modules = source_files()
    found = {name: set(imported_by(file, modules)) for name, file in modules.items()}
    # inference.export is only another name for the layer above. No module may import it.
    del found["inference.export"]
    assert not any("inference.export" in imported for imported in found.values())
    return found


def test_no_import_closes_a_circle(imports):
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_imports_point_down_the_layers(imports):
    def layer(module):
        return LAYERS.index(module.partition(".")[0])

    assert [(it, other) for it in imports for other in imports[it] if layer(other) > layer(it)] == []


@pytest.mark.parametrize("pair", APART)
def test_reading_and_batching_stay_apart(pair, imports):
    for one, other in (pair, pair[::-1]):
        found = {module for it in imports if it.startswith(one) for module in imports[it]}
        assert [module for module in found if module.startswith(other)] == []


def test_the_kernels_are_among_the_modules(imports):
    assert "kernels.interface" in imports["kernels.temporal_conv"]


def test_a_clone_without_symbolic_links_imports_the_kernels(tmp_path):
    shutil.copytree(PACKAGE, tmp_path / "astm_fast", ignore=shutil.ignore_patterns("kernels", "*.so"))
    shutil.copytree(KERNELS, tmp_path / "kernels")
    (tmp_path / "astm_fast" / "kernels").write_text("../kernels")  # what Git makes of the link
    script = "from astm_fast.kernels import tiles; assert tiles.table(); print(tiles.__file__)"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert Path(found.strip()).samefile(tmp_path / "kernels" / "tiles.py")


def test_each_job_loads_only_what_it_needs():
    script = """
import sys
import astm_fast.cli, astm_fast.data
astm_fast.report.clip_gif, astm_fast.report.explanation_gif
assert "torch" not in sys.modules
astm_fast.Recognizer, astm_fast.register_model
assert "astm_fast.training" not in sys.modules
astm_fast.training.metrics.confusion_matrix
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=PACKAGE.parent)


@pytest.mark.parametrize("module", RELEASED)
def test_released_import_paths_still_work(module):
    assert [
        name for name in RELEASED[module].split() if not hasattr(pkgutil.resolve_name(module), name)
    ] == []

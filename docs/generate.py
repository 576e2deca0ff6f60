"""Writes the references of the Python API, the commands and the settings, from the code.

    python docs/generate.py

It prints no type and uses none of Typer's formatting, so the pages depend neither on the versions of Python
and Typer nor on the terminal. tests/test_references.py runs the examples.
"""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import typer

from astm_fast.cli import app
from astm_fast.data.augmentation import Augmentation
from astm_fast.training.recipes import RECIPES
from astm_fast.training.settings import ModelOptions, Settings

FOLDER = Path(__file__).parent / "reference"

# By topic, and then by the module that users import them from. Each needs an example in its docstring.
ENTRY_POINTS = {
    "Predict": {
        "astm_fast": """Recognizer Recognizer.load Recognizer.predict Recognizer.predict_batch
            Recognizer.timeline Recognizer.stream Recognizer.explain Recognizer.embed Recognizer.graphs
            Recognizer.with_class Recognizer.save""",
        "astm_fast.inference": "Prediction Segment Stream Stream.push LivePrediction Event Explanation",
    },
    "Count": {
        "astm_fast": "find_repetitions RepetitionCounter",
        "astm_fast.repetitions": "Repetition",
    },
    "Train and evaluate": {
        "astm_fast": "train",
        "astm_fast.training": "Run Epoch calibrate make_run TrainingStep load_checkpoint save_checkpoint",
        "astm_fast.evaluation": "evaluate compare",
        "astm_fast.sklearn": "SkeletonClassifier",
    },
    "Ship": {
        "astm_fast.export": "export export_program Pipeline",
        "astm_fast.runs": "load_spec",
    },
    "Data": {
        "astm_fast.data": """Clip read_clip as_clip save_clip list_clips register_reader load_clips prepare
            ReadOptions ClipStore open_dataset""",
        "astm_fast.data.synthetic": "synthetic_clips synthetic_recordings",
        "astm_fast.data.preprocessing": "preprocess",
        "astm_fast.data.batches": "Batcher",
    },
    "Layouts": {
        "astm_fast": "Layout",
        "astm_fast.layouts": "get_layout map_joints",
    },
    "Video": {
        "astm_fast.video": """read_video PoseOptions register_estimator Camera write_overlay keypoints_of
            write_keypoints""",
    },
    "Models": {
        "astm_fast": "create_model list_models register_model",
        "astm_fast.models": """Model ASTMNet STGCN CTRGCN STGCNpp AGCN EMSAGCN MBAGCN PoseTCN PoseRocket
            freeze count_flops""",
        "astm_fast.testing": "check_module",
    },
    "Modules": {
        "astm_fast.nn": """Block Spatial ASGM MaskedGraphConv AdaptiveGraphConv ChannelGraphConv
            LearnedGraphConv TMGM TemporalConv FourBranches SixBranches Projection SqueezeExcite
            synchronize_norms""",
    },
    "Ops": {
        "astm_fast.ops": """graph_aggregate adaptive_graph channel_graph temporal_conv temporal_branches
            high_order_features""",
        "astm_fast": "use_backend",
    },
    "Reports": {
        "astm_fast.report": """write_report learning_curves class_accuracy confusion_matrix robustness
            static_graphs adaptive_graphs strongest_links clip_gif clip_svg explanation_gif
            TrainingExamples""",
    },
}

TOPIC_INTROS = {
    "Video": "These need the extra `astm-fast[video]`.",
    "Modules": "They take and return `(B, T, V, C)`, with the channels last. `B` counts *bodies*: one person "
    "of one clip.\nA temporal module with a `stride` leaves `ceil(T / stride)` frames.",
    "Ops": "The functions under the modules, with gradients. Each runs on the kernels of its input's device, "
    "and raises\n`ValueError` for shapes that do not fit. `K` counts a graph's subsets, or kinds of edge.",
    "Reports": "The functions that draw a chart return a matplotlib `Figure`.",
}

API_INTRO = """# Python API

In shapes, `N` counts clips, `M` people, `T` frames, `V` joints and `C` channels: 2 or 3 coordinates, and
perhaps a confidence. A *layout* says which joints a skeleton has and how they connect. A *run* is the folder
that training writes, and its *members* are the models whose logits it averages.

The tests run every example. Each assumes `import numpy as np`, `import torch`, `import astm_fast`, the import
of the name that it shows, and a folder with these files, which are all synthetic:

| file | holds |
|---|---|
| `clips/` | a folder of keypoint files for each of the classes `kick`, `squat` and `wave` |
| `run/`, `model.astm` | a very small model that was trained on them, and its export |
| `wave.npy` | a new clip of a wave: `(T, 20, 3)`, on the layout `kinect20` |
| `session.npy` | a recording in which someone waves and then kicks |
| `squats.npy` | five squats: `(220, 17, 2)`, on the layout `coco17` |
| `exercise.mp4`, `videos/` | a video of three repetitions, and a folder with a copy |

Where an example needs MediaPipe or OpenCV, its test has a stand-in.
"""

COMMANDS_INTRO = """# Commands

`astm-fast COMMAND --help` prints the same text, and `astm-fast --version` the version.
`python -m astm_fast` is another name for `astm-fast`.
"""

SETTINGS_INTRO = """# Training settings

A setting is a keyword of [`train`](api.md#train), a key in the YAML file of `--config`, or `--set KEY=VALUE`.
The common ones also have [flags](commands.md#train). Later sources win: the defaults, the recipe, the file,
`--set`, flags. An unknown key is an error that suggests the nearest one.

```sh
astm-fast train DATA --out run --config my.yaml --set mirror=0 --epochs 20
```

A *chosen* setting follows from the training data, unless you or the recipe give it. The run prints its
choices. Its `settings.yaml` lists every key, and is a valid `--config`.
"""

# A title such as "Args:", and the indented lines below it.
_SECTION = re.compile(r"^([A-Z][\w ]*):\n((?:    .*\n|\n(?=    ))+)", re.MULTILINE)
_LISTS = {"Args": "argument", "Attributes": "attribute", "Methods": "method", "Raises": "raises"}


def entry_points(topic: str | None = None) -> list[tuple[str, str]]:
    """The module and the name of each, in one topic or in all."""
    topics = [ENTRY_POINTS[topic]] if topic else ENTRY_POINTS.values()
    return [(module, name) for one in topics for module, names in one.items() for name in names.split()]


def docstring(module: str, name: str) -> str:
    """Its own: one that a class or a method inherits speaks of something else."""
    return inspect.cleandoc(pkgutil.resolve_name(f"{module}:{name}").__doc__ or "")


def _sections(text: str) -> Iterator[tuple[str, str]]:
    """A docstring's parts with their titles. Plain paragraphs have the title ""."""
    first, *rest = _SECTION.split(text + "\n")
    yield "", first.strip()
    for title, body, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        yield title, textwrap.dedent(body).strip()
        if after.strip():
            yield "", after.strip()


def _items(body: str) -> dict[str, str]:
    """The lines `name: meaning` of a section, which may go on in indented lines."""
    items = (" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body))
    return {name: meaning for name, _, meaning in items}


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    # Within code, GitHub wants a bar escaped and MkDocs does not, so no cell keeps one.
    lines = [[cell.replace("|", " or ") for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _anchor(heading: str) -> str:
    return "#" + re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _signature(module: str, name: str) -> str:
    """The import, and the call with its defaults. A class with only `Attributes` is not for users to call."""
    text, thing = docstring(module, name), pkgutil.resolve_name(f"{module}:{name}")
    lines = [] if "." in name else [f"from {module} import {name}"]
    if "\nArgs:" in text or "\nAttributes:" not in text:
        parameters = inspect.signature(thing).parameters.values()
        bare = [one.replace(annotation=one.empty) for one in parameters if one.name != "self"]
        call = f"{name}{inspect.Signature(bare)}".replace("'", '"')
        lines += textwrap.wrap(call, 88, subsequent_indent="    ", break_on_hyphens=False)
    return "\n".join(lines)


def _entry(module: str, name: str) -> Iterator[str]:
    yield f"### {name}"
    yield f"```py\n{_signature(module, name)}\n```"
    for title, body in _sections(docstring(module, name)):
        if title == "Example":
            yield f"```pycon\n{body}\n```"
        elif title in _LISTS:
            rows = [
                (f"`{key}`" if "(" in key else f"`{key.replace(', ', '`, `')}`", meaning)
                for key, meaning in _items(body).items()
            ]
            yield _table((_LISTS[title], "when" if title == "Raises" else "meaning"), rows)
        else:
            yield f"**{title}:** {body}" if title else body


def api() -> Iterator[str]:
    yield API_INTRO.strip()
    links = {
        topic: [f"[`{name}`]({_anchor(name)})" for _, name in entry_points(topic)] for topic in ENTRY_POINTS
    }
    yield _table(("topic", "names"), [(topic, ", ".join(names)) for topic, names in links.items()])
    for topic in ENTRY_POINTS:
        yield f"## {topic}\n\n{TOPIC_INTROS.get(topic, '')}".strip()
        for module, name in entry_points(topic):
            yield from _entry(module, name)


def _placeholder(parameter: Any, hint: Any) -> str:
    """What stands for an option's value. Typer's own words for the types change between its releases."""
    kinds = {hint, *get_args(hint)}
    words = [word for kind, word in ((int, "N"), (float, "NUMBER"), (Path, "PATH")) if kind in kinds]
    return parameter.metavar or next(iter(words), "TEXT")


def _command(name: str, command: Any) -> Iterator[str]:
    declared = inspect.signature(command.callback, eval_str=True).parameters
    usage, rows = [f"astm-fast {name}"], []
    for parameter in command.params:
        # Some releases of Typer lose an argument's help, so it comes from the annotation.
        hint, info = get_args(declared[parameter.name].annotation)
        if parameter.param_type_name == "argument":
            spelled = (parameter.metavar or parameter.name.upper()) + "..." * (parameter.nargs == -1)
            usage.append(spelled if parameter.required else f"[{spelled}]")
            spelled = f"`{spelled}`"
        else:
            value = "" if parameter.is_flag else f" {_placeholder(parameter, hint)}"
            spellings = parameter.opts + parameter.secondary_opts
            spelled = ", ".join(f"`{flag}{one}`" for flag in spellings for one in _alternatives(value))
            usage += [parameter.opts[0] + value] * parameter.required
        rows.append((spelled, _value(parameter.default or None), info.help or ""))
    yield f"## {name}"
    yield f"```text\n{' '.join(usage)}{' [OPTIONS]' * (len(rows) >= len(usage))}\n```"
    yield inspect.cleandoc(command.help)
    if rows:
        yield _table(("argument", "default", "meaning"), rows)


def _alternatives(value: str) -> list[str]:
    """Each side of a bar, as in `--folds N|group`, with the space that leads it."""
    return value.replace("|", "| ").split("|")


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    found = {name: group.get_command(None, name) for name in group.list_commands(None)}
    yield COMMANDS_INTRO.strip()
    summaries = [(f"[`{name}`](#{name})", one.help.strip().splitlines()[0]) for name, one in found.items()]
    yield _table(("command", "what it does"), summaries)
    for name, command in found.items():
        yield from _command(name, command)


def _value(value: Any) -> str:
    """As it is typed in YAML or after a flag."""
    if isinstance(value, tuple):
        value = ",".join(map(str, value))
    return "" if value is None else f"`{str(value).lower() if isinstance(value, bool) else value}`"


def settings() -> Iterator[str]:
    def meanings(kind: type) -> dict[str, dict[str, str]]:
        parts = _sections(inspect.cleandoc(kind.__doc__ or ""))
        return {title: _items(body) for title, body in parts if title}

    groups = meanings(Settings) | {
        "Augmentation": meanings(Augmentation)["Attributes"],
        "Short forms of model_args": meanings(ModelOptions)["Attributes"],
    }
    defaults = {field.name: field.default for field in fields(Settings)}
    if odd := defaults.keys() ^ {key for group in groups.values() for key in group}:
        raise ValueError(f"the fields and the docstring of Settings differ in {', '.join(sorted(odd))}")

    yield SETTINGS_INTRO.strip()
    for title, group in groups.items():
        yield f"## {title}"
        rows = [(f"`{key}`", _value(defaults[key]), meaning) for key, meaning in group.items()]
        yield _table(("setting", "default", "meaning"), rows)
    recipes = {name: changes for name, changes in RECIPES.items() if changes}
    changed = [
        key for group in groups.values() for key in group if any(key in one for one in recipes.values())
    ]
    yield "## What the papers' recipes change"
    yield _table(
        ("setting", *(f"`{name}`" for name in ("default", *recipes))),
        [
            (
                f"`{key}`",
                *(_value(one.get(key, defaults[key])) or "chosen" for one in ({}, *recipes.values())),
            )
            for key in changed
        ],
    )


PAGES = {"api.md": api, "commands.md": commands, "settings.md": settings}


def page(name: str) -> str:
    notice = "<!-- Written by `python docs/generate.py`. Change the code that it reads, not this page. -->"
    return "\n\n".join([*PAGES[name](), notice]) + "\n"


if __name__ == "__main__":
    for file in PAGES:
        (FOLDER / file).write_text(page(file), encoding="utf-8", newline="\n")

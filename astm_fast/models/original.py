"""Checkpoints of the models' original implementations: reading them safely, and matching their entries."""

import itertools
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from astm_fast.models.network import Network

M = TypeVar("M", bound="Loadable")

# A file that `torch.save` wrote, or what it holds.
Source = str | os.PathLike[str] | Mapping[str, Any]
State = dict[str, Tensor]
# Each of the original's names, with the view of one of our tensors that takes its values.
Entries = Iterator[tuple[str, Tensor]]


class _Ignored:
    """Stands in for any class or function that a file names, such as those of a training log."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _read_file(path: Path) -> Any:
    """Nothing that the file names is imported or called."""
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file")
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
        with torch.serialization.safe_globals([(_Ignored, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged pickle can raise almost anything
        raise ValueError(
            f"{path} is not a PyTorch checkpoint that can be read without running code. "
            "If you trust the file, load it yourself and pass its content"
        ) from error


def _tensors_of(source: Source, label: str) -> State:
    """By name: those under `state_dict` if there is one, and without the `module.` of a wrapper."""
    content = source if isinstance(source, Mapping) else _read_file(Path(source))
    if isinstance(content, Mapping):
        content = content.get("state_dict", content)
    if not isinstance(content, Mapping):
        raise ValueError(f"{label} holds no state_dict; save model.state_dict(), not the model itself")
    for name, value in content.items():
        if not isinstance(name, str) or not isinstance(value, Tensor):
            raise ValueError(f"{label} is no state_dict: its {name!r} is not a tensor")
    return {name.removeprefix("module."): value for name, value in content.items()}


def read_original(path: str | os.PathLike[str]) -> State:
    """The tensors in a checkpoint of an original, by name. No code that the file names is run."""
    return _tensors_of(path, str(path))


def within(state: State, prefix: str) -> State:
    """The entries of one submodule."""
    return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}


def renamed(state: State, ours: str, theirs: str, channels: slice = slice(None)) -> Entries:
    """A module's own tensors, or some channels of each, under the name of the original's module."""
    for key, tensor in within(state, f"{ours}.").items():
        if "." not in key:
            yield f"{theirs}.{key}", tensor[channels] if tensor.dim() else tensor


def convolution(theirs: str, weight: Tensor, bias: Tensor) -> Entries:
    yield f"{theirs}.weight", weight
    yield f"{theirs}.bias", bias


def block_basics(block: State, spatial: str) -> Entries:
    """The spatial norm and both shortcuts, which all originals name alike but for `spatial`."""
    yield from renamed(block, "spatial.norm", f"{spatial}.bn")
    yield from renamed(block, "spatial.shortcut", f"{spatial}.down.0")
    yield from renamed(block, "spatial.shortcut.norm", f"{spatial}.down.1")
    yield from renamed(block, "shortcut", "residual.conv")
    yield from renamed(block, "shortcut.norm", "residual.bn")


def branch_channels(widths: Sequence[int]) -> list[slice]:
    """The channels of each temporal branch."""
    ends = itertools.accumulate(widths)
    return [slice(end - width, end) for width, end in zip(widths, ends, strict=True)]


class Names(NamedTuple):
    """What an original calls itself and its parts. `block` is a format for a block's number.

    `heads` has the classifier's name in each of the model's implementations.
    """

    model: str
    input_norm: str = "data_bn"
    heads: tuple[str, ...] = ("fc",)
    block: str = "l{}"
    first_block: int = 1

    def head_in(self, state: Mapping[str, Any]) -> str | None:
        return next((head for head in self.heads if f"{head}.weight" in state), None)


class Loadable(Network):
    """A model that can take the weights of its original implementation."""

    _names: ClassVar[Names]

    def load_original(self: M, state_dict: Source, *, head: bool = True) -> M:
        """Load a checkpoint of the original into this model, which must have the same sizes.

        If anything does not fit, it raises `ValueError` and changes nothing.

        Args:
            state_dict: the path of the checkpoint, or its content. No code that a file names is run.
            head: whether to load the classifier too. Leave it out to train on other classes.
        """
        label = "the checkpoint" if isinstance(state_dict, Mapping) else str(state_dict)
        state = self._translated(_tensors_of(state_dict, label), head, label)
        self.load_state_dict(state)
        return self

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        """As in PyTorch. It also takes the original's names, which the original's training script passes.

        To leave out the classifier, that script mixes them with this model's own. Then the original's win.
        """
        if f"{self._names.input_norm}.weight" in state_dict:
            own, label = self.state_dict().keys(), "the state_dict"
            theirs = {name: tensor for name, tensor in state_dict.items() if name not in own}
            head = self._names.head_in(theirs) is not None
            state = self._translated(_tensors_of(theirs, label), head, label)
            mixed_in = {name: tensor for name, tensor in state_dict.items() if name in own}
            state_dict = mixed_in | {
                key: tensor for key, tensor in state.items() if head or not key.startswith("head.")
            }
        return super().load_state_dict(state_dict, strict, assign)

    def _translated(self, theirs: State, head: bool, label: str) -> State:
        """Our state with the values of `theirs`. If all of them fit, the model is made ready to load it."""
        their_head = self._names.head_in(theirs) or self._names.heads[0]
        left = {
            name: tensor for name, tensor in theirs.items() if head or not name.startswith(f"{their_head}.")
        }
        state = self._state_to_fill(theirs)
        head_entries = renamed(state, "head", their_head) if head else ()
        for name, ours in itertools.chain(self._entries(state), head_entries):
            if name in left:
                self._copy(left.pop(name), ours, name, label)
            elif not name.endswith("num_batches_tracked"):  # older versions of PyTorch did not count batches
                raise ValueError(
                    f"{label} has no {name!r}: it is not of a {self._names.model} like this model"
                )
        if left:
            raise ValueError(f"{label} has entries that this model lacks, such as {next(iter(left))!r}")
        self._resize_for(state)
        return state

    def _block_entries(self, block: State, index: int) -> Entries:
        """`block` holds a block's tensors. The names start within the original's block."""
        raise NotImplementedError

    def _state_to_fill(self, theirs: State) -> State:
        return {key: tensor.clone() for key, tensor in self.state_dict().items()}

    def _resize_for(self, state: State) -> None:
        """Take any shapes that `_state_to_fill` changed."""

    def _entries(self, state: State) -> Entries:
        names = self._names
        yield from renamed(state, "input_norm", names.input_norm)
        for index in range(len(self.blocks)):
            prefix = names.block.format(names.first_block + index)
            for name, tensor in self._block_entries(within(state, f"blocks.{index}."), index):
                yield f"{prefix}.{name}", tensor

    def _copy(self, value: Tensor, ours: Tensor, name: str, label: str) -> None:
        if value.squeeze().shape != ours.squeeze().shape:
            message = (
                f"in {label}, {name!r} has shape {tuple(value.shape)}; this model has {tuple(ours.shape)}"
            )
            if name.rpartition(".")[0] in self._names.heads:
                message += ". Pass head=False to leave out the classifier"
            raise ValueError(message)
        ours.copy_(value.detach().reshape(ours.shape))

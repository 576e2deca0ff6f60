"""Starting a run from another's weights: the settings that it inherits, and the weights that it cannot."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.layouts import Layout
from astm_fast.models.registry import DATA_ARGUMENTS, get_model_spec
from astm_fast.training.settings import ModelOptions

_INHERITED_PREPROCESSING = ("frames", "smoothing", "crop", "multi_crop")
# The arguments of our models that have no setting of their own, and are given as `model_args`.
_WITHOUT_SETTING = ("adaptive", "depths")


def inherited_settings(source: Checkpoint, preset: str | None) -> dict[str, Any]:
    """What a run takes over from the `source` that it starts from, but for what its own `preset` sets."""
    first = source.members[0]
    spec = get_model_spec(first.architecture)
    entries = dict.fromkeys(member.streams for member in source.members)
    inherited = {key: getattr(source.preprocessing, key) for key in _INHERITED_PREPROCESSING}
    inherited |= {"model": spec.name, "streams": ",".join(entries)}
    if (repeats := len(source.members) // len(entries)) > 1:
        inherited["ensemble"] = repeats
    of_the_preset = spec.preset_arguments(preset)
    arguments = {key: value for key, value in _own_arguments(first).items() if key not in of_the_preset}
    if not spec.built_in:
        return inherited | {"model_args": arguments}
    model_args = {key: arguments.pop(key) for key in _WITHOUT_SETTING if key in arguments}
    return inherited | arguments | ({"model_args": model_args} if model_args else {})


def start_from(source: Checkpoint, target: Checkpoint, where: str) -> set[str]:
    """Copy `source`'s weights into `target`'s members. Returns the parts that start afresh.

    Those are the head if the classes differ, whatever is made from a skeleton that differs, and whatever has
    another shape because the data has other joints, people or channels. Errors call the source `where`.
    """
    donors = {member.streams: member for member in reversed(source.members)}
    namesakes = {(member.name, member.streams): member for member in source.members}
    same_classes = list(source.classes) == list(target.classes)
    fresh = set()
    for member in target.members:
        donor = namesakes.get((member.name, member.streams), donors.get(member.streams))
        if donor is None:
            raise ValueError(f"{where} has no member on {member.streams!r}, only on {', '.join(donors)}")
        _require_same_model(member, donor, where)
        head = set() if same_classes else _head_keys(member)
        of_the_skeleton = _skeleton_keys(member, source.layout, target.layout)
        state, given = member.model.state_dict(), donor.model.state_dict()
        for key, tensor in state.items():
            if key in head:
                fresh.add("the head")
            elif key in given and given[key].shape == tensor.shape and key not in of_the_skeleton:
                state[key] = given[key]
            else:
                fresh.add(_part_of(member, key))
        member.model.load_state_dict(state)
    return fresh


def _own_arguments(member: Member) -> dict[str, Any]:
    """Those that do not follow from the data."""
    if get_model_spec(member.architecture).built_in:
        own = *ModelOptions.__annotations__, *_WITHOUT_SETTING
        return {key: value for key, value in member.config.items() if key in own}
    return {key: value for key, value in member.config.items() if key not in DATA_ARGUMENTS}


def _require_same_model(member: Member, donor: Member, where: str) -> None:
    """Only the author of a user's model knows which of its arguments may change, so they all may."""
    ours, theirs = {"model": member.architecture}, {"model": donor.architecture}
    if get_model_spec(member.architecture).built_in:
        ours |= _own_arguments(member)
        theirs |= _own_arguments(donor)
    for key, value in ours.items():
        if key != "drop_out" and value != theirs.get(key):
            raise ValueError(f"{where} has {key} {theirs.get(key)!r}; fine-tuning cannot make it {value!r}")


def _head_keys(member: Member) -> set[str]:
    """The weights that belong to the classes: those that have another shape if there is one class more."""
    if "num_class" not in member.arguments:
        return set()
    state = _initial_state(member, num_class=member.arguments["num_class"] + 1)
    keys = set()
    for key, tensor in member.model.state_dict().items():
        if key not in state:
            keys.add(key)
        elif is_lazy(state[key]):  # it has no shape yet, so go by the trained one's rows
            if tensor.shape[:1] == (member.arguments["num_class"],):
                keys.add(key)
        elif state[key].shape != tensor.shape:
            keys.add(key)
    return keys


def _skeleton_keys(member: Member, old: Layout, new: Layout) -> set[str]:
    """The tensors that a model makes from its `graph`, where their shapes cannot tell."""
    if "graph" not in member.arguments or old == new or old.num_joints != new.num_joints:
        return set()
    before, after = _initial_state(member, graph=old), _initial_state(member, graph=new)
    return {
        key
        for key, tensor in after.items()
        if key in before and not is_lazy(tensor) and not torch.equal(tensor, before[key])
    }


def _initial_state(member: Member, **changes: Any) -> dict[str, Tensor]:
    """Of the member's model with some arguments changed, always from the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return get_model_spec(member.architecture).build(member.arguments | changes).state_dict()


def _part_of(member: Member, key: str) -> str:
    if not get_model_spec(member.architecture).built_in:
        return key.rpartition(".")[0] or key
    if "input_norm" in key:
        return "the input norm"
    return "the learned graphs" if "graph" in key or "mask" in key else "the first block's input weights"

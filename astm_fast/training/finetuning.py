"""Starting a run from another's weights: the settings that it inherits, and the weights that it cannot."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.layouts import Layout, get_layout
from astm_fast.layouts.names import joint_key
from astm_fast.models import Model, PoseRocket, PoseTCN, STGCNpp
from astm_fast.models.registry import DATA_ARGUMENTS, get_model_spec
from astm_fast.training.settings import ModelOptions

_INHERITED_PREPROCESSING = ("frames", "smoothing", "crop", "multi_crop")
# The arguments of our models that have no setting of their own, and are given as `model_args`.
_WITHOUT_SETTING = ("adaptive", "depths")


def inherited_settings(source: Checkpoint, preset: str | None) -> dict[str, Any]:
    """What a run takes over from the `source` that it starts from, but for what its own `preset` sets."""
    first = source.members[0]
    spec = get_model_spec(first.architecture)
    companions = [member.name for member in source.members if _is_companion(member)]
    entries = dict.fromkeys(member.streams for member in source.members)
    inherited = {key: getattr(source.preprocessing, key) for key in _INHERITED_PREPROCESSING}
    inherited |= {"model": spec.name, "streams": ",".join(entries)}
    if companions:
        inherited["companions"] = ",".join(companions)
    if (repeats := (len(source.members) - len(companions)) // len(entries)) > 1:
        inherited["ensemble"] = repeats
    of_the_preset = spec.preset_arguments(preset)
    arguments = {key: value for key, value in _own_arguments(first).items() if key not in of_the_preset}
    if not spec.built_in:
        return inherited | {"model_args": arguments}
    model_args = {key: arguments.pop(key) for key in _WITHOUT_SETTING if key in arguments}
    return inherited | arguments | ({"model_args": model_args} if model_args else {})


def start_from(source: Checkpoint, target: Checkpoint, where: str) -> set[str]:
    """Copy `source`'s weights into `target`'s members. Returns the parts that start afresh.

    Those are the head if the classes differ, the weights of joints that `source` lacks, and whatever has
    another shape because the data has other people or channels. A model without a graph cannot tell the
    joints' weights apart, so all of it starts afresh on another input. Errors call the source `where`.
    """
    by_streams = {member.streams: member for member in reversed(source.members)}
    by_name = {(member.name, member.streams): member for member in source.members}
    same_classes = list(source.classes) == list(target.classes)
    joints = _same_joints(source.layout, target.layout)
    fresh = set()
    for member in target.members:
        donor = by_name.get((member.name, member.streams), by_streams.get(member.streams))
        if _is_companion(member) or isinstance(member.model, PoseTCN | PoseRocket):
            same_input = donor and source.layout == target.layout and _input_of(donor) == _input_of(member)
            if not same_input or (_is_companion(member) and donor and donor.name != member.name):
                fresh.add(member.name)
                continue
        if donor is None:
            raise ValueError(f"{where} has no member on {member.streams!r}, only on {', '.join(by_streams)}")
        _require_same_model(member, donor, where)
        head = set() if same_classes else _head_keys(member)
        of_the_joints = _joint_keys(member, source.layout, target.layout)
        state, given = member.model.state_dict(), donor.model.state_dict()
        untrained = _on_layout(member, source.layout) if of_the_joints else {}
        for key, tensor in state.items():
            if key in head:
                fresh.add("the head")
            elif key not in of_the_joints and key in given and given[key].shape == tensor.shape:
                state[key] = given[key]
            elif key not in of_the_joints or not _copy_joints(key, member, donor, joints, untrained):
                fresh.add(_part_of(member, key))
            elif new := [name for joint, name in enumerate(target.layout.joints) if joint not in joints]:
                fresh.add(f"the weights of {', '.join(new)}")
        member.model.load_state_dict(state)
    return fresh


def _is_companion(member: Member) -> bool:
    """Any other member is named for its streams."""
    return member.name == member.architecture


def _input_of(member: Member) -> list[Any]:
    return [member.config.get(key) for key in ("in_channels", "num_person")]


def _same_joints(old: Layout, new: Layout) -> dict[int, int]:
    """For each joint of `new` that `old` has too, its index there. Without names, only the tree can tell."""
    if not (old.named and new.named):
        return {joint: joint for joint in range(new.num_joints) if old.parents == new.parents}
    index = {joint_key(name): joint for joint, name in enumerate(old.joints)}
    return {joint: index[key] for joint, key in enumerate(map(joint_key, new.joints)) if key in index}


@torch.no_grad()
def _copy_joints(
    key: str, member: Member, donor: Member, joints: dict[int, int], untrained: dict[str, Tensor]
) -> bool:
    """Give each of the `joints` its own part of a tensor, if we know where those parts lie. Says whether.

    A graph may begin as its skeleton's bones, so it gets only what the donor added to its `untrained` one.
    """
    new, old = member.model, donor.model
    if not (joints and get_model_spec(member.architecture).built_in and isinstance(new, Model)):
        return False
    assert isinstance(old, Model)
    ours, theirs = torch.tensor(list(joints.items())).unbind(1)
    tensor, given = new.state_dict()[key], old.state_dict()[key]
    if key == "head.by_joint":  # (classes, halves, V, width)
        tensor[:, :, ours] = given[:, :, theirs]
        return True
    if "input_norm" not in key:  # a graph (..., V, V)
        tensor[..., ours[:, None], ours] += (given - untrained[key])[..., theirs[:, None], theirs]
        return True
    # A norm's channels go by person, joint and channel. ST-GCN++'s serves all people alike.
    people = [1 if isinstance(model, STGCNpp) else model.num_person for model in (new, old)]
    tensor, given = tensor.view(people[0], new.num_point, -1), given.view(people[1], old.num_point, -1)
    if tensor.shape[::2] != given.shape[::2]:
        return False
    tensor[:, ours] = given[:, theirs]
    return True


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
    if not (classes := member.arguments.get("num_class")):
        return set()
    return _reshaped(member, classes, _initial_state(member, num_class=classes + 1))


def _reshaped(member: Member, count: int, other: dict[str, Tensor]) -> set[str]:
    """The member's tensors that differ in shape from the `other`. A lazy one goes by having `count` rows."""
    return {
        key
        for key, tensor in member.model.state_dict().items()
        if key not in other
        or (tensor.shape[:1] == (count,) if is_lazy(other[key]) else other[key].shape != tensor.shape)
    }


def _joint_keys(member: Member, old: Layout, new: Layout) -> set[str]:
    """The tensors that cannot go from `old` to `new` as they are: those by joint, or from the graph."""
    if old == new:
        return set()
    longer = get_layout([*new.parents, 0])
    in_place = _same_joints(old, new) == dict(enumerate(range(max(old.num_joints, new.num_joints))))
    keys = set() if in_place else _reshaped(member, new.num_joints, _on_layout(member, longer))
    if "graph" in member.arguments and old.num_joints == new.num_joints:
        before, after = _on_layout(member, old), _on_layout(member, new)
        made = (key for key, tensor in after.items() if key in before and not is_lazy(tensor))
        keys |= {key for key in made if not torch.equal(after[key], before[key])}
    return keys


def _on_layout(member: Member, layout: Layout) -> dict[str, Tensor]:
    """The member's initial state for another skeleton."""
    changes = {"graph": layout, "num_point": layout.num_joints}
    return _initial_state(member, **{key: value for key, value in changes.items() if key in member.arguments})


def _initial_state(member: Member, **changes: Any) -> dict[str, Tensor]:
    """Of the member's model with some arguments changed, always from the same seed."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return get_model_spec(member.architecture).build(member.arguments | changes).state_dict()


def _part_of(member: Member, key: str) -> str:
    if not get_model_spec(member.architecture).built_in:
        return key.rpartition(".")[0] or key
    if key.startswith("head."):
        return "the head"
    if "input_norm" in key:
        return "the input norm"
    return "the learned graphs" if "graph" in key or "mask" in key else "the first block's input weights"

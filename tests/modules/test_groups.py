"""The module of a GroupedNormalizer knows its groups."""

import copy
import enum
import pickle

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from imgnorm import GroupedNormalizer, RobustNormalizer, ZNormalizer
from tests.fixtures.make import FITTED, HERE, LATER, QUERY, SITES
from tests.oracle import assert_close
from tests.recipes import RECIPES

x = torch.from_numpy(QUERY)
BOTH = np.concatenate([FITTED, LATER])


def module_of(first="north", second="south", **options):
    """The first group has FITTED, and the second has LATER."""
    groups = [first] * 3 + [second] * 3
    return GroupedNormalizer(ZNormalizer(), **options).fit(BOTH, groups=groups).to_torch()


def check(y, *seen, recipe="z"):
    """Each image of QUERY must have been normalised by its own data in ``seen``."""
    formula = RECIPES[recipe].formula
    expected = [formula(QUERY * 1.0, each * 1.0, 255)[n] for n, each in enumerate(seen)]
    assert_close(y.numpy(), np.stack(expected), 2e-5)


def test_labels_and_positions():
    module = module_of()
    assert module.groups == ["north", "south"]
    check(module(x, "south"), LATER, LATER, LATER)
    labels = ["south", "north", "south"]
    for groups in (labels, tuple(labels), np.array(labels), torch.tensor([1, 0, 1])):
        check(module(x, groups), LATER, FITTED, LATER)
    for groups in ("south", ["south"], enum.Enum("Site", {"S": "south"}).S):
        check(module(x[0], groups)[None], LATER)
    assert ZNormalizer().fit(FITTED).to_torch(plain=True).groups is None


def test_integers_in_a_list_are_labels_and_in_a_tensor_positions():
    module = module_of(1, 2)
    check(module(x, [1, 2, 1]), FITTED, LATER, FITTED)
    check(module(x, 1), FITTED, FITTED, FITTED)
    check(module(x, torch.tensor([1, 0, 1])), LATER, FITTED, LATER)


def test_an_unknown_label_is_an_error_or_gets_the_pooled_statistics():
    with pytest.raises(ValueError, match=r"'east' was not fitted.*'north', 'south'.*'pooled'"):
        module_of()(x, ["north", "east", "south"])
    check(module_of(unknown="pooled")(x, ["north", "east", "south"]), FITTED, BOTH, LATER)


@pytest.mark.parametrize(
    ("given", "groups", "cause"),
    [
        (x, "1", "Convert the labels to int"),
        (x, [1], r"1 label\(s\) for 3 image"),
        (x[0], [1, 1, 1], r"3 label\(s\) for 1 image"),
        (x, [1, 2, 1.5], "a string or an integer"),
    ],
)
def test_labels_that_cannot_be_meant_are_refused(given, groups, cause):
    with pytest.raises(ValueError, match=cause):
        module_of(1, 2, unknown="pooled")(given, groups)


def test_the_groups_are_kept_by_copies_checkpoints_and_casts():
    module = module_of()
    swapped = module_of("south", "north")
    swapped.load_state_dict(load(save(module.state_dict())))
    for each in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), swapped):
        check(each.bfloat16().float()(x, ["north", "south", "north"]), FITTED, LATER, FITTED)


@pytest.mark.parametrize(
    "other",
    [
        lambda norm: norm.partial_fit(QUERY, groups="east"),
        lambda norm: norm.fit(BOTH, groups=["east", "north"] * 3),
        lambda norm: norm.set_params(unknown="pooled"),
    ],
)
def test_a_checkpoint_with_other_groups_changes_nothing(other):
    norm = GroupedNormalizer(ZNormalizer()).fit(BOTH, groups=["north", "south"] * 3)
    module = module_of()
    with pytest.raises(ValueError, match="the checkpoint's.* groups"):
        module.load_state_dict(other(norm).to_torch().state_dict())
    check(module(x, ["north", "south", "north"]), FITTED, LATER, FITTED)


def test_a_loader_that_assigns_buffers_cannot_bring_other_groups():
    with torch.device("meta"):
        module = module_of()
    with pytest.raises(ValueError, match="has the groups"):
        module.settings = module_of("east", "north").settings


def test_many_groups(rng):
    X = rng.normal(size=(300, 1, 2, 2))
    labels = [f"plate {number:03}" for number in range(300)]
    norm = GroupedNormalizer(ZNormalizer())
    module = norm.fit(X + 1, groups=labels).to_torch()
    module.load_state_dict(norm.fit(X, groups=labels).to_torch().state_dict())
    y = module(torch.from_numpy(X[-1]), "plate 299")
    assert_close(y.numpy(), (X[-1] - X[-1].mean()) / X[-1].std())


def released_checkpoint():
    return torch.load(HERE / "v3" / "grouped.state_dict.pt", weights_only=True)


def robust_module(X, groups):
    norm = GroupedNormalizer(RobustNormalizer(), unknown="pooled")
    return norm.fit(X, groups=groups).to_torch()


def test_the_releases_statistics_take_no_labels_until_they_are_given_theirs():
    loaded = robust_module(LATER, ["b", "c", "b"])
    loaded.load_state_dict(released_checkpoint())
    pickled = torch.load(HERE / "v3" / "grouped.module.pt", weights_only=False)
    seen = FITTED[[0, 2]], FITTED[[1]], FITTED
    for module in (loaded, pickled):
        assert module.groups is None
        check(module(x, torch.tensor([1, 0, -1])), *seen, recipe="robust")
        with pytest.raises(ValueError, match="without the groups' labels.*module.groups"):
            module(x, "b")
        with pytest.raises(ValueError, match=r"2 group\(s\)"):
            module.groups = ["a", "b", "c"]
        module.groups = ["a", "b"]
        other = robust_module(LATER, SITES)
        other.load_state_dict(module.state_dict())
        for each in (module, other):
            check(each(x, ["b", "a", "z"]), *seen, recipe="robust")


def test_the_releases_checkpoint_of_the_same_fit_leaves_the_labels():
    module = robust_module(FITTED, SITES)
    module.load_state_dict(released_checkpoint())
    assert module.groups == ["a", "b"]


@pytest.mark.slow
def test_labels_in_a_compiled_module():
    torch.compiler.reset()
    compiled = torch.compile(module_of(), fullgraph=True, backend="eager")
    check(compiled(x, "north"), FITTED, FITTED, FITTED)
    check(compiled(x, ["south", "north", "south"]), LATER, FITTED, LATER)

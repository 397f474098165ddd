"""The public interface changes only on purpose.

After a deliberate change, record it with ``python -m tests.test_public_interface``. The record
leaves out annotations and whatever is inherited from other libraries, which vary with versions.
"""

import argparse
import importlib
import inspect
import pkgutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import imgnorm
from imgnorm._cli import arguments
from tests.recipes import RECIPES

RECORD = Path(__file__).with_name("public_interface.txt")
PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__", "__reversed__")


def public_modules():
    found = [each.name for each in pkgutil.iter_modules(imgnorm.__path__)]
    return ["imgnorm", *[f"imgnorm.{name}" for name in sorted(found) if name[0] != "_"]]


def signature(function):
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return inspect.Signature(parameters)


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == "imgnorm"


def examples():
    """Instances that between them have every attribute."""
    X = np.arange(120, dtype=np.uint8).reshape(2, 3, 4, 5)
    return [
        *[recipe.make().fit(X) for recipe in RECIPES.values()],
        imgnorm.Flatten().fit(X),
        imgnorm.Unflatten((3, 4, 5)).fit(X.reshape(2, -1)),
        imgnorm.ImagePadder().fit(list(X)),
        imgnorm.ImageFiles([__file__]),
        imgnorm.nn.Normalize(0, 1),
        imgnorm.nn.PadCollate(),
    ]


def describe_class(name, cls, instances):
    if issubclass(cls, Warning):
        return [f"warning {name}({cls.__base__.__name__})"]
    lines = [f"class {name}{signature(cls)}"]
    instances = [each for each in instances if type(each) is cls]
    members = {
        key: value
        for base in reversed(cls.__mro__)
        if is_ours(base)
        for key, value in vars(base).items()
        if key[0] != "_" or key in PROTOCOLS
    }
    attributes = set()
    for key in sorted(members.keys() - signature(cls).parameters.keys()):
        if key.startswith("set_") and key.endswith("_request"):  # scikit-learn adds these
            continue
        if not all(hasattr(each, key) for each in instances):
            continue
        if callable(getattr(cls, key)):
            prefix = "classmethod " if isinstance(members[key], classmethod) else ""
            lines.append(f"    {prefix}{key}{signature(getattr(cls, key))}")
        else:
            attributes.add(key)
    for each in instances:
        names = {*vars(each), *getattr(each, "_buffers", ())} - {"training"}
        if hasattr(each, "get_params"):
            names -= each.get_params().keys()
        attributes |= {key for key in names if key[0] != "_"}
    return lines + [f"    .{key}" for key in sorted(attributes)]


def describe_commands():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True) as parse_args:
        arguments.parse([])
    return describe_parser(parse_args.call_args.args[0], "imgnorm")


def describe_parser(parser, name):
    lines, commands = [f"command {name}"], {}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            commands = action.choices
            continue
        words = [*action.option_strings, *np.ravel(action.metavar or [])]
        if action.nargs:
            words.append(f"nargs={action.nargs}")
        if action.option_strings and action.required:
            words.append("required")
        if action.default not in (None, False, argparse.SUPPRESS):
            words.append(f"default={action.default!r}")
        lines.append("    " + " ".join(words))
    for command, subparser in commands.items():
        lines += describe_parser(subparser, f"{name} {command}")
    return lines


def describe():
    lines, instances = [], examples()
    for module in map(importlib.import_module, public_modules()):
        lines.append(f"module {module.__name__}")
        for name in sorted(module.__all__):
            thing = getattr(module, name)
            if isinstance(thing, type):
                lines += describe_class(name, thing, instances)
            else:
                lines.append(f"def {name}{signature(thing)}")
        lines.append("")
    return [*lines, *describe_commands()]


def test_the_interface_has_not_changed_unrecorded():
    assert describe() == RECORD.read_text(encoding="utf-8").splitlines()


def test_the_package_shows_no_name_by_accident():
    shown = {name for name in vars(imgnorm) if name[0] != "_"}
    assert shown - {"nn", "distributed"} == set(imgnorm.__all__)


@pytest.mark.parametrize("name", public_modules())
def test_no_public_name_gives_away_a_private_module(name):
    module = importlib.import_module(name)
    assert {getattr(module, each).__module__ for each in module.__all__} == {name}


if __name__ == "__main__":
    RECORD.write_text("\n".join(describe()) + "\n", encoding="utf-8", newline="\n")

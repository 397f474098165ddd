"""The library's messages, with the cures that a command line has in place of Python's."""

import shlex

from imgnorm._core.messages import Cure, ForPython, Message

_READING = ("exclude", "bands", "alpha", "pages", "rescale")
_FLAGS = {"fit": (*_READING, "max_value", "nodata", "max_bytes", "mask"), "apply": _READING}


def for_command_line(message: Message, command: str) -> str:
    parts = (part for part in message.parts if not isinstance(part, ForPython))
    return "".join(_word(part, command) if isinstance(part, Cure) else part for part in parts)


def _word(cure: Cure, command: str) -> str:
    if cure.parameter == "on_error":
        return "pass --skip-errors" if command == "fit" else "move it out of the folder"
    if cure.parameter in _FLAGS.get(command, ()):
        return f"pass {_as_flag(cure)}"
    if cure.parameter == "max_bytes":
        return f"read the files in Python with {cure.setting}"
    return f"use a normaliser with {cure.setting}"


def _as_flag(cure: Cure) -> str:
    flag = "--" + cure.parameter.replace("_", "-")
    if cure.value is None or cure.value is True:
        return flag
    values = list(map(str, cure.value if isinstance(cure.value, list) else [cure.value]))
    if cure.parameter == "bands":
        values = [",".join(values)]
    return " ".join(f"{flag} {shlex.quote(value)}" for value in values)

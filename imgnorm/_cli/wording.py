"""The library's messages, with the cures that a command line has in place of Python's."""

from imgnorm._core.messages import Cure, ForPython, Message

_FLAGS_OF_FIT = {"max_value": "--max-value", "nodata": "--nodata", "max_bytes": "--max-bytes"}


def for_command_line(message: Message, command: str) -> str:
    parts = (part for part in message.parts if not isinstance(part, ForPython))
    return "".join(_word(part, command) if isinstance(part, Cure) else part for part in parts)


def _word(cure: Cure, command: str) -> str:
    if cure.parameter == "on_error":
        return "pass --skip-errors" if command == "fit" else "move it out of the folder"
    if command == "fit" and (flag := _FLAGS_OF_FIT.get(cure.parameter)):
        return f"pass {flag}" if cure.value is None else f"pass {flag} {cure.value}"
    if cure.parameter in ("alpha", "max_bytes"):
        return f"read the files in Python with {cure.setting}"
    return f"use a normaliser with {cure.setting}"

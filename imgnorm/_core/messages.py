"""Reporting mistakes, in messages whose cure the command line can word as a flag."""

import os
import re
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

ON_MISMATCH = ("raise", "warn", "ignore")
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"

# A URL's user and password. The password may hold a slash, but a port is no password.
CREDENTIALS = re.compile(r"(?<=://)(?:[^/?\s]*|[^/:?\s\[]+:(?!\d*[/\\])[^@\s]*)@")
# In running text, a query ends before any punctuation that a space follows.
_QUERY = re.compile(
    r"""(https?://[^?\s]*|://[^?]*(?=\?[\w-]+=))\?[^\s'"]\S*?(?:#|(?=['".,:;?)\]]*(?:\s|$)))"""
)


def without_secrets(text: str) -> str:
    """The text, with the password and the query taken out of every URL in it."""
    return _QUERY.sub(r"\1", CREDENTIALS.sub("", text)) if "://" in text else text


class Cure(NamedTuple):
    """A parameter to set, worded as a clause. Without a value, the user has to choose one."""

    parameter: str
    value: Any = None

    def __str__(self) -> str:
        return f"pass {self.setting}"

    @property
    def setting(self) -> str:
        literal = "np.inf" if self.value == float("inf") else repr(self.value)
        return self.parameter if self.value is None else f"{self.parameter}={literal}"


class ForPython(str):
    """Advice that only a program can follow, which the command line leaves out."""


class Message(str):
    """Text that remembers its parts. An error or a warning takes it as its one argument.

    The URLs in it lose their secrets.
    """

    parts: tuple[str | Cure, ...]

    def __new__(cls, *parts: str | Cure) -> "Message":
        if (compiler := sys.modules.get("torch.compiler")) and compiler.is_dynamo_compiling():
            # torch.compile cannot make a subclass of str, and would report only that.
            return "".join([str(part) for part in parts])  # type: ignore[return-value]
        message = super().__new__(cls, without_secrets("".join(map(str, parts))))
        message.parts = tuple(
            type(part)(without_secrets(part)) if isinstance(part, str) else part
            for each in parts
            for part in (each.parts if isinstance(each, Message) else [each])
        )
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.parts


def message_of(error: BaseException) -> Message:
    """The text of an error or a warning, with its parts if it has any."""
    has_parts = len(error.args) == 1 and isinstance(error.args[0], Message)
    return error.args[0] if has_parts else Message(str(error))


class RangeWarning(UserWarning):
    """The pixels seem to be in other units than expected, such as 0..255 for 0..1."""


class LayoutWarning(UserWarning):
    """The axes seem to be in another order than ``layout`` says."""


class DataWarning(UserWarning):
    """The data contradicts what it is taken for, or some of it is left out as was asked."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(Message(message), category, stacklevel=level)


def report(on_mismatch: str, message: str | None, category: type[Warning] = DataWarning) -> None:
    """Act on what a rule has found, if anything. Every mismatch comes through here."""
    if message is not None and on_mismatch == "raise":
        overrule = Cure("on_mismatch", "ignore")
        raise ValueError(Message(message, " If it is as you meant, ", overrule, "."))
    if message is not None and on_mismatch == "warn":
        warn(message, category)

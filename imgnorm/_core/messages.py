"""Reporting mistakes.

A ``Message`` keeps its cures apart from its text, so that the command line can word them as flags.
It also removes the passwords and signatures from any URL in it.
"""

import os
import re
import sys
import warnings
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

ON_MISMATCH = ("raise", "warn", "ignore")

_PACKAGE_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"

# The user and the password of a URL.
CREDENTIALS = re.compile(
    r"""
    (?<=://)
    (?:
        [^/?\s]*                          # user:password, or a token
      | [^/:?\s\[]+:(?!\d*[/\\])[^@\s]*   # a password with a slash in it, but not host:port/
    )
    @
    """,
    re.VERBOSE,
)

# A URL in running text, up to the end of its query. Group 1 is the part to keep.
_URL_WITH_QUERY = re.compile(
    r"""
    (
        https?://[^?\s]*         # on the web, any "?" starts a query
      | ://[^?]*(?=\?[\w-]+=)    # elsewhere it is a wildcard, unless "name=" follows
    )
    \?[^\s'"]\S*?
    (?:
        \#                            # the name of an archive's member follows
      | (?=['".,:;?)\]]*(?:\s|$))     # or the sentence goes on, after any punctuation
    )
    """,
    re.VERBOSE,
)


def without_secrets(text: str) -> str:
    """Remove the password and the query from every URL in a text."""
    if "://" not in text:
        return text
    text = CREDENTIALS.sub("", text)
    return _URL_WITH_QUERY.sub(r"\1", text)


class Cure(NamedTuple):
    """A parameter to set, worded as a clause. Without a value, the user has to choose one."""

    parameter: str
    value: Any = None

    def __str__(self) -> str:
        return f"pass {self.setting}"

    @property
    def setting(self) -> str:
        """The keyword argument, as it would be typed in Python."""
        if self.value is None:
            return self.parameter
        if self.value == float("inf"):  # Its repr, inf, is not a name that Python knows.
            return f"{self.parameter}=np.inf"
        return f"{self.parameter}={self.value!r}"


class ForPython(str):
    """Advice that only a program can follow, which the command line leaves out."""


class Message(str):
    """Text that remembers its parts. An error or a warning takes it as its one argument.

    The URLs in it lose their secrets.
    """

    parts: tuple[str | Cure, ...]

    def __new__(cls, *parts: str | Cure) -> "Message":
        text = "".join([str(part) for part in parts])
        compiler = sys.modules.get("torch.compiler")
        if compiler is not None and compiler.is_dynamo_compiling():
            # torch.compile cannot make a subclass of str, and would report only that.
            return text  # type: ignore[return-value]

        flat_parts: list[str | Cure] = []
        for part in parts:
            if isinstance(part, Message):
                flat_parts.extend(part.parts)
            elif isinstance(part, str):
                flat_parts.append(type(part)(without_secrets(part)))  # ForPython keeps its type.
            else:
                flat_parts.append(part)
        message = super().__new__(cls, without_secrets(text))
        message.parts = tuple(flat_parts)
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, self.parts


def message_of(error: BaseException) -> Message:
    """Return the text of an error or a warning, with its parts if it has any."""
    if len(error.args) == 1 and isinstance(error.args[0], Message):
        return error.args[0]
    return Message(str(error))


class RangeWarning(UserWarning):
    """The pixels seem to be in other units than expected, such as 0..255 for 0..1."""


class LayoutWarning(UserWarning):
    """The axes seem to be in another order than ``layout`` says."""


class DataWarning(UserWarning):
    """The data contradicts what it is taken for, or some of it is left out as was asked."""


def distinct_names(earlier: str, later: str) -> tuple[str, str]:
    """Return the names of two inputs for one message. Arrays of two calls are both named "X"."""
    if earlier == later:
        return f"the earlier {earlier}", f"the later {later}"
    return earlier, later


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn, pointing at the first caller outside this package."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE_FOLDER):
        frame = frame.f_back
        level += 1
    warnings.warn(Message(message), category, stacklevel=level)


def report(on_mismatch: str, message: str | None, category: type[Warning] = DataWarning) -> None:
    """Raise, warn of or ignore what a rule has found. Every mismatch comes through here."""
    if message is None:
        return
    if on_mismatch == "raise":
        overrule = Cure("on_mismatch", "ignore")
        raise ValueError(Message(message, " If this is intended, ", overrule, "."))
    if on_mismatch == "warn":
        warn(message, category)

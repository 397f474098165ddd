"""The library's messages, with the cures that a command line has in place of Python's."""

import re

_SKIP = r"leave bad files out with ImageFiles\(\.\.\., on_error='skip'\)"
_SHARED = {
    r"^X seems\b": "The data seem",
    r"^X\b": "An image",
    r"\brescale it\b": "rescale the images",
    r": for files, ImageFiles\(\.\.\., mode='RGB'\) does": "",
    r" and layout='NCHW'\..*": ".",
    r"pass alpha='keep' to use it.*": "to use it, read the files in Python with alpha='keep'.",
}
_BY_COMMAND = {
    "fit": {
        _SKIP: "leave bad files out with --skip-errors",
        r"\bmax_(value|bytes)='?(auto|\d+)'?": r"--max-\1 \2",
        r"\bRaise max_bytes\b": "Raise --max-bytes",
        r"\bnodata=np\.inf\b": "--nodata inf",
        r"\b(pass|as) nodata\b": r"\1 --nodata",
    },
    # It has none of those flags: the normaliser brings its own parameters.
    "apply": {
        _SKIP: "move it out of the folder",
        r"\bRaise max_bytes\b": "Transform it in Python, with a higher max_bytes,",
        r"\bpass (max_value|nodata)\b": r"use a normaliser with \1",
        r"\bPass (crop|model_order)\b": r"Use a normaliser with \1",
        r"\bPass it as a number\b": "Use a normaliser that has it as a number",
    },
}


def for_command_line(message: str, command: str) -> str:
    for pattern, replacement in (_SHARED | _BY_COMMAND.get(command, {})).items():
        message = re.sub(pattern, replacement, message)
    return message

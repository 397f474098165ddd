"""The commands' arguments, and their help."""

import argparse
import math
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NoReturn

from imgnorm._cli.messages import say
from imgnorm._core.presets import PRESETS

_JOBLIB_WARNING = (
    "A joblib file runs code when it is loaded, so use only those that you trust. "
    "A JSON file runs none."
)
_PATHS_HELP = "a folder, which is searched recursively, an archive, a quoted glob, a URL or a file"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {message}. See '{self.prog} --help'.")
        self.exit(2)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The ``command``, and the keyword arguments of the function that runs it."""
    parser = _Parser(
        prog="imgnorm",
        description="Measure the mean and std of image files, and normalise them.",
        epilog=_JOBLIB_WARNING,
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary, add_arguments in (
        ("fit", "measure each channel's exact mean and std", _add_fit),
        ("apply", "write normalised images as float TIFF or NIfTI files", _add_apply),
        ("show", "print a normaliser's parameters and statistics", _add_normalizer),
    ):
        description = f"{summary[0].upper()}{summary[1:]}."
        add_arguments(
            commands.add_parser(
                name,
                help=summary,
                description=description,
                epilog=_JOBLIB_WARNING,
                allow_abbrev=False,
            )
        )
    arguments = parser.parse_args(list(_with_nodata_joined(argv)))
    if getattr(arguments, "seed", None) is not None and arguments.sample is None:
        commands.choices["fit"].error("--seed needs --sample")
    if (pair := getattr(arguments, "percentiles", None)) and not 0 <= pair[0] < pair[1] <= 100:
        commands.choices["fit"].error("--percentiles needs 0 <= LOW < HIGH <= 100")
    return arguments


def _add_fit(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", type=_path, metavar="PATH", help=_PATHS_HELP)
    add(
        "-o",
        dest="output",
        type=_path,
        metavar="FILE",
        help="save the normaliser, as .json or .joblib",
    )
    add(
        "--max-value",
        type=_max_value,
        metavar="auto|N",
        help="the value of full brightness, which pixels are divided by first; auto is 255 for "
        "8-bit files and 65535 for 16-bit ones (default: keep the files' units)",
    )
    add(
        "--nodata",
        type=_nodata,
        metavar="V",
        help="leave out pixels of this value, as well as NaN and what a file declares as nodata",
    )
    add(
        "--skip-errors",
        action="store_true",
        help="leave out, name and count the files that cannot be read",
    )
    add(
        "--max-bytes",
        type=_byte_count,
        default=2**32,
        metavar="N",
        help="refuse a file that takes more memory than this to decode (default: 4 GiB)",
    )
    _add_reading(parser)
    add(
        "--mask",
        type=_path,
        metavar="PATH",
        help="measure only the pixels that are nonzero in these files, which are paired with the "
        "images by name",
    )
    add(
        "--sample",
        type=partial(_whole_number, least=1),
        metavar="N",
        help="measure N images, chosen at random, and give standard errors",
    )
    add(
        "--seed",
        type=partial(_whole_number, least=0),
        metavar="S",
        help="which sample to take (default: 0)",
    )
    add(
        "--percentiles",
        type=partial(_number, expected="a percentage"),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="report these percentiles, and make the saved normaliser clip to them",
    )
    add("--json", dest="as_json", action="store_true", help="print the result as JSON")
    add(
        "--plot",
        type=_path,
        metavar="FILE",
        help="draw histograms and sample images, before and after, into a .png, .pdf or .svg "
        "file (needs the plot extra)",
    )
    add(
        "--scheduler",
        type=_path,
        metavar="ADDRESS",
        help="share the files among the workers of a Dask cluster, such as tcp://host:8786 "
        "(needs the dask extra)",
    )


def _add_apply(parser: argparse.ArgumentParser) -> None:
    _add_normalizer(parser)
    add = parser.add_argument
    add("paths", nargs="+", type=_path, metavar="PATH", help=_PATHS_HELP)
    add(
        "-o",
        dest="output",
        type=_path,
        required=True,
        metavar="OUT",
        help="the folder to write to, which gets the structure of the input",
    )
    add("--inverse", action="store_true", help="turn normalised files back into images")
    _add_reading(parser)


def _add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--exclude",
        action="append",
        type=_path,
        metavar="GLOB",
        help="leave out the files and folders that match, such as masks or '*_mask.*'; repeat it "
        "for several",
    )
    add(
        "--bands",
        type=_bands,
        metavar="LIST",
        help="the channels to use, from 0, such as 3,2,1; or the names that tell the files of one "
        "image apart, such as B04,B03,B02",
    )
    add(
        "--alpha",
        choices=("drop", "keep", "mask"),
        default="drop",
        metavar="drop|keep|mask",
        help="leave transparency out (the default), keep it as a channel, or leave out the "
        "transparent pixels",
    )
    add(
        "--pages",
        choices=("channels", "depth"),
        metavar="channels|depth",
        help="what the pages of a TIFF are, where it has several and does not say",
    )
    add("--rescale", action="store_true", help="apply the scale and offset that GeoTIFFs declare")


def _add_normalizer(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=_path,
        metavar="NORMALIZER|PRESET",
        help=f"a .json or .joblib file, or one of {', '.join(PRESETS)}",
    )


def _with_nodata_joined(argv: Sequence[str]) -> Iterator[str]:
    """argparse takes -3.4e38 for an option, unless it follows an equals sign."""
    words = iter(argv)
    for word in words:
        yield f"{word}={next(words, '')}" if word == "--nodata" else word
        if word == "--":
            yield from words


def _path(text: str) -> str:
    if not text:  # An unset shell variable must not stand for the current folder.
        raise argparse.ArgumentTypeError("it is empty")
    return text


def _number(text: str, expected: str) -> float:
    for parse_as in (int, float):  # Integers first, since a float would round the widest.
        try:
            return parse_as(text)
        except ValueError:
            continue
    raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}")


def _positive(text: str, expected: str) -> float:
    number = _number(text, expected)
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"expected {expected}; got {text!r}")
    return number


def _whole_number(text: str, least: int) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number from {least}; got {text!r}")
    return int(text)


def _bands(text: str) -> list[int] | list[str]:
    """01 is a name, as no channel's number is written so."""
    words = [word.strip() for word in text.split(",")]
    if not all(words) or any(re.fullmatch(r"-\d+", word) for word in words):
        raise argparse.ArgumentTypeError(f"expected a list such as 3,2,1 or B04,B03; got {text!r}")
    are_numbers = all(re.fullmatch(r"0|[1-9]\d*", word) for word in words)
    return list(map(int, words)) if are_numbers else words


def _nodata(text: str) -> float | None:
    number = _number(text, "a number")
    return None if math.isnan(number) else number  # NaN is always left out.


def _max_value(text: str) -> float | str:
    return text if text == "auto" else _positive(text, "auto or a positive number")


def _byte_count(text: str) -> int:
    return math.ceil(_positive(text, "a positive number of bytes, such as 8e9"))

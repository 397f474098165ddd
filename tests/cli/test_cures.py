"""Each cure is worded as something that the user can type, and that works."""

import json
import pickle
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile

import imgnorm
from imgnorm._cli.arguments import parse
from imgnorm._cli.messages import for_command_line
from imgnorm._core.messages import Cure, Message, message_of
from tests.cli.files import write_png, write_tiff

RAMP = np.arange(48).reshape(3, 4, 4)


@pytest.fixture
def awkward(tmp_path):
    for folder in ("bad", "depths"):
        write_png(tmp_path / folder / "a.png", RAMP.astype(np.uint8))
    (tmp_path / "bad/empty.png").touch()
    write_tiff(tmp_path / "depths/b.tif", RAMP.astype(np.uint16) * 1000)
    write_tiff(tmp_path / "infinite.tif", np.where(RAMP == 5, np.inf, RAMP).astype(np.float32))
    write_tiff(tmp_path / "signed.tif", RAMP.astype(np.int16))
    write_tiff(tmp_path / "huge.tif", np.where(RAMP == 5, -1e300, RAMP))
    infrared = np.arange(100, dtype=np.uint8).reshape(5, 5, 4)
    tifffile.imwrite(tmp_path / "infrared.tif", infrared, photometric="rgb")


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("bad", "--skip-errors"),
        ("depths", "--max-value auto"),
        ("infinite.tif", "--nodata inf"),
        ("signed.tif --max-value auto", "--max-value 255"),
        ("bad/a.png --max-bytes 10", "--max-bytes 48"),
    ],
)
def test_the_flag_that_fit_suggests_cures_it(cli, awkward, arguments, cure):
    assert f"pass {cure}" in cli("fit", *arguments.split()).error
    assert cli("fit", *arguments.split(), *cure.split()).status == 0


def test_a_value_that_only_the_user_knows(cli, awkward):
    assert cli("fit", "huge.tif").error.endswith("pass --nodata.")
    assert cli("fit", "huge.tif", "--nodata", "-1e300").status == 0


@pytest.mark.parametrize(
    ("path", "cure"),
    [
        ("bad", "move it out of the folder."),
        ("signed.tif", "use a normaliser with max_value=255."),
    ],
)
def test_apply_suggests_no_flag(cli, awkward, path, cure):
    assert cli("apply", "imagenet", path, "-o", "out").error.endswith(cure)


def test_a_band_that_would_be_lost_stops_both_commands(cli, awkward):
    assert "pass --alpha keep" in cli("fit", "infrared.tif").error
    outcome = cli("fit", "infrared.tif", "--alpha", "keep", "--json")
    assert (len(outcome.json["mean"]), outcome.err) == (4, "")
    assert cli("fit", "infrared.tif", "--on-mismatch", "ignore", "--plot", "p.png").err == ""
    apply = ("apply", "clip", "infrared.tif", "-o", "out")
    assert "pass --bands 0,1,2" in cli(*apply).error
    assert cli(*apply, "--on-mismatch", "ignore").err == ""


def test_a_skipped_file_gets_no_advice_to_skip_it(cli, awkward):
    assert cli("fit", "bad", "--skip-errors").err.endswith("(the file is empty).\n")


def test_a_cure_survives_pickling(cli, awkward):
    with pytest.raises(OSError, match="pass on_error='skip' to ImageFiles") as caught:
        imgnorm.read_image(Path("bad/empty.png"))
    error = pickle.loads(pickle.dumps(caught.value))
    assert for_command_line(message_of(error), "fit").endswith("pass --skip-errors.")


@pytest.mark.parametrize(
    ("cure", "name", "value"),
    [
        (Cure("exclude", ["it's a $mask*", "-old"]), "exclude", ["it's a $mask*", "-old"]),
        (Cure("bands", ["-ch1", "-ch2"]), "bands", ["-ch1", "-ch2"]),
        (Cure("bands", [0, 1, 2]), "bands", [0, 1, 2]),
        (Cure("nodata", (-3.4e38, 0)), "nodata", [-3.4e38, 0]),
        (Cure("mask", "my masks/*.png"), "mask", "my masks/*.png"),
        (Cure("on_mismatch", "ignore"), "on_mismatch", "ignore"),
    ],
)
def test_a_cure_can_be_pasted_into_a_shell(monkeypatch, cure, name, value):
    monkeypatch.setattr("imgnorm._cli.messages._IS_WINDOWS", False)
    flags = for_command_line(Message(cure), "fit").removeprefix("pass ")
    assert getattr(parse(["fit", "x", *shlex.split(flags)]), name) == value


def test_a_cure_reaches_the_command_through_this_systems_shell():
    patterns = ["*.cr2", "my masks", "a&b", "it's (1)", "^x|y", "a b\\", "plain/sub"]
    flags = for_command_line(Message(Cure("exclude", patterns)), "fit").removeprefix("pass ")
    echo = f'"{sys.executable}" -c "import json, sys; print(json.dumps(sys.argv[1:]))"'
    received = json.loads(subprocess.check_output(f"{echo} {flags}", shell=True))
    assert parse(["fit", "x", *received]).exclude == patterns


def test_a_cure_has_double_quotes_on_windows(monkeypatch):
    monkeypatch.setattr("imgnorm._cli.messages._IS_WINDOWS", True)
    cure = Cure("exclude", ["*.cr2", r"photos\sub"])
    assert for_command_line(Message(cure), "fit") == r'pass --exclude "*.cr2" --exclude photos\sub'

import io
import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import imgnorm
from tests import processes
from tests.cli.files import files_in, write_png

COMMAND = [sys.executable, "-m", "imgnorm"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


@pytest.mark.parametrize("command", [(), ("fit",), ("apply",), ("show",)])
def test_help_warns_of_joblib(cli, command):
    assert "joblib file runs code" in " ".join(cli(*command, "--help").text.split())


@pytest.mark.parametrize(
    "arguments",
    [
        (),
        ("fit",),
        ("fit", ""),
        ("fit", "x", "--js"),
        ("fit", "x", "--nodata"),
        ("fit", "x", "--max-value", "0"),
        ("fit", "x", "--max-bytes", "lots"),
        ("fit", "x", "--sample", "0"),
        ("fit", "x", "--seed", "1"),
        ("fit", "x", "--percentiles", "99", "1"),
        ("fit", "x", "--bands", "1,,2"),
        ("fit", "x", "--nodata", "1,"),
        ("fit", "x", "--on-mismatch", "skip"),
        ("apply", "imagenet", "x"),
    ],
)
def test_mistakes_in_the_arguments_take_one_line(cli, arguments):
    outcome = cli(*arguments)
    assert outcome.status == 2
    assert "--help" in outcome.error


def test_missing_and_empty_folders(cli):
    assert cli("fit", "x").error == "imgnorm: error: No such file or folder: x"
    assert "No images found" in cli("fit", ".").error


def test_letters_that_the_output_lacks_are_escaped(cli, monkeypatch):
    write_png("北/a.png", np.arange(16, dtype=np.uint8).reshape(1, 4, 4))
    monkeypatch.setattr(sys, "stdout", pipe := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    assert cli("fit", "北", "--by", "folder").status == 0
    assert rb"\u5317" in pipe.buffer.getvalue()


def test_no_command_imports_torch(cli, photos):
    script = """
import sys
from imgnorm._cli.main import main
for command in ("fit photos -o n.json", "apply n.json photos -o out", "show n.json"):
    assert main(command.split()) == 0
assert not {"torch", "matplotlib", "distributed"} & set(sys.modules)
"""
    environment = os.environ | {"PYTHONPATH": str(Path(imgnorm.__file__).parents[1])}
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, env=environment)


@posix_only
def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "show", "clip"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@posix_only
def test_ctrl_c_stops_a_fit_that_is_waiting_for_a_file(cli, photos):
    os.mkfifo("slow.png")
    process = subprocess.Popen(
        [*COMMAND, "fit", "photos", "slow.png", "-o", "n.json"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run in the background would pass on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with process, Path("slow.png").open("wb"):  # Which returns once the fit has opened it.
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=60)
    assert (process.returncode, *output) == (130, b"", b"imgnorm: interrupted\n")
    assert all(name.startswith("photos/") for name in files_in("."))


def run_with(code, *arguments):
    """Run the command in a process that has run ``code`` first."""
    Path("site").mkdir()
    prelude = "import os, signal, sys\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
    Path("site/sitecustomize.py").write_text(prelude + code)
    path = os.pathsep.join(["site", str(Path(imgnorm.__file__).parents[1])])
    done = subprocess.run(
        [*COMMAND, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHONPATH": path},
    )
    return done.returncode, done.stdout, done.stderr


@posix_only
def test_ctrl_c_during_start_up_takes_one_line(cli):
    code = """
def hook(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        signal.raise_signal(signal.SIGINT)
sys.addaudithook(hook)
"""
    assert run_with(code, "show", "clip") == (130, "", "imgnorm: interrupted\n")


@posix_only
def test_sigterm_leaves_no_temporary_file(cli, photos):
    code = "os.fsync = lambda file: signal.raise_signal(signal.SIGTERM)"
    outcome = run_with(code, "apply", "clip", "photos", "-o", "out")
    assert outcome == (143, "", "imgnorm: terminated\n")
    assert sorted(path.name for path in Path().iterdir()) == ["photos", "site"]


@pytest.mark.slow
@posix_only
def test_sigkill_while_moving_leaves_what_the_docs_say(cli, photos):
    cli("apply", "imagenet", "photos", "-o", "out")
    old = {name: Path("out", name).read_bytes() for name in files_in("out")}
    code = """
def hook(event, arguments):
    if event == "os.link" and str(arguments[1]).endswith("b.tif"):
        signal.raise_signal(signal.SIGKILL)
sys.addaudithook(hook)
"""
    command = ("apply", "clip", "photos", "-o", "out", "--overwrite")
    assert run_with(code, *command)[0] == -signal.SIGKILL
    for name, content in old.items():
        path = Path("out", name)
        backups = path.parent.glob(f".imgnorm-*/old/{path.name}")
        assert next(backups, path).read_bytes() == content
    assert not Path("out/cats/b.tif").exists()
    assert cli(*command).text == "Wrote 4 images\n"


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), OSError("0 written")])
@pytest.mark.parametrize("command", ["apply clip photos -o out", "fit photos -o out/a.json"])
def test_a_failed_write_names_its_file(cli, photos, monkeypatch, command, error):
    Path("out").mkdir()
    monkeypatch.setattr(os, "fsync", mock.Mock(side_effect=error))
    assert f"out{os.sep}a." in cli(*command.split()).error
    assert files_in("out") == []


def test_importing_the_package_leaves_signals_alone():
    script = """
        import signal
        before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
        import imgnorm
        print(before == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)))
    """
    assert processes.run(script) == "True"


def test_help_imports_nothing_slow():
    script = """
        import sys
        from imgnorm._cli.main import main
        main(["fit", "--help"])
        print({"numpy", "numba", "sklearn"} & sys.modules.keys())
    """
    assert processes.run(script).endswith("set()")

"""Whatever happens to ``apply``, its output folder is complete or as it was."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from imgnorm._cli.main import main
from tests.cli.files import read_tiff, write_png

NAMES = ["a", "kept/b", "new/deep/c"]
APPLY = ("apply", "inception", "first", "-o", "out")
SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")
SIGNALS = [getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name)]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files")


@pytest.fixture(autouse=True)
def inputs(cli):
    """Two folders with the same names. A result's values tell which it came from."""
    for name in NAMES:
        write_png(f"first/{name}.png", np.full((3, 4, 5), 255, np.uint8))
        write_png(f"second/{name}.png", np.full((3, 4, 5), 51, np.uint8))


@pytest.fixture
def default_signals():
    """A test run in the background, or under nohup, inherits ignored signals."""
    earlier = {number: signal.signal(number, signal.SIG_DFL) for number in SIGNALS}
    yield
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", lambda *paths: fail(errno.EPERM))


@pytest.fixture(params=[(), ("--overwrite",)], ids=["new", "overwrite"])
def flags(request):
    return request.param


def fail(code=errno.ENOSPC):
    raise OSError(code, os.strerror(code))


def reset_output(flags):
    """With --overwrite there are old results to replace. Without it, there is no folder yet."""
    shutil.rmtree("out", ignore_errors=True)
    if flags:
        Path("out/kept").mkdir(parents=True)
        for name in ("a.tif", "kept/b.tif", "notes.txt"):
            Path("out", name).write_text(f"old {name}")
    return everything()


def everything():
    """Every file and folder, also the hidden ones, with the contents of the files."""
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def source_of_results():
    """The folder that all the results came from, having checked that nothing hidden is left."""
    assert not list(Path().rglob(".imgnorm*"))
    (value,) = {round(float(read_tiff(f"out/{name}.tif").mean()), 3) for name in NAMES}
    return {1.0: "first", -0.6: "second"}[value]


@contextmanager
def before_each_step(action):
    """Call ``action`` with a name and the paths before each call that changes a folder."""

    def watched(name, function):
        def call(*paths, **options):
            action(name, *paths)
            return function(*paths, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("mkdir", "touch", "rename", "replace"):
            patch.setattr(Path, name, watched(name, getattr(Path, name)))
        patch.setattr(os, "link", watched("link", os.link))
        patch.setattr(shutil, "rmtree", watched("rmtree", shutil.rmtree))
        yield


def disturbed_runs(cli, flags, disturb):
    """Run once for each step, with ``disturb`` just before it. Yield the state before, too."""
    for target in itertools.count():
        before = reset_output(flags)
        steps = []

        def action(name, *paths, target=target, steps=steps):
            steps.append(name)
            if len(steps) == target + 1:
                disturb(name)

        with before_each_step(action):
            outcome = cli(*APPLY, *flags)
        if len(steps) <= target:
            assert target > 3 * len(NAMES)  # Each file is written, named and moved.
            return
        yield before, outcome


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_at_any_step(cli, default_signals, flags, number):
    endings = set()
    for before, outcome in disturbed_runs(cli, flags, lambda step: signal.raise_signal(number)):
        assert outcome.status == 128 + number
        endings.add("as it was" if everything() == before else source_of_results())
    assert endings == {"as it was", "first"}


def test_a_second_signal_does_not_stop_the_cleaning(cli, default_signals):
    def action(step, *paths):
        if step in ("replace", "rmtree"):
            signal.raise_signal(signal.SIGINT)

    before = everything()
    with before_each_step(action):
        assert cli(*APPLY).status == 130
    assert everything() == before


@posix_only
def test_nohup_still_ignores_a_hangup(cli, default_signals):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with before_each_step(lambda *step: signal.raise_signal(signal.SIGHUP)):
        assert cli(*APPLY).err == ""
    assert source_of_results() == "first"


@posix_only
@pytest.mark.parametrize("name", ["SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_other_fatal_signals_wait_until_the_moving_is_over(cli, name):
    number = getattr(signal, name)
    found = []

    def action(step, *paths):
        if step == "link":
            signal.raise_signal(number)

    earlier = signal.signal(number, lambda *details: found.append(source_of_results()))
    try:
        with before_each_step(action):
            assert cli(*APPLY).err == ""
    finally:
        signal.signal(number, earlier)
    assert set(found) == {"first"}


def test_a_result_cannot_take_the_name_of_a_folder_of_results(cli):
    write_png("first/a.tif/sub/d.png", np.full((3, 4, 5), 255, np.uint8))
    before = everything()
    assert "needs as a folder. Rename one." in cli(*APPLY).error
    assert everything() == before


def test_an_error_at_any_step(cli, file_system, flags):
    def disturb(step):
        if step != "rmtree":  # It ignores its errors.
            fail()

    n_failed = 0
    for before, outcome in disturbed_runs(cli, flags, disturb):
        if outcome.status == 0:
            assert source_of_results() == "first"
        else:
            assert f"Cannot write out{os.sep}" in outcome.error and ".imgnorm" not in outcome.error
            assert everything() == before
            n_failed += 1
    assert n_failed > 2 * len(NAMES)


def test_a_second_run_at_any_step(cli, file_system, flags):
    statuses = []

    def disturb(step):
        statuses.append(main(["apply", "inception", "second", "-o", "out", *flags]))

    for _, outcome in disturbed_runs(cli, flags, disturb):
        if statuses[-1] == 0:
            assert source_of_results() == "second"
        else:
            assert (outcome.status, source_of_results()) == (0, "first")
        if not flags:
            assert {outcome.status, statuses[-1]} == {0, 1}


def test_an_empty_file_is_replaced_once_no_run_claims_it(cli):
    write_png("out/.imgnorm-0/new/a.tif", np.zeros((1, 4, 5), np.uint8))
    Path("out/a.tif").touch()
    assert "If that run was killed, delete" in cli(*APPLY, "--overwrite").error
    shutil.rmtree("out/.imgnorm-0")
    assert cli(*APPLY, "--overwrite").err == ""
    assert source_of_results() == "first"


def test_a_run_beside_another_with_other_names_is_not_disturbed(cli):
    def disturb(step):
        assert main(["apply", "inception", "second/kept", "-o", "out"]) == 0

    for _, outcome in disturbed_runs(cli, (), disturb):
        assert (outcome.status, source_of_results()) == (0, "first")
        assert read_tiff("out/b.tif").mean() == pytest.approx(-0.6)


def test_a_file_that_appears_at_any_step_is_not_replaced(cli, file_system, flags):
    theirs = Path("out/new/deep/c.tif")

    def disturb(step):
        os.makedirs(theirs.parent, exist_ok=True)  # noqa: PTH103 (Path.mkdir counts as a step)
        if not theirs.exists():
            theirs.write_text("theirs")
            appeared.append(step)

    appeared = []
    n_stopped = 0
    for before, outcome in disturbed_runs(cli, flags, disturb):
        if appeared:
            assert f"Something else wrote {theirs}" in outcome.error
            files = {path: content for path, content in everything().items() if content}
            assert files.pop(theirs) == b"theirs"
            assert files == {path: content for path, content in before.items() if content}
            n_stopped += 1
        appeared.clear()
    assert n_stopped > 3 * len(NAMES)


def test_old_files_are_kept_if_they_cannot_be_put_back(cli):
    def action(step, *paths):
        if step != "rmtree" and Path("out/kept/b.tif") in paths[1:]:
            fail(errno.EIO)

    reset_output(["--overwrite"])
    with before_each_step(action):
        error = cli(*APPLY, "--overwrite").error
    (backup,) = Path("out/kept").glob(".imgnorm-*/old/b.tif")
    assert "incomplete" in error and str(backup) in error
    assert backup.read_text() == "old kept/b.tif"
    assert Path("out/a.tif").read_text() == "old a.tif"


@posix_only
def test_a_subfolder_on_another_disk(cli, disk_with_room_for):
    if not Path("/dev/shm").is_dir() or Path("/dev/shm").stat().st_dev == Path().stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other_disk:
        Path("out").mkdir()
        Path("out/kept").symlink_to(other_disk)
        assert cli(*APPLY).err == ""

        write_png("second/kept/b.png", np.full((3, 90, 90), 51, np.uint8))
        second = ("apply", "inception", "second", "-o", "out", "--overwrite")
        with disk_with_room_for(10_000):
            assert "Cannot write out/kept/b.tif" in cli(*second).error
        assert source_of_results() == "first"
        assert cli(*second).err == ""
        assert source_of_results() == "second"
        assert [path.name for path in Path(other_disk).iterdir()] == ["b.tif"]


@posix_only
def test_a_link_is_replaced_and_not_what_it_leads_to(cli):
    Path("out").mkdir()
    Path("target").write_text("theirs")
    Path("out/a.tif").symlink_to("../target")
    assert cli(*APPLY, "--overwrite").err == ""
    assert (source_of_results(), Path("target").read_text()) == ("first", "theirs")


def test_results_are_not_written_in_a_private_folder(cli):
    """On Windows, a file keeps the permissions of the folder that it was made in."""
    modes = set()

    def action(step, *paths):
        if step == "link":
            modes.update(folder.stat().st_mode for folder in Path().glob(".imgnorm-*"))

    with before_each_step(action):
        assert cli(*APPLY).err == ""
    assert modes == {Path("first").stat().st_mode}
    assert Path("out/a.tif").stat().st_mode == Path("first/a.png").stat().st_mode


@pytest.mark.skipif(os.name != "nt", reason="elsewhere, an open file can be replaced")
def test_an_old_result_that_is_open_elsewhere(cli):
    before = reset_output(["--overwrite"])
    with Path("out/kept/b.tif").open():
        assert r"Cannot write out\kept\b.tif" in cli(*APPLY, "--overwrite").error
    assert everything() == before


@pytest.mark.parametrize("command", [APPLY[:3], ("fit", "first")])
def test_a_url_is_refused_as_the_output(cli, command):
    before = everything()
    error = cli(*command, "-o", "memory://user:secret@bucket/n.json").error
    assert "is a URL" in error and "secret" not in error
    assert everything() == before


@pytest.mark.slow
def test_two_processes_that_start_moving_together(flags):
    script = """
import pathlib, sys, time
from imgnorm._cli.main import main
from imgnorm._cli.output_folder import Transaction

def commit(self, original=Transaction.commit):
    pathlib.Path(sys.argv[3] + ".ready").touch()
    deadline = time.monotonic() + 120
    while len(list(pathlib.Path().glob("*.ready"))) < 2 and time.monotonic() < deadline:
        pass
    original(self)

Transaction.commit = commit
sys.exit(main())
"""
    reset_output(flags)
    processes = {
        source: subprocess.Popen(
            [sys.executable, "-c", script, "apply", "inception", source, "-o", "out", *flags]
        )
        for source in ("first", "second")
    }
    winners = [source for source, process in processes.items() if process.wait() == 0]
    assert winners == [source_of_results()]

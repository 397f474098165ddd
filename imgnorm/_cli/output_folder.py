"""Putting all the results of ``apply`` into the output folder, or none of them.

1. Each result is written into a hidden folder on the disk where it will end up.
2. When the last is written, each gets its real name. A file that it replaces is moved into the
   hidden folder first, and not deleted. Signals wait until this step is over.
3. If a move fails, those before it are undone.
4. The hidden folders are removed.

There is no lock, which network file systems may not honour and which a killed run could leave
behind. Instead, a run replaces only the files that it saw when it started, and never takes a name
that is in use. Of two runs that want the same name, the later one therefore stops.
"""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from imgnorm._cli.signals import postponing_stop_signals
from imgnorm._core.messages import warn

# A file's size and time of modification. They survive a rename on every file system, which its
# inode number does not.
Stamp = tuple[int, int]

_HIDDEN_PREFIX = ".imgnorm-"


def check_spares_inputs(outputs: Iterable[Path], inputs: Iterable[str]) -> None:
    """Raise if an output is one of the inputs, also through a link or in another letter case."""
    existing = {_file_id(path): path for path in outputs}
    existing.pop(None, None)
    if not existing:
        return
    for path in inputs:
        output = existing.get(_file_id(path))
        if output is not None:
            raise ValueError(
                f"Writing {output} would overwrite the input {path}. "
                "Choose an output outside the folders that are read."
            )


def _file_id(path: str | Path) -> tuple[int, int] | None:
    """Return the device and the inode that a path leads to, or None if it leads to no file."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each input is slow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextmanager
def all_or_none(output: Path, names: list[Path], *, overwrite: bool) -> Iterator["Transaction"]:
    """Yield a transaction for these files, which appear in ``output`` if the block succeeds."""
    transaction = Transaction(output, names, overwrite)
    try:
        yield transaction
        with postponing_stop_signals():
            transaction.commit()
            transaction.clean_up()
    finally:
        with postponing_stop_signals():
            transaction.clean_up()


@dataclass
class _Move:
    """The way of one result from the hidden folder to its destination, and back."""

    destination: Path
    staged: Path  # Where the result is written.
    backup: Path  # Where the file that it replaces is kept until all is done.
    old_stamp: Stamp | None  # Of the file that was at the destination when the run started.
    new_stamp: Stamp | None = None  # Of the result, once it is in place.

    def check_unchanged(self) -> None:
        """Raise if something else has written the destination since the run started."""
        if _stamp_of(self.destination) not in (None, self.old_stamp):
            raise FileExistsError

    def run(self) -> None:
        """Set any old file aside, and give the result its name."""
        if self.old_stamp is not None and os.path.lexists(self.destination):
            self.backup.parent.mkdir(parents=True, exist_ok=True)
            self.destination.rename(self.backup)
            # Another run may have replaced the old file just now. undo() gives its result back.
            if _stamp_of(self.backup) != self.old_stamp:
                raise FileExistsError
        stamp = _stamp_of(self.staged)
        _place_without_replacing(self.staged, self.destination)
        self.new_stamp = stamp

    def undo(self) -> None:
        """Reverse as much as ``run`` did, but leave alone what something else has put there."""
        found = _stamp_of(self.destination)
        if found not in (None, self.new_stamp):
            return
        if os.path.lexists(self.backup):
            self.backup.replace(self.destination)
        elif found is not None:
            self.destination.unlink()


class Transaction:
    """The results of one run. Making it checks their destinations, and writes nothing."""

    def __init__(self, output: Path, names: list[Path], overwrite: bool) -> None:
        self._moves: dict[Path, _Move] = {}
        self._hidden_folders: set[Path] = set()
        self._new_folders: list[Path] = []

        hidden_name = f"{_HIDDEN_PREFIX}{secrets.token_hex(4)}"
        # Every run moves in the same order, so two that share names collide at the first of them.
        for name in sorted(names):
            destination = output / name
            old_stamp = _stamp_of(destination)
            if old_stamp is not None:
                _check_replaceable(destination, overwrite)

            # A rename cannot cross disks, and any subfolder may be a link to another disk. So
            # each folder that exists already has a hidden folder of its own.
            folder = _nearest_existing(destination.parent)
            hidden = folder / hidden_name
            if hidden not in self._hidden_folders:
                _check_writable_folder(folder)
                self._hidden_folders.add(hidden)
            inside = destination.relative_to(folder)
            staged = hidden / "new" / inside
            backup = hidden / "old" / inside
            self._moves[name] = _Move(destination, staged, backup, old_stamp)

    @contextmanager
    def staging(self, name: Path) -> Iterator[Path]:
        """Yield the hidden path to write a result to. An error names its destination instead."""
        move = self._moves[name]
        try:
            # Not mkdtemp: on Windows, files from its folder stay unreadable to other users.
            move.staged.parent.mkdir(parents=True, exist_ok=True)
            yield move.staged
        except OSError as error:
            reason = error.strerror or error.__cause__ or error
            raise OSError(f"Cannot write {move.destination}: {reason}") from error

    def commit(self) -> None:
        """Move every result into place. After an error, the output folder is as it was."""
        started = []
        try:
            for move in self._moves.values():
                with _explaining_errors(move.destination):
                    move.check_unchanged()
            for move in self._moves.values():
                started.append(move)
                with _explaining_errors(move.destination):
                    self._make_folder(move.destination.parent)
                    move.run()
        except BaseException as error:
            self._roll_back(started, error)
            raise

    def clean_up(self) -> None:
        """Remove the hidden folders. A second call does nothing."""
        while self._hidden_folders:
            folder = self._hidden_folders.pop()
            shutil.rmtree(folder, ignore_errors=True)
            if os.path.lexists(folder):
                warn(f"Cannot remove {folder}. It is no longer needed, so delete it.")

    def _make_folder(self, folder: Path) -> None:
        """Create a folder and its parents, and record the new ones for a rollback."""
        if folder.is_dir():
            return
        self._make_folder(folder.parent)
        folder.mkdir(exist_ok=True)  # Another run may be filling the same folder.
        self._new_folders.append(folder)

    def _roll_back(self, moves: list[_Move], cause: BaseException) -> None:
        """Undo the moves. If one cannot be undone, keep the old files and say where they are."""
        stuck = []
        for move in reversed(moves):
            try:
                move.undo()
            except OSError:
                stuck.append(move)
        for folder in reversed(self._new_folders):
            with suppress(OSError):  # Something else has put a file in it.
                folder.rmdir()
        if not stuck:
            return

        problem = f"{cause} Then {len(stuck)} move(s) could not be undone, "
        problem += f"such as that of {stuck[0].destination}, so the output folder is incomplete."
        backups = [move.backup for move in stuck if os.path.lexists(move.backup)]
        if backups:
            self._hidden_folders.clear()  # They hold the only copy of the old files.
            problem += f" The old files are kept in hidden folders, as in {backups[0]}."
        raise OSError(problem) from cause


@contextmanager
def _explaining_errors(destination: Path) -> Iterator[None]:
    """Reword an error in moving a result, which would otherwise name a hidden file."""
    try:
        yield
    except FileExistsError as error:
        raise FileExistsError(
            f"Something else wrote {destination} during this run, and it is not replaced. "
            "Choose another folder for -o, or run again with --overwrite."
        ) from error
    except OSError as error:
        raise OSError(f"Cannot write {destination}: {error.strerror or error}.") from error


def _place_without_replacing(source: Path, destination: Path) -> None:
    """Make a file appear at ``destination``, or raise FileExistsError if that name is taken.

    A rename would replace the other file in silence. A hard link refuses to.
    """
    try:
        os.link(source, destination)
    except OSError:
        # FAT and many network drives have no hard links. There an empty file claims the name,
        # which fails just as the link does if the name is taken.
        destination.touch(exist_ok=False)
        try:
            source.replace(destination)
        except BaseException:
            destination.unlink()
            raise


def _stamp_of(path: Path) -> Stamp | None:
    """Return the size and the time of whatever has this name, or None if nothing has."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_size, status.st_mtime_ns


def _nearest_existing(folder: Path) -> Path:
    """Return the folder itself if it exists, or else the closest of its parents that does."""
    for candidate in (folder, *folder.parents):
        if os.path.lexists(candidate):
            return candidate
    raise FileNotFoundError(f"Cannot write into {folder}: its drive does not exist.")


def _check_replaceable(path: Path, overwrite: bool) -> None:
    """Raise unless a result may take the place of what exists at ``path``."""
    if path.is_dir():
        raise FileExistsError(f"{path} exists. Move it away, or choose another folder for -o.")
    if not overwrite:
        raise FileExistsError(
            f"{path} exists. To replace it, pass --overwrite, or choose another folder for -o."
        )
    hidden = _hidden_folder_claiming(path)
    if hidden is not None:
        raise FileExistsError(
            f"Another run is putting {path} in place. If that run was killed, delete {hidden}."
        )


def _hidden_folder_claiming(path: Path) -> Path | None:
    """Return the hidden folder of a run that has claimed this name with an empty file, if any.

    That run is about to rename its result to ``path``, whatever is there by then.
    """
    if path.lstat().st_size > 0:
        return None
    path = path.absolute()
    for folder in path.parents:
        for hidden in folder.glob(f"{_HIDDEN_PREFIX}*"):
            if (hidden / "new" / path.relative_to(folder)).exists():
                return hidden
    return None


def _check_writable_folder(folder: Path) -> None:
    """Raise unless ``folder`` is a folder in which this user may create files."""
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OSError(f"Cannot write into {folder}: it is a file, or read-only. Choose another.")

import importlib.util
import json
from typing import NamedTuple

import numpy as np
import pytest

from imgnorm._cli.main import main
from tests.cli.files import write_png

HAS_MATPLOTLIB = importlib.util.find_spec("matplotlib") is not None


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def text(self):
        assert self.status == 0, self.err
        return self.out

    @property
    def json(self):
        return json.loads(self.text, parse_constant=lambda name: pytest.fail(f"{name} in JSON"))

    @property
    def error(self):
        """The message, having checked that it is all that was written."""
        assert self.status != 0
        assert self.out == ""
        (line,) = self.err.splitlines()
        assert line.startswith("imgnorm: error: ")
        return line

    @property
    def table(self):
        """The columns by their titles."""
        (block,) = [block for block in self.text.split("\n\n") if block.startswith("channel")]
        titles, *rows = [
            [cell.strip() for cell in line.split("  ") if cell] for line in block.splitlines()
        ]
        numbers = [
            [np.nan if cell == "-" else float(cell.replace(",", "")) for cell in row]
            for row in rows
        ]
        return dict(zip(titles, np.array(numbers).T, strict=True))


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        if "--plot" in argv and not HAS_MATPLOTLIB:
            pytest.skip("needs matplotlib")
        status = main([str(word) for word in argv])
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def photos(tmp_path, rng):
    """RGB images of several sizes, by their names in the folder photos."""
    images = {}
    for number, name in enumerate(["a", "cats/b", "cats/old/c [1]", "dogs/é"]):
        shape = (3, 9 + number, 14 - number)
        images[name] = (rng.random(shape) * [[[255]], [[160]], [[90]]]).astype(np.uint8)
        write_png(tmp_path / "photos" / f"{name}.png", images[name])
    return images


@pytest.fixture
def figures(monkeypatch):
    """A list that collects the matplotlib figures that are saved."""
    figure_class = pytest.importorskip("matplotlib.figure").Figure
    original = figure_class.savefig
    drawn = []

    def savefig(figure, *arguments, **options):
        drawn.append(figure)
        original(figure, *arguments, **options)

    monkeypatch.setattr(figure_class, "savefig", savefig)
    return drawn

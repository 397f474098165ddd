"""What a user's editor and type checker know."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

import imgnorm

PROGRAM = """
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import imgnorm

X = np.zeros((2, 3, 4, 4), np.uint8)
norm = imgnorm.ZNormalizer(nodata=[0, 1], dtype=torch.float16).fit(X).partial_fit(Path("photos"))
norm.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset()))
norm.fit([Image.new("L", (1, 1))])
reveal_type(norm)
reveal_type(norm.transform(X))
reveal_type(norm.transform(torch.zeros(3, 4, 4)))
reveal_type(norm.inverse_transform(torch.zeros(3, 4, 4), dtype="uint8"))
reveal_type(imgnorm.PerImageNormalizer().transform(torch.zeros(3, 4, 4)))
reveal_type(imgnorm.GroupedNormalizer(norm).fit(X, groups=[1, 2]).transform(X, groups="a"))
imgnorm.ZNormalizer(layout=3)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One folder for all the programs, so that they share mypy's cache."""
    return tmp_path_factory.mktemp("types")


def run_mypy(program, folder):
    """Return the lines that mypy prints about a program."""
    (folder / "program.py").write_text(program)
    environment = os.environ | {"MYPYPATH": str(Path(imgnorm.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    return output.stdout.splitlines()


def revealed_class(line):
    """Return the bare name of the class in a line that reveals a type."""
    full_name = line.partition('Revealed type is "')[2].rstrip('"').partition("[")[0]
    return full_name.rpartition(".")[2]


def fitted_examples():
    X = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), dtype=np.uint8)
    steps = [
        imgnorm.ZNormalizer(clip_percentiles=(1, 99)),
        imgnorm.MinMaxNormalizer(),
        imgnorm.RobustNormalizer(),
        imgnorm.QuantileNormalizer(),
        imgnorm.HistogramMatcher("nyul"),
        imgnorm.WhiteningNormalizer(),
        imgnorm.MeanImageSubtractor(),
        imgnorm.ImageNetNormalizer(),
        imgnorm.PerImageNormalizer(),
        imgnorm.JitterNormalizer(imgnorm.ZNormalizer()),
        imgnorm.Flatten(),
        imgnorm.ImagePadder(),
    ]
    grouped = imgnorm.GroupedNormalizer(imgnorm.ZNormalizer()).fit(X, groups="a")
    return [*(step.fit(X) for step in steps), grouped]


def fitted_attributes(step):
    return {name: value for name, value in vars(step).items() if name.endswith("_")}


@pytest.mark.slow
def test_an_array_gives_an_array_and_a_tensor_a_tensor(folder):
    *revealed, error, summary = run_mypy(PROGRAM, folder)
    expected = ["ZNormalizer", "ndarray", "Tensor", "Tensor", "Tensor", "ndarray"]
    assert [revealed_class(line) for line in revealed] == expected
    assert '"layout"' in error
    assert summary.startswith("Found 1 error")


@pytest.mark.slow
def test_every_fitted_attribute_is_declared_with_the_type_that_it_has(folder):
    lines = ["import imgnorm"]
    values = []
    for number, step in enumerate(fitted_examples()):
        lines.append(f"step{number}: imgnorm.{type(step).__name__}")
        for name, value in fitted_attributes(step).items():
            lines.append(f"reveal_type(step{number}.{name})")
            values.append(value)
    *revealed, summary = run_mypy("\n".join(lines), folder)
    assert summary.startswith("Success")
    for line, value in zip(revealed, values, strict=True):
        assert revealed_class(line) in [cls.__name__ for cls in type(value).__mro__], line


def test_no_fitted_attribute_is_a_field_or_is_there_before_fit():
    for step in fitted_examples():
        fields = {field.name for field in dataclasses.fields(step)}
        for name in fitted_attributes(step):
            assert name not in fields
            assert not hasattr(clone(step), name)

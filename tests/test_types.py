"""What a user's editor and type checker know."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.slow
def test_an_array_gives_an_array_and_a_tensor_a_tensor(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = os.environ | {"MYPYPATH": str(Path(imgnorm.__file__).parents[1])}
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "program.py"]
    output = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    *revealed, error, summary = output.stdout.splitlines()
    expected = ["ZNormalizer", "ndarray", "Tensor", "Tensor", "Tensor", "ndarray"]
    assert [line.partition("[")[0].rstrip('"').rpartition(".")[2] for line in revealed] == expected
    assert '"layout"' in error
    assert summary.startswith("Found 1 error")

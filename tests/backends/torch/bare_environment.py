"""Make a virtual environment of links to only the packages that .ci/gpu may need."""

import sys
import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

NEEDED = "torch torchvision numpy numba scikit-learn pillow tifffile tqdm pytest hypothesis"


def with_dependencies(names):
    found, waiting = {}, [Requirement(name) for name in names]
    while waiting:
        wanted = waiting.pop()
        if str(wanted) not in found:
            found[str(wanted)] = package = distribution(wanted.name)
            waiting += [
                other
                for other in map(Requirement, package.requires or ())
                if other.marker is None
                or any(other.marker.evaluate({"extra": extra}) for extra in wanted.extras or [""])
            ]
    return found.values()


def main(folder):
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    for package in with_dependencies(NEEDED.split()):
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(package.locate_file(name))


if __name__ == "__main__":
    main(sys.argv[1])

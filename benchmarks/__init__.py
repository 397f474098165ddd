"""Benchmarks. docs/performance.md has the method and the results."""

import os

os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask the network on import

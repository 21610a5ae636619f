"""The same package, without OpenNMT-py and its old torch. It changes no installed version."""

import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).resolve().parents[1]
_version = re.search(r'__version__ = "(.+)"', (ROOT / "onmt_gradlog/__init__.py").read_text())
assert _version
_lines = (ROOT / "requirements/base.txt").read_text().splitlines()

setup(
    name="onmt-gradlog-slim",
    version=_version[1],
    description="onmt-gradlog for Hugging Face, Lightning, Eole, forks and plain PyTorch",
    license="MIT",
    python_requires=">=3.10",
    package_dir={"onmt_gradlog": "../onmt_gradlog"},
    packages=find_packages(str(ROOT), include=["onmt_gradlog*"]),
    package_data={"onmt_gradlog": ["py.typed", "report/assets/*"]},
    # Numba is left out, since it would bring NumPy down to a version that it knows.
    install_requires=["torch>=2.1", *(line for line in _lines if not line.startswith("#"))],
    entry_points={
        "console_scripts": [
            "onmt-gradlog = onmt_gradlog.cli.main:main",
            "onmt-train-gradlog = onmt_gradlog.cli.train:main",
            "eole-train-gradlog = onmt_gradlog.cli.train:main_for_eole",
        ]
    },
)

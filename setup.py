import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent


def requirements(name: str) -> list[str]:
    lines = (HERE / "requirements" / name).read_text().splitlines()
    return [line for line in lines if line and not line.startswith("#")]


setup(
    name="onmt-gradlog",
    version=re.findall(r'__version__ = "(.+)"', (HERE / "onmt_gradlog/__init__.py").read_text())[0],
    description="Record and edit the gradients, updates and hidden states of OpenNMT-py runs",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.10,<3.13",
    packages=find_packages(include=["onmt_gradlog*"]),
    package_data={"onmt_gradlog": ["py.typed", "report/page.*"]},
    install_requires=[
        # Exact, or a resolver that prefers a new torch picks an old release without a word.
        "OpenNMT-py==3.5.1",
        # That release holds torch under 2.3, which cannot use NumPy 2. Our code takes either.
        "numpy<2",
        *requirements("base.txt"),
    ],
    extras_require={"neurox": ["h5py"], "benchmark": requirements("benchmark.txt")},
    entry_points={
        "console_scripts": [
            "onmt-train-gradlog = onmt_gradlog.cli.train:main",
            "onmt-gradlog = onmt_gradlog.cli.main:main",
        ]
    },
)

"""Prints the oldest version that pyproject.toml allows of each package that stores and sources use."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = project["optional-dependencies"]
for requirement in (*project["dependencies"], *extras["s3"], *extras["azure"], *extras["hdf5"]):
    if ">=" in requirement:
        print(requirement.replace(">=", "==", 1))

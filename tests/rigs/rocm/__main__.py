"""Prints the shell lines that put later commands on the stand-in GPUs. Arguments: a folder, and each card's GiB."""

import shlex
import sys
from pathlib import Path

from tests.rigs.rocm.build import build
from tests.rigs.rocm.machine import variables

folder = Path(sys.argv[1]).resolve()
for name, value in variables(build(folder / "libraries"), folder, *map(int, sys.argv[2:])).items():
    print(f"export {name}={shlex.quote(value)}")

"""Records the public surface of this version of ctxcert, in the folder that holds its recorded files.

Usage: python -m tests.released.record_surface FOLDER
"""

import json
import sys
import tempfile
from pathlib import Path

from tests.released import declared_surface, served_surface
from tests.released.record_files import install_contenox


def record(release):
    surface = {name: describe() for name, describe in declared_surface.SECTIONS.items()}
    with tempfile.TemporaryDirectory(prefix="ctxcert-", dir="/tmp") as name:
        folder = Path(name)
        surface |= served_surface.describe(release, folder, install_contenox(folder))
    (release / "surface.json").write_text(json.dumps(surface, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())

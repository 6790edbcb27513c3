"""SCons runs this before it says anything."""

import sys
from pathlib import Path

import SCons.Script.Main

# Its status lines go to stdout, which `list` needs for itself.
SCons.Script.Main.progress_display.set_mode(False)

# A checkout works without being installed.
if Path("python/gemmery").is_dir():
    sys.path.insert(0, str(Path("python").resolve()))

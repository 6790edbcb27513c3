"""Set-up that SCons runs before it prints anything."""

import sys
from pathlib import Path

import SCons.Script.Main

# SCons prints status lines on stdout, which the `list` target needs for itself.
SCons.Script.Main.progress_display.set_mode(False)

# A checkout works without being installed.
if Path("python/gemmery").is_dir():
    sys.path.insert(0, str(Path("python").resolve()))

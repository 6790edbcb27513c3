# The SConstruct of `gemmery.tune`. It declares the usual build, and tells the caller what was made.
import atexit
import json
import os
import signal
import sys
from pathlib import Path

import SCons.Node
from SCons.Script import ARGUMENTS, COMMAND_LINE_TARGETS, DefaultEnvironment, Environment

import gemmery
from gemmery.machine import end_with_parent

# SCons adds this file's folder to the path, where inspect.py would hide Python's from a child.
sys.path[:] = [each for each in sys.path if not Path(each, "tune.SConstruct").exists()]
caller, reply = json.loads(os.environ["GEMMERY_TUNE"])
end_with_parent(caller, signal.SIGTERM)

DefaultEnvironment(tools=[])
env = Environment(tools=["pipeline"], toolpath=gemmery.toolpath())
results, *_, release = env.Pipeline(ARGUMENTS, COMMAND_LINE_TARGETS)


@atexit.register
def tell_caller():
    current = SCons.Node.up_to_date, SCons.Node.executed
    if results.get_state() in current:
        made = {"folder": results.dir.abspath, "is_packaged": release.get_state() in current}
        Path(reply).write_text(json.dumps(made))

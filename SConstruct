# scons sweep=bf16_rcr -j64. With no sweep, `scons` lists the targets, variables and sweeps.
from SCons.Script import ARGUMENTS, COMMAND_LINE_TARGETS, DefaultEnvironment, Environment

import gemmery

DefaultEnvironment(tools=[])
env = Environment(tools=["pipeline"], toolpath=gemmery.toolpath())
env.Pipeline(ARGUMENTS, COMMAND_LINE_TARGETS)

"""One `scons` run, without SCons: its settings, its selection and its steps."""

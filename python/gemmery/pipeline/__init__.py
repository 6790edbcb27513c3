"""The settings, selection and steps of one `scons` run. Nothing here imports SCons."""

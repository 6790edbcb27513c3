"""Compares a command's output with what the manual shows."""

import re

# The verified limits depend on the machine's speed, and so does whether tied kernels both ship.
GAPS = re.compile(r"\.\.\.|\n|(?<=up to )\d+|(?<=from 1 to )\d+|(?<=Packaged )\d+ kernels?")


def assert_shows(shown, output):
    for part in GAPS.split(shown):
        assert part in output, output

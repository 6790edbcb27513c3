"""Turns results into a release: selection, dispatch table, manifest, archive and wheel."""

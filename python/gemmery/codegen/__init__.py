"""Generates each kernel's header, and follows its includes."""

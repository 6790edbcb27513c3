"""Memory, comparison and timing on each kind of device."""

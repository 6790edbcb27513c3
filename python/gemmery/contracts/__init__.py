"""The interfaces that operations and devices implement."""

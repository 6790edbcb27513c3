"""Each operation's call: its `Library` method, its checks and its outputs."""

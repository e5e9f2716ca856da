"""Reads what operators write: text files, the configuration line and the block syntax."""

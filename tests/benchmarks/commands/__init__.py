"""Whole commands, in time and memory: `python -m tests.benchmarks.commands`."""

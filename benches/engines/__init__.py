"""Whole inference engines, with and without r4d's plugins.

`python -m benches.engines` times a decode step, and tests/engines checks the results. Both need
the engine and r4d installed in the same environment, as `make qualify-vllm` arranges.
"""

"""Ranks, devices and timing for tests and benchmarks. These modules may change in any release."""

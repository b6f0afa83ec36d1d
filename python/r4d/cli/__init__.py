"""The commands of `python -m r4d`. Their flags are stable; these modules are not."""

"""The commands of `python -m r4d`, and the small host that they share with the tests."""

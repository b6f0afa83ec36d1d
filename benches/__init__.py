"""r4d beside NCCL, PyTorch, Open MPI and baseline kernels. From the repository's root:

PYTHONPATH=python benches/with-mps python3 -m benches.compare build/bench.jsonl
python3 -m benches.report build/bench.jsonl
python3 -m benches.plot build/bench.jsonl build/bench.svg

`r4d.testing.timing` takes every time, and `records.py` defines the records.
"""

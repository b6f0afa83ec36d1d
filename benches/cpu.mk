# The CPU platform beside Open MPI (Debian's openmpi-bin), on two idle cores.
# Shared memory, copied in user space, which is Open MPI's faster way; and no network but loopback.
MPIRUN ?= mpirun -n 2 --bind-to core --mca pml ob1 --mca btl self,vader \
	--mca btl_vader_single_copy_mechanism none --mca oob_tcp_if_include lo

.PHONY: bench-cpu

bench-cpu: library build/bench_repeat.so
	PYTHONPATH=python $(PYTHON) -m benches.route
	: >build/bench-cpu.jsonl
	PYTHONPATH=python $(MPIRUN) $(PYTHON) -m benches.cpu build/bench-cpu.jsonl; status=$$?; \
		$(PYTHON) -m benches.report build/bench-cpu.jsonl --dtypes fp32 && exit $$status

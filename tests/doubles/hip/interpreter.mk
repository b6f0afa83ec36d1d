# The long run of the AMD machine code in the interpreter: every target and form, with a new seed
# unless DOUBLE_SEED is set.
.PHONY: interpret-amd
interpret-amd: library $(VENV)/test
	export DOUBLE_SEED=$${DOUBLE_SEED:-$$(date +%s)}; echo "DOUBLE_SEED=$$DOUBLE_SEED"; \
		INTERPRET_ALL=1 $(VENV)/bin/pytest tests/doubles/test_hip_interpreter.py $(PYTEST_FLAGS)

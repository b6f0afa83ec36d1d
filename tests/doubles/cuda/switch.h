// Between the double's multicast objects and its build of the multimem kernels.
#pragma once

#include <cstdint>

// Gives each GPU's own address of a multicast address, and returns how many there are.
int copies_behind(uint64_t address, char** copies);

// Like `r4d_cpu_find`, for the kernels of multimem_kernels.cpp.
const void* find_multimem_kernel(const char* symbol);

"""include/r4d_vllm.hpp. tests/abi/test_install.py runs the CPU form of its example."""

import os
from pathlib import Path

import pytest

from cpp_fixture import CXX, check_vllm_host
from programs import ROOT, attempt, output

INCLUDE, BUILD = ROOT / "include", ROOT / "build"

# vLLM's call sites: its stream and element types, int sizes, and the tuning arguments.
CALL_SITES = """
#include <r4d_vllm.hpp>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
namespace vllm {
using r4d::CustomAllreduce, r4d::Signal, r4d::kMaxCustomCollectiveRanks;
}
template <class T>
void drive(cudaStream_t stream, T* data, void* buffer, uint32_t* epochs) {
  vllm::Signal* signals[vllm::kMaxCustomCollectiveRanks] = {};
  auto* custom = new vllm::CustomAllreduce(signals, buffer, 64, 0, 2, true);
  custom->register_buffer(&buffer);
  custom->allreduce<T>(stream, data, data, 8, 512, 36);
  custom->reduce_scatter<T>(stream, data, data, 8);
  custom->allgather(stream, buffer, buffer, 16);
  custom->mnnvl_lamport_allgather<T>(stream, data, data, buffer, buffer, epochs, 16, 32);
  custom->mnnvl_lamport_reduce_scatter<T>(stream, data, data, buffer, epochs, 8, 32);
  custom->mnnvl_multimem_reduce_scatter<T>(stream, data, data, signals[0], signals[1], 8, 4);
  auto [handle, offsets] = custom->get_graph_buffer_ipc_meta();
  custom->register_graph_buffers({handle, handle}, {offsets, offsets});
  delete custom;
}
template void drive(cudaStream_t, float*, void*, uint32_t*);
template void drive(cudaStream_t, half*, void*, uint32_t*);
template void drive(cudaStream_t, nv_bfloat16*, void*, uint32_t*);
static_assert(r4d::kDtype<half> == R4D_DTYPE_FP16 && r4d::kDtype<nv_bfloat16> == R4D_DTYPE_BF16);
"""


@pytest.fixture(scope="module")
def edges(tmp_path_factory):
    program = tmp_path_factory.mktemp("adapter") / "edges"
    source = ROOT / "tests/integrations/vllm_adapter.cpp"
    output(*CXX, "-I", INCLUDE, source, BUILD / "r4d.so", f"-Wl,-rpath,{BUILD}", "-o", program)
    return program


@pytest.mark.parametrize(
    "case",
    [
        "members",
        "meta_size",
        "aliased",
        "bad_arguments",
        "unsized_buffer",
        "unequal_graphs",
        "aborted",
        "absent_peer",
    ],
)
def test_the_edges(edges, case):
    assert output(edges, case) == "passed\n"


@pytest.mark.parametrize("compiler", ["c++", "nvcc"])
def test_vllms_call_sites_compile(compiler, tmp_path):
    if not os.environ.get("NVCC"):
        pytest.skip("needs NVCC, which `make test` sets")
    nvcc = ROOT / os.environ["NVCC"]
    source = tmp_path / "call_sites.cpp"
    source.write_text(CALL_SITES)
    command = {
        "c++": [*CXX, "-isystem", Path(nvcc).resolve().parent.parent / "include"],
        "nvcc": [nvcc, "-std=c++17", "-arch=sm_80", "-Werror", "all-warnings", "-x", "cu"],
    }[compiler]
    done = attempt(*command, "-I", INCLUDE, "-c", source, "-o", tmp_path / "call_sites.o")
    assert (done.returncode, done.stderr) == (0, "")


def test_an_unknown_element_type_does_not_compile(tmp_path):
    source = tmp_path / "unknown.cpp"
    source.write_text(
        "#include <r4d_vllm.hpp>\n"
        "void f(r4d::CustomAllreduce& c, short* x) { c.allreduce(nullptr, x, x, 1); }\n"
    )
    done = attempt(*CXX, "-I", INCLUDE, "-fsyntax-only", source)
    assert done.returncode != 0
    assert "specialise r4d::kDtype" in done.stderr


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("world", [2, 3])
def test_the_example_beside_nccl(world):
    nccl = {
        "NCCL_MULTI_RANK_GPU_ENABLE": "1",
        "NCCL_MAX_CTAS": "32",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_RAS_ENABLE": "0",
        "NCCL_DEBUG": "WARN",
    }
    check_vllm_host(BUILD / "vllm_host", world, "cuda", "NCCL", ["fp32", "bf16", "fp16"], **nccl)

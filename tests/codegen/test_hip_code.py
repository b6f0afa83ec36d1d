"""What clang made of the kernels, read from r4d.so. This needs LLVM's tools, but no GPU."""

import os
import re

import pytest

import r4d
from hip_code import model_of, read_kernels, split_objects
from hip_fixture import ROOT, llvm, needs
from programs import output

ALL = "gfx1201 gfx1200 gfx1100 gfx942 gfx90a"
TARGETS = re.findall(r"gfx\w+", (os.environ.get("R4D_HIP_ARCHS") or ALL).lower())


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    section = folder / "section"
    output("objcopy", "-Obinary", "-j.r4d_hip", r4d.library_path(), section)
    found = []
    for image in split_objects(needs(section.read_bytes(), "an r4d.so with AMD code")):
        (folder / "object").write_bytes(image)
        found += read_kernels(folder / "object")
    return found


@pytest.fixture(scope="module", params=TARGETS)
def primitives(request, tmp_path_factory):
    """The kernels of tests/codegen/primitives.cu by name, built with the library's own options."""
    command = (ROOT / "toolchains/hip.rs").read_text().split("fn compiling")[1]
    options = [word for word in re.findall(r'"(-[^"{]+)"', command) if word != "-o"]
    path, source = tmp_path_factory.mktemp("primitives") / "object", "tests/codegen/primitives.cu"
    where = f"-I{ROOT / 'kernels'}", f"--offload-arch={request.param}"
    output(llvm("clang++"), *options, *where, ROOT / source, "-o", path)
    return {kernel.name: kernel for kernel in read_kernels(path)}


def invalidation(kernel):
    return " ".join(f"invalidate{i}" for i in range(len(model_of(kernel.target).invalidate)))


def release(kernel):
    """A pattern for a system-scope fence that has taken effect, and then a flag's store."""
    write_back = "write_back " * bool(model_of(kernel.target).write_back)
    return rf"{write_back}(wait_loads )*wait_stores (wait_\w+ )*{invalidation(kernel)} store8!"


def acquire(kernel):
    return rf"load8! wait_loads (wait_\w+ )*{invalidation(kernel)}"


def test_every_kernel_but_multimem_has_every_target(kernels):
    names = {target: sorted(k.name for k in kernels if k.target == target) for target in TARGETS}
    assert {kernel.target for kernel in kernels} == set(TARGETS)
    assert all(built == names[TARGETS[0]] for built in names.values())
    for file in ROOT.glob("kernels/*/*.cu"):
        is_built = any(name.startswith(f"{file.stem}_") for name in names[TARGETS[0]])
        assert is_built == ("multimem" not in file.stem), file


def test_the_arguments_are_those_that_rust_passes(kernels, tmp_path):
    # tests/abi/headers proves that abi.h is what Rust declares.
    source, program = tmp_path / "size.cpp", tmp_path / "size"
    source.write_text('#include <cstdio>\nint main() { printf("%zu", sizeof(r4d::Launch)); }')
    output("c++", "-include", ROOT / "kernels/abi.h", source, "-o", program)
    launch = int(output(program))
    for kernel in kernels:
        ours = [argument for argument in kernel.arguments if "hidden" not in argument[0]]
        assert ours == [("by_value", 0, launch), ("by_value", launch, 8)], kernel.name
        # kernels/platform/hip.h reads these, and finds the clock's rate just before them.
        assert ("hidden_block_count_x", launch + 8, 4) in kernel.arguments
        assert ("hidden_group_size_x", launch + 8 + 12, 2) in kernel.arguments
        assert not any("hostcall" in kind or "heap" in kind for kind, _, _ in kernel.arguments)


def test_blocks_fit_as_the_planner_counts_and_nothing_spills_to_memory(kernels):
    for kernel in kernels:
        facts, about = kernel.facts, (kernel.name, kernel.target)
        assert int(facts["wavefront_size"]) == model_of(kernel.target).lanes, about
        assert facts["max_flat_workgroup_size"] == "1024", about
        assert int(facts["group_segment_fixed_size"]) <= 64 << 10, about
        assert (facts["vgpr_spill_count"], facts["uses_dynamic_stack"]) == ("0", "false"), about
        # The sampler's dot product makes calls, and so saves its own return address.
        frame = 16 if kernel.name.startswith("sample_top32") else 0
        assert int(facts["private_segment_fixed_size"]) <= frame, about
        assert not any(line.startswith(("flat_store", "scratch_")) for line in kernel.instructions)


def test_floats_keep_their_subnormals_and_round_to_nearest(kernels):
    for kernel in kernels:
        # For fp32, and for the other widths.
        rounding, subnormals = kernel.settings >> 12 & 0b1111, kernel.settings >> 16 & 0b1111
        assert (rounding, subnormals) == (0, 0b1111), (kernel.name, kernel.target)


def test_peers_are_reached_at_system_scope_in_16_byte_accesses(kernels):
    for kernel in kernels:
        events, about = kernel.events, (kernel.name, kernel.target)
        assert "store16!" in events and "s_sleep" in events, about
        if "write_back" in events or re.search(acquire(kernel), events):
            assert re.search(release(kernel), events), about
            assert re.search(acquire(kernel), events), about
            assert "load16" in events, about
        else:
            assert "load16!" in events, about


def test_no_store_or_barrier_overtakes_what_it_must_follow(kernels):
    for kernel in kernels:
        events, about = kernel.events, (kernel.name, kernel.target)
        assert not re.search(r"write_back (wait_loads )*(?!wait_)", events), about
        for waits in re.findall(r"((?:wait_\w+ )*)barrier", events):
            assert "wait_loads" in waits and "wait_stores" in waits, about


def test_polls_and_sends_pass_the_caches(primitives):
    for name, size in ("pack", 16), ("word", 8), ("note", 1):
        events = primitives[f"poll_and_send_{name}"].events
        assert re.findall(r"\b(?:load|store)\S*", events) == [f"load{size}!", f"store{size}!"]


def test_a_flag_is_released_after_its_payload_and_acquired_before_it(primitives):
    sender, receiver = primitives["release"], primitives["acquire"]
    assert re.fullmatch(rf"(wait_\w+ )*store16! (wait_\w+ )*{release(sender)}", sender.events)
    assert re.match(rf"{acquire(receiver)} load16 ", receiver.events)


def test_arithmetic_rounds_as_it_is_written(primitives):
    def operations(name):
        return " ".join(line.split()[0] for line in primitives[name].instructions)

    assert re.search(r"_mul_f32.*_add_f32", operations("multiply_add"))
    assert re.search(r"_mul_f32.*_cvt_f16_f32", operations("multiply_narrow"))
    # The hardware's estimates, and then the steps that correct them.
    assert re.search(r"v_div_scale_f32.*v_div_fmas_f32.*v_div_fixup_f32", operations("divide"))
    assert re.search(r"_sqrt_f32.*_fmac?_f32.*_fmac?_f32", operations("root"))

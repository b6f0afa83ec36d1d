"""r4d's view of HIP, against AMD's headers and AMD's library. This needs no GPU."""

import json
import re
import sys

import pytest

from hip_fixture import ROOT, compile_with_hip, fetched
from programs import output
from r4d.testing.device import HIP_NAMES

API = (ROOT / "src/platform/hip/api.rs").read_text()
FUNCTION = re.compile(r"^    fn (\w+)\((.*)\) -> (.+);", re.M)
SCALARS = {
    "u8": "uint8_t",
    "i32": "int32_t",
    "u32": "uint32_t",
    "u64": "uint64_t",
    "usize": "size_t",
    "c_char": "char",
    "c_ulonglong": "unsigned long long",
    "c_void": "void",
    "Opaque": "void*",
}
# `Plain<T>` is T as Rust must declare it: an enum is its integer, and a handle points to nothing.
PRELUDE = """
#include <hip/hip_runtime_api.h>
#include <hsa/hsa_ext_amd.h>
#include <type_traits>
template <class T, class = void> struct Of { using Type = T; };
template <class T> using Plain = typename Of<T>::Type;
template <class T> struct Of<T, std::enable_if_t<std::is_enum_v<T>>> {
  using Type = std::underlying_type_t<T>;
};
template <> struct Of<hipError_t> { using Type = int32_t; };
static_assert(sizeof(hipError_t) == 4);
template <class T> struct Of<T*> { using Type = Plain<T>*; };
template <> struct Of<hipStream_t> { using Type = void*; };
template <> struct Of<hipEvent_t> { using Type = void*; };
template <> struct Of<hipModule_t> { using Type = void*; };
template <> struct Of<hipFunction_t> { using Type = void*; };
template <class R, class... A> struct Of<R(A...)> { using Type = Plain<R>(Plain<A>...); };
"""
# Leaves out the templates that overload some functions in C++.
C_ONLY = "-D__HIP_DISABLE_CPP_FUNCTIONS__"


def in_c(rust):
    if pointer := re.fullmatch(r"\*(mut|const) (.+)", rust):
        return in_c(pointer[2]) + (" const*" if pointer[1] == "const" else "*")
    return SCALARS.get(rust, rust)


def assertions(api):
    constants = re.findall(r"^pub const (\w+): \w+ = (\w+);", api, re.M)
    assert len(constants) == api.count("pub const ")
    for name, value in constants:
        yield f"static_assert({name} == {value});"

    functions = FUNCTION.findall(api)
    assert len(functions) == api.count("fn hip") > 25
    for name, arguments, result in functions:
        ours = f"{in_c(result)}({', '.join(map(in_c, filter(None, arguments.split(', '))))})"
        yield f"static_assert(std::is_same_v<Plain<decltype({name})>, {ours}>);"

    structs = re.findall(r"repr\(C(?:, align\((\d+)\))?\)[^{]*struct (\w+) {([^}]*)", api)
    assert len(structs) == api.count("pub struct hip")
    for alignment, name, body in structs:
        fields = re.findall(r"(\w+): \[?(\w+)(?:; (\d+)\])?,", body)
        members = (f"{in_c(kind)} {field}[{count or 1}];" for field, kind, count in fields)
        yield f"struct alignas({alignment or 0}) our_{name} {{ {' '.join(members)} }};"
        for fact in "sizeof", "alignof":
            yield f"static_assert({fact}(our_{name}) == {fact}({name}));"
        for field in [field for field, _, _ in fields if not field.startswith("_")]:
            yield f"static_assert(offsetof(our_{name}, {field}) == offsetof({name}, {field}));"
            yield f"static_assert(sizeof(our_{name}::{field}) == sizeof({name}::{field}));"


def check(api, release, folder):
    source = folder / "check.cpp"
    release_is = f"static_assert(HIP_VERSION_MAJOR == {release});"
    source.write_text("\n".join([PRELUDE, release_is, *assertions(api)]))
    compile_with_hip(release, C_ONLY, "-fsyntax-only", source)


@pytest.mark.parametrize("release", [6, 7])
def test_every_signature_constant_and_struct_is_hips(release, tmp_path):
    check(API, release, tmp_path)


def test_that_check_finds_mistakes(tmp_path):
    wrong = (
        API.replace("= 10017", "= 10018")
        .replace("hipMemsetAsync(*mut c_void, i32, usize", "hipMemsetAsync(*mut c_void, i32, u32")
        .replace("_managed: i32", "_managed: u64")
    )
    with pytest.raises(AssertionError) as raised:
        check(wrong, 7, tmp_path)
    for name in "hipDeviceAttributeWallClockRate", "hipMemsetAsync", "allocationFlags":
        assert name in str(raised.value)


def test_amds_library_has_every_symbol():
    library = fetched("runtime") / "lib/libamdhip64.so.6"
    exported = output("nm", "-D", "--defined-only", "--format=just-symbols", library)
    wanted = {name for name, _, _ in FUNCTION.findall(API)} | set(HIP_NAMES.values())
    assert wanted - {symbol.split("@")[0] for symbol in exported.split()} == set()


@pytest.mark.parametrize("platform", [" ROCm ", "auto"])
def test_amds_library_without_a_device_gives_none(platform, gpu_present):
    if gpu_present:
        pytest.skip("needs a machine without a GPU")
    script = """
import json, r4d
assert "libamdhip64" not in open("/proc/self/maps").read()
answer = r4d.select("allreduce", world_size=2)
try:
    r4d.ar_ipc_alloc(4096)
except r4d.Unsupported as refusal:
    print(json.dumps([answer, r4d.selections()[-1]["reason"], str(refusal), r4d.queries.survey()]))
"""
    home = fetched("runtime")
    printed = output(sys.executable, "-c", script, R4D_PLATFORM=platform, ROCM_PATH=str(home))
    answer, reason, refusal, survey = json.loads(printed)
    assert answer is None
    for message in reason, refusal:
        assert re.search(r"no usable GPU: .*hipInit failed: .*\(HIP error 100\)", message)
    hip = survey["hip"]
    assert (hip["runtime"], hip["driver"]) == (f"{home}/lib/libamdhip64.so.6", "6.3")
    assert (hip["usable"], hip["devices"]) == (False, [])

// The scalar arithmetic. Names are those of `Syntax::name`, less `_co` and the forms that
// `decode_scalar` derives.
#include "operation.h"

namespace interpreter {
namespace {

template <class T>
Flagged<T> nonzero(T value) {
  return {value, value != 0};
}
Flagged<i32> overflowed(i64 wide) { return {i32(wide), wide != i32(wide)}; }
i32 leading_zeros(u32 value) { return value ? std::countl_zero(value) : -1; }

}  // namespace

#define BITWISE(name, expression)                                    \
  {name "_b32", [](u32 a, u32 b) { return nonzero(expression); }}, { \
    name "_b64", [](u64 a, u64 b) { return nonzero(expression); }    \
  }

const std::vector<Operation> kScalarOperations = {
    COMPARISONS("s", "lg", "u32", u32),
    COMPARISONS("s", "lg", "i32", i32),
    COMPARISONS("s", "lg", "u64", u64),
    {"s_bitcmp0_b32", [](u32 a, u32 bit) { return (a >> bit % 32 & 1) == 0; }},
    {"s_bitcmp1_b32", [](u32 a, u32 bit) { return (a >> bit % 32 & 1) == 1; }},

    {"s_mov_b32", [](u32 a) { return a; }},
    {"s_mov_b64", [](u64 a) { return a; }},
    {"s_cselect_b32", [](u32 a, u32 b, bool scc) { return scc ? a : b; }},
    {"s_cselect_b64", [](u64 a, u64 b, bool scc) { return scc ? a : b; }},
    {"s_sext_i32_i16", [](i16 a) { return i32{a}; }},

    BITWISE("s_and", (a & b)),
    BITWISE("s_andn2", (a & ~b)),
    BITWISE("s_nor", ~(a | b)),
    BITWISE("s_or", a | b),
    BITWISE("s_orn2", a | ~b),
    BITWISE("s_xor", a ^ b),
    BITWISE("s_xnor", ~(a ^ b)),
    {"s_not_b32", [](u32 a) { return nonzero(~a); }},
    {"s_bitset0_b32", [](u32 a, u32 bit) { return a & ~(1u << bit % 32); }},
    {"s_bitset1_b32", [](u32 a, u32 bit) { return a | 1u << bit % 32; }},
    {"s_brev_b32", [](u32 a) { return reversed(a); }},
    {"s_bcnt1_i32_b32", [](u32 a) { return nonzero(std::popcount(a)); }},
    {"s_bcnt1_i32_b64", [](u64 a) { return nonzero(std::popcount(a)); }},
    {"s_clz_i32_u32", [](u32 a) { return leading_zeros(a); }},
    {"s_flbit_i32_b32", [](u32 a) { return leading_zeros(a); }},
    {"s_bfe_u32", [](u32 a, u32 b) { return nonzero(bit_field(a, b, b >> 16 & 127)); }},
    {"s_lshl_b32", [](u32 a, u32 by) { return nonzero(a << by % 32); }},
    {"s_lshl_b64", [](u64 a, u32 by) { return nonzero(a << by % 64); }},
    {"s_lshr_b32", [](u32 a, u32 by) { return nonzero(a >> by % 32); }},
    {"s_lshr_b64", [](u64 a, u32 by) { return nonzero(a >> by % 64); }},
    {"s_ashr_i32", [](i32 a, u32 by) { return nonzero(a >> by % 32); }},

    {"s_add_u32", [](u32 a, u32 b) { return carried(u64{a} + b); }},
    {"s_sub_u32", [](u32 a, u32 b) { return carried(u64{a} - b); }},
    {"s_addc_u32", [](u32 a, u32 b, bool scc) { return carried(u64{a} + b + scc); }},
    {"s_subb_u32", [](u32 a, u32 b, bool scc) { return carried(u64{a} - b - scc); }},
    {"s_add_i32", [](i32 a, i32 b) { return overflowed(i64{a} + b); }},
    {"s_sub_i32", [](i32 a, i32 b) { return overflowed(i64{a} - b); }},
    {"s_add_u64", [](u64 a, u64 b) { return a + b; }},
    {"s_sub_u64", [](u64 a, u64 b) { return a - b; }},
    {"s_lshl1_add_u32", [](u32 a, u32 b) { return carried(u64{a} * 2 + b); }},
    {"s_lshl2_add_u32", [](u32 a, u32 b) { return carried(u64{a} * 4 + b); }},
    {"s_lshl3_add_u32", [](u32 a, u32 b) { return carried(u64{a} * 8 + b); }},
    {"s_lshl4_add_u32", [](u32 a, u32 b) { return carried(u64{a} * 16 + b); }},
    {"s_mul_i32", [](u32 a, u32 b) { return a * b; }},
    {"s_mul_u64", [](u64 a, u64 b) { return a * b; }},
    {"s_mul_hi_i32", [](int32_t a, int32_t b) { return u32(int64_t{a} * b >> 32); }},
    {"s_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); }},
    {"s_min_u32", [](u32 a, u32 b) { return Flagged<u32>{std::min(a, b), a < b}; }},
    {"s_max_u32", [](u32 a, u32 b) { return Flagged<u32>{std::max(a, b), a >= b}; }},

    {"s_mul_f32", [](float a, float b) { return a * b; }},
    {"s_cvt_f32_u32", [](u32 a) { return float(a); }},
    {"s_cvt_u32_f32", [](float a) { return truncated<u32>(a); }},
};

}  // namespace interpreter

// The vector arithmetic. Names are those of `Syntax::name`, less the forms that `decode_vector`
// derives. Reciprocals and roots are exact here, where a card's may be off by one in the last
// place.
#include "floats.h"

namespace interpreter {
namespace {

// Each byte of `selectors` picks a byte of `bytes`, the sign of one, or a constant.
u32 permuted(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int shift = 0; shift < 32; shift += 8) {
    const u8 pick = selectors >> shift;
    const bool is_set = pick < 8    ? false
                        : pick < 12 ? bytes >> (16 * (pick - 8) + 15) & 1
                                    : pick > 12;
    result |= u32{pick < 8 ? u8(bytes >> 8 * pick) : u8(-is_set)} << shift;
  }
  return result;
}

u32 by_truth_table(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

u32 bits_below(u64 mask, u32 lane) { return std::popcount(mask & ((u64{1} << lane) - 1)); }
u32 low24(u32 a) { return a & 0xffffff; }
i64 signed24(u32 a) { return i32(a << 8) >> 8; }
u64 joined(u32 high, u32 low) { return u64{high} << 32 | low; }
Flagged<u64> wide_sum(u64 a, u64 b) { return {a + b, a + b < b}; }

using Single = Division<float>;
using Double = Division<double>;

}  // namespace

#define FLOAT_COMPARISONS(suffix, T)                                                            \
  COMPARISONS("v", "neq", suffix, T), {"v_cmp_nlt_" suffix, [](T a, T b) { return !(a < b); }}, \
      {"v_cmp_ngt_" suffix, [](T a, T b) { return !(a > b); }},                                 \
      {"v_cmp_nge_" suffix, [](T a, T b) { return !(a >= b); }},                                \
      {"v_cmp_u_" suffix, [](T a, T b) { return a != a || b != b; }}, {                         \
    "v_cmp_o_" suffix, [](T a, T b) { return a == a && b == b; }                                \
  }

const std::vector<Operation> kVectorOperations = {
    COMPARISONS("v", "ne", "u16", u16),
    COMPARISONS("v", "ne", "i16", i16),
    COMPARISONS("v", "ne", "u32", u32),
    COMPARISONS("v", "ne", "i32", i32),
    COMPARISONS("v", "ne", "u64", u64),
    COMPARISONS("v", "ne", "i64", i64),
    FLOAT_COMPARISONS("f32", float),
    FLOAT_COMPARISONS("f64", double),
    {"v_cmp_class_f32", [](float a, u32 classes) { return bool(classes >> class_of(a) & 1); }},

    {"v_mov_b16", [](u16 a) { return a; }},
    {"v_mov_b32", [](u32 a) { return a; }},
    {"v_mov_b64", [](u64 a) { return a; }},
    {"v_cndmask_b16", [](u16 a, u16 b, bool picks_b) { return picks_b ? b : a; }},
    {"v_cndmask_b32", [](u32 a, u32 b, bool picks_b) { return picks_b ? b : a; }},

    {"v_and_b16", [](u16 a, u16 b) { return u16(a & b); }},
    {"v_or_b16", [](u16 a, u16 b) { return u16(a | b); }},
    {"v_xor_b16", [](u16 a, u16 b) { return u16(a ^ b); }},
    {"v_and_b32", [](u32 a, u32 b) { return a & b; }},
    {"v_or_b32", [](u32 a, u32 b) { return a | b; }},
    {"v_xor_b32", [](u32 a, u32 b) { return a ^ b; }},
    {"v_not_b32", [](u32 a) { return ~a; }},
    {"v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; }},
    {"v_xor3_b32", [](u32 a, u32 b, u32 c) { return a ^ b ^ c; }},
    {"v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; }},
    {"v_bfi_b32", [](u32 mask, u32 a, u32 b) { return (mask & a) | (~mask & b); }},
    {"v_bitop3_b16", [](u16 a, u16 b, u16 c, u32 t) { return u16(by_truth_table(a, b, c, t)); }},
    {"v_bitop3_b32", [](u32 a, u32 b, u32 c, u32 t) { return by_truth_table(a, b, c, t); }},
    {"v_bfe_u32", [](u32 a, u32 first, u32 n) { return bit_field(a, first, n % 32); }},
    {"v_bfe_i32", [](i32 a, u32 first, u32 n) { return signed_bit_field(a, first, n % 32); }},
    {"v_bfrev_b32", [](u32 a) { return reversed(a); }},
    {"v_perm_b32", [](u32 a, u32 b, u32 picks) { return permuted(joined(a, b), picks); }},
    {"v_alignbit_b32", [](u32 a, u32 b, u32 by) { return u32(joined(a, b) >> by % 32); }},
    {"v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; }},
    {"v_mbcnt_lo_u32_b32", [](u32 a, u32 b, u32 lane) { return bits_below(a, lane) + b; }},
    {"v_mbcnt_hi_u32_b32", [](u32 a, u32 b, u32 n) { return bits_below(joined(a, 0), n) + b; }},

    {"v_lshlrev_b16", [](u16 by, u16 a) { return u16(a << by % 16); }},
    {"v_lshrrev_b16", [](u16 by, u16 a) { return u16(a >> by % 16); }},
    {"v_ashrrev_i16", [](u16 by, i16 a) { return i16(a >> by % 16); }},
    {"v_lshlrev_b32", [](u32 by, u32 a) { return a << by % 32; }},
    {"v_lshrrev_b32", [](u32 by, u32 a) { return a >> by % 32; }},
    {"v_ashrrev_i32", [](u32 by, i32 a) { return a >> by % 32; }},
    {"v_lshlrev_b64", [](u32 by, u64 a) { return a << by % 64; }},
    {"v_lshrrev_b64", [](u32 by, u64 a) { return a >> by % 64; }},
    {"v_lshl_or_b32", [](u32 a, u32 by, u32 b) { return a << by % 32 | b; }},
    {"v_lshl_add_u32", [](u32 a, u32 by, u32 b) { return (a << by % 32) + b; }},
    {"v_lshl_add_u64", [](u64 a, u32 by, u64 b) { return (a << by % 8) + b; }},
    {"v_add_lshl_u32", [](u32 a, u32 b, u32 by) { return (a + b) << by % 32; }},

    {"v_add_u16", [](u16 a, u16 b) { return u16(a + b); }},
    {"v_sub_u16", [](u16 a, u16 b) { return u16(a - b); }},
    {"v_add_u32", [](u32 a, u32 b) { return a + b; }},
    {"v_sub_u32", [](u32 a, u32 b) { return a - b; }},
    {"v_subrev_u32", [](u32 a, u32 b) { return b - a; }},
    {"v_sub_u32 clamp", [](u32 a, u32 b) { return a - std::min(a, b); }},
    {"v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; }},
    {"v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; }},
    {"v_add_co_u32", [](u32 a, u32 b) { return carried(u64{a} + b); }},
    {"v_sub_co_u32", [](u32 a, u32 b) { return carried(u64{a} - b); }},
    {"v_subrev_co_u32", [](u32 a, u32 b) { return carried(u64{b} - a); }},
    {"v_addc_u32", [](u32 a, u32 b, bool carry) { return carried(u64{a} + b + carry); }},
    {"v_subb_u32", [](u32 a, u32 b, bool borrow) { return carried(u64{a} - b - borrow); }},
    {"v_subbrev_u32", [](u32 a, u32 b, bool borrow) { return carried(u64{b} - a - borrow); }},
    {"v_mul_lo_u16", [](u16 a, u16 b) { return u16(u32{a} * b); }},
    {"v_mul_lo_u32", [](u32 a, u32 b) { return a * b; }},
    {"v_mul_hi_i32", [](int32_t a, int32_t b) { return u32(int64_t{a} * b >> 32); }},
    {"v_mul_hi_u32", [](u32 a, u32 b) { return u32(u64{a} * b >> 32); }},
    {"v_mul_u32_u24", [](u32 a, u32 b) { return low24(a) * low24(b); }},
    {"v_mul_i32_i24", [](u32 a, u32 b) { return u32(signed24(a) * signed24(b)); }},
    {"v_mul_hi_i32_i24", [](u32 a, u32 b) { return u32(signed24(a) * signed24(b) >> 32); }},
    {"v_mad_u32_u24", [](u32 a, u32 b, u32 c) { return low24(a) * low24(b) + c; }},
    {"v_mad_u64_u32", [](u32 a, u32 b, u64 c) { return wide_sum(u64{a} * b, c); }},
    {"v_min_u16", [](u16 a, u16 b) { return std::min(a, b); }},
    {"v_max_u16", [](u16 a, u16 b) { return std::max(a, b); }},
    {"v_min_i16", [](i16 a, i16 b) { return std::min(a, b); }},
    {"v_max_i16", [](i16 a, i16 b) { return std::max(a, b); }},
    {"v_min_u32", [](u32 a, u32 b) { return std::min(a, b); }},
    {"v_max_u32", [](u32 a, u32 b) { return std::max(a, b); }},
    {"v_min_i32", [](i32 a, i32 b) { return std::min(a, b); }},
    {"v_max_i32", [](i32 a, i32 b) { return std::max(a, b); }},
    {"v_min3_u32", [](u32 a, u32 b, u32 c) { return std::min(std::min(a, b), c); }},
    {"v_max3_u32", [](u32 a, u32 b, u32 c) { return std::max(std::max(a, b), c); }},

    {"v_add_f32", [](float a, float b) { return a + b; }},
    {"v_sub_f32", [](float a, float b) { return a - b; }},
    {"v_subrev_f32", [](float a, float b) { return b - a; }},
    {"v_mul_f32", [](float a, float b) { return a * b; }},
    {"v_fma_f32", [](float a, float b, float c) { return std::fma(a, b, c); }},
    {"v_mad_f32", [](float a, float b, float c) { return unfused(a, b, c); }},
    {"v_min_f32", [](float a, float b) { return smaller(a, b); }},
    {"v_max_f32", [](float a, float b) { return larger(a, b); }},
    {"v_trunc_f32", [](float a) { return std::trunc(a); }},
    {"v_ldexp_f32", [](float a, i32 exponent) { return std::ldexp(a, exponent); }},
    {"v_rcp_f32", [](float a) { return flushed(1 / flushed(a)); }},
    {"v_sqrt_f32", [](float a) { return std::sqrt(flushed(a)); }},
    {"v_div_scale_f32", [](float a, float b, float c) { return Single::scale(a, b, c); }},
    {"v_div_fmas_f32", [](float a, float b, float c, bool k) { return Single::fmas(a, b, c, k); }},
    {"v_div_fixup_f32", [](float a, float b, float c) { return Single::fix_up(a, b, c); }},

    {"v_add_f64", [](double a, double b) { return a + b; }},
    {"v_mul_f64", [](double a, double b) { return a * b; }},
    {"v_fma_f64", [](double a, double b, double c) { return std::fma(a, b, c); }},
    {"v_ldexp_f64", [](double a, i32 exponent) { return std::ldexp(a, exponent); }},
    {"v_rcp_f64", [](double a) { return 1 / a; }},
    {"v_div_scale_f64", [](double a, double b, double c) { return Double::scale(a, b, c); }},
    {"v_div_fmas_f64",
     [](double a, double b, double c, bool k) { return Double::fmas(a, b, c, k); }},
    {"v_div_fixup_f64", [](double a, double b, double c) { return Double::fix_up(a, b, c); }},

    {"v_cvt_f16_f32", [](float a) { return _Float16(a); }},
    {"v_cvt_f32_f16", [](_Float16 a) { return float(a); }},
    {"v_cvt_f32_f64", [](double a) { return float(a); }},
    {"v_cvt_f64_f32", [](float a) { return double(a); }},
    {"v_cvt_f32_i32", [](i32 a) { return float(a); }},
    {"v_cvt_f32_u32", [](u32 a) { return float(a); }},
    {"v_cvt_f64_i32", [](i32 a) { return double(a); }},
    {"v_cvt_f64_u32", [](u32 a) { return double(a); }},
    {"v_cvt_i32_f32", [](float a) { return truncated<i32>(a); }},
    {"v_cvt_u32_f32", [](float a) { return truncated<u32>(a); }},
    {"v_cvt_i32_f64", [](double a) { return truncated<i32>(a); }},
    {"v_cvt_u32_f64", [](double a) { return truncated<u32>(a); }},
    {"v_cvt_f32_ubyte0", [](u32 a) { return float(u8(a)); }},
    {"v_cvt_f32_ubyte1", [](u32 a) { return float(u8(a >> 8)); }},
    {"v_cvt_f32_ubyte2", [](u32 a) { return float(u8(a >> 16)); }},
    {"v_cvt_f32_ubyte3", [](u32 a) { return float(u8(a >> 24)); }},
};

}  // namespace interpreter

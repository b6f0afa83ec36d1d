//! The arguments of the fused ops. These same structs go into `include/r4d.h`, into the Python
//! package, and to the kernels. A launch gets a copy that is narrowed to its own rows.
#![allow(non_camel_case_types)]

use std::ffi::c_void;

/// For each row, with `y` the exact sum of the ranks' `inp`, rounded to `dtype`:
///
/// - `v = y + residual`, in fp32, and `residual_out = v`, rounded
/// - `n = v * weight / sqrt(mean(v * v) + eps)`, rounded
/// - with neither `scale_out` nor `scale`, `out = n`
/// - with `scale_out`, the scale is `max(max(abs(n)) / 448, 1 / (448 * 512))`, over the row or over
///   each group of `group_size` values
/// - with either, `out` is `n * (1 / scale)` as fp8 e4m3fn, clamped to +-448
///
/// Arrays are contiguous. An output of `dtype` may be `inp` or `residual` itself.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct r4d_rmsnorm {
    /// `sizeof(r4d_rmsnorm)`.
    pub struct_size: u64,
    pub rows: u64,
    /// A multiple of 8, up to 16384.
    pub cols: u64,
    /// bf16 or fp16.
    pub dtype: i64,
    pub inp: *const c_void,
    /// May be null. All ranks hold the same values in it, and in `weight`.
    pub residual: *const c_void,
    /// `cols` elements.
    pub weight: *const c_void,
    pub eps: f64,
    /// 1 uses `1 + weight` in place of `weight`.
    pub unit_offset: i64,
    pub out: *mut c_void,
    /// May be null.
    pub residual_out: *mut c_void,
    /// One for each row, or with `group_size` one for each group, row by row. May be null.
    pub scale_out: *mut f32,
    /// A static scale: one value on the device, alike on all ranks. Null with `scale_out`. Since ABI 3.
    pub scale: *const f32,
    /// 0, or 128 if that divides `cols`. Since ABI 3.
    pub group_size: u64,
    /// 1 if `weight` is fp32, and not of `dtype`. Since ABI 3.
    pub fp32_weight: i64,
}

/// A bias on bf16 logits, from each row's previous token t. It is row `slot_of_token[t]` of `cache`,
/// or if that number is negative, for each token v the fp32 dot product of `w1[t]` and `w2[v]`,
/// rounded to bf16. Strides count elements, and the three matrices are bf16.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct r4d_markov {
    /// `sizeof(r4d_markov)`.
    pub struct_size: u64,
    /// A token for each row, on the device, alike on all ranks. It may be the call's own `token`.
    pub previous: *const c_void,
    pub previous_stride: i64,
    /// i32 or i64, like `slot_dtype`.
    pub previous_dtype: i64,
    /// The whole vocabulary's size.
    pub vocab_size: u64,
    /// `vocab_size` elements.
    pub slot_of_token: *const c_void,
    pub slot_dtype: i64,
    /// `slots` rows of `shard_size`.
    pub cache: *const c_void,
    pub cache_stride: i64,
    pub slots: u64,
    /// `vocab_size` contiguous rows of `rank`.
    pub w1: *const c_void,
    /// `shard_size` contiguous rows of `rank`.
    pub w2: *const c_void,
    pub rank: u64,
}

/// Draws a token for each row from its 32 largest logits over all ranks, with the same results on
/// every rank. The ranks differ only in their shards, which must not overlap.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct r4d_sampling {
    /// `sizeof(r4d_sampling)`.
    pub struct_size: u64,
    pub rows: u64,
    /// This rank has the logits of the `shard_size` tokens from `vocab_offset` on.
    pub shard_size: u64,
    pub vocab_offset: u64,
    pub logits: *const c_void,
    /// Elements from one row to the next.
    pub logits_stride: i64,
    /// bf16, fp16 or fp32.
    pub dtype: i64,
    /// For each row: seed, round and position.
    pub keys: *const i64,
    /// For each row, 0 to take the best token. Null samples every row.
    pub sample: *const u8,
    /// Above zero, unless there are `temperatures`.
    pub temperature: f64,
    /// Added to each position.
    pub step: i64,
    /// May be null.
    pub markov: *const r4d_markov,
    /// One for each row.
    pub token: *mut i32,
    /// 32 for each row, ascending; -1 where there is no candidate.
    pub ids: *mut i32,
    /// 32 for each row: the probabilities that were drawn from, or zeros for a greedy row.
    pub q: *mut f32,
    /// For each row: 0; or 1 if it has NaN, +Inf, nothing above -Inf, a previous token or slot that
    /// does not exist, or is to be sampled at a temperature that is not finite and above zero; or 2
    /// if the exchange failed. Its token is then 0.
    pub error: *mut i32,
    /// Null, or one for each row, on the device, in place of `temperature`. Since ABI 3.
    pub temperatures: *const f32,
}

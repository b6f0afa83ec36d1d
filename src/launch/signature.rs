//! A call's signature: the word that ranks compare on the device, to find that their calls differ.

use super::sources::{self, Source};
use crate::abi::{HEADER_CALL_BITS, PACK_BYTES};
use crate::dtype::{Dtype, Reduce};

// The fields, from the top of the word. The call number comes below them.
const LENGTH_BITS: u32 = 38;
const KERNEL_BITS: u32 = 6;
const DTYPE_BITS: u32 = 4;
const REDUCE_BITS: u32 = 4;

/// The longest message. A signature has room for no more.
pub const MAX_MESSAGE_BYTES: u64 = (1 << LENGTH_BITS) - 1;

const _: () = {
    assert!(LENGTH_BITS + KERNEL_BITS + DTYPE_BITS + REDUCE_BITS + HEADER_CALL_BITS == u64::BITS);
    // The field holds one more than the kernel's number, so that no signature is zero.
    assert!(sources::COUNT < 1 << KERNEL_BITS);
    assert!(Dtype::COUNT <= 1 << DTYPE_BITS && Reduce::COUNT <= 1 << REDUCE_BITS);
};

const MIXER: u64 = 0x9e37_79b9_7f4a_7c15;

/// Folds the arguments that must be equal on all ranks into one word.
pub fn digest(arguments: &[u64]) -> u64 {
    arguments.iter().fold(MIXER, |digest, word| (digest ^ word).wrapping_mul(MIXER).rotate_left(32))
}

/// `length` is what remains of the message, so that its pieces differ, XORed with any `digest`. The
/// scratch size is mixed in too, since ranks of the bare API have not agreed on theirs.
#[inline]
pub fn signature(
    kernel: &Source,
    dtype: Dtype,
    reduce: Reduce,
    length: u64,
    scratch_bytes: u64,
) -> u64 {
    let mut word = length ^ (scratch_bytes / PACK_BYTES).wrapping_mul(MIXER);
    word = word << KERNEL_BITS | (u64::from(kernel.number) + 1);
    word = word << DTYPE_BITS | dtype as u64;
    word = word << REDUCE_BITS | reduce as u64;
    word << HEADER_CALL_BITS
}

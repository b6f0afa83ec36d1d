//! A hash of the sources that all ranks must share.
//!
//! It is a package of its own because its build script reruns after any change to `src/`. In r4d's
//! own build script, that would compile every kernel again.

/// Twelve hexadecimal digits.
pub const FINGERPRINT: &str = env!("R4D_FINGERPRINT");

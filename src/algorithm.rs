//! The algorithms, one for each file in `kernels/`.

/// The longest message. A call's signature has room for no more.
pub const MAX_MESSAGE_BYTES: u64 = (1 << 38) - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Algorithm {
    AllreduceLamport,
    AllreduceFlag,
}

impl Algorithm {
    pub const ALL: [Self; 2] = [Self::AllreduceLamport, Self::AllreduceFlag];

    /// The stem of its source file, which also begins the symbols of its instances.
    pub fn name(self) -> &'static str {
        match self {
            Self::AllreduceLamport => "allreduce_lamport",
            Self::AllreduceFlag => "allreduce_flag",
        }
    }
}

//! What a transport can do. A kernel's spec says which of these it needs, and the launcher tells the
//! kernel which of the others it may use.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// A rank can read its peers' registered arrays.
    pub remote_reads: bool,
    /// One store or load reaches every rank's workspace, through NVSwitch.
    pub multicast: bool,
    /// A rank can drop scratch from its cache without writing it back.
    pub discard: bool,
    /// A plain store releases what the rank's finished launches wrote. See `store_after_launches` in
    /// `kernels/platform/cuda.h`.
    pub release_without_fence: bool,
}

impl Abilities {
    pub const NONE: Self = Self {
        remote_reads: false,
        multicast: false,
        discard: false,
        release_without_fence: false,
    };

    /// Those of memory that every rank has mapped from its owner's device.
    pub const P2P: Self =
        Self { remote_reads: true, multicast: false, discard: true, release_without_fence: true };

    /// The name of an ability that `needed` has and `self` lacks.
    pub fn lacks(self, needed: Self) -> Option<&'static str> {
        let all = [
            (needed.remote_reads, self.remote_reads, "remote reads"),
            (needed.release_without_fence, self.release_without_fence, "a release without a fence"),
            (needed.discard, self.discard, "discard"),
            (needed.multicast, self.multicast, "multicast"),
        ];
        all.into_iter().find(|&(is_needed, has, _)| is_needed && !has).map(|(.., name)| name)
    }
}

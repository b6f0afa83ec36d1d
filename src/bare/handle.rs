//! The bytes that an application carries from one rank to another.

use bytemuck::{Pod, Zeroable};

use crate::error::{Result, ensure};
use crate::identity::{check_build, this_build, this_process};
use crate::platform::{IpcHandle, Platform, Uuid};

pub const HANDLE_BYTES: usize = size_of::<Handle>();
const MAGIC: [u8; 4] = *b"r4d\x01";

/// `magic` and `release` keep their places in every release, so any two can tell that they differ.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Handle {
    magic: [u8; 4],
    /// `this_build`.
    release: [u8; 28],
    checksum: u32,
    platform: u32,
    process: [u64; 2],
    /// Numbers the exporter's allocations.
    pub serial: u64,
    /// As the application asked.
    pub bytes: u64,
    pub ipc_handle: IpcHandle,
    /// The exporter's `identity::of_gpu`.
    pub gpu: Uuid,
    /// Why the exporter failed its self-test; empty if it passed.
    failure: [u8; 104],
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches('\0').into()
}

impl Handle {
    pub fn new(
        platform: Platform,
        serial: u64,
        bytes: u64,
        ipc_handle: IpcHandle,
        gpu: Uuid,
        outcome: &Result<()>,
    ) -> Result<Self> {
        let failure = outcome.as_ref().err().map(ToString::to_string).unwrap_or_default();
        let mut handle = Self {
            magic: MAGIC,
            release: padded(this_build()),
            checksum: 0,
            platform: platform as u32,
            process: this_process()?,
            serial,
            bytes,
            ipc_handle,
            gpu,
            failure: padded(&failure),
        };
        handle.checksum = handle.expected_checksum();
        Ok(handle)
    }

    fn expected_checksum(mut self) -> u32 {
        self.checksum = 0;
        crc32fast::hash(bytemuck::bytes_of(&self))
    }

    /// Accepts only a whole handle, from a healthy peer like this rank.
    pub fn parse(bytes: &[u8], platform: Platform) -> Result<Self> {
        ensure!(
            bytes.starts_with(&MAGIC),
            InvalidArgument,
            "the handle is not one from ar_ipc_alloc"
        );
        if let Some(release) = bytes.get(4..32).map(unpadded) {
            check_build("the peer", &release)?;
        }
        ensure!(
            bytes.len() == HANDLE_BYTES,
            InvalidArgument,
            "the handle has {} bytes, not {HANDLE_BYTES}; pass all that ar_ipc_alloc gave",
            bytes.len()
        );
        let handle: Self = bytemuck::pod_read_unaligned(bytes);
        ensure!(
            handle.checksum == handle.expected_checksum(),
            InvalidArgument,
            "the handle is damaged"
        );
        ensure!(
            handle.platform == platform as u32,
            Mismatch,
            "this rank is on the {platform} platform and the peer is not; set R4D_PLATFORM alike"
        );
        let failure = unpadded(&handle.failure);
        ensure!(failure.is_empty(), Unsupported, "the peer failed its self-test: {failure}");
        Ok(handle)
    }

    /// A word that differs from one allocation to the next, and is neither all zeros nor all ones.
    pub fn mark(&self) -> u64 {
        0x5eed << 32 | u64::from(self.checksum)
    }

    pub fn is_from_this_process(&self) -> Result<bool> {
        Ok(self.process == this_process()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::{ErrorKind, error};

    fn refusal(bytes: &[u8], platform: Platform) -> (ErrorKind, String) {
        let error = Handle::parse(bytes, platform).err().expect("it is refused");
        (error.kind(), error.to_string())
    }

    #[test]
    fn a_failed_self_test_travels_to_the_peer() {
        let outcome = Err(error!(Unsupported, "a wrong sum"));
        let handle = Handle::new(Platform::Cuda, 1, 64, [7; 8], [3; 16], &outcome).unwrap();
        let expected =
            (ErrorKind::Unsupported, "the peer failed its self-test: a wrong sum".into());
        assert_eq!(refusal(bytemuck::bytes_of(&handle), Platform::Cuda), expected);
    }

    #[test]
    fn another_release_or_platform_is_a_mismatch() {
        let mut handle = Handle::new(Platform::Cuda, 1, 64, [7; 8], [3; 16], &Ok(())).unwrap();
        assert!(Handle::parse(bytemuck::bytes_of(&handle), Platform::Cuda).is_ok());
        assert_eq!(refusal(bytemuck::bytes_of(&handle), Platform::Cpu).0, ErrorKind::Mismatch);
        handle.release = padded("99.0.0");
        let (kind, message) = refusal(&bytemuck::bytes_of(&handle)[..100], Platform::Cuda);
        assert!(kind == ErrorKind::Mismatch && message.contains("99.0.0"), "{message}");
    }
}

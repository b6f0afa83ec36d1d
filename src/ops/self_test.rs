//! What a kernel's self-test works with. Every kernel must give known answers on the user's hardware
//! before a group offers it.

use super::spec::Kernel;
use crate::dtype::Dtype;
use crate::error::{Result, ensure};
use crate::launch::Group;
use crate::platform::{SideStream, Stream};

/// The device memory that a self-test may use.
pub const SELF_TEST_BYTES: u64 = 64 << 10;

/// All ranks run the same self-tests, in the same order. A test must launch all its kernels even
/// after a wrong answer, or the peers would wait for this rank.
pub struct SelfTest<'a> {
    pub group: Group<'a>,
    side: &'a dyn SideStream,
    memory: u64,
    used: u64,
    /// `memory` at each rank's addresses, if the peers can reach it.
    pub(super) memory_at_peers: Option<Vec<u64>>,
    /// Whether the rank is its own peer, and so every rank's input is this rank's.
    is_loopback: bool,
}

impl<'a> SelfTest<'a> {
    /// # Safety
    /// `SELF_TEST_BYTES` at `memory` are free for this to use, and so are those at `memory_at_peers`
    /// for the peers. The group's memory outlives the result.
    pub unsafe fn new(
        group: Group<'a>,
        side: &'a dyn SideStream,
        memory: u64,
        memory_at_peers: Option<Vec<u64>>,
    ) -> Self {
        let is_loopback = group.inboxes.windows(2).any(|pair| pair[0].control == pair[1].control);
        Self { group, side, memory, used: 0, memory_at_peers, is_loopback }
    }

    pub fn run(&mut self, kernel: Kernel) -> Result<()> {
        self.free_all();
        kernel.self_test.unwrap_or(kernel.op.self_test)(self, kernel)
    }

    pub(super) fn stream(&self) -> Stream {
        self.side.stream()
    }

    /// Element `i` of a rank's input. The numbers are whole, and so small that every dtype holds
    /// their sums exactly, in any order. `salt` makes one test's numbers differ from another's.
    pub(super) fn value(&self, rank: usize, i: usize, salt: usize) -> i32 {
        let rank = if self.is_loopback { 0 } else { rank };
        (((i + 1) * (2 * rank + 3) * 40_503 + salt * 977) >> 7) as i32 % 15 - 7
    }

    /// Lets later arrays take the place of the earlier ones.
    pub(super) fn free_all(&mut self) {
        self.used = 0;
    }

    /// The offset of an array from the start of the memory.
    pub(super) fn offset_of(&self, address: u64) -> u64 {
        address - self.memory
    }

    /// Copies `bytes` to the device, and gives their address.
    pub(super) fn input(&mut self, bytes: &[u8]) -> Result<u64> {
        let address = self.memory + self.used;
        self.used += bytes.len().next_multiple_of(16) as u64;
        assert!(self.used <= SELF_TEST_BYTES, "a self-test's arrays fit its memory");
        // SAFETY: the range lies in the memory that `new` was given.
        unsafe { self.side.write(address, bytes) }.map(|()| address)
    }

    /// A poisoned array as long as `expected`.
    pub(super) fn output(&mut self, expected: &[u8]) -> Result<u64> {
        self.input(&vec![0xff; expected.len()])
    }

    /// Waits for the kernel, and compares each of its outputs with the bytes that go with it.
    pub(super) fn expect(
        &self,
        kernel: Kernel,
        dtype: Dtype,
        outputs: &[(u64, &[u8])],
    ) -> Result<()> {
        self.side.drain()?;
        self.group.status.check()?;
        for &(address, expected) in outputs {
            assert!(self.offset_of(address) + expected.len() as u64 <= self.used);
            let mut got = vec![0; expected.len()];
            // SAFETY: the range lies in the memory that `new` was given.
            unsafe { self.side.read(address, &mut got) }?;
            let (name, dtype) = (kernel.name(), dtype.name());
            ensure!(got == expected, Unsupported, "{name} gave a wrong {dtype} answer");
        }
        Ok(())
    }
}

//! The word that ends an epoch. Any thread may set it, and kernels that wait for peers read it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use anyhow::{Result, ensure};

use super::device::Device;
use super::memory::Pinned;

/// Counts up, and is odd while it is raised. So a step can tell that it was raised meanwhile, even
/// if it has been lowered again.
pub struct Alarm {
    word: *mut u32,
    _memory: Pinned,
}

// SAFETY: the word lives as long as its memory, and is only used as an atomic.
unsafe impl Send for Alarm {}
// SAFETY: as above.
unsafe impl Sync for Alarm {}

/// Vouches for work that was queued before it was made.
pub struct Witness {
    alarm: Arc<Alarm>,
    count: u32,
}

impl Alarm {
    pub fn new(device: &Arc<Device>) -> Result<Arc<Self>> {
        let mut memory = Pinned::new(device, size_of::<u32>())?;
        Ok(Arc::new(Self { word: memory.contents()?.as_mut_ptr(), _memory: memory }))
    }

    fn word(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned and live, and kernels only read it.
        unsafe { AtomicU32::from_ptr(self.word) }
    }

    /// Where kernels find the word: pinned memory has the same address on the device.
    pub fn address(&self) -> u64 {
        self.word as u64
    }

    pub fn raise(&self) {
        self.word().fetch_or(1, Ordering::SeqCst);
    }

    /// Follows a `raise`, once the device is idle.
    pub fn lower(&self) {
        self.word().fetch_add(1, Ordering::SeqCst);
    }

    pub fn check(&self) -> Result<()> {
        self.quiet_count().map(drop)
    }

    pub fn witness(self: &Arc<Self>) -> Result<Witness> {
        Ok(Witness { alarm: self.clone(), count: self.quiet_count()? })
    }

    fn quiet_count(&self) -> Result<u32> {
        let count = self.word().load(Ordering::SeqCst);
        ensure!(count.is_multiple_of(2), INTERRUPTED);
        Ok(count)
    }
}

impl Witness {
    /// An aborted collective ends as if all were well, and leaves nonsense behind.
    pub fn check(&self) -> Result<()> {
        ensure!(self.alarm.quiet_count()? == self.count, INTERRUPTED);
        Ok(())
    }
}

const INTERRUPTED: &str = "the GPU's work was interrupted";

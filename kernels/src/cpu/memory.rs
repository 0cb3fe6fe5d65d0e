//! Memory on huge pages, which stream a third faster than small ones. It is zero until touched.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use anyhow::{Context, Result};
use bytemuck::Pod;
use memmap2::{MmapOptions, MmapRaw};

/// The bytes that can still be used without swapping, or without passing a container's limit.
pub fn available_memory() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A container's page cache counts towards its usage, but gives way.
    let allowed = system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(allowed.unwrap_or(u64::MAX)) as usize
}

/// Packs buffers side by side, since most are smaller than a huge page.
#[derive(Default)]
pub struct Arena {
    chunk: Option<Arc<MmapRaw>>,
    used: usize,
}

impl Arena {
    const CHUNK_BYTES: usize = 256 << 20;
    const CACHE_LINE: usize = 64;

    pub fn allocate<T: Pod>(&mut self, len: usize) -> Result<Buffer<T>> {
        let bytes = (len * size_of::<T>()).next_multiple_of(Self::CACHE_LINE);
        let chunk = match self.chunk.take() {
            Some(chunk) if self.used + bytes <= chunk.len() => chunk,
            _ => {
                self.used = 0;
                Self::map(bytes.max(Self::CHUNK_BYTES))?
            }
        };
        let offset = self.used;
        self.used += bytes;
        self.chunk = Some(chunk.clone());
        Ok(Buffer { chunk, offset, len, element: PhantomData })
    }

    fn map(bytes: usize) -> Result<Arc<MmapRaw>> {
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        let map = map.with_context(|| format!("cannot allocate {} MiB", bytes >> 20))?;
        // Only a wish: where the kernel declines, small pages still work.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Arc::new(map.into()))
    }
}

/// A slice that starts on a cache line.
pub struct Buffer<T> {
    chunk: Arc<MmapRaw>,
    offset: usize,
    len: usize,
    element: PhantomData<T>,
}

impl<T> Buffer<T> {
    fn start(&self) -> *mut T {
        self.chunk.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the arena gave these aligned bytes to no other buffer, and `chunk` keeps them.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.len) }
    }
}

/// Activations. Rows are padded to whole panels, so that a product need not mask its last one.
pub struct Rows {
    /// Large enough for f32; an operand uses as much as its kernel's activations need.
    data: Buffer<f32>,
    pub width: usize,
    pub stride: usize,
}

impl Rows {
    pub fn new(arena: &mut Arena, rows: usize, width: usize) -> Result<Self> {
        // An odd number of panels keeps the rows of a tile in different cache sets.
        let stride = (width.div_ceil(super::tile::PANEL) | 1) * super::tile::PANEL;
        Ok(Self { data: arena.allocate(rows * stride)?, width, stride })
    }

    /// Everything from `row` on.
    pub fn rest<T: Pod>(&self, row: usize) -> &[T] {
        &bytemuck::cast_slice(&self.data)[row * self.stride..]
    }

    pub fn row<T: Pod>(&self, row: usize) -> &[T] {
        &self.rest(row)[..self.width]
    }

    pub fn all_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.data)
    }

    /// Fills the first rows with the given rows of `source`, which is as wide.
    pub fn gather<T: Pod>(&mut self, source: &Self, rows: impl Iterator<Item = usize>) {
        for (out, row) in self.all_mut::<T>().chunks_mut(source.stride).zip(rows) {
            out[..source.width].copy_from_slice(source.row(row));
        }
    }

    pub fn share<T: Pod>(&mut self) -> Shared<'_, T> {
        let stride = self.stride;
        Shared::new(self.all_mut(), stride)
    }
}

/// A grid that several threads write at once, each to parts of its own.
pub struct Shared<'a, T> {
    start: *mut T,
    len: usize,
    pub stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers keep threads apart.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(data: &'a mut [T], stride: usize) -> Self {
        Self { start: data.as_mut_ptr(), len: data.len(), stride, borrow: PhantomData }
    }

    /// # Safety
    ///
    /// No other reference to any of these elements may exist while the result does.
    #[expect(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, column: usize, len: usize) -> &mut [T] {
        let offset = row * self.stride + column;
        assert!(offset + len <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}

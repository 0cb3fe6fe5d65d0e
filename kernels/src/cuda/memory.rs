//! Memory on the device, and the pinned buffers through which the host reaches it.

use std::collections::VecDeque;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaEvent, result, sys};
use lockstep_common::plan::STEPS_IN_FLIGHT;

use super::device::{Argument, Device};
use crate::SCALE_COLUMNS;

/// Kernels move rows in chunks of this many 16-bit numbers.
pub const CHUNK: usize = 8;

/// Device memory, which holds anything at first. It keeps its address, as recorded steps need.
pub struct Buffer {
    device: Arc<Device>,
    pub address: u64,
    pub bytes: usize,
}

impl Buffer {
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        // SAFETY: the host never follows the address.
        let address = unsafe { result::malloc_sync(bytes.max(1)) }.with_context(|| {
            format!("GPU {} has no room for {} MiB more", device.context.ordinal(), bytes >> 20)
        })?;
        Ok(Self { device: device.clone(), address, bytes })
    }

    pub fn zeroed(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        let buffer = Self::new(device, bytes)?;
        buffer.fill(0)?;
        Ok(buffer)
    }

    pub fn fill(&self, byte: u8) -> Result<()> {
        let stream = self.device.stream.cu_stream();
        // SAFETY: the range is the buffer's own.
        Ok(unsafe { result::memset_d8_async(self.address, byte, self.bytes, stream) }?)
    }

    /// Grows a scratch buffer. That moves it, so it is only for loading.
    pub fn reserve(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.bytes {
            *self = Self::zeroed(&self.device, bytes)?;
        }
        Ok(())
    }
}

impl Argument for Buffer {
    fn bits(&self) -> u64 {
        self.address
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // Neither call can fail unless the device has, and then the memory goes with the process.
        let _ = self.device.stream.synchronize();
        // SAFETY: the stream has finished with the memory.
        let _ = unsafe { result::free_sync(self.address) };
    }
}

/// Activations `[rows, width]` in the backend's 16-bit type.
pub struct Rows {
    pub(super) buffer: Buffer,
    pub(super) width: usize,
    /// An operand's e4m3 codes and their scales, where weights are FP8.
    pub(super) quantised: Option<[Buffer; 2]>,
    pub(super) record: Operand,
}

impl Rows {
    pub(super) fn new(device: &Arc<Device>, rows: usize, width: usize) -> Result<Self> {
        ensure!(
            width.is_multiple_of(CHUNK),
            "CUDA needs widths that are multiples of {CHUNK}, and {width} is not"
        );
        let buffer = Buffer::zeroed(device, rows * width * size_of::<u16>())?;
        let record = Operand::new(buffer.address, rows, width);
        Ok(Self { buffer, width, quantised: None, record })
    }

    pub(super) fn operand(
        device: &Arc<Device>,
        rows: usize,
        width: usize,
        quantised: bool,
    ) -> Result<Self> {
        let mut operand = Self::new(device, rows, width)?;
        if quantised {
            let [codes, scales] = Self::quantised_bytes(rows, width);
            let buffers = [Buffer::zeroed(device, codes)?, Buffer::zeroed(device, scales)?];
            operand.record = operand.record.quantised(buffers.each_ref());
            operand.quantised = Some(buffers);
        }
        Ok(operand)
    }

    /// What [`Rows::operand`] allocates.
    pub(super) fn operand_bytes(rows: usize, width: usize, quantised: bool) -> usize {
        let [codes, scales] = Self::quantised_bytes(if quantised { rows } else { 0 }, width);
        rows * width * size_of::<u16>() + codes + scales
    }

    pub(super) fn quantised_bytes(rows: usize, width: usize) -> [usize; 2] {
        [rows * width, rows * width.div_ceil(SCALE_COLUMNS) * size_of::<f32>()]
    }
}

/// The `Operand` of kernels/operand.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Operand {
    halves: u64,
    pub codes: u64,
    scales: u64,
    chunks: u32,
    rows: u32,
}

impl Operand {
    pub fn new(halves: u64, rows: usize, width: usize) -> Self {
        Self { halves, codes: 0, scales: 0, chunks: (width / CHUNK) as u32, rows: rows as u32 }
    }

    pub fn quantised(self, [codes, scales]: [&Buffer; 2]) -> Self {
        Self { codes: codes.address, scales: scales.address, ..self }
    }
}

/// As an [`Operand`]. A kernel that wants a plain pointer is given `buffer`.
impl Argument for Rows {
    fn bits(&self) -> u64 {
        self.buffer.address
    }

    fn record(&self) -> Option<&[u64]> {
        Some(bytemuck::cast_slice(std::slice::from_ref(&self.record)))
    }
}

/// Page-locked host memory, and the copy that last used it.
pub struct Pinned {
    device: Arc<Device>,
    start: *mut u8,
    bytes: usize,
    copied: CudaEvent,
}

// SAFETY: the memory is owned, and tied to no thread.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(device: &Arc<Device>, bytes: usize) -> Result<Self> {
        // A waiter sleeps. Another step is queued by then, so waking late costs the device nothing.
        let copied = device.context.new_event(Some(sys::CUevent_flags::CU_EVENT_BLOCKING_SYNC))?;
        // SAFETY: the new memory is initialised before anything reads it.
        let start = unsafe {
            let start = result::malloc_host(bytes.max(1), 0)?.cast::<u8>();
            start.write_bytes(0, bytes);
            start
        };
        Ok(Self { device: device.clone(), start, bytes, copied })
    }

    /// Waits for the last copy.
    pub fn contents<T: Pod>(&mut self) -> Result<&mut [T]> {
        self.copied.synchronize().context("the GPU failed")?;
        // SAFETY: the memory is ours, and a new copy would need `self`.
        Ok(bytemuck::cast_slice_mut(unsafe {
            std::slice::from_raw_parts_mut(self.start, self.bytes)
        }))
    }

    /// Queues a copy of the first `bytes` of `from`.
    pub fn download(&mut self, from: &Buffer, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes.min(from.bytes));
        let stream = &self.device.stream;
        // SAFETY: both buffers are long enough, and `copied` keeps the host away meanwhile.
        unsafe {
            sys::cuMemcpyDtoHAsync_v2(self.start.cast(), from.address, bytes, stream.cu_stream())
        }
        .result()?;
        Ok(self.copied.record(stream)?)
    }

    fn upload(&mut self, to: &Buffer, offset: usize, bytes: usize) -> Result<()> {
        assert!(bytes <= self.bytes && offset + bytes <= to.bytes);
        let (address, stream) = (to.address + offset as u64, &self.device.stream);
        // SAFETY: both buffers are long enough, and `copied` keeps the host away meanwhile.
        unsafe { sys::cuMemcpyHtoDAsync_v2(address, self.start.cast(), bytes, stream.cu_stream()) }
            .result()?;
        Ok(self.copied.record(stream)?)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let _ = self.copied.synchronize();
        // SAFETY: no copy uses the memory any longer.
        let _ = unsafe { result::free_host(self.start.cast()) };
    }
}

/// The least that a thread is started for.
const THREAD_BYTES: usize = 512 << 10;

/// Weights come from mapped files. A thread that copies them waits for one read of the disk at a
/// time, and a fast disk wants many.
fn copy_side_by_side(copies: &mut [(&mut [u8], &[u8])], threads: usize) {
    let copy = |share: &mut [(&mut [u8], &[u8])]| {
        share.iter_mut().for_each(|(to, from)| to.copy_from_slice(from));
    };
    let (own, others) = copies.split_at_mut(copies.len().div_ceil(threads));
    std::thread::scope(|scope| {
        for share in others.chunks_mut(own.len()) {
            scope.spawn(move || copy(share));
        }
        copy(own);
    });
}

/// Sends bytes in stream order, through pinned buffers that take turns. It blocks only when all of
/// them are still waiting to be copied.
pub struct Uploader {
    device: Arc<Device>,
    ring: VecDeque<Pinned>,
}

impl Uploader {
    const BUFFER_BYTES: usize = 4 << 20;

    pub fn new(device: &Arc<Device>) -> Result<Self> {
        // A step sends its message and perhaps its steering.
        let ring = (0..=2 * STEPS_IN_FLIGHT).map(|_| Pinned::new(device, Self::BUFFER_BYTES));
        Ok(Self { device: device.clone(), ring: ring.collect::<Result<_>>()? })
    }

    /// Writes `pieces` end to end at the start of `to`.
    pub fn send<'a, T: Pod>(
        &mut self,
        to: &Buffer,
        pieces: impl IntoIterator<Item = &'a [T]>,
    ) -> Result<()> {
        let mut pieces =
            pieces.into_iter().map(bytemuck::cast_slice).filter(|piece| !piece.is_empty());
        let (mut piece, mut sent) = (pieces.next(), 0);
        while piece.is_some() {
            self.ring.rotate_left(1);
            let mut room = self.ring[0].contents::<u8>()?;
            let mut copies = Vec::new();
            while let Some(bytes) = piece
                && !room.is_empty()
            {
                let (now, later) = bytes.split_at(room.len().min(bytes.len()).min(THREAD_BYTES));
                copies.push((room.split_off_mut(..now.len()).expect("it fits"), now));
                piece = if later.is_empty() { pieces.next() } else { Some(later) };
            }
            let filled = Self::BUFFER_BYTES - room.len();
            copy_side_by_side(&mut copies, (filled / THREAD_BYTES).max(1));
            self.ring[0].upload(to, sent, filled)?;
            sent += filled;
        }
        Ok(())
    }

    pub fn buffer<T: Pod>(&mut self, values: &[T]) -> Result<Buffer> {
        let buffer = Buffer::new(&self.device, size_of_val(values))?;
        self.send(&buffer, [values])?;
        Ok(buffer)
    }
}

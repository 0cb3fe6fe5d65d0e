//! Collectives between ranks, through NCCL.
//!
//! The library is loaded here and not by cudarc, which never tries `libnccl.so.2`: the only name
//! that NVIDIA's runtime packages install.

use std::ffi::{CStr, c_char, c_int};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::Library;

use super::device::Device;
use crate::Dtype;

/// An `ncclResult_t`, as a number, since a newer library may know more of them than cudarc does.
type Status = c_int;

#[derive(Clone, Copy)]
pub struct Nccl {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    all_reduce: unsafe extern "C" fn(
        u64,
        u64,
        usize,
        ncclDataType_t,
        ncclRedOp_t,
        ncclComm_t,
        CUstream,
    ) -> Status,
    all_gather:
        unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclComm_t, CUstream) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Nccl {
    pub fn load() -> Result<Self> {
        // SAFETY: the signatures are those of nccl.h, and the library is never unloaded.
        unsafe {
            let library = Library::new("libnccl.so.2").ok().context(
                "NCCL is missing, and several GPUs need it: install it, and put libnccl.so.2 on \
                 LD_LIBRARY_PATH",
            )?;
            let library = Box::leak(Box::new(library));
            Ok(Self {
                unique_id: *library.get("ncclGetUniqueId")?,
                init_rank: *library.get("ncclCommInitRank")?,
                abort: *library.get("ncclCommAbort")?,
                all_reduce: *library.get("ncclAllReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, status: Status, doing: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        bail!("NCCL cannot {doing}: {cause}")
    }

    /// Opens the meeting point of a new group, and returns its address.
    pub fn invite(&self) -> Result<Vec<u8>> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.unique_id)(&mut id) }, "open a group")?;
        Ok(bytemuck::cast_slice(&id.internal).to_vec())
    }

    /// Blocks until every rank has come.
    pub fn join(
        &self,
        device: &Arc<Device>,
        invitation: &[u8],
        rank: usize,
        ranks: usize,
    ) -> Result<Communicator> {
        let internal = bytemuck::cast_slice(invitation).try_into();
        let id = ncclUniqueId { internal: internal.context("rank 0 did not offer an NCCL id")? };
        let mut handle = std::ptr::null_mut();
        // SAFETY: the pointer is to a live handle, and the device's context is current.
        let status = unsafe { (self.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
        self.check(status, "form the group")?;
        Ok(Communicator { nccl: *self, device: device.clone(), handle, rank })
    }
}

/// Dropping it aborts its collectives, which is the only way out of one whose peer is gone. NCCL
/// then waits for the graphs that recorded it to be destroyed.
pub struct Communicator {
    nccl: Nccl,
    device: Arc<Device>,
    handle: ncclComm_t,
    rank: usize,
}

// SAFETY: NCCL lets any one thread at a time use or abort a communicator.
unsafe impl Send for Communicator {}

impl Communicator {
    /// Adds up `count` numbers in place.
    pub fn all_reduce(&self, address: u64, count: usize, dtype: Dtype) -> Result<()> {
        let element = match dtype {
            Dtype::Bf16 => ncclDataType_t::ncclBfloat16,
            Dtype::F16 => ncclDataType_t::ncclFloat16,
        };
        let (sum, stream) = (ncclRedOp_t::ncclSum, self.device.stream.cu_stream());
        // SAFETY: the communicator is live, and the address is the device's.
        let status = unsafe {
            (self.nccl.all_reduce)(address, address, count, element, sum, self.handle, stream)
        };
        self.nccl.check(status, "all-reduce")
    }

    /// Where this rank's `count` floats belong among those gathered at `address`.
    pub fn own_part(&self, address: u64, count: usize) -> u64 {
        address + (self.rank * count * size_of::<f32>()) as u64
    }

    /// Fills in the other ranks' parts.
    pub fn all_gather(&self, address: u64, count: usize) -> Result<()> {
        let (own, element) = (self.own_part(address, count), ncclDataType_t::ncclFloat32);
        let stream = self.device.stream.cu_stream();
        // SAFETY: the communicator is live, and the addresses are the device's.
        let status =
            unsafe { (self.nccl.all_gather)(own, address, count, element, self.handle, stream) };
        self.nccl.check(status, "all-gather")
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: nothing uses the handle after this.
        unsafe { (self.nccl.abort)(self.handle) };
    }
}

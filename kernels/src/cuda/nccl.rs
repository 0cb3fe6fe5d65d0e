//! Collectives between ranks, through NCCL.
//!
//! The library is loaded here and not by cudarc, which never tries `libnccl.so.2`: the only name
//! that NVIDIA's runtime packages install.
//!
//! NCCL may be aborted only while no thread is inside it. So communicators are non-blocking: a call
//! that has to wait for a peer returns, and the waiting is done here, where the alarm can end it.

use std::ffi::{CStr, c_char, c_int};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use libloading::Library;

use super::alarm::Alarm;
use super::device::Device;
use crate::Dtype;

/// An `ncclResult_t`, as a number, since a newer library may know more of them than cudarc does.
type Status = c_int;
const SUCCESS: Status = 0;
const IN_PROGRESS: Status = 7;

/// A call that waits for nobody takes far less. Until then it is not given up, since NCCL's thread
/// may be launching into a graph that is being recorded.
const PROMPT: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_millis(5);

/// The address of a group's meeting point.
pub type Invitation = [u8; 128];

/// `ncclConfig_t` as it was in NCCL 2.14. Later releases fill in their defaults for the rest.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: c_int,
}

impl Config {
    const NON_BLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: 21400, blocking: 0 };
}

#[derive(Clone, Copy)]
pub struct Nccl {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank:
        unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int, *mut Config) -> Status,
    async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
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
                init_rank: *library
                    .get("ncclCommInitRankConfig")
                    .context("NCCL is older than 2.14: install a newer one")?,
                async_error: *library.get("ncclCommGetAsyncError")?,
                abort: *library.get("ncclCommAbort")?,
                all_reduce: *library.get("ncclAllReduce")?,
                all_gather: *library.get("ncclAllGather")?,
                error_string: *library.get("ncclGetErrorString")?,
            })
        }
    }

    fn check(&self, status: Status, doing: &str) -> Result<()> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any status.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        bail!("NCCL cannot {doing}: {cause}")
    }

    /// Opens the meeting point of a new group.
    pub fn invite(&self) -> Result<Invitation> {
        let mut id = ncclUniqueId { internal: [0; 128] };
        // SAFETY: the pointer is to a live id.
        self.check(unsafe { (self.unique_id)(&mut id) }, "open a group")?;
        Ok(bytemuck::cast(id.internal))
    }

    /// Blocks until every rank has come, or the alarm is raised.
    pub fn join(
        &self,
        device: &Arc<Device>,
        alarm: &Arc<Alarm>,
        invitation: Invitation,
        (rank, ranks): (usize, usize),
    ) -> Result<Communicator> {
        let id = ncclUniqueId { internal: bytemuck::cast(invitation) };
        let (mut handle, mut config) = (std::ptr::null_mut(), Config::NON_BLOCKING);
        // SAFETY: the pointers are to live values, and the device's context is current.
        let status = unsafe {
            (self.init_rank)(&mut handle, ranks as c_int, id, rank as c_int, &mut config)
        };
        if handle.is_null() {
            self.check(status, "form the group")?;
        }
        let shared = Arc::new(Shared {
            nccl: *self,
            device: device.clone(),
            alarm: alarm.clone(),
            handle: Mutex::new(Some(Handle(handle))),
        });
        let guarded = shared.clone();
        let guard = thread::Builder::new().name("nccl guard".into()).spawn(move || guarded.guard());
        let communicator = Communicator { shared, guard: Some(guard?), rank };
        communicator.shared.call("form the group", |_| status)?;
        Ok(communicator)
    }

    /// `IN_PROGRESS` until the last call has taken effect, and later any failure of the network.
    fn status(&self, handle: &Handle) -> Status {
        let mut status = SUCCESS;
        // SAFETY: the communicator is live, and the pointer is to a live number.
        match unsafe { (self.async_error)(handle.0, &mut status) } {
            SUCCESS => status,
            failure => failure,
        }
    }
}

struct Handle(ncclComm_t);

// SAFETY: NCCL lets any one thread at a time use or abort a communicator.
unsafe impl Send for Handle {}

/// What the launching thread shares with the guard, which is the thread that aborts.
struct Shared {
    nccl: Nccl,
    device: Arc<Device>,
    alarm: Arc<Alarm>,
    /// None once the guard has taken it to abort it.
    handle: Mutex<Option<Handle>>,
}

impl Shared {
    fn handle(&self) -> MutexGuard<'_, Option<Handle>> {
        self.handle.lock().expect("calling NCCL does not panic")
    }

    /// Returns when the call has taken effect, which for a collective means that it is queued.
    fn call(&self, doing: &str, start: impl FnOnce(ncclComm_t) -> Status) -> Result<()> {
        let handle = self.handle();
        self.alarm.check()?;
        let handle = handle.as_ref().context("NCCL was aborted")?;
        let (mut status, started) = (start(handle.0), Instant::now());
        while status == IN_PROGRESS {
            if started.elapsed() < PROMPT {
                thread::yield_now();
            } else {
                self.alarm.check()?;
                thread::sleep(POLL);
            }
            status = self.nccl.status(handle);
        }
        self.nccl.check(status, doing)
    }

    /// Waits for the alarm, or raises it when the network fails, and then aborts.
    fn guard(&self) {
        while self.alarm.check().is_ok() {
            let status = self.handle().as_ref().map_or(SUCCESS, |it| self.nccl.status(it));
            match self.nccl.check(status, "go on") {
                Err(error) if status != IN_PROGRESS => {
                    tracing::warn!("{error}");
                    self.alarm.raise();
                }
                _ => thread::sleep(POLL),
            }
        }
        // The lock is not held during the abort, which waits for the other thread to drop its graphs.
        let handle = self.handle().take().expect("only the guard takes it");
        // A failed device has no context to bind, and NCCL's threads must end all the same.
        let _ = self.device.context.bind_to_thread();
        // SAFETY: no call is using the handle, and none can any more.
        unsafe { (self.nccl.abort)(handle.0) };
    }
}

/// The alarm aborts its collectives, which is the only way out of one whose peer is gone. Dropping
/// it raises the alarm, and blocks until the graphs that recorded it have been destroyed.
pub struct Communicator {
    shared: Arc<Shared>,
    guard: Option<JoinHandle<()>>,
    rank: usize,
}

impl Communicator {
    /// Adds up `count` numbers in place.
    pub fn all_reduce(&self, address: u64, count: usize, dtype: Dtype) -> Result<()> {
        let element = match dtype {
            Dtype::Bf16 => ncclDataType_t::ncclBfloat16,
            Dtype::F16 => ncclDataType_t::ncclFloat16,
        };
        let Shared { nccl, device, .. } = &*self.shared;
        let (sum, stream) = (ncclRedOp_t::ncclSum, device.stream.cu_stream());
        // SAFETY: the communicator is live, and the address is the device's.
        self.shared.call("all-reduce", |handle| unsafe {
            (nccl.all_reduce)(address, address, count, element, sum, handle, stream)
        })
    }

    /// Where this rank's `count` floats belong among those gathered at `address`.
    pub fn own_part(&self, address: u64, count: usize) -> u64 {
        address + (self.rank * count * size_of::<f32>()) as u64
    }

    /// Fills in the other ranks' parts.
    pub fn all_gather(&self, address: u64, count: usize) -> Result<()> {
        let (own, element) = (self.own_part(address, count), ncclDataType_t::ncclFloat32);
        let Shared { nccl, device, .. } = &*self.shared;
        // SAFETY: the communicator is live, and the addresses are the device's.
        self.shared.call("all-gather", |handle| unsafe {
            (nccl.all_gather)(own, address, count, element, handle, device.stream.cu_stream())
        })
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.shared.alarm.raise();
        let _ = self.guard.take().map(JoinHandle::join);
    }
}

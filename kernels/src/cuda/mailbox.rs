//! The memory that the ranks of one node share over CUDA IPC, for kernels/mailbox.cu.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys::{self, CUdevice_P2PAttribute, CUipcMem_flags, CUipcMemHandle};
use cudarc::driver::{CudaContext, result};
use sha2::{Digest, Sha256};

use super::alarm::Alarm;
use super::compile::Unit;
use super::device::{ByValue, Device, Kernel};
use super::memory::{Buffer, CHUNK, Rows};
use super::{Current, Vector};
use crate::Setup;

const MAX_RANKS: usize = 8;
/// The longest row. A thread takes one chunk.
const CHUNKS: usize = 1024;

/// Every row goes to every peer whole. With more rows than this, NCCL sends so much less that it is
/// likely to win in spite of its latency.
fn most_rows(ranks: usize) -> usize {
    (512 / ranks).min(128)
}

/// None where the ranks are too few or too many to have mailboxes.
pub fn unit(setup: &Setup) -> Option<Unit> {
    let defines = [("RANKS", setup.ranks), ("ROWS", most_rows(setup.ranks)), ("CHUNKS", CHUNKS)];
    (2..=MAX_RANKS).contains(&setup.ranks).then(|| Unit::new("mailbox.cu", setup.dtype, &defines))
}

/// Of the mailbox, and of the turns.
fn sizes(ranks: usize) -> [usize; 2] {
    let places = ranks * most_rows(ranks) * CHUNKS;
    [2 * places * CHUNK * size_of::<u16>(), places]
}

pub fn bytes(setup: &Setup) -> usize {
    unit(setup).map_or(0, |_| sizes(setup.ranks).iter().sum())
}

/// How peers find a mailbox.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Address {
    /// A digest of `NCCL_HOSTID`, by which one machine can be made to count as several nodes.
    host: [u8; 32],
    gpu: [u8; 16],
    handle: [u8; 64],
}

fn host() -> [u8; 32] {
    Sha256::digest(std::env::var_os("NCCL_HOSTID").unwrap_or_default().as_encoded_bytes()).into()
}

fn uuid(gpu: sys::CUdevice) -> Result<[u8; 16]> {
    Ok(bytemuck::cast(result::device::get_uuid(gpu)?.bytes))
}

/// A peer's mailbox, mapped into this process. No kernel may be using it when it is dropped.
struct Opened(u64);

impl Opened {
    fn new(device: &Device, address: &Address) -> Result<Self> {
        let gpus = (0..CudaContext::device_count()?).flat_map(result::device::get);
        let mut same = gpus.filter(|&gpu| uuid(gpu).is_ok_and(|uuid| uuid == address.gpu));
        let peer =
            same.next().filter(|_| address.host == host()).context("it is on another node")?;

        // Links without atomics are PCIe, where writes to a peer are slow and on some boards lost.
        let atomics = CUdevice_P2PAttribute::CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED;
        let (own, mut linked) = (device.context.cu_device(), 0);
        // SAFETY: the pointer is to a live integer.
        unsafe { sys::cuDeviceGetP2PAttribute(&mut linked, atomics, own, peer) }.result()?;
        ensure!(linked != 0, "there is no NVLink to it");

        let handle = CUipcMemHandle { reserved: bytemuck::cast(address.handle) };
        let (flags, mut start) = (CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32, 0);
        // SAFETY: the pointer is to a live integer, and the driver checks the handle.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut start, handle, flags) }.result()?;
        Ok(Self(start))
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and the stream has finished with it.
        let _ = unsafe { sys::cuIpcCloseMemHandle(self.0) };
    }
}

/// This rank's mailbox. It outlasts epochs, since it must not be freed while a peer has it open.
pub struct Mailbox {
    device: Arc<Device>,
    setup: Setup,
    alarm: Arc<Alarm>,
    kernel: Kernel,
    // Dropping a buffer waits for the stream, so these come before the peers.
    own: Buffer,
    turns: Buffer,
    peers: Vec<Opened>,
    /// Every rank's mailbox, as the kernel takes them.
    all: ByValue<[u64; MAX_RANKS]>,
}

impl Mailbox {
    pub fn new(device: &Arc<Device>, setup: Setup, alarm: &Arc<Alarm>) -> Result<Option<Self>> {
        let Some(unit) = unit(&setup) else { return Ok(None) };
        let ([module], [own, turns]) = (device.load([unit])?, sizes(setup.ranks));
        Ok(Some(Self {
            device: device.clone(),
            setup,
            alarm: alarm.clone(),
            kernel: module.kernel("reduce_add_norm")?,
            own: Buffer::new(device, own)?,
            turns: Buffer::new(device, turns)?,
            peers: Vec::new(),
            all: ByValue([0; MAX_RANKS]),
        }))
    }

    pub fn address(&self) -> Result<Address> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a live handle, and the address is that of an allocation.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.own.address) }.result()?;
        let gpu = uuid(self.device.context.cu_device())?;
        Ok(Address { host: host(), gpu, handle: bytemuck::cast(handle.reserved) })
    }

    /// Empties this mailbox and opens the others. No rank may be running a kernel of an earlier
    /// epoch, and none may send before all have done this.
    pub fn open(&mut self, addresses: &[Address]) -> Result<()> {
        self.own.fill(0xff)?;
        self.turns.fill(0)?;
        self.all.0[self.setup.rank] = self.own.address;
        let mut peers = Vec::new();
        for (rank, address) in addresses.iter().enumerate().filter(|it| it.0 != self.setup.rank) {
            let peer = Opened::new(&self.device, address)
                .with_context(|| format!("rank {rank}'s GPU is out of reach"))?;
            self.all.0[rank] = peer.0;
            peers.push(peer);
        }
        self.peers = peers;
        Ok(())
    }

    /// The stream must be idle.
    pub fn close(&mut self) {
        self.peers.clear();
    }

    pub fn takes(&self, step: Current, x: &Rows) -> bool {
        !self.peers.is_empty()
            && step.rows <= most_rows(self.setup.ranks)
            && x.width <= CHUNKS * CHUNK
    }

    pub fn reduce_add_norm(
        &self,
        step: Current,
        (residual, update): (&Rows, &Rows),
        weight: &Vector,
        epsilon: f32,
        out: &Rows,
    ) -> Result<()> {
        let Setup { rank, ranks, .. } = self.setup;
        let (alarm, residual, update) = (self.alarm.address(), &residual.buffer, &update.buffer);
        self.kernel.launch(
            [step.rows, ranks],
            (out.width / CHUNK).next_multiple_of(32),
            &[&self.all, &rank, &self.turns, &alarm, residual, update, &weight.0, out, &epsilon],
        )
    }
}

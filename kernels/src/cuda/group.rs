//! A rank's ties to its peers, which are made anew in each epoch.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytemuck::{Pod, Zeroable};

use super::Current;
use super::alarm::Alarm;
use super::device::Device;
use super::mailbox::{Address, Mailbox};
use super::memory::{Buffer, Pinned, Rows};
use super::nccl::{Communicator, Invitation, Nccl};
use crate::Setup;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Offer {
    /// Rank 0's counts.
    invitation: Invitation,
    /// Zeros, which lead nowhere, if the rank cannot share one.
    mailbox: Address,
}

pub struct Group {
    /// Dropped first, which ends every wait for a peer.
    communicator: Option<Communicator>,
    mailbox: Option<Mailbox>,
    /// None for a rank that is alone.
    nccl: Option<Nccl>,
    pub alarm: Arc<Alarm>,
    device: Arc<Device>,
    setup: Setup,
}

impl Group {
    pub fn new(device: &Arc<Device>, setup: Setup) -> Result<Self> {
        let alarm = Alarm::new(device)?;
        Ok(Self {
            communicator: None,
            nccl: (setup.ranks > 1).then(Nccl::load).transpose()?,
            mailbox: Mailbox::new(device, setup, &alarm)?,
            alarm,
            device: device.clone(),
            setup,
        })
    }

    /// Ends the epoch and lets the device run dry. `graphs` are what was recorded in the epoch.
    /// A kernel that hangs by itself blocks this, and the router then has the process replaced.
    pub fn leave(&mut self, graphs: impl Sized) -> Result<()> {
        self.alarm.raise();
        drop(graphs);
        self.communicator = None;
        self.device.stream.synchronize().context("the GPU failed")?;
        self.mailbox.iter_mut().for_each(Mailbox::close);
        self.alarm.lower();
        Ok(())
    }

    pub fn offer(&self) -> Result<Vec<u8>> {
        let mut offer = Offer::zeroed();
        if let Some(nccl) = self.nccl.filter(|_| self.setup.rank == 0) {
            offer.invitation = nccl.invite()?;
        }
        match self.mailbox.as_ref().map(Mailbox::address) {
            Some(Ok(address)) => offer.mailbox = address,
            Some(Err(error)) => tracing::warn!("CUDA IPC does not work here: {error:#}"),
            None => {}
        }
        Ok(bytemuck::bytes_of(&offer).to_vec())
    }

    /// Overwrites `scratch`, which has room for a round of logits.
    pub fn join(&mut self, offers: &[Vec<u8>], scratch: &Buffer) -> Result<()> {
        let (Some(nccl), Setup { rank, ranks, dtype, .. }) = (self.nccl, self.setup) else {
            return Ok(());
        };
        let read = |offer: &Vec<u8>| bytemuck::try_pod_read_unaligned(offer).ok();
        let offers: Vec<Offer> = offers.iter().map_while(read).collect();
        ensure!(offers.len() == ranks, "rank {} has made no offer for CUDA", offers.len());
        let mut votes = Pinned::new(&self.device, ranks * size_of::<f32>())?;
        let reaches_all = self.open_mailboxes(&offers);

        let peers = nccl.join(&self.device, &self.alarm, offers[0].invitation, (rank, ranks))?;
        // NCCL connects on first use, by size of message. That is better done now than in a step.
        for count in [32, scratch.bytes / size_of::<f32>() / ranks] {
            peers.all_reduce(scratch.address, count, dtype)?;
            peers.all_gather(scratch.address, count)?;
        }
        // All use their mailboxes, or none does. A vote also says that the voter's has been emptied.
        scratch.fill(reaches_all.into())?;
        peers.all_gather(scratch.address, 1)?;
        votes.download(scratch, ranks * size_of::<f32>())?;
        if votes.contents::<u8>()?.contains(&0) {
            self.mailbox.iter_mut().for_each(Mailbox::close);
        }
        scratch.fill(0)?;
        self.alarm.check()?;
        self.communicator = Some(peers);
        Ok(())
    }

    fn open_mailboxes(&mut self, offers: &[Offer]) -> bool {
        let addresses: Vec<_> = offers.iter().map(|offer| offer.mailbox).collect();
        let opened = self.mailbox.as_mut().map(|mailbox| mailbox.open(&addresses));
        if let Some(Err(error)) = &opened {
            tracing::info!("rank {} leaves all sums to NCCL: {error:#}", self.setup.rank);
        }
        matches!(opened, Some(Ok(())))
    }

    /// None if this rank is alone.
    pub fn peers(&self) -> Result<Option<&Communicator>> {
        let formed = self.nccl.is_none() || self.communicator.is_some();
        ensure!(formed, "the ranks have not formed a group");
        Ok(self.communicator.as_ref())
    }

    /// The mailbox, if it is the way to add up `x`. The answer is the same on every rank.
    pub fn mailbox_for(&self, step: Current, x: &Rows) -> Option<&Mailbox> {
        self.mailbox.as_ref().filter(|it| self.communicator.is_some() && it.takes(step, x))
    }
}

//! Collectives between CPU ranks, over a TCP connection between each pair.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use rustix::event::{PollFd, PollFlags, Timespec};
use subtle::ConstantTimeEq;

const JOIN_TIMEOUT: Duration = Duration::from_secs(60);
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);

/// How often a sleeping rank looks whether it has been interrupted.
const NAP: Duration = Duration::from_millis(50);

/// Up to this many floats, one round trip with everything beats two with a share each.
const ONE_SHOT_FLOATS: usize = 4096;

/// Only the router hands offers out, so knowing one's password proves the cluster token.
type Password = [u8; 16];

/// Set to make a rank stop waiting for its peers.
#[derive(Clone, Default)]
pub struct Alarm(Arc<AtomicBool>);

impl Alarm {
    pub fn set(&self, ringing: bool) {
        self.0.store(ringing, Ordering::Relaxed);
    }

    /// Sleeps until one of `sockets` is ready, or for a moment.
    fn wait(&self, sockets: &mut [PollFd]) -> Result<()> {
        ensure!(!self.0.load(Ordering::Relaxed), "the wait for other ranks was interrupted");
        let nap = Timespec::try_from(NAP)?;
        rustix::io::retry_on_intr(|| rustix::event::poll(sockets, Some(&nap)))?;
        Ok(())
    }
}

/// A rank that is waiting for its peers' offers.
pub struct Door {
    listener: TcpListener,
    password: Password,
}

impl Door {
    pub fn open(address: IpAddr) -> Result<Self> {
        let listener = TcpListener::bind((address, 0));
        let listener = listener.with_context(|| format!("cannot listen for peers on {address}"))?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener, password: rand::random() })
    }

    pub fn offer(&self) -> Result<Vec<u8>> {
        Ok([&self.password, self.listener.local_addr()?.to_string().as_bytes()].concat())
    }

    /// Calls the lower ranks and lets the higher ones in.
    pub fn join(self, rank: usize, offers: &[Vec<u8>], alarm: Alarm) -> Result<Mesh> {
        let mut links: Vec<Option<TcpStream>> = offers.iter().map(|_| None).collect();
        for (peer, offer) in offers[..rank].iter().enumerate() {
            links[peer] =
                Some(call(rank, offer).with_context(|| format!("cannot reach rank {peer}"))?);
        }
        let deadline = Instant::now() + JOIN_TIMEOUT;
        while let Some(missing) = (rank + 1..links.len()).find(|&peer| links[peer].is_none()) {
            ensure!(Instant::now() < deadline, "rank {missing} did not connect to rank {rank}");
            alarm.wait(&mut [PollFd::new(&self.listener, PollFlags::IN)])?;
            // A stranger is turned away, and costs the group nothing but a wait.
            if let Ok((peer, link)) = self.admit()
                && (rank + 1..links.len()).contains(&peer)
            {
                links[peer] = Some(link);
            }
        }
        for link in links.iter().flatten() {
            link.set_nodelay(true)?;
            link.set_nonblocking(true)?;
        }
        Ok(Mesh { rank, inboxes: vec![Vec::new(); links.len()], links, alarm })
    }

    fn admit(&self) -> Result<(usize, TcpStream)> {
        let (mut link, _) = self.listener.accept()?;
        link.set_nonblocking(false)?;
        link.set_read_timeout(Some(GREETING_TIMEOUT))?;
        let (mut password, mut peer) = (Password::default(), [0; 4]);
        link.read_exact(&mut password)?;
        link.read_exact(&mut peer)?;
        ensure!(bool::from(password.ct_eq(&self.password)), "wrong password");
        Ok((u32::from_le_bytes(peer) as usize, link))
    }
}

fn call(rank: usize, offer: &[u8]) -> Result<TcpStream> {
    let (password, address) = offer.split_at_checked(size_of::<Password>()).context("bad offer")?;
    let address: SocketAddr = str::from_utf8(address)?.parse()?;
    let mut link = TcpStream::connect_timeout(&address, GREETING_TIMEOUT * 2).context(address)?;
    link.write_all(&[password, &(rank as u32).to_le_bytes()].concat())?;
    Ok(link)
}

pub struct Mesh {
    rank: usize,
    /// By rank, with none for this one.
    links: Vec<Option<TcpStream>>,
    inboxes: Vec<Vec<f32>>,
    alarm: Alarm,
}

impl Mesh {
    /// Adds in order of rank, whatever the size, so that a row's sum never depends on its batch.
    pub fn all_reduce(&mut self, x: &mut [f32]) -> Result<()> {
        let (ranks, len) = (self.links.len(), x.len());
        let one_shot = ranks == 2 || len <= ONE_SHOT_FLOATS;
        let share = |rank: usize| match one_shot {
            true => 0..len,
            false => len * rank / ranks..len * (rank + 1) / ranks,
        };
        let own = share(self.rank);
        self.exchange(x, share, |_| own.len())?;
        self.inboxes[self.rank].copy_from_slice(&x[own.clone()]);
        x[own.clone()].copy_from_slice(&self.inboxes[0]);
        for terms in &self.inboxes[1..] {
            x[own.clone()].iter_mut().zip(terms).for_each(|(sum, term)| *sum += term);
        }
        if !one_shot {
            self.exchange(x, |_| own.clone(), |peer| share(peer).len())?;
            self.received().for_each(|(peer, sums)| x[share(peer)].copy_from_slice(sums));
        }
        Ok(())
    }

    /// Gives `x` to every peer, and returns each peer's, which is as long.
    pub fn all_gather(&mut self, x: &[f32]) -> Result<impl Iterator<Item = (usize, &[f32])>> {
        self.exchange(x, |_| 0..x.len(), |_| x.len())?;
        Ok(self.received())
    }

    fn received(&self) -> impl Iterator<Item = (usize, &[f32])> {
        self.inboxes.iter().map(Vec::as_slice).enumerate().filter(|(peer, _)| *peer != self.rank)
    }

    /// Sends each peer a part of `x` and fills its inbox. Both go on at once, because ranks that
    /// all wrote first would all block on full sockets.
    fn exchange(
        &mut self,
        x: &[f32],
        outgoing: impl Fn(usize) -> Range<usize>,
        incoming: impl Fn(usize) -> usize,
    ) -> Result<()> {
        let mut transfers = Vec::with_capacity(self.links.len());
        for (peer, (link, inbox)) in self.links.iter().zip(&mut self.inboxes).enumerate() {
            inbox.resize(incoming(peer), 0.0);
            let (unsent, unread) = (cast_slice(&x[outgoing(peer)]), cast_slice_mut(inbox));
            transfers.extend(link.as_ref().map(|link| Transfer { peer, link, unsent, unread }));
        }
        let mut progress_at = Instant::now();
        loop {
            for transfer in &mut transfers {
                let moved = transfer.advance();
                if moved.with_context(|| format!("lost the link to rank {}", transfer.peer))? {
                    progress_at = Instant::now();
                }
            }
            transfers.retain(|transfer| !transfer.awaited().is_empty());
            if transfers.is_empty() {
                return Ok(());
            } else if progress_at.elapsed() < super::pool::PATIENCE {
                std::thread::yield_now();
            } else {
                let links = transfers.iter().map(|one| PollFd::new(one.link, one.awaited()));
                self.alarm.wait(&mut links.collect::<Vec<_>>())?;
            }
        }
    }
}

struct Transfer<'a> {
    peer: usize,
    link: &'a TcpStream,
    unsent: &'a [u8],
    unread: &'a mut [u8],
}

impl Transfer<'_> {
    /// Moves what it can without blocking, and says whether that was anything.
    fn advance(&mut self) -> Result<bool> {
        let (mut sent, mut read) = (0, 0);
        if !self.unsent.is_empty() {
            sent = moved(self.link.write(self.unsent))?;
            self.unsent = &self.unsent[sent..];
        }
        if !self.unread.is_empty() {
            read = moved(self.link.read(self.unread))?;
            self.unread = &mut std::mem::take(&mut self.unread)[read..];
        }
        Ok(sent + read > 0)
    }

    fn awaited(&self) -> PollFlags {
        let mut flags = PollFlags::empty();
        flags.set(PollFlags::OUT, !self.unsent.is_empty());
        flags.set(PollFlags::IN, !self.unread.is_empty());
        flags
    }
}

fn moved(outcome: io::Result<usize>) -> Result<usize> {
    match outcome {
        Ok(0) => bail!("it closed the connection"),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        outcome => Ok(outcome?),
    }
}

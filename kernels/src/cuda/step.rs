//! The message that describes a step to the kernels, and the seats that it keeps up to date.
//!
//! The records here mirror kernels/step.cuh, word for word.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{Pod, Zeroable};
use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::Sampling;

use super::device::{Device, Kernel, Module};
use super::memory::{Buffer, Uploader};
use super::tiling::Work;
use crate::{Batch, Setup};

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Seat {
    seed: u64,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    frequency_penalty: f32,
    presence_penalty: f32,
    repetition_penalty: f32,
    top_k: u32,
    prompt_len: u32,
}

/// Where a list starts in the message, and how many records it has.
type List = [u32; 2];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Header {
    seats: u64,
    seat_words: u32,
    tokens_at: u32,
    headers_before: u32,
    first_row: u32,
    rows: List,
    picks: List,
    writes: List,
    attention: [[List; 2]; 2],
}

/// For the whole batch, and for this rank's own rows.
type Headers = [Header; 2];

const fn words<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

type RowRecord = [u32; 2];
type PickRecord = [u32; 6];
type WriteRecord = [u32; 4];

/// The most words in one write, and the room that a message has for all of them.
const WRITE_WORDS: usize = 1 << 14;
const WRITE_ROOM: usize = 1 << 19;

struct Write {
    slot: usize,
    to: usize,
    words: Vec<u32>,
}

pub struct Messenger {
    /// The current message, where kernels read it.
    message: Buffer,
    setup: Setup,
    header: Header,
    _seats: Buffer,
    writes: VecDeque<Write>,
    apply_writes: Kernel,
}

impl Messenger {
    /// Where a slot's tokens start among its words, and how many words it has.
    fn seat_layout(setup: &Setup) -> (usize, usize) {
        let tokens_at = words::<Seat>() + setup.max_context.div_ceil(PAGE_TOKENS);
        (tokens_at, (tokens_at + setup.max_context).next_multiple_of(words::<u64>()))
    }

    /// Of the longest message, apart from its attention.
    fn message_bytes(setup: &Setup) -> usize {
        let rows = setup.max_rows * (size_of::<RowRecord>() + size_of::<PickRecord>());
        size_of::<Headers>() + rows + WRITE_ROOM * size_of::<u32>()
    }

    pub fn bytes(setup: &Setup) -> usize {
        setup.max_slots * Self::seat_layout(setup).1 * size_of::<u32>() + Self::message_bytes(setup)
    }

    pub fn new(device: &Arc<Device>, setup: Setup, module: &Module) -> Result<Self> {
        let (tokens_at, seat_words) = Self::seat_layout(&setup);
        let seats = Buffer::zeroed(device, setup.max_slots * seat_words * size_of::<u32>())?;
        let mut messenger = Self {
            message: Buffer::new(device, 0)?,
            setup,
            header: Header {
                seats: seats.address,
                seat_words: seat_words as u32,
                tokens_at: tokens_at as u32,
                ..Header::zeroed()
            },
            _seats: seats,
            writes: VecDeque::new(),
            apply_writes: module.kernel("apply_writes")?,
        };
        messenger.reserve(0)?;
        Ok(messenger)
    }

    /// Makes room for the longest message, given the most that attention adds to it.
    pub fn reserve(&mut self, attention_bytes: usize) -> Result<()> {
        self.message.reserve(Self::message_bytes(&self.setup) + attention_bytes)
    }

    pub fn admit(
        &mut self,
        slot: usize,
        tokens: &[Token],
        prompt_len: usize,
        sampling: Sampling,
    ) -> Result<()> {
        ensure!(tokens.len() <= self.setup.max_context, "a sequence is longer than the context");
        let seat = Seat {
            seed: sampling.seed,
            temperature: sampling.temperature,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            frequency_penalty: sampling.frequency_penalty,
            presence_penalty: sampling.presence_penalty,
            repetition_penalty: sampling.repetition_penalty,
            top_k: sampling.top_k,
            prompt_len: prompt_len as u32,
        };
        self.write(slot, 0, bytemuck::cast_slice(&[seat]))?;
        self.write(slot, self.header.tokens_at as usize, tokens)
    }

    pub fn map_pages(&mut self, slot: usize, first: usize, pages: &[PageId]) -> Result<()> {
        let to = words::<Seat>() + first;
        ensure!(
            to + pages.len() <= self.header.tokens_at as usize,
            "a page table is longer than the context"
        );
        self.write(slot, to, &pages.iter().map(|page| page.0).collect::<Vec<_>>())
    }

    fn write(&mut self, slot: usize, to: usize, words: &[u32]) -> Result<()> {
        ensure!(slot < self.setup.max_slots, "there is no slot {slot}");
        let parts = (to..).step_by(WRITE_WORDS).zip(words.chunks(WRITE_WORDS));
        self.writes.extend(parts.map(|(to, words)| Write { slot, to, words: words.to_vec() }));
        Ok(())
    }

    /// Sends the step, with the changes to seats since the last one. That is one copy and at most
    /// one launch, unless the changes overflow a message.
    pub fn send(
        &mut self,
        uploader: &mut Uploader,
        batch: &Batch,
        attention: &[Work],
    ) -> Result<()> {
        let mut message = vec![0; words::<Headers>()];
        let rows = batch.tokens().map(|(slot, position)| [slot, position].map(|n| n as u32));
        self.header.rows = append::<RowRecord>(&mut message, rows);
        let picks = batch.picks.iter().scan(0, |results, pick| {
            let result_at = std::mem::replace(results, *results + 1 + pick.top);
            let record =
                [pick.row, pick.slot, pick.position, pick.sample.into(), pick.top, result_at];
            Some(record.map(|n| n as u32))
        });
        self.header.picks = append::<PickRecord>(&mut message, picks);
        for (lists, work) in self.header.attention.iter_mut().zip(attention) {
            lists[0] = append(&mut message, work.pieces.iter().copied());
            lists[1] = append(&mut message, work.merges.iter().copied());
        }

        let without_writes = message.len();
        loop {
            let writes = self.take_writes(&mut message);
            self.header.writes = append(&mut message, writes.iter().copied());
            let headers = [self.header, self.own_header(batch.own_rows())];
            message[..words::<Headers>()].copy_from_slice(bytemuck::cast_slice(&headers));
            uploader.send(&self.message, [&message[..]])?;
            if !writes.is_empty() {
                self.apply_writes.launch([16, 1], 256, &[&self.message])?;
            }
            if self.writes.is_empty() {
                return Ok(());
            }
            message.truncate(without_writes);
        }
    }

    fn own_header(&self, own: Range<usize>) -> Header {
        let at = self.header.rows[0] as usize + own.start * words::<RowRecord>();
        let rows = [at, own.len()].map(|n| n as u32);
        Header { headers_before: 1, first_row: own.start as u32, rows, ..self.header }
    }

    /// Where kernels find the headers of the whole batch and of the own rows.
    pub fn headers(&self) -> [u64; 2] {
        [0, size_of::<Header>() as u64].map(|offset| self.message.address + offset)
    }

    /// Forgets the changes that have not been sent.
    pub fn clear(&mut self) {
        self.writes.clear();
    }

    /// Moves the words of as many writes as fit into `message`, and returns their records.
    fn take_writes(&mut self, message: &mut Vec<u32>) -> Vec<WriteRecord> {
        let (mut records, mut room) = (Vec::new(), WRITE_ROOM);
        let cost = |write: &Write| write.words.len() + words::<WriteRecord>();
        while let Some(write) = self.writes.pop_front_if(|write| cost(write) <= room) {
            room -= cost(&write);
            records
                .push([write.slot, write.to, message.len(), write.words.len()].map(|n| n as u32));
            message.extend(write.words);
        }
        records
    }
}

fn append<T: Pod>(message: &mut Vec<u32>, records: impl Iterator<Item = T>) -> List {
    let at = message.len();
    records.for_each(|record| message.extend(bytemuck::cast_slice::<T, u32>(&[record])));
    [at, (message.len() - at) / words::<T>()].map(|n| n as u32)
}

//! The CPU backend: the default where there is no GPU, and the twin that CUDA is checked against.
//!
//! An operation is done when its call returns. A row's arithmetic never depends on the other rows
//! of its batch, so output is bit-identical for a given topology and instruction set.

mod attention;
mod block;
mod division;
mod experts;
mod heads;
mod isa;
mod kv;
mod latent;
mod linear;
mod load;
mod matrix;
mod memory;
mod mesh;
mod norm;
mod pool;
mod rope;
mod sample;
mod sequences;
mod tile;

use std::net::IpAddr;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::{PageId, Token};
use lockstep_common::sampling::{Choice, Sampling};

use self::experts::{ExpertSpace, Experts};
pub use self::isa::Isa;
use self::isa::{Kernel, LANES, with_kernel};
use self::kv::Kv;
use self::latent::{LatentMaps, LatentSpace};
use self::linear::Product;
use self::matrix::Matrix;
pub use self::memory::available_memory;
use self::memory::{Arena, Rows};
use self::mesh::{Alarm, Door, Mesh};
use self::pool::Pool;
use self::rope::Rope;
use self::sequences::{Own, Sequence};
use crate::{
    Backend, Batch, HeadNorms, Heads, Interrupt, LatentHeads, LatentNorms, Pending, Pick, Setup,
    Stage, Steer,
};

pub struct Cpu {
    setup: Setup,
    isa: Isa,
    pool: Pool,
    arena: Arena,
    address: IpAddr,
    alarm: Alarm,
    door: Option<Door>,
    mesh: Option<Mesh>,
    sequences: Vec<Sequence>,
    batch: Batch,
    /// The rows that operations see.
    rows: usize,
    /// The rows of one round of picks, side by side. Made when the head's width is known.
    picked: Option<Rows>,
    logits: Rows,
    steers: Vec<Steer>,
    choices: Vec<Choice>,
}

/// Calls a function with the backend's kernel.
macro_rules! call {
    ($cpu:ident, $($call:tt)*) => {
        with_kernel!($cpu.isa, $cpu.setup.dtype, $($call)*)
    };
}

impl Cpu {
    /// Peers reach this rank at `address`.
    pub fn new(setup: Setup, threads: usize, address: IpAddr) -> Result<Self> {
        Self::with_isa(setup, threads, address, Isa::detect()?)
    }

    pub fn with_isa(setup: Setup, threads: usize, address: IpAddr, isa: Isa) -> Result<Self> {
        ensure!(Isa::available().contains(&isa), "this CPU lacks {isa:?}");
        let mut arena = Arena::default();
        let logits = setup.vocab_share() * setup.ranks;
        Ok(Self {
            logits: Rows::new(&mut arena, setup.picks_per_round(), logits)?,
            sequences: vec![Sequence::VACANT; setup.max_slots],
            pool: Pool::new(threads)?,
            setup,
            isa,
            arena,
            address,
            alarm: Alarm::default(),
            door: None,
            mesh: None,
            batch: Batch::default(),
            rows: 0,
            picked: None,
            steers: Vec::new(),
            choices: Vec::new(),
        })
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    fn gather_logits(&mut self, rows: usize) -> Result<()> {
        let Some(mesh) = &mut self.mesh else { return Ok(()) };
        let (share, stride) = (self.setup.vocab_share(), self.logits.stride);
        let own = |row| &self.logits.row::<f32>(row)[self.setup.rank * share..][..share];
        let own = (0..rows).map(own).collect::<Vec<_>>().concat();
        for (peer, theirs) in mesh.all_gather(&own)? {
            for (row, theirs) in self.logits.all_mut().chunks_mut(stride).zip(theirs.chunks(share))
            {
                row[peer * share..][..share].copy_from_slice(theirs);
            }
        }
        Ok(())
    }
}

fn round_of<'a>(batch: &'a Batch, setup: &Setup, round: usize) -> &'a [Pick] {
    batch.picks.chunks(setup.picks_per_round()).nth(round).unwrap_or_default()
}

fn gather_operand<K: Kernel>(x: &Rows, rows: impl Iterator<Item = usize>, out: &mut Rows) {
    out.gather::<K::Act>(x, rows);
}

impl Pending for Vec<Choice> {
    fn wait(self) -> Result<Vec<Choice>> {
        Ok(self)
    }
}

impl Backend for Cpu {
    type Pending = Vec<Choice>;

    /// Half of the free memory is left to everything else, and all ranks may share this machine.
    fn spare_bytes(&mut self) -> Result<usize> {
        Ok(available_memory() / 2 / self.setup.ranks)
    }

    fn kv(&mut self, heads: Heads, pages: usize) -> Result<Kv> {
        Kv::new(&mut self.arena, &self.setup, heads.into(), pages)
    }

    fn latent_kv(&mut self, heads: LatentHeads, pages: usize) -> Result<Kv> {
        Kv::new(&mut self.arena, &self.setup, heads.into(), pages)
    }

    fn interrupt(&self) -> Interrupt {
        let alarm = self.alarm.clone();
        Arc::new(move || alarm.set(true))
    }

    fn offer(&mut self) -> Result<Vec<u8>> {
        self.mesh = None;
        self.choices.clear();
        self.alarm.set(false);
        match self.setup.ranks {
            1 => Ok(Vec::new()),
            _ => self.door.insert(Door::open(self.address)?).offer(),
        }
    }

    fn join(&mut self, offers: &[Vec<u8>]) -> Result<()> {
        if self.setup.ranks > 1 {
            let door = self.door.take().context("this rank has made no offer")?;
            self.mesh = Some(door.join(self.setup.rank, offers, self.alarm.clone())?);
        }
        Ok(())
    }

    fn admit(
        &mut self,
        slot: usize,
        tokens: &[Token],
        prompt_len: usize,
        sampling: Sampling,
    ) -> Result<()> {
        self.sequences[slot] =
            Sequence { tokens: tokens.to_vec(), prompt_len, sampling, pages: Vec::new() };
        Ok(())
    }

    fn map_pages(&mut self, slot: usize, first: usize, pages: &[PageId]) -> Result<()> {
        let table = &mut self.sequences[slot].pages;
        table.splice(first..table.len().min(first + pages.len()), pages.iter().copied());
        Ok(())
    }

    fn begin(&mut self, batch: Batch) -> Result<()> {
        (self.rows, self.batch) = (batch.rows(), batch);
        Ok(())
    }

    fn stage(&mut self, _: Stage, operations: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        operations(self)
    }

    fn steer(&mut self, steers: Vec<Steer>) -> Result<()> {
        self.steers = steers;
        Ok(())
    }

    fn submit(&mut self) -> Result<Vec<Choice>> {
        Ok(std::mem::take(&mut self.choices))
    }

    fn embed(&mut self, table: &Matrix, out: &mut Rows) -> Result<()> {
        let own = self.setup.vocab_rows(self.setup.rank);
        let tokens = self.batch.tokens().map(|(slot, at)| self.sequences[slot].tokens[at] as usize);
        let tokens: Vec<_> = tokens.collect();
        let out = out.share::<f32>();
        self.pool.run(tokens.len(), |row| {
            // SAFETY: each task has a row of its own.
            let out = unsafe { out.part(row, 0, table.inputs) };
            match own.contains(&tokens[row]) {
                true => table.read_row(tokens[row] - own.start, self.setup.dtype, out),
                false => out.fill(0.0),
            }
        });
        Ok(())
    }

    fn add_norm(
        &mut self,
        residual: &mut Rows,
        update: Option<&Rows>,
        weight: &Vec<f32>,
        epsilon: f32,
        out: &mut Rows,
    ) -> Result<()> {
        let pool = &mut self.pool;
        call!(self, norm::add_norm(pool, self.rows, residual, update, weight, epsilon, out));
        Ok(())
    }

    fn linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        let product = [Product::whole(weights, 0..self.rows)];
        call!(self, linear::linear(&mut self.pool, x, &product, out));
        Ok(())
    }

    fn gated_linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        let product = [Product::whole(weights, 0..self.rows)];
        call!(self, linear::linear_to_operand(&mut self.pool, x, &product, true, out));
        Ok(())
    }

    fn mix_experts(
        &mut self,
        x: &Rows,
        experts: &Experts,
        space: &mut ExpertSpace,
        add: bool,
        out: &mut Rows,
    ) -> Result<()> {
        call!(self, experts::mix(&mut self.pool, self.rows, x, experts, space, add, out));
        Ok(())
    }

    fn narrow(&mut self, x: &Rows, out: &mut Rows) -> Result<()> {
        self.rows = self.batch.own_rows().len();
        call!(self, gather_operand(x, self.batch.own_rows(), out));
        Ok(())
    }

    fn widen(&mut self, x: &Rows, out: &mut Rows) -> Result<()> {
        let own = self.batch.own_rows();
        self.rows = self.batch.rows();
        let out = &mut out.all_mut::<f32>()[..self.rows * x.stride];
        out.fill(0.0);
        out[own.start * x.stride..own.end * x.stride]
            .copy_from_slice(&x.rest(0)[..own.len() * x.stride]);
        Ok(())
    }

    fn turn(&mut self, rope: &mut Rope) -> Result<()> {
        let positions: Vec<_> = self.batch.tokens().map(|(_, position)| position).collect();
        rope.turn(&mut self.pool, &positions[self.batch.own_rows()]);
        Ok(())
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Rows,
        norms: Option<&HeadNorms<Vec<f32>>>,
        rope: &Rope,
        kv: &mut Kv,
    ) -> Result<()> {
        let own = Own { spans: self.batch.own_spans(), sequences: &self.sequences };
        call!(self, heads::rotate_and_store(&mut self.pool, own, qkv, norms, rope, kv));
        Ok(())
    }

    fn attend(&mut self, qkv: &Rows, kv: &Kv, out: &mut Rows) -> Result<()> {
        let own = Own { spans: self.batch.own_spans(), sequences: &self.sequences };
        call!(self, attention::attend(&mut self.pool, own, qkv, kv, out));
        Ok(())
    }

    fn store_latent(
        &mut self,
        down: &Rows,
        norms: &LatentNorms<Vec<f32>>,
        rope: &Rope,
        kv: &mut Kv,
        query: &mut Rows,
    ) -> Result<()> {
        let own = Own { spans: self.batch.own_spans(), sequences: &self.sequences };
        call!(self, latent::store(&mut self.pool, own, down, norms, rope, kv, query));
        Ok(())
    }

    fn attend_latent(
        &mut self,
        queries: &Rows,
        maps: &LatentMaps,
        rope: &Rope,
        kv: &Kv,
        space: &mut LatentSpace,
        out: &mut Rows,
    ) -> Result<()> {
        let own = Own { spans: self.batch.own_spans(), sequences: &self.sequences };
        call!(self, latent::attend(&mut self.pool, own, queries, (maps, rope, kv), space, out));
        Ok(())
    }

    fn all_reduce(&mut self, x: &mut Rows) -> Result<()> {
        let len = self.rows * x.stride;
        self.mesh.as_mut().map_or(Ok(()), |mesh| mesh.all_reduce(&mut x.all_mut()[..len]))
    }

    fn logits(&mut self, x: &Rows, head: &Matrix, round: usize) -> Result<()> {
        let picks = round_of(&self.batch, &self.setup, round);
        let picked = match &mut self.picked {
            Some(picked) if picked.width == x.width => picked,
            none => none.insert(Rows::new(&mut self.arena, self.setup.picks_per_round(), x.width)?),
        };
        call!(self, gather_operand(x, picks.iter().map(|pick| pick.row), picked));
        let (rows, output_column) = (picks.len(), self.setup.rank * self.setup.vocab_share());
        let product = [Product { output_column, ..Product::whole(head, 0..rows) }];
        call!(self, linear::linear(&mut self.pool, picked, &product, &mut self.logits));
        self.gather_logits(rows)
    }

    fn choose(&mut self, round: usize) -> Result<()> {
        let picks = round_of(&self.batch, &self.setup, round);
        let (choices, unsteered) = (vec![OnceLock::new(); picks.len()], Steer::default());
        let (logits, vocab) = (self.logits.share::<f32>(), self.setup.vocab);
        self.pool.run(picks.len(), |index| {
            // SAFETY: each task has a row of its own.
            let row = unsafe { logits.part(index, 0, vocab.next_multiple_of(LANES)) };
            let (pick, sequence) = (picks[index], &self.sequences[picks[index].slot]);
            let in_batch = round * self.setup.picks_per_round() + index;
            let steer = self.steers.binary_search_by_key(&in_batch, |steer| steer.pick);
            let steer = steer.map_or(&unsteered, |found| &self.steers[found]);
            choices[index]
                .get_or_init(|| call!(self, sample::choose(row, vocab, pick, steer, sequence)));
        });
        for (pick, choice) in picks.iter().zip(choices.into_iter().filter_map(OnceLock::into_inner))
        {
            if pick.sample {
                self.sequences[pick.slot].tokens.splice(pick.position.., [choice.token]);
            }
            self.choices.push(choice);
        }
        Ok(())
    }

    fn read(&mut self, x: &Rows) -> Result<Vec<f32>> {
        Ok((0..self.rows).flat_map(|row| x.row(row)).copied().collect())
    }
}

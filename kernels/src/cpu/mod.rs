//! The CPU backend: the default where there is no GPU, and the twin that CUDA is checked against.
//!
//! An operation is done when its call returns. A row's arithmetic never depends on the other rows
//! of its batch, so output is bit-identical for a given topology and instruction set.

mod attention;
mod isa;
mod kv;
mod linear;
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
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use lockstep_common::ids::{PAGE_TOKENS, PageId, Token};
use lockstep_common::sampling::{Choice, Sampling};

pub use self::isa::Isa;
use self::isa::{Kernel, LANES, with_kernel};
use self::kv::Kv;
use self::matrix::Matrix;
use self::memory::{Arena, Rows};
use self::mesh::{Door, Mesh};
use self::pool::Pool;
use self::rope::Rope;
use self::sequences::{Sequence, pieces};
use crate::{Backend, Batch, HeadNorms, Heads, HostMatrix, Pending, Pick, Setup, Stage};

pub struct Cpu {
    setup: Setup,
    isa: Isa,
    pool: Pool,
    arena: Arena,
    address: IpAddr,
    door: Option<Door>,
    mesh: Option<Mesh>,
    sequences: Vec<Sequence>,
    batch: Batch,
    rows: usize,
    /// The rows of one round of picks, side by side. Made when the head's width is known.
    picked: Option<Rows>,
    logits: Rows,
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
            door: None,
            mesh: None,
            batch: Batch::default(),
            rows: 0,
            picked: None,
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

fn gather_rows<K: Kernel>(x: &Rows, picks: &[Pick], out: &mut Rows) {
    for (out, pick) in out.all_mut::<K::Act>().chunks_mut(x.stride).zip(picks) {
        out[..x.width].copy_from_slice(x.row(pick.row));
    }
}

impl Pending for Vec<Choice> {
    fn wait(self) -> Result<Vec<Choice>> {
        Ok(self)
    }
}

impl Backend for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Operand = Rows;
    type Sums = Rows;
    type Rope = Rope;
    type Kv = Kv;
    type Pending = Vec<Choice>;

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<Matrix> {
        Matrix::stacked(&mut self.arena, &mut self.pool, parts, bias)
    }

    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<Matrix> {
        Matrix::gated(&mut self.arena, &mut self.pool, gate, up)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vec<f32>> {
        Ok(values.to_vec())
    }

    fn operand(&mut self, width: usize) -> Result<Rows> {
        self.sums(width)
    }

    fn sums(&mut self, width: usize) -> Result<Rows> {
        Rows::new(&mut self.arena, self.setup.max_rows, width)
    }

    fn rope(&mut self, frequencies: &[f32], scale: f32) -> Result<Rope> {
        Ok(Rope::new(frequencies, scale, self.setup.max_rows))
    }

    fn prepare_attention(&mut self, heads: Heads) -> Result<()> {
        let unit = tile::PANEL;
        ensure!(heads.dim.is_multiple_of(unit), "the head size must be a multiple of {unit}");
        Ok(())
    }

    /// Half of the free memory is left to everything else, and all ranks may share this machine.
    fn spare_bytes(&mut self) -> Result<usize> {
        Ok(memory::available() / 2 / self.setup.ranks)
    }

    fn kv(&mut self, heads: Heads, pages: usize) -> Result<Kv> {
        Kv::new(&mut self.arena, heads, pages)
    }

    fn offer(&mut self) -> Result<Vec<u8>> {
        self.mesh = None;
        match self.setup.ranks {
            1 => Ok(Vec::new()),
            _ => self.door.insert(Door::open(self.address)?).offer(),
        }
    }

    fn join(&mut self, offers: &[Vec<u8>]) -> Result<()> {
        if self.setup.ranks > 1 {
            let door = self.door.take().context("this rank has made no offer")?;
            self.mesh = Some(door.join(self.setup.rank, offers)?);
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
        call!(self, linear::linear(&mut self.pool, x, self.rows, weights, out, 0));
        Ok(())
    }

    fn gated_linear(&mut self, x: &Rows, weights: &Matrix, out: &mut Rows) -> Result<()> {
        call!(self, linear::gated_linear(&mut self.pool, x, self.rows, weights, out));
        Ok(())
    }

    fn turn(&mut self, rope: &mut Rope) -> Result<()> {
        let positions: Vec<_> = self.batch.tokens().map(|(_, position)| position).collect();
        rope.turn(&mut self.pool, &positions);
        Ok(())
    }

    fn rotate_and_store(
        &mut self,
        qkv: &mut Rows,
        norms: Option<&HeadNorms<Vec<f32>>>,
        rope: &Rope,
        kv: &mut Kv,
    ) -> Result<()> {
        let (pool, pieces) = (&mut self.pool, pieces(&self.batch, PAGE_TOKENS));
        call!(self, kv::rotate_and_store(pool, &pieces, &self.sequences, qkv, norms, rope, kv));
        Ok(())
    }

    fn attend(&mut self, qkv: &Rows, kv: &Kv, out: &mut Rows) -> Result<()> {
        let pieces = pieces(&self.batch, attention::tokens_per_task(kv.heads.group));
        call!(self, attention::attend(&mut self.pool, &pieces, &self.sequences, qkv, kv, out));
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
        call!(self, gather_rows(x, picks, picked));
        let (rows, first) = (picks.len(), self.setup.rank * self.setup.vocab_share());
        call!(self, linear::linear(&mut self.pool, picked, rows, head, &mut self.logits, first));
        self.gather_logits(rows)
    }

    fn choose(&mut self, round: usize) -> Result<()> {
        let picks = round_of(&self.batch, &self.setup, round);
        let choices = vec![OnceLock::new(); picks.len()];
        let (logits, vocab) = (self.logits.share::<f32>(), self.setup.vocab);
        self.pool.run(picks.len(), |index| {
            // SAFETY: each task has a row of its own.
            let row = unsafe { logits.part(index, 0, vocab.next_multiple_of(LANES)) };
            let (pick, sequence) = (picks[index], &self.sequences[picks[index].slot]);
            choices[index].get_or_init(|| call!(self, sample::choose(row, vocab, pick, sequence)));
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

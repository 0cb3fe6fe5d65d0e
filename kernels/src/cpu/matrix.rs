//! Weights, packed in the order in which a product reads them.

use anyhow::Result;

use super::isa::{LANES, Pairs};
use super::memory::{Arena, Buffer, Shared};
use super::pool::Pool;
use super::tile::PANEL;
use crate::{Dtype, HostMatrix};

/// `[panel][pair of inputs][output in the panel]`. The last panel is filled up with zeros.
pub struct Matrix {
    data: Buffer<Pairs>,
    pub panels: usize,
    pub inputs: usize,
    /// One for each output of each panel.
    pub bias: Option<Vec<f32>>,
}

impl Matrix {
    pub fn stacked(
        arena: &mut Arena,
        pool: &mut Pool,
        parts: &[HostMatrix],
        bias: Option<&[f32]>,
    ) -> Result<Self> {
        let rows = parts.iter().flat_map(|part| (0..part.rows).map(|row| part.row(row)));
        let mut matrix = Self::pack(arena, pool, &rows.collect::<Vec<_>>(), parts[0].columns)?;
        matrix.bias = bias.map(|bias| [bias, &[0.0; PANEL]].concat());
        Ok(matrix)
    }

    /// Each panel is a strip of `gate` and the matching strip of `up`, so one tile has both.
    pub fn gated(
        arena: &mut Arena,
        pool: &mut Pool,
        gate: &HostMatrix,
        up: &HostMatrix,
    ) -> Result<Self> {
        let source = |output: usize| {
            let half = if output % PANEL < LANES { gate } else { up };
            half.row(output / PANEL * LANES + output % LANES)
        };
        Self::pack(arena, pool, &(0..2 * gate.rows).map(source).collect::<Vec<_>>(), gate.columns)
    }

    fn pack(arena: &mut Arena, pool: &mut Pool, rows: &[&[u16]], inputs: usize) -> Result<Self> {
        let (panels, panel_len) = (rows.len().div_ceil(PANEL), inputs / 2 * PANEL);
        let mut data = arena.allocate::<Pairs>(panels * panel_len / LANES)?;
        let packed = Shared::<[u16; 2]>::new(bytemuck::cast_slice_mut(&mut data), panel_len);
        pool.run(panels, |panel| {
            // SAFETY: each task has a panel of its own.
            let packed = unsafe { packed.part(panel, 0, panel_len) };
            // A block at a time, so that the scattered writes stay in the nearest cache.
            const BLOCK: usize = 128;
            for (block, packed) in packed.as_chunks_mut::<PANEL>().0.chunks_mut(BLOCK).enumerate() {
                for (output, row) in rows[panel * PANEL..].iter().take(PANEL).enumerate() {
                    for (step, pair) in packed.iter_mut().zip(&row.as_chunks().0[block * BLOCK..]) {
                        step[output] = *pair;
                    }
                }
            }
        });
        Ok(Self { data, panels, inputs, bias: None })
    }

    /// A panel's two strips, interleaved.
    pub fn panel(&self, panel: usize) -> &[Pairs] {
        &self.data[panel * self.inputs..][..self.inputs]
    }

    /// Unpacks one output's weights, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, dtype: Dtype, out: &mut [f32]) {
        let steps: &[[[u16; 2]; PANEL]] = bytemuck::cast_slice(self.panel(row / PANEL));
        for (out, step) in out.as_chunks_mut().0.iter_mut().zip(steps) {
            *out = step[row % PANEL].map(|bits| dtype.decode(bits));
        }
    }
}

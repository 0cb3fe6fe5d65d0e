//! Weights, packed in the order in which a product reads them.

use anyhow::Result;
use bytemuck::Pod;

use super::isa::{LANES, Pairs};
use super::memory::{Arena, Buffer, Shared};
use super::pool::Pool;
use super::tile::PANEL;
use crate::{Dtype, Fp8, HostMatrix, SCALE_COLUMNS};

/// `[panel][pair of inputs][output in the panel]`. The last panel is filled up with zeros.
///
/// In FP8, a pair of inputs is one vector in which the bytes of the panel's two strips alternate.
pub struct Matrix {
    data: Buffer<Pairs>,
    /// For FP8, `[panel][block of inputs][strip]`.
    scales: Option<Vec<[f32; 2]>>,
    pub panels: usize,
    pub inputs: usize,
    /// One for each output of each panel.
    pub bias: Option<Vec<f32>>,
}

/// A matrix and one of its rows.
type Source<'a> = (&'a HostMatrix<'a>, usize);

impl Matrix {
    pub fn stacked(
        arena: &mut Arena,
        pool: &mut Pool,
        parts: &[HostMatrix],
        bias: Option<&[f32]>,
    ) -> Result<Self> {
        let rows = parts.iter().flat_map(|part| (0..part.rows).map(move |row| (part, row)));
        let mut matrix = Self::pack(arena, pool, &rows.collect::<Vec<_>>(), &parts[0])?;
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
            (half, output / PANEL * LANES + output % LANES)
        };
        Self::pack(arena, pool, &(0..2 * gate.rows).map(source).collect::<Vec<_>>(), gate)
    }

    fn pack(
        arena: &mut Arena,
        pool: &mut Pool,
        rows: &[Source],
        like: &HostMatrix,
    ) -> Result<Self> {
        let (panels, inputs, fp8) = (rows.len().div_ceil(PANEL), like.columns, like.is_fp8());
        let panel_len = if fp8 { inputs / 2 } else { inputs };
        let mut data = arena.allocate::<Pairs>(panels * panel_len)?;
        let packed = Shared::new(&mut data, panel_len);
        pool.run(panels, |panel| {
            // SAFETY: each task has a panel of its own.
            let packed = unsafe { packed.part(panel, 0, panel_len) };
            let rows = &rows[panel * PANEL..rows.len().min((panel + 1) * PANEL)];
            if fp8 {
                transpose(
                    rows,
                    packed,
                    |step: &mut [[[u8; 2]; 2]; LANES], output, pair: [u8; 2]| {
                        step[output % LANES][0][output / LANES] = pair[0];
                        step[output % LANES][1][output / LANES] = pair[1];
                    },
                );
            } else {
                transpose(rows, packed, |step: &mut [[u16; 2]; PANEL], output, pair| {
                    step[output] = pair
                });
            }
        });
        let panel_scales = |rows: &[Source]| -> Vec<[f32; 2]> {
            let [first, second] = [rows[0], rows[LANES]].map(|(part, row)| part.row_scales(row));
            let factor = Fp8::E4m3.f16_factor();
            first.iter().zip(second).map(|(a, b)| [a * factor, b * factor]).collect()
        };
        let scales = fp8.then(|| rows.chunks(PANEL).flat_map(panel_scales).collect());
        Ok(Self { data, scales, panels, inputs, bias: None })
    }

    /// A panel's weights, and its scales if they are FP8.
    #[inline(always)]
    pub fn panel(&self, panel: usize) -> (&[Pairs], Option<&[[f32; 2]]>) {
        let (len, blocks) = (self.data.len() / self.panels, self.inputs.div_ceil(SCALE_COLUMNS));
        let scales = self.scales.as_ref().map(|scales| &scales[panel * blocks..][..blocks]);
        (&self.data[panel * len..][..len], scales)
    }

    /// Unpacks one output's 16-bit weights, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, dtype: Dtype, out: &mut [f32]) {
        let steps: &[[[u16; 2]; PANEL]] = bytemuck::cast_slice(self.panel(row / PANEL).0);
        for (out, step) in out.as_chunks_mut().0.iter_mut().zip(steps) {
            *out = step[row % PANEL].map(|bits| dtype.decode(bits));
        }
    }
}

/// Has `place` put each pair of each row into its step of the panel.
fn transpose<Step: Pod, Pair: Pod>(
    rows: &[Source],
    panel: &mut [Pairs],
    place: impl Fn(&mut Step, usize, Pair),
) {
    // A block at a time, so that the scattered writes stay in the nearest cache.
    const BLOCK: usize = 128;
    for (block, steps) in bytemuck::cast_slice_mut(panel).chunks_mut(BLOCK).enumerate() {
        for (output, &(part, row)) in rows.iter().enumerate().take(PANEL) {
            let pairs: &[Pair] = bytemuck::cast_slice(part.row_bytes(row));
            for (step, &pair) in steps.iter_mut().zip(&pairs[block * BLOCK..]) {
                place(step, output, pair);
            }
        }
    }
}

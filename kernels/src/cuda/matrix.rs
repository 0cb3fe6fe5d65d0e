//! Weights on the device.

use std::sync::Arc;

use anyhow::{Result, ensure};

use super::device::Device;
use super::memory::{Buffer, CHUNK, Rows, Uploader};
use crate::{HostMatrix, SCALE_ROWS};

/// Row-major weights. A gated matrix is its gate above its up projection, unless it is interleaved.
pub struct Matrix {
    pub(super) weights: Buffer,
    /// Of FP8 weights. An empty matrix has none, and counts as 16-bit.
    pub(super) scales: Option<Buffer>,
    pub(super) bias: Option<Buffer>,
    pub(super) inputs: usize,
    /// Whole chunks: an odd vocabulary gets rows of zeros, which keeps it on the fast kernels.
    pub(super) outputs: usize,
    /// How many such matrices lie end to end, one for each expert.
    pub(super) count: usize,
    /// Whether eight rows of gate take turns with eight of up, which puts both in one thread.
    pub(super) interleaved: bool,
}

impl Matrix {
    pub(super) fn upload(
        device: &Arc<Device>,
        uploader: &mut Uploader,
        parts: &[&HostMatrix],
    ) -> Result<Self> {
        let rows = parts.iter().flat_map(|part| (0..part.rows).map(|row| part.row_bytes(row)));
        Self::from_rows(device, uploader, parts, rows)
    }

    /// Takes pairs of a gate and an up projection.
    pub(super) fn interleave(
        device: &Arc<Device>,
        uploader: &mut Uploader,
        pairs: &[[&HostMatrix; 2]],
    ) -> Result<Self> {
        let rows = pairs.iter().flat_map(|pair| {
            (0..2 * pair[0].rows).map(|row| pair[row / 8 % 2].row_bytes(row / 16 * 8 + row % 8))
        });
        let matrix = Self::from_rows(device, uploader, pairs.as_flattened(), rows)?;
        Ok(Self { interleaved: true, ..matrix })
    }

    fn from_rows<'a>(
        device: &Arc<Device>,
        uploader: &mut Uploader,
        parts: &[&HostMatrix],
        rows: impl Iterator<Item = &'a [u8]>,
    ) -> Result<Self> {
        let inputs = parts.first().map_or(0, |part| part.columns);
        ensure!(
            parts.iter().all(|part| part.columns == inputs),
            "stacked matrices differ in width"
        );
        let outputs = parts.iter().map(|part| part.rows).sum::<usize>().next_multiple_of(CHUNK);
        let (weights, scales) = if inputs * outputs > 0 && parts[0].is_fp8() {
            let bands = parts.iter().flat_map(|part| {
                (0..part.rows).step_by(SCALE_ROWS).flat_map(|row| part.row_scales(row))
            });
            let scales = uploader.buffer(&bands.copied().collect::<Vec<_>>())?;
            (Buffer::new(device, outputs * inputs)?, Some(scales))
        } else {
            (Rows::new(device, outputs, inputs)?.buffer, None)
        };
        if inputs > 0 {
            uploader.send(&weights, rows)?;
        }
        Ok(Self { weights, scales, bias: None, inputs, outputs, count: 1, interleaved: false })
    }

    /// Sees the rows as those of `count` matrices.
    pub(super) fn divided(self, count: usize) -> Self {
        Self { outputs: self.outputs / count.max(1), count, ..self }
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.inputs * if self.scales.is_some() { 1 } else { size_of::<u16>() }
    }
}

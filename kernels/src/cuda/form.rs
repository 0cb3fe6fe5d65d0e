//! The builds of the pipelined product, and the choice of how a product is cut into blocks.
//!
//! kernels/pipeline.cuh explains the terms. Nothing here touches a device.

use super::compile::Unit;
use super::tensor_map::SPAN_BYTES;
use crate::Dtype;

const FEW_ROWS: [usize; 3] = [16, 32, 64];
const MANY_ROWS: usize = 128;
/// The widest band of any form.
pub const WIDEST_BAND: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Form {
    pub fp8: bool,
    /// The most rows in a run.
    pub rows: usize,
}

impl Form {
    /// From the fewest rows to the most. Only Hopper has the last.
    pub fn all(fp8: bool, hopper: bool) -> impl Iterator<Item = Self> + Clone {
        FEW_ROWS.into_iter().chain(hopper.then_some(MANY_ROWS)).map(move |rows| Self { fp8, rows })
    }

    pub fn is_few(self) -> bool {
        self.rows < MANY_ROWS
    }

    /// Whether it takes its weights through the copy engine.
    pub fn uses_maps(self) -> bool {
        self.fp8 || !self.is_few()
    }

    /// The most weight rows in a band.
    pub fn outputs(self) -> usize {
        if self.is_few() { 64 } else { WIDEST_BAND }
    }

    /// Consumers and producers.
    pub fn threads(self) -> [usize; 2] {
        if self.is_few() { [128, 64] } else { [256, 128] }
    }

    /// The stages, and the blocks that fit an H100's SM. Two work at once on few rows, and a third
    /// is the next kernel's, which fetches its first weights meanwhile.
    fn residence(self) -> [usize; 2] {
        match self.rows {
            16 => [7, 3],
            32 => [6, 3],
            64 => [6, 2],
            _ => [4, 1],
        }
    }

    pub fn shared_bytes(self) -> usize {
        let scales_and_barriers = (self.rows + 8) * size_of::<f32>() + 2 * size_of::<u64>();
        let stage = (self.outputs() + self.rows) * SPAN_BYTES + scales_and_barriers;
        self.residence()[0] * stage + if self.is_few() { 0 } else { 17 << 10 }
    }

    pub fn unit(self, dtype: Dtype) -> Unit {
        let ([consumers, producers], [stages, blocks]) = (self.threads(), self.residence());
        let defines = [
            ("FP8", self.fp8.into()),
            ("ROWS", self.rows),
            ("OUTPUTS", self.outputs()),
            ("CONSUMERS", consumers),
            ("PRODUCERS", producers),
            ("STAGES", stages),
            ("RESIDENT", blocks),
            ("SHARED_BYTES", self.shared_bytes()),
        ];
        Unit::new(if self.is_few() { "few_rows.cu" } else { "many_rows.cu" }, dtype, &defines)
    }

    pub fn kernel_name(self) -> &'static str {
        match (self.fp8, self.is_few()) {
            (true, true) => "fp8_few_rows",
            (true, false) => "fp8_many_rows",
            (false, true) => "half_few_rows",
            (false, false) => "half_many_rows",
        }
    }
}

/// A product, as far as cutting it goes.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub fp8: bool,
    pub gated: bool,
    pub rows: usize,
    pub outputs: usize,
    pub steps: usize,
    /// The f32 numbers that parts may take.
    pub room: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub form: Form,
    pub band: usize,
    /// Exact for a dense product. A grouped one takes as many as its runs call for, up to these.
    pub splits: usize,
    pub items: usize,
}

/// The blocks that keep the memory busy. Splitting further only adds parts.
pub fn enough_blocks(multiprocessors: usize) -> usize {
    multiprocessors * 10 / 11
}

impl Task {
    /// The output's scales span several bands of few rows, so those always meet as parts.
    fn always_joins(&self, form: Form) -> bool {
        form.is_few() && self.fp8 && self.gated
    }

    pub fn allows(&self, form: Form) -> bool {
        !self.always_joins(form) || self.rows * self.outputs <= self.room
    }

    fn max_splits(&self, form: Form) -> usize {
        let fitting = self.room / (self.rows * self.outputs);
        if form.is_few() { self.steps.min(fitting).max(1) } else { 1 }
    }

    pub fn grouped(&self, form: Form) -> Cut {
        Cut { form, band: form.outputs(), splits: self.max_splits(form), items: usize::MAX }
    }

    /// The cheapest cut in one of `forms`.
    pub fn dense(&self, forms: impl Iterator<Item = Form>, multiprocessors: usize) -> Cut {
        // A run of many rows that is half empty would leave a warpgroup with nothing to do.
        let suits = |form: &Form| form.is_few() || self.rows > form.rows / 2;
        let cuts = forms.filter(|form| suits(form) && self.allows(*form)).flat_map(|form| {
            let bands: &[usize] = match (form.is_few(), self.gated) {
                (false, _) => &[WIDEST_BAND],
                (true, false) => &[64, 56, 48, 32, 16],
                (true, true) => &[64, 32, 16],
            };
            bands.iter().map(move |&band| {
                let tiles = self.rows.div_ceil(form.rows) * self.outputs.div_ceil(band);
                let wanted = enough_blocks(multiprocessors).div_ceil(tiles);
                let splits = wanted.min(self.max_splits(form));
                Cut { form, band, splits, items: tiles * splits }
            })
        });
        let cost = |cut: &Cut| (self.is_wasteful(cut), self.clocks(cut, multiprocessors));
        cuts.min_by_key(cost).expect("some form fits any task")
    }

    fn parts_bytes(&self, cut: &Cut) -> usize {
        cut.splits * self.rows * self.outputs * size_of::<f32>()
    }

    /// Whether splitting adds more than a tenth to the memory that the product touches.
    fn is_wasteful(&self, cut: &Cut) -> bool {
        let operands = (self.outputs + self.rows) * self.steps * SPAN_BYTES;
        cut.splits > 1 && self.parts_bytes(cut) > operands / 10
    }

    /// A rough guess from an H100's published rates, good only for comparing cuts.
    fn clocks(&self, cut: &Cut, multiprocessors: usize) -> usize {
        const MEMORY_BYTES_A_CLOCK: usize = 1700;
        const L2_ROUND_TRIP: usize = 400;
        let Cut { form, band, splits, items } = *cut;
        let rows = form.rows.min(self.rows);
        // Many rows wait for the tensor cores. Few wait for their bytes, and for latencies that an
        // SM's two blocks sit out together.
        let each = items.div_ceil(multiprocessors);
        let step = match form.is_few() {
            true => each * (band + form.rows) * SPAN_BYTES / 64 + each.div_ceil(2) * 150,
            false => each * 1200,
        };
        let busiest = self.steps.div_ceil(splits) * step;
        let streaming = self.outputs * self.steps * SPAN_BYTES / MEMORY_BYTES_A_CLOCK;
        let mut joining = 0;
        if splits > 1 || self.always_joins(form) {
            let trips = 2 + rows.div_ceil(if self.gated { 4 } else { 16 }) * splits.div_ceil(8);
            joining = trips * L2_ROUND_TRIP + 2 * self.parts_bytes(cut) / MEMORY_BYTES_A_CLOCK;
        }
        // Neither bound hides the other entirely.
        busiest.max(streaming) + busiest.min(streaming) / 8 + joining
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::twin::BlockProducts;

    fn cut(gated: bool, rows: usize, outputs: usize, inputs: usize) -> Cut {
        let steps = inputs.div_ceil(SPAN_BYTES);
        let task = Task { fp8: true, gated, rows, outputs, steps, room: 1 << 23 };
        task.dense(Form::all(true, true), 132)
    }

    #[test]
    fn deepseeks_products_fill_an_h100_at_every_size_of_batch() {
        let whole = [(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (7168, 2048)];
        let shards = [(1536, 1536), (7168, 1024), (7168, 1152), (7168, 128), (4096, 7168)];
        let gated = [(4096, 7168), (2304, 7168), (256, 7168)];
        let plain = whole.into_iter().chain(shards).map(|shape| (shape, false));
        for ((outputs, inputs), gated) in plain.chain(gated.map(|shape| (shape, true))) {
            for rows in [1, 8, 16, 32, 64, 4096] {
                let cut = cut(gated, rows, outputs, inputs);
                assert!(cut.items >= 120, "{rows} × {outputs}: {cut:?}");
                assert!(
                    rows < 4096 || outputs == 256 || !cut.form.is_few(),
                    "{rows} × {outputs}: {cut:?}"
                );
            }
        }
    }

    #[test]
    fn the_check_at_start_up_meets_every_form() {
        let BlockProducts { hidden, outputs, steps, .. } = BlockProducts::small(Dtype::Bf16);
        let form = |&rows| cut(false, rows, outputs, hidden).form;
        assert!(steps.iter().map(form).eq(Form::all(true, true)));
    }
}

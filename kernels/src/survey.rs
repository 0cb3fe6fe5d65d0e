//! A device that only takes notes. Loading a model into it tells what a real one would need.

use anyhow::Result;

use crate::{
    Expert, Heads, HostMatrix, LatentHeads, Loader, Mixture, SCALE_COLUMNS, SCALE_ROWS, Setup,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixShape {
    /// Of both halves together, if it is gated.
    pub outputs: usize,
    pub inputs: usize,
    pub fp8: bool,
    pub gated: bool,
}

#[derive(Clone, Debug)]
pub struct Survey {
    pub setup: Setup,
    pub weight_bytes: usize,
    /// Each shape once. Experts are under `mixture`.
    pub matrices: Vec<MatrixShape>,
    /// The width of every buffer of activations.
    pub operands: Vec<usize>,
    pub sums: Vec<usize>,
    pub rotary_pairs: usize,
    pub heads: Option<Heads>,
    pub latent_heads: Option<LatentHeads>,
    pub mixture: Option<Mixture>,
}

impl Survey {
    pub fn new(setup: Setup) -> Self {
        Self {
            setup,
            weight_bytes: 0,
            matrices: Vec::new(),
            operands: Vec::new(),
            sums: Vec::new(),
            rotary_pairs: 0,
            heads: None,
            latent_heads: None,
            mixture: None,
        }
    }

    fn weigh(&mut self, matrix: &HostMatrix) {
        let HostMatrix { rows, columns, .. } = *matrix;
        self.weight_bytes += match matrix.is_fp8() {
            true => {
                rows * columns + 4 * rows.div_ceil(SCALE_ROWS) * columns.div_ceil(SCALE_COLUMNS)
            }
            false => 2 * rows * columns,
        };
    }

    fn note(&mut self, parts: &[&HostMatrix], gated: bool) {
        parts.iter().for_each(|part| self.weigh(part));
        let outputs = parts.iter().map(|part| part.rows).sum();
        let shape =
            MatrixShape { outputs, inputs: parts[0].columns, fp8: parts[0].is_fp8(), gated };
        if !self.matrices.contains(&shape) {
            self.matrices.push(shape);
        }
    }
}

impl Loader for Survey {
    type Matrix = ();
    type Vector = ();
    type Operand = ();
    type Sums = ();
    type Rope = ();
    type Kv = ();
    type LatentKv = ();
    type LatentMaps = ();
    type LatentSpace = ();
    type Experts = ();
    type ExpertSpace = ();

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<()> {
        self.note(&parts.iter().collect::<Vec<_>>(), false);
        self.vector(bias.unwrap_or_default())
    }

    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<()> {
        self.note(&[gate, up], true);
        Ok(())
    }

    fn vector(&mut self, values: &[f32]) -> Result<()> {
        self.weight_bytes += size_of_val(values);
        Ok(())
    }

    fn operand(&mut self, width: usize) -> Result<()> {
        self.operands.push(width);
        Ok(())
    }

    fn sums(&mut self, width: usize) -> Result<()> {
        self.sums.push(width);
        Ok(())
    }

    fn rope(&mut self, frequencies: &[f32], _: f32) -> Result<()> {
        self.rotary_pairs = frequencies.len();
        Ok(())
    }

    fn prepare_attention(&mut self, heads: Heads) -> Result<()> {
        self.heads = Some(heads);
        Ok(())
    }

    fn latent_space(&mut self, heads: LatentHeads) -> Result<()> {
        self.latent_heads = Some(heads);
        Ok(())
    }

    fn latent_maps(&mut self, _: LatentHeads, maps: &HostMatrix) -> Result<()> {
        self.weight_bytes += 2 * maps.rows * maps.columns;
        Ok(())
    }

    fn expert_space(&mut self, mixture: &Mixture) -> Result<()> {
        self.mixture = Some(mixture.clone());
        Ok(())
    }

    fn experts(
        &mut self,
        _: &Mixture,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<()> {
        let matrices = own.iter().flat_map(|expert| [&expert.gate, &expert.up, &expert.down]);
        matrices.chain([router]).for_each(|matrix| self.weigh(matrix));
        self.vector(bias)
    }
}

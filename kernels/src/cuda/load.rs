//! The GPU's half of loading a model.

use anyhow::Result;

use super::attention::{Attention, Kv};
use super::memory::{Buffer, Rows};
use super::product::Matrix;
use super::rows::Rope;
use super::{Cuda, Vector};
use crate::{Expert, Heads, HostMatrix, LatentHeads, Loader, Mixture, Setup, twin};

impl Loader for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Operand = Rows;
    type Sums = Rows;
    type Rope = Rope;
    type Kv = Kv;
    type LatentKv = ();
    type LatentMaps = ();
    type LatentSpace = ();
    type Experts = ();
    type ExpertSpace = ();

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<Matrix> {
        let parts: Vec<_> = parts.iter().collect();
        let matrix = Matrix::upload(&self.device, &mut self.uploader, &parts)?;
        Ok(Matrix { bias: bias.map(|bias| self.encode(bias)).transpose()?, ..matrix })
    }

    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<Matrix> {
        let matrix = Matrix::upload(&self.device, &mut self.uploader, &[gate, up])?;
        self.products.halves.reserve(self.setup.max_rows * matrix.outputs * size_of::<u16>())?;
        Ok(matrix)
    }

    fn vector(&mut self, values: &[f32]) -> Result<Vector> {
        self.encode(values).map(Vector)
    }

    fn operand(&mut self, width: usize) -> Result<Rows> {
        self.picked.reserve(self.setup.picks_per_round() * width * size_of::<u16>())?;
        Rows::operand(&self.device, self.setup.max_rows, width, self.setup.fp8_weights)
    }

    fn sums(&mut self, width: usize) -> Result<Rows> {
        Rows::new(&self.device, self.setup.max_rows, width)
    }

    fn rope(&mut self, frequencies: &[f32], scale: f32) -> Result<Rope> {
        let pairs = frequencies.len();
        let angles =
            Buffer::new(&self.device, self.setup.max_rows * pairs * size_of::<[f32; 2]>())?;
        Ok(Rope { frequencies: self.uploader.buffer(frequencies)?, pairs, scale, angles })
    }

    fn prepare_attention(&mut self, heads: Heads) -> Result<()> {
        if heads.query_width() > 0 {
            let attention = Attention::new(&self.device, self.setup.dtype, heads)?;
            self.check(&twin::Attention::small(self.setup.dtype, heads.dim))?;
            self.messenger.reserve(attention.message_bytes(&self.setup))?;
            self.attention = Some(attention);
        }
        Ok(())
    }

    fn latent_space(&mut self, _: LatentHeads) -> Result<()> {
        anyhow::bail!("MLA does not run on CUDA")
    }

    fn latent_maps(&mut self, _: LatentHeads, _: &HostMatrix) -> Result<()> {
        anyhow::bail!("MLA does not run on CUDA")
    }

    fn expert_space(&mut self, _: &Mixture) -> Result<()> {
        anyhow::bail!("MoE does not run on CUDA")
    }

    fn experts(&mut self, _: &Mixture, _: &HostMatrix, _: &[f32], _: &[Expert]) -> Result<()> {
        anyhow::bail!("MoE does not run on CUDA")
    }
}

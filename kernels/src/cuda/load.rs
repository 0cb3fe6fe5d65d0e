//! The GPU's half of loading a model.

use anyhow::Result;

use super::attention::{Attention, Kv};
use super::experts::{ExpertSpace, Experts};
use super::latent::{Latent, LatentKv, LatentMaps};
use super::matrix::Matrix;
use super::memory::{Buffer, Rows};
use super::product::halves_bytes;
use super::rows::Rope;
use super::{Cuda, Vector};
use crate::{Expert, Heads, HostMatrix, LatentHeads, Loader, Mixture, Setup, twin};

impl Cuda {
    fn encode(&mut self, values: &[f32]) -> Result<Buffer> {
        let bits: Vec<_> = values.iter().map(|&value| self.setup.dtype.encode(value)).collect();
        self.uploader.buffer(&bits)
    }
}

impl Loader for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Operand = Rows;
    type Sums = Rows;
    type Rope = Rope;
    type Kv = Kv;
    type LatentKv = LatentKv;
    type LatentMaps = LatentMaps;
    /// The backend keeps it, since it plans each step.
    type LatentSpace = ();
    type Experts = Experts;
    type ExpertSpace = ExpertSpace;

    fn setup(&self) -> &Setup {
        &self.setup
    }

    fn matrix(&mut self, parts: &[HostMatrix], bias: Option<&[f32]>) -> Result<Matrix> {
        let parts: Vec<_> = parts.iter().collect();
        let matrix = Matrix::upload(&self.device, &mut self.uploader, &parts)?;
        Ok(Matrix { bias: bias.map(|bias| self.encode(bias)).transpose()?, ..matrix })
    }

    fn gated_matrix(&mut self, gate: &HostMatrix, up: &HostMatrix) -> Result<Matrix> {
        if gate.is_fp8() {
            return Matrix::interleave(&self.device, &mut self.uploader, &[[gate, up]]);
        }
        let matrix = Matrix::upload(&self.device, &mut self.uploader, &[gate, up])?;
        self.products.halves.reserve(halves_bytes(&self.setup, matrix.outputs))?;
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
            let attention = Attention::new(&self.device, &self.setup, heads)?;
            let case = twin::Attention::small(self.setup.dtype, heads.dim);
            self.check(&twin::WithFp8::as_in(&self.setup, case))?;
            self.messenger.reserve(attention.message_bytes)?;
            self.attention = Some(attention);
        }
        Ok(())
    }

    fn latent_space(&mut self, heads: LatentHeads) -> Result<()> {
        let latent = Latent::new(&self.device, &self.setup, heads)?;
        self.check(&twin::WithFp8::as_in(&self.setup, twin::Latent::small(self.setup.dtype)))?;
        self.messenger.reserve(latent.message_bytes)?;
        self.latent = Some(latent);
        Ok(())
    }

    fn latent_maps(&mut self, heads: LatentHeads, maps: &HostMatrix) -> Result<LatentMaps> {
        LatentMaps::upload(&mut self.uploader, self.setup.dtype, heads, maps)
    }

    fn expert_space(&mut self, mixture: &Mixture) -> Result<ExpertSpace> {
        let Setup { dtype, fp8_weights, .. } = self.setup;
        self.check(&twin::Experts::small(dtype, fp8_weights))?;
        ExpertSpace::new(&self.device, &mut self.products.pipeline, self.setup, mixture)
    }

    fn experts(
        &mut self,
        _: &Mixture,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<Experts> {
        Experts::upload(&self.device, &mut self.uploader, self.setup.fp8_weights, router, bias, own)
    }
}

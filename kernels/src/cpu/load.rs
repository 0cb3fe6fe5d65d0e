//! The CPU's half of loading a model.

use anyhow::Result;

use super::Cpu;
use super::experts::{ExpertSpace, Experts};
use super::kv::Kv;
use super::latent::{LatentMaps, LatentSpace};
use super::matrix::Matrix;
use super::memory::Rows;
use super::rope::Rope;
use super::tile::PANEL;
use crate::{Expert, Heads, HostMatrix, LatentHeads, Loader, Mixture, Setup};

impl Loader for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Operand = Rows;
    type Sums = Rows;
    type Rope = Rope;
    type Kv = Kv;
    type LatentKv = Kv;
    type LatentMaps = LatentMaps;
    type LatentSpace = LatentSpace;
    type Experts = Experts;
    type ExpertSpace = ExpertSpace;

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
        whole_panels(&[heads.dim])
    }

    fn latent_space(&mut self, heads: LatentHeads) -> Result<LatentSpace> {
        whole_panels(&[heads.latent, heads.plain, heads.rotary, heads.value])?;
        LatentSpace::new(&mut self.arena, self.setup.max_rows, heads)
    }

    fn latent_maps(&mut self, heads: LatentHeads, maps: &HostMatrix) -> Result<LatentMaps> {
        LatentMaps::new(&mut self.arena, &mut self.pool, self.setup.dtype, heads, maps)
    }

    fn expert_space(&mut self, mixture: &Mixture) -> Result<ExpertSpace> {
        ExpertSpace::new(&mut self.arena, self.setup.max_rows, mixture)
    }

    fn experts(
        &mut self,
        _: &Mixture,
        router: &HostMatrix,
        bias: &[f32],
        own: &[Expert],
    ) -> Result<Experts> {
        Experts::new(&mut self.arena, &mut self.pool, router, bias, own)
    }
}

fn whole_panels(head_sizes: &[usize]) -> Result<()> {
    let whole = head_sizes.iter().all(|size| size.is_multiple_of(PANEL));
    anyhow::ensure!(whole, "on CPU, head sizes must be multiples of {PANEL}, not {head_sizes:?}");
    Ok(())
}

//! Where a model's weights come from. A rank asks for its own slices, and nothing else is read.

mod checkpoint;
mod dummy;

use std::ops::Range;

use anyhow::Result;
use lockstep_common::files::ModelFiles;
use lockstep_common::model::ModelConfig;
use lockstep_common::settings::{DtypeChoice, LoadFormat, Settings};
use lockstep_kernels::{Dtype, HostMatrix};

use self::checkpoint::Checkpoint;
pub use self::dummy::Dummy;

/// A part of a matrix.
#[derive(Clone, Debug)]
pub enum Slice {
    Rows(Range<usize>),
    Columns(Range<usize>),
}

impl Slice {
    pub fn bounds(self, [rows, columns]: [usize; 2]) -> [Range<usize>; 2] {
        match self {
            Self::Rows(rows) => [rows, 0..columns],
            Self::Columns(columns) => [0..rows, columns],
        }
    }
}

pub trait Weights {
    /// The type in which matrices are handed out, unless they are FP8.
    fn dtype(&self) -> Dtype;
    /// A slice of the matrix `name`, whose whole shape must be `shape`.
    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>>;
    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>>;
}

pub fn open(
    files: &ModelFiles,
    config: &ModelConfig,
    settings: &Settings,
) -> Result<Box<dyn Weights>> {
    Ok(match settings.load_format {
        LoadFormat::Auto => Box::new(Checkpoint::open(files, wanted_dtype(settings), config.fp8)?),
        LoadFormat::Dummy => Box::new(Dummy::new(config, settings)),
    })
}

fn wanted_dtype(settings: &Settings) -> Option<Dtype> {
    match settings.dtype {
        DtypeChoice::Auto => None,
        DtypeChoice::Bfloat16 => Some(Dtype::Bf16),
        DtypeChoice::Float16 => Some(Dtype::F16),
    }
}

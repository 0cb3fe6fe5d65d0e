//! Memory-mapped safetensors files.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lockstep_common::files::ModelFiles;
use lockstep_kernels::{Dtype, HostMatrix};
use memmap2::Mmap;
use safetensors::{Dtype as Stored, SafeTensors};

use super::{Slice, Weights};

/// The tensor whose type is taken for the checkpoint's. Configs do not always tell the truth.
const TYPICAL_TENSOR: &str = "model.embed_tokens.weight";

pub struct Checkpoint {
    maps: Vec<Mmap>,
    entries: HashMap<String, Entry>,
    dtype: Dtype,
}

struct Entry {
    map: usize,
    bytes: Range<usize>,
    shape: Vec<usize>,
    stored: Stored,
}

impl Checkpoint {
    pub fn open(files: &ModelFiles, wanted: Option<Dtype>) -> Result<Self> {
        let mut checkpoint = Self { maps: Vec::new(), entries: HashMap::new(), dtype: Dtype::Bf16 };
        for path in files.weight_files()? {
            checkpoint.add(&path).with_context(|| format!("cannot read {}", path.display()))?;
        }
        let stored = checkpoint.entry(TYPICAL_TENSOR)?.stored;
        checkpoint.dtype = wanted.or(half_type(stored)).with_context(|| {
            format!("the weights are {stored}, not 16-bit; --dtype bfloat16 would round them")
        })?;
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: only read, and only while loading. Rewriting a model then is the user's mistake.
        let map = unsafe { Mmap::map(&File::open(path)?) }?;
        let (header, metadata) = SafeTensors::read_metadata(&map)
            .map_err(|error| anyhow!("it is cut off or damaged at {} bytes: {error}", map.len()))?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let (shape, stored) = (info.shape.clone(), info.dtype);
            self.entries.insert(name, Entry { map: self.maps.len(), bytes, shape, stored });
        }
        self.maps.push(map);
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.entries.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))
    }

    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor<'_>> {
        let entry = self.entry(name)?;
        ensure!(
            entry.shape == shape,
            "the tensor {name} has the shape {:?}, but config.json implies {shape:?}",
            entry.shape
        );
        if !matches!(entry.stored, Stored::BF16 | Stored::F16 | Stored::F32) {
            bail!("the tensor {name} has the type {}, which is not supported", entry.stored);
        }
        let bytes = &self.maps[entry.map][entry.bytes.clone()];
        Ok(Tensor { bytes, half: half_type(entry.stored) })
    }
}

impl Weights for Checkpoint {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>> {
        let tensor = self.tensor(name, &shape)?;
        let ([rows, columns], stride) = (slice.bounds(shape), shape[1]);
        let (height, width) = (rows.len(), columns.len());
        // The usual case needs no copy. Old writers did not align their tensors.
        if let Ok(bits) = bytemuck::try_cast_slice::<u8, u16>(tensor.bytes)
            && tensor.half == Some(self.dtype)
        {
            let bits = Cow::Borrowed(&bits[rows.start * stride + columns.start..]);
            return Ok(HostMatrix { bits, rows: height, columns: width, stride });
        }
        let places = rows.flat_map(|row| columns.clone().map(move |column| row * stride + column));
        Ok(HostMatrix::from_values(self.dtype, height, width, places.map(|at| tensor.value(at))))
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let tensor = self.tensor(name, &[len])?;
        Ok((0..len).map(|at| tensor.value(at)).collect())
    }
}

struct Tensor<'a> {
    bytes: &'a [u8],
    /// None for f32.
    half: Option<Dtype>,
}

impl Tensor<'_> {
    fn value(&self, at: usize) -> f32 {
        match self.half {
            Some(half) => half.decode(u16::from_le_bytes(self.bytes.as_chunks().0[at])),
            None => f32::from_le_bytes(self.bytes.as_chunks().0[at]),
        }
    }
}

fn half_type(stored: Stored) -> Option<Dtype> {
    match stored {
        Stored::BF16 => Some(Dtype::Bf16),
        Stored::F16 => Some(Dtype::F16),
        _ => None,
    }
}

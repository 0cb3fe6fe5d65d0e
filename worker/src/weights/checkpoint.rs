//! Memory-mapped safetensors files.

use std::borrow::Cow;
use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use lockstep_common::files::ModelFiles;
use lockstep_kernels::{Dtype, Elements, HostMatrix, SCALE_COLUMNS, SCALE_ROWS};
use memmap2::{Advice, Mmap};
use safetensors::{Dtype as Stored, SafeTensors};

use super::{Slice, Weights};

/// The tensor whose type is taken for the checkpoint's. Configs do not always tell the truth.
const TYPICAL_TENSOR: &str = "model.embed_tokens.weight";

/// The side of the square blocks that share a scale.
const BLOCK: usize = 128;

pub struct Checkpoint {
    maps: Vec<Mmap>,
    entries: HashMap<String, Entry>,
    dtype: Dtype,
    /// Whether config.json says how FP8 tensors are scaled.
    fp8: bool,
}

struct Entry {
    map: usize,
    bytes: Range<usize>,
    shape: Vec<usize>,
    stored: Stored,
}

impl Checkpoint {
    pub fn open(files: &ModelFiles, wanted: Option<Dtype>, fp8: bool) -> Result<Self> {
        let mut checkpoint =
            Self { maps: Vec::new(), entries: HashMap::new(), dtype: Dtype::Bf16, fp8 };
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

    fn shaped(&self, name: &str, shape: &[usize]) -> Result<&Entry> {
        let entry = self.entry(name)?;
        ensure!(
            entry.shape == shape,
            "the tensor {name} has the shape {:?}, but config.json implies {shape:?}",
            entry.shape
        );
        Ok(entry)
    }

    fn floats(&self, name: &str, shape: &[usize]) -> Result<Floats<'_>> {
        let Entry { map, bytes, stored, .. } = self.shaped(name, shape)?;
        let half = half_type(*stored);
        ensure!(
            half.is_some() || *stored == Stored::F32,
            "the tensor {name} has the type {stored}, which config.json does not provide for"
        );
        Ok(Floats { bytes: &self.maps[*map][bytes.clone()], half })
    }

    /// Spreads the blocks' scales over the slice's rows.
    fn scales(
        &self,
        name: &str,
        shape: [usize; 2],
        [rows, columns]: &[Range<usize>; 2],
    ) -> Result<Vec<f32>> {
        let grid = shape.map(|size| size.div_ceil(BLOCK));
        let scales = self.floats(&format!("{name}_scale_inv"), &grid)?;
        let row = |row: usize| {
            columns
                .clone()
                .step_by(SCALE_COLUMNS)
                .map(move |column| row / BLOCK * grid[1] + column / BLOCK)
        };
        Ok(rows.clone().step_by(SCALE_ROWS).flat_map(row).map(|at| scales.value(at)).collect())
    }
}

impl Weights for Checkpoint {
    fn dtype(&self) -> Dtype {
        self.dtype
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Slice) -> Result<HostMatrix<'_>> {
        let (entry, bounds, stride) = (self.shaped(name, &shape)?, slice.bounds(shape), shape[1]);
        let (map, [rows, columns]) = (&self.maps[entry.map], bounds.clone());
        let row_bytes = entry.bytes.len() / shape[0];
        // The kernel reads these rows in the background, side by side with those asked for next.
        let wanted = entry.bytes.start + rows.start * row_bytes;
        let _ = map.advise_range(Advice::WillNeed, wanted, rows.len() * row_bytes);

        let (bytes, first) = (&map[entry.bytes.clone()], rows.start * stride + columns.start);
        let (height, width) = (rows.len(), columns.len());
        let elements = if self.fp8 && entry.stored == Stored::F8_E4M3 {
            Elements::Fp8 {
                codes: Cow::Borrowed(&bytes[first..]),
                scales: self.scales(name, shape, &bounds)?,
            }
        } else if half_type(entry.stored) == Some(self.dtype)
            && let Ok(bits) = bytemuck::try_cast_slice::<u8, u16>(bytes)
        {
            Elements::Half(Cow::Borrowed(&bits[first..]))
        } else {
            // Another type, or a tensor that an old writer did not align.
            let floats = self.floats(name, &shape)?;
            let places =
                rows.flat_map(|row| columns.clone().map(move |column| row * stride + column));
            return Ok(HostMatrix::from_values(
                self.dtype,
                height,
                width,
                places.map(|at| floats.value(at)),
            ));
        };
        Ok(HostMatrix { elements, rows: height, columns: width, stride })
    }

    fn vector(&self, name: &str, len: usize) -> Result<Vec<f32>> {
        let floats = self.floats(name, &[len])?;
        Ok((0..len).map(|at| floats.value(at)).collect())
    }
}

struct Floats<'a> {
    bytes: &'a [u8],
    /// None for f32.
    half: Option<Dtype>,
}

impl Floats<'_> {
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

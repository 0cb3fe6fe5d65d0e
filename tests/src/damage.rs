//! Changes the values in a checkpoint, and nothing else about it.

use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::{Dtype, SafeTensors};

/// Sets every number in one token's embedding to `value`.
pub fn overwrite_embedding(folder: &Path, token: usize, value: f32) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let mut bytes = fs::read(&path).unwrap();
        let Ok((header, tensors)) = SafeTensors::read_metadata(&bytes) else { continue };
        let Some(tensor) = tensors.info("model.embed_tokens.weight") else { continue };
        let number = match tensor.dtype {
            Dtype::F16 => f16::from_f32(value).to_le_bytes(),
            _ => bf16::from_f32(value).to_le_bytes(),
        };
        let row = number.repeat(tensor.shape[1]);
        let start = size_of::<u64>() + header + tensor.data_offsets.0 + token * row.len();
        bytes[start..][..row.len()].copy_from_slice(&row);
        return fs::write(path, bytes).unwrap();
    }
    panic!("the checkpoint has no embedding");
}

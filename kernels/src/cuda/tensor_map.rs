//! Descriptions of memory for Hopper's copy engine. See kernels/tma.cuh.

use std::mem::MaybeUninit;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;

/// The bytes of a row that one copy takes, which is also the span of its swizzle.
pub const SPAN_BYTES: usize = 128;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// Describes `[matrices, rows, bytes]` at `address`, to be copied `box_rows` at a time.
    pub fn new(address: u64, shape: [usize; 3], box_rows: usize) -> Result<Self> {
        let [matrices, rows, bytes] = shape.map(|size| size as u64);
        let mut map = MaybeUninit::uninit();
        // SAFETY: each list has the length that three dimensions call for, and success fills `map`.
        let map = unsafe {
            sys::cuTensorMapEncodeTiled(
                map.as_mut_ptr(),
                sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8,
                3,
                address as _,
                [bytes, rows, matrices].as_ptr(),
                [bytes, rows * bytes].as_ptr(),
                [SPAN_BYTES as u32, box_rows as u32, 1].as_ptr(),
                [1; 3].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
            .result()
            .with_context(|| format!("the copy engine refuses matrices of {shape:?} bytes"))?;
            map.assume_init()
        };
        Ok(Self(map.opaque))
    }
}

//! Large products, through cuBLASLt.
//!
//! cuBLASLt is column-major, so it sees each of our matrices transposed and computes
//! `outᵀ = weights · xᵀ`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::Arc;

use anyhow::{Context, Result};
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
use cudarc::cublaslt::sys::{self, cudaDataType};

use super::device::Device;
use super::matrix::Matrix;
use super::memory::Buffer;
use crate::Dtype;

/// What NVIDIA recommends for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// What every operand has, including a rank's place among the gathered logits.
const ALIGNMENT: u32 = 128;
/// `CUBLAS_OP_T`.
const TRANSPOSE: i32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Problem {
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
    /// The distance between rows of the result.
    pub stride: usize,
    /// Whether the result is f32.
    pub wide: bool,
    pub biased: bool,
}

impl Problem {
    pub fn new(rows: usize, matrix: &Matrix) -> Self {
        let Matrix { inputs, outputs, .. } = *matrix;
        Self { rows, inputs, outputs, stride: outputs, wide: false, biased: matrix.bias.is_some() }
    }
}

/// One of the library's objects, and the call that destroys it.
struct Owned<T>(*mut T, unsafe fn(*mut T) -> Result<(), CublasError>);

// SAFETY: the library's objects may be used from any one thread at a time.
unsafe impl<T> Send for Owned<T> {}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: the object is ours, and queued work does not refer to it.
        let _ = unsafe { self.1(self.0) };
    }
}

fn pointer<T>(value: &T) -> *const c_void {
    std::ptr::from_ref(value).cast()
}

struct Operation(Owned<sys::cublasLtMatmulDescOpaque_t>);

impl Operation {
    fn new(biased: bool) -> Result<Self> {
        let compute = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let handle = result::create_matmul_desc(compute, cudaDataType::CUDA_R_32F)?;
        let operation = Self(Owned(handle, result::destroy_matmul_desc));
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA, TRANSPOSE)?;
        if biased {
            let epilogue = sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS;
            operation.set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue)?;
        }
        Ok(operation)
    }

    fn set<T>(&self, name: sys::cublasLtMatmulDescAttributes_t, value: T) -> Result<()> {
        // SAFETY: the library checks the size, and copies the value.
        Ok(unsafe {
            result::set_matmul_desc_attribute(self.0.0, name, pointer(&value), size_of::<T>())
        }?)
    }
}

struct Preference(Owned<sys::cublasLtMatmulPreferenceOpaque_t>);

impl Preference {
    fn new() -> Result<Self> {
        let preference = Self(Owned(result::create_matmul_pref()?, result::destroy_matmul_pref));
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        // The other schemes round partial sums to 16 bits.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, ALIGNMENT)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, ALIGNMENT)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, ALIGNMENT)?;
        preference.set(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, ALIGNMENT)?;
        Ok(preference)
    }

    fn set<T>(&self, name: sys::cublasLtMatmulPreferenceAttributes_t, value: T) -> Result<()> {
        // SAFETY: the library checks the size, and copies the value.
        Ok(unsafe {
            result::set_matmul_pref_attribute(self.0.0, name, pointer(&value), size_of::<T>())
        }?)
    }
}

pub struct Blas {
    device: Arc<Device>,
    element: cudaDataType,
    workspace: Buffer,
    handle: Owned<sys::cublasLtContext>,
    preference: Preference,
    /// Finding an algorithm is slow, unlike describing a problem.
    algorithms: HashMap<Problem, sys::cublasLtMatmulAlgo_t>,
}

impl Blas {
    pub fn new(device: &Arc<Device>, dtype: Dtype) -> Result<Self> {
        let handle = result::create_handle().context("cuBLASLt does not start")?;
        Ok(Self {
            handle: Owned(handle, result::destroy_handle),
            device: device.clone(),
            element: match dtype {
                Dtype::Bf16 => cudaDataType::CUDA_R_16BF,
                Dtype::F16 => cudaDataType::CUDA_R_16F,
            },
            workspace: Buffer::new(device, WORKSPACE_BYTES)?,
            preference: Preference::new()?,
            algorithms: HashMap::new(),
        })
    }

    pub fn multiply(&mut self, problem: Problem, x: u64, matrix: &Matrix, out: u64) -> Result<()> {
        let Problem { rows, inputs, outputs, stride, wide, biased } = problem;
        let operation = Operation::new(biased)?;
        if let Some(bias) = &matrix.bias {
            operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias.address)?;
        }
        let layout = |element, height: usize, width: usize, stride: usize| {
            result::create_matrix_layout(element, height as u64, width as u64, stride as i64)
                .map(|layout| Owned(layout, result::destroy_matrix_layout))
        };
        let a = layout(self.element, inputs, outputs, inputs)?;
        let b = layout(self.element, inputs, rows, inputs)?;
        let d = layout(
            if wide { cudaDataType::CUDA_R_32F } else { self.element },
            outputs,
            rows,
            stride,
        )?;

        let (handle, operation, preference) = (self.handle.0, operation.0.0, self.preference.0.0);
        let algorithm = match self.algorithms.entry(problem) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                // SAFETY: all the objects are live.
                let found = unsafe {
                    result::get_matmul_algo_heuristic(
                        handle, operation, a.0, b.0, d.0, d.0, preference,
                    )
                };
                unknown.insert(found.with_context(|| format!("cuBLASLt refuses {problem:?}"))?.algo)
            }
        };
        // SAFETY: the objects are live, the scalars are read during the call, and the callers'
        // buffers hold the matrices that the layouts describe.
        unsafe {
            result::matmul(
                handle,
                operation,
                pointer(&1f32),
                pointer(&0f32),
                matrix.weights.address as _,
                a.0,
                x as _,
                b.0,
                out as _,
                d.0,
                out as _,
                d.0,
                algorithm,
                self.workspace.address as _,
                WORKSPACE_BYTES,
                self.device.stream.cu_stream().cast(),
            )
        }
        .with_context(|| format!("cuBLASLt failed on {problem:?}"))
    }
}

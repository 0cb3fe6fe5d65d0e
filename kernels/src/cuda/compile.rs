//! Turns kernel sources into machine code with NVRTC, and keeps it on disk.

use std::ffi::{CStr, CString};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use cudarc::nvrtc::{result, sys};
use lockstep_common::VERSION;
use sha2::{Digest, Sha256};

use super::libraries;
use crate::Dtype;

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("kernels/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] = &sources![
    "attention.cu",
    "common.cuh",
    "experts.cu",
    "few_rows.cu",
    "hopper.cuh",
    "latent.cu",
    "latent.cuh",
    "latent_rows.cu",
    "mailbox.cu",
    "many_rows.cu",
    "norm.cuh",
    "operand.cuh",
    "own_rows.cu",
    "pages.cuh",
    "pieces.cuh",
    "pipeline.cuh",
    "prefill.cu",
    "product.cu",
    "rotate.cu",
    "rows.cu",
    "runs.cuh",
    "sampling.cu",
    "softmax.cuh",
    "step.cuh",
    "tma.cuh"
];

/// A source file, specialised by the macros that the host defines for it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Unit {
    file: &'static str,
    defines: Vec<(&'static str, usize)>,
}

impl Unit {
    pub fn new(file: &'static str, dtype: Dtype, defines: &[(&'static str, usize)]) -> Self {
        Self { file, defines: [&[("F16", usize::from(dtype == Dtype::F16))], defines].concat() }
    }

    /// Returns the cubin for an architecture such as `sm_90a`, and the assembler's report.
    pub fn compile(&self, architecture: &str) -> Result<(Vec<u8>, String)> {
        // Line numbers cost nothing at run time, and let sanitizers and profilers name the source.
        let mut options = ["-std=c++17", "-default-device", "-lineinfo", "--ptxas-options=-v"]
            .map(String::from)
            .to_vec();
        options.push(format!("--gpu-architecture={architecture}"));
        options.extend(self.defines.iter().map(|(name, value)| format!("-D{name}={value}")));

        let program = Program::including(self.file)?;
        // SAFETY: the program is live.
        let (outcome, log) = unsafe {
            (result::compile_program(program.0, &options), result::get_program_log(program.0)?)
        };
        let log = CStr::from_bytes_until_nul(bytemuck::cast_slice(&log))?.to_string_lossy();
        let errors = || log.lines().filter(|line| line.contains("error")).collect::<Vec<_>>();
        ensure!(
            outcome.is_ok(),
            "NVRTC cannot compile {} for {architecture}: {}",
            self.file,
            errors().join("; ")
        );
        Ok((program.cubin()?, log.into_owned()))
    }
}

/// Machine code for one kind of GPU. It depends on no driver, so it can be made ahead of time.
pub struct Compiler {
    architecture: String,
    cache: Cache,
}

impl Compiler {
    /// A `capability` of 9.0 is written 90.
    pub fn new(capability: u32) -> Result<Self> {
        let (major, minor) = (capability / 10, capability % 10);
        ensure!(major >= 8, "the compute capability is {major}.{minor}, and 8.0 is the least");
        let architecture = format!("sm_{capability}{}", if major == 9 { "a" } else { "" });
        Ok(Self { cache: Cache::for_user(&architecture), architecture })
    }

    /// Compiles side by side those that the cache lacks.
    pub fn cubins(&self, units: &[&Unit]) -> Result<Vec<Vec<u8>>> {
        let cubin = |unit: &Unit| {
            self.cache.get_or(&format!("{unit:?}"), || {
                tracing::debug!("compiling {unit:?}");
                Ok(unit.compile(&self.architecture)?.0)
            })
        };
        std::thread::scope(|scope| {
            let jobs: Vec<_> = units.iter().map(|unit| scope.spawn(|| cubin(unit))).collect();
            jobs.into_iter().map(|job| job.join().expect("compiling does not panic")).collect()
        })
    }
}

struct Program(sys::nvrtcProgram);

impl Program {
    fn including(file: &str) -> Result<Self> {
        let mut strings = Vec::new();
        for (name, text) in SOURCES {
            strings.push((CString::new(*name)?, CString::new(*text)?));
        }
        let (names, texts): (Vec<_>, Vec<_>) =
            strings.iter().map(|(name, text)| (name.as_ptr(), text.as_ptr())).unzip();
        let main = CString::new(format!("#include \"{file}\""))?;
        let mut program = std::ptr::null_mut();
        // SAFETY: the call copies the strings, and both lists are as long as it is told.
        unsafe {
            sys::nvrtcCreateProgram(
                &mut program,
                main.as_ptr(),
                c"lockstep".as_ptr(),
                names.len() as i32,
                texts.as_ptr(),
                names.as_ptr(),
            )
        }
        .result()?;
        Ok(Self(program))
    }

    fn cubin(&self) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live, and the buffer has the size that NVRTC asked for.
        unsafe {
            sys::nvrtcGetCUBINSize(self.0, &mut size).result()?;
            let mut cubin = vec![0u8; size];
            sys::nvrtcGetCUBIN(self.0, cubin.as_mut_ptr().cast()).result()?;
            Ok(cubin)
        }
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: nothing uses the program after this.
        let _ = unsafe { result::destroy_program(self.0) };
    }
}

/// Results that hold for one version of the sources on one kind of machine.
///
/// An entry is its own checksum and then its bytes, and it appears whole or not at all. So ranks
/// may race to fill it, and a damaged or unwritable cache only costs time.
pub struct Cache {
    folder: Option<PathBuf>,
    scope: Sha256,
}

impl Cache {
    /// In the user's cache folder, and for this NVRTC and this release.
    pub fn for_user(machine: &str) -> Self {
        let folder = dirs::cache_dir().map(|folder| folder.join("lockstep/kernels"));
        Self::new(folder, &format!("{:?}", (machine, libraries::nvrtc_version(), VERSION)))
    }

    fn new(folder: Option<PathBuf>, machine: &str) -> Self {
        let mut scope = Sha256::new_with_prefix(machine);
        SOURCES.iter().for_each(|(_, text)| scope.update(text));
        Self { folder, scope }
    }

    pub fn get_or(&self, key: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
        let Some(folder) = &self.folder else { return make() };
        let path = folder.join(format!("{:x}", self.scope.clone().chain_update(key).finalize()));
        let entry = std::fs::read(&path).unwrap_or_default();
        if let Some((checksum, bytes)) = entry.split_first_chunk::<32>()
            && Sha256::digest(bytes)[..] == *checksum
        {
            return Ok(bytes.to_vec());
        }

        let bytes = make()?;
        let store = || -> Result<()> {
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[&Sha256::digest(&bytes), &bytes[..]].concat())?;
            file.persist(&path)?;
            Ok(())
        };
        if let Err(error) = store().with_context(|| folder.display().to_string()) {
            tracing::warn!("the kernel cache cannot be written: {error:#}");
        }
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::super::{
        attention, experts, latent, libraries, mailbox, own_rows, product, rows, sampler,
    };
    use super::*;
    use crate::twin::{self, Case};
    use crate::{Fp8, Setup};

    #[test]
    fn no_kernel_spills_or_uses_local_memory() {
        if libraries::nvrtc_version().is_none() {
            // Written past the test harness, which would swallow it.
            return writeln!(std::io::stderr(), "SKIPPED: the spill check needs NVRTC").unwrap();
        }
        let check = |architecture: &str| {
            for dtype in [Dtype::Bf16, Dtype::F16] {
                let mut dense = vec![rows::unit(dtype), sampler::unit()];
                dense.push(own_rows::unit(dtype));
                let group = |ranks| Setup { ranks, ..twin::Products::small(dtype).setup() };
                dense.extend([2, 8].iter().flat_map(|&ranks| mailbox::unit(&group(ranks))));
                let hopper = architecture == "sm_90a";
                dense.extend(product::units(&Setup { fp8_weights: true, ..group(1) }, hopper));
                dense.extend(experts::units(&group(1), hopper));
                for fp8_kv in [None, Some(if dtype == Dtype::Bf16 { Fp8::E4m3 } else { Fp8::E5m2 })]
                {
                    let setup = Setup { fp8_kv, ..group(1) };
                    let heads =
                        attention::HEAD_SIZES.map(|dim| attention::units(&setup, dim, hopper));
                    dense.extend(heads.into_iter().flatten());
                    dense.extend(latent::units(&setup).into_iter().filter(|_| hopper));
                }
                for unit in &dense {
                    let (_, log) = unit.compile(architecture).unwrap();
                    let frames: Vec<_> =
                        log.lines().filter(|line| line.contains("spill")).collect();
                    let clean = " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads";
                    assert!(
                        !frames.is_empty() && frames.iter().all(|line| line.ends_with(clean)),
                        "{unit:?} on {architecture}:\n{log}"
                    );
                    // The assembler says so when it makes each `wgmma` wait for the one before.
                    assert!(!log.contains("Performance Loss"), "{unit:?}:\n{log}");
                    // Three warpgroups can trade only what they start with, or one waits for ever.
                    let trades = SOURCES
                        .iter()
                        .any(|(file, text)| *file == unit.file && text.contains("grow_registers<"));
                    assert!(!trades || log.contains("Used 168 registers"), "{unit:?}:\n{log}");
                }
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| check("sm_80"));
            check("sm_90a");
        });
    }

    #[test]
    fn a_damaged_or_unwritable_cache_is_harmless() {
        let folder = tempfile::tempdir().unwrap();
        let get = |folder: PathBuf, machine, fresh: &str| {
            Cache::new(Some(folder), machine).get_or("key", || Ok(fresh.into())).unwrap()
        };
        assert_eq!(get(folder.path().into(), "H100", "first"), b"first");
        assert_eq!(get(folder.path().into(), "H100", "second"), b"first");

        let entry = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        std::fs::write(&entry, &std::fs::read(&entry).unwrap()[..35]).unwrap();
        assert_eq!(get(folder.path().into(), "H100", "third"), b"third");
        assert_eq!(get(folder.path().into(), "A100", "fourth"), b"fourth");
        assert_eq!(get(entry.join("below a file"), "H100", "fifth"), b"fifth");
    }
}

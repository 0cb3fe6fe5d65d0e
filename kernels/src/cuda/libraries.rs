//! Finds NVIDIA's libraries, and says what to install where one is missing or does not fit.
//!
//! cudarc panics on the first call into a library that is not there, so these checks come first.

use std::fmt;

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::CUresult;
use cudarc::driver::{CudaContext, DriverError};
use cudarc::{cublaslt, driver, nvrtc};

const OLDEST_MAJOR: i32 = 12;

/// A CUDA release.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl Version {
    fn from_code(code: i32) -> Self {
        Self(code / 1000, code % 1000 / 10)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}.{}", self.0, self.1)
    }
}

/// The GPUs that this process may use. A GPU without a working driver is an error.
pub fn gpu_count() -> Result<usize> {
    match driver_count() {
        Err(_) if !has_gpu_node() => Ok(0),
        count => count,
    }
}

fn has_gpu_node() -> bool {
    let is_gpu =
        |name: &str| name.strip_prefix("nvidia").is_some_and(|id| id.parse::<u32>().is_ok());
    let mut nodes = std::fs::read_dir("/dev").into_iter().flatten().flatten();
    nodes.any(|node| is_gpu(&node.file_name().to_string_lossy()))
}

pub fn driver_count() -> Result<usize> {
    ensure!(
        // SAFETY: this only loads NVIDIA's library.
        unsafe { driver::sys::is_culib_present() },
        "the NVIDIA driver's libcuda.so.1 is missing: install the driver (525 or later), or start \
         the container with --gpus"
    );
    match CudaContext::device_count() {
        Err(DriverError(CUresult::CUDA_ERROR_NO_DEVICE)) => Ok(0),
        count => Ok(count.context(
            "the NVIDIA driver does not start: install a libcuda that matches the kernel module",
        )? as usize),
    }
}

/// Returns the driver's version, once it and the toolkit's libraries are known to fit each other.
pub fn check() -> Result<Version> {
    let mut code = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { driver::sys::cuDriverGetVersion(&mut code) }.result()?;
    let driver = Version::from_code(code);
    ensure!(
        driver.0 >= OLDEST_MAJOR,
        "the NVIDIA driver is for CUDA {driver}: install one for CUDA {OLDEST_MAJOR} or later"
    );
    fits("NVRTC", "libnvrtc", nvrtc_version(), driver)?;
    fits("cuBLASLt", "libcublasLt", cublaslt_version(), driver)?;
    Ok(driver)
}

/// For compiling where there is no driver to compare it with.
pub fn check_nvrtc() -> Result<()> {
    let remedy = "install it from the CUDA toolkit that the GPUs' hosts will use (12 or 13), and put \
                  its libnvrtc.so on LD_LIBRARY_PATH";
    let found = nvrtc_version().with_context(|| format!("NVRTC is missing: {remedy}"))?;
    ensure!(found.0 >= OLDEST_MAJOR, "NVRTC is from CUDA {found}: {remedy}");
    Ok(())
}

pub fn nvrtc_version() -> Option<Version> {
    let mut version = Version(0, 0);
    // SAFETY: the call is made only if the library loads, and the pointers are to live integers.
    let found = unsafe {
        nvrtc::sys::is_culib_present()
            && nvrtc::sys::nvrtcVersion(&mut version.0, &mut version.1).result().is_ok()
    };
    found.then_some(version)
}

fn cublaslt_version() -> Option<Version> {
    // SAFETY: the call is made only if the library loads.
    let code = unsafe {
        cublaslt::sys::is_culib_present().then(|| cublaslt::sys::cublasLtGetCudartVersion())
    };
    code.map(|code| Version::from_code(code as i32))
}

/// A driver runs machine code from any release of its own major version, and from older ones.
fn fits(name: &str, file: &str, found: Option<Version>, driver: Version) -> Result<()> {
    let major = driver.0;
    let remedy = format!(
        "install it from the CUDA {major} toolkit, with {file}.so.{major} on LD_LIBRARY_PATH"
    );
    let found = found.with_context(|| format!("{name} is missing: {remedy}"))?;
    // The name without a version is tried first, and then the newest, wherever they are.
    ensure!(
        (OLDEST_MAJOR..=major).contains(&found.0),
        "{name} is from CUDA {found}, but the driver is for CUDA {driver}: {remedy}, and link \
         {file}.so to it in the first folder there"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_must_be_present_and_no_newer_than_the_driver() {
        let verdict = |found| fits("NVRTC", "libnvrtc", found, Version::from_code(12040));
        assert!(verdict(Some(Version(12, 9))).is_ok());
        let newer = verdict(Some(Version(13, 0))).unwrap_err().to_string();
        assert!(newer.starts_with("NVRTC is from CUDA 13.0, but the driver is for CUDA 12.4"));
        assert!(newer.contains("link libnvrtc.so to it"));
        assert!(verdict(Some(Version(11, 8))).is_err());
        assert!(verdict(None).unwrap_err().to_string().contains("libnvrtc.so.12"));
    }
}

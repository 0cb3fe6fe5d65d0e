//! One GPU: its stream, its compiled kernels, and how they are launched.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use cudarc::driver::sys::{self, CUdevice_attribute, CUfunction_attribute};
use cudarc::driver::{CudaContext, CudaFunction, CudaModule, CudaStream, result};
use cudarc::nvrtc::Ptx;

use super::compile::{Cache, Compiler, Unit};
use super::libraries::{self, Version};

/// Everything runs on one stream, in order.
pub struct Device {
    pub context: Arc<CudaContext>,
    pub stream: Arc<CudaStream>,
    pub multiprocessors: usize,
    pub is_hopper: bool,
    /// The checks that such a GPU has passed with this driver.
    pub cache: Cache,
    compiler: Compiler,
    /// Whether a kernel may start before the previous one ends. See `await_earlier_kernels`.
    overlaps_launches: bool,
    modules: Mutex<HashMap<Unit, Arc<CudaModule>>>,
}

impl Device {
    fn find(ordinal: usize) -> Result<sys::CUdevice> {
        let count = libraries::driver_count()?;
        ensure!(ordinal < count, "GPU {ordinal} is wanted, but {count} are visible");
        Ok(result::device::get(ordinal as i32)?)
    }

    /// Takes no context, which would take a while to make.
    pub fn memory_bytes(ordinal: usize) -> Result<usize> {
        // SAFETY: the driver has just named the device.
        Ok(unsafe { result::device::total_mem(Self::find(ordinal)?) }?)
    }

    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        Self::find(ordinal)?;
        let driver = libraries::check()?;
        let context =
            CudaContext::new(ordinal).with_context(|| format!("cannot open GPU {ordinal}"))?;
        // SAFETY: there is one stream, so there is no order between streams to keep.
        unsafe { context.disable_event_tracking() };

        let name = context.name()?;
        let (major, minor) = context.compute_capability()?;
        let compiler = Compiler::new((10 * major + minor) as u32).context(name.clone())?;
        let multiprocessors =
            context.attribute(CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(Arc::new(Self {
            stream: context.new_stream()?,
            context,
            multiprocessors: multiprocessors as usize,
            is_hopper: major == 9,
            cache: Cache::for_user(&format!("{name}, CUDA {driver}")),
            compiler,
            // Older drivers cannot record such launches in a graph.
            overlaps_launches: major >= 9 && driver >= Version(12, 3),
            modules: Mutex::default(),
        }))
    }

    /// Loads those of `units` that are not loaded yet.
    pub fn load<const N: usize>(self: &Arc<Self>, units: [Unit; N]) -> Result<[Module; N]> {
        let mut modules = self.load_all(&units)?.into_iter();
        Ok(units.map(|_| modules.next().expect("there is a module for each unit")))
    }

    pub fn load_all(self: &Arc<Self>, units: &[Unit]) -> Result<Vec<Module>> {
        let mut modules = self.modules.lock().expect("loading does not panic");
        let missing: Vec<_> = units.iter().filter(|unit| !modules.contains_key(unit)).collect();
        for (&unit, cubin) in missing.iter().zip(self.compiler.cubins(&missing)?) {
            modules.insert(unit.clone(), self.context.load_module(Ptx::from_binary(cubin))?);
        }
        let module = |unit| Module { device: self.clone(), module: modules[unit].clone() };
        Ok(units.iter().map(module).collect())
    }
}

pub struct Module {
    device: Arc<Device>,
    module: Arc<CudaModule>,
}

impl Module {
    pub fn kernel(&self, name: &'static str) -> Result<Kernel> {
        let function = self.module.load_function(name)?;
        Ok(Kernel { device: self.device.clone(), name, function, shared_bytes: 0 })
    }
}

/// A kernel's argument. Each has eight bytes, of which a 32-bit parameter takes the low four.
pub trait Argument {
    fn bits(&self) -> u64;

    /// The whole of an argument that is a struct, in place of its `bits`.
    fn record(&self) -> Option<&[u64]> {
        None
    }
}

/// An address on the device.
impl Argument for u64 {
    fn bits(&self) -> u64 {
        *self
    }
}

impl Argument for usize {
    fn bits(&self) -> u64 {
        *self as u64
    }
}

impl Argument for f32 {
    fn bits(&self) -> u64 {
        self.to_bits().into()
    }
}

/// A struct that is made of whole, aligned words of eight bytes.
pub struct ByValue<T>(pub T);

impl<T: bytemuck::Pod> Argument for ByValue<T> {
    fn bits(&self) -> u64 {
        unreachable!("a struct is a record")
    }

    fn record(&self) -> Option<&[u64]> {
        Some(bytemuck::cast_slice(std::slice::from_ref(&self.0)))
    }
}

/// `None` is the null pointer.
impl<T: Argument> Argument for Option<&T> {
    fn bits(&self) -> u64 {
        self.map_or(0, T::bits)
    }
}

pub struct Kernel {
    device: Arc<Device>,
    name: &'static str,
    function: CudaFunction,
    shared_bytes: usize,
}

impl Kernel {
    const MAX_ARGUMENTS: usize = 16;

    pub fn with_shared_memory(self, shared_bytes: usize) -> Result<Self> {
        let limit = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        self.function.set_attribute(limit, shared_bytes as i32).with_context(|| {
            format!("this GPU lacks the {shared_bytes} bytes of shared memory for {}", self.name)
        })?;
        Ok(Self { shared_bytes, ..self })
    }

    /// How many blocks the whole device runs at once.
    pub fn resident_blocks(&self, threads: usize) -> Result<usize> {
        let each = self.function.occupancy_max_active_blocks_per_multiprocessor(
            threads as u32,
            self.shared_bytes,
            None,
        )?;
        Ok(each as usize * self.device.multiprocessors)
    }

    /// An empty grid is no launch.
    pub fn launch(
        &self,
        grid: [usize; 2],
        threads: usize,
        arguments: &[&dyn Argument],
    ) -> Result<()> {
        if grid.contains(&0) {
            return Ok(());
        }
        let mut values = [0; Self::MAX_ARGUMENTS];
        for (index, argument) in arguments.iter().enumerate() {
            if argument.record().is_none() {
                values[index] = argument.bits();
            }
        }
        let mut pointers = values.each_mut().map(|value| std::ptr::from_mut(value).cast());
        for (pointer, argument) in pointers.iter_mut().zip(arguments) {
            *pointer = argument.record().map_or(*pointer, |words| words.as_ptr().cast_mut().cast());
        }
        let mut overlap = sys::CUlaunchAttribute {
            id: sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
            pad: [0; 4],
            value: sys::CUlaunchAttributeValue { programmaticStreamSerializationAllowed: 1 },
        };
        let config = sys::CUlaunchConfig {
            gridDimX: grid[0] as u32,
            gridDimY: grid[1] as u32,
            gridDimZ: 1,
            blockDimX: threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: self.device.stream.cu_stream(),
            attrs: &mut overlap,
            numAttrs: self.device.overlaps_launches.into(),
        };
        let function = self.function.cu_function();
        // SAFETY: the driver copies the parameters during the call, and no kernel has more or wider
        // ones than it is given. The only host memory that a kernel is given is the alarm.
        unsafe {
            sys::cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), std::ptr::null_mut())
        }
        .result()
        .with_context(|| format!("cannot launch {}", self.name))
    }
}

//! One GPU: its modules, its memory, and how a kernel reaches an operand.
//!
//! All work goes to the default stream of device 0's primary context, so it runs in order.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use cudarc::driver::{
    CudaContext, CudaFunction, CudaModule, DeviceRepr, DriverError, LaunchConfig, PushKernelArg,
    result, sys,
};
use cudarc::nvrtc::Ptx;

use super::pins::Pins;
use super::source::{compile_ptx, require_nvrtc};
use crate::memory::Place;
use crate::{Dst, Error, Result, Src};

/// Threads in a block. `THREADS` in `kernels/portable.cu` is the same.
pub(super) const THREADS: usize = 256;
/// Kernels loop over what a grid of this size does not cover.
const MAX_BLOCKS: usize = 1 << 22;
/// PTX for this capability runs on every later GPU, and every NVRTC since 12.0 can make it.
const NEWEST_CAPABILITY: u32 = 90;
/// cudarc reads an event's time by a call that drivers have from version 12.8.
const TIMING_DRIVER: i32 = 12080;

impl From<DriverError> for Error {
    fn from(error: DriverError) -> Self {
        Self::Cuda(error.to_string())
    }
}

/// Bytes at an address that kernels can use.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub(crate) address: u64,
    pub(crate) len: usize,
}

impl Span {
    pub(crate) fn range(self, range: Range<usize>) -> Self {
        Self {
            address: self.address + range.start as u64,
            len: range.len(),
        }
    }
}

/// An allocation on the GPU.
pub(crate) struct DeviceMemory {
    context: Arc<CudaContext>,
    span: Span,
}

impl DeviceMemory {
    pub(crate) fn span(&self) -> Span {
        self.span
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        // Queued kernels may still use the memory. The next call reports any error.
        self.context.record_err(self.context.synchronize());
        // SAFETY: the allocation is ours, and nothing uses it any more.
        self.context
            .record_err(unsafe { result::free_sync(self.span.address) });
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a kernel does with its destination.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Access {
    Overwrite,
    Update,
}

/// The argument of a kernel.
///
/// # Safety
/// The type is `repr(C)` and matches the struct of its name in `kernels/`.
pub(super) unsafe trait Argument: Copy {}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct ByValue<T>(T);

// SAFETY: `Argument`'s promise.
unsafe impl<T: Argument> DeviceRepr for ByValue<T> {}

pub(crate) struct Gpu {
    pub(super) context: Arc<CudaContext>,
    /// By source text.
    modules: Mutex<HashMap<String, Arc<CudaModule>>>,
    pub(super) pins: Pins,
}

impl Gpu {
    /// There is one for the process, as pins belong to the context and compiling takes long.
    pub(crate) fn open() -> Result<Arc<Self>> {
        static OPENED: Mutex<Option<Arc<Gpu>>> = Mutex::new(None);
        let opened = &mut *lock(&OPENED);
        match opened {
            Some(gpu) => Ok(gpu.clone()),
            None => Ok(opened.insert(Arc::new(Self::new()?)).clone()),
        }
    }

    fn new() -> Result<Self> {
        // cudarc panics if a library is missing, so look first.
        // SAFETY: this loads NVIDIA's library, whose initialisers have no preconditions.
        if !unsafe { sys::is_culib_present() } {
            return Err(Error::CudaUnavailable(
                "no NVIDIA driver (libcuda.so.1) was found".into(),
            ));
        }
        let context = CudaContext::new(0).map_err(|error| {
            Error::CudaUnavailable(format!("the driver cannot open a GPU: {:?}", error.0))
        })?;
        require_nvrtc()?;
        Ok(Self {
            context,
            modules: Mutex::default(),
            pins: Pins::default(),
        })
    }

    /// Compiles and loads a module, unless that has been done. It also makes the context current on this
    /// thread: looking up a function needs that, and cudarc does not do it.
    pub(super) fn module(&self, source: String) -> Result<Arc<CudaModule>> {
        self.context.bind_to_thread()?;
        let mut modules = lock(&self.modules);
        if let Some(module) = modules.get(&source) {
            return Ok(module.clone());
        }
        let (major, minor) = self.context.compute_capability()?;
        let capability = (major * 10 + minor).unsigned_abs().min(NEWEST_CAPABILITY);
        let ptx = Ptx::from_src(compile_ptx(&source, capability)?);
        let module = self.context.load_module(ptx).map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_UNSUPPORTED_PTX_VERSION => Error::CudaUnavailable(
                "NVRTC is newer than the NVIDIA driver: update the driver, or use an older NVRTC".into(),
            ),
            _ => error.into(),
        })?;
        modules.insert(source, module.clone());
        Ok(module)
    }

    pub(crate) fn alloc(&self, len: usize) -> Result<DeviceMemory> {
        self.context.bind_to_thread()?;
        // Never empty, and an atomic update of a short element covers its whole word.
        let padded = len
            .max(1)
            .checked_next_multiple_of(16)
            .ok_or(Error::OutOfMemory(len))?;
        // SAFETY: the context is current, and the memory is cleared below.
        let address = unsafe { result::malloc_sync(padded) }.map_err(|error| match error.0 {
            sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => Error::OutOfMemory(len),
            _ => error.into(),
        })?;
        let memory = DeviceMemory {
            context: self.context.clone(),
            span: Span { address, len },
        };
        // SAFETY: this is the allocation just made.
        unsafe { result::memset_d8_sync(address, 0, padded) }?;
        Ok(memory)
    }

    /// Copies between operands of one length.
    pub(crate) fn copy(&self, dst: Dst<'_>, src: Src<'_>) -> Result<()> {
        assert_eq!(dst.size(), src.size());
        if src.size() == 0 {
            return Ok(());
        }
        self.context.bind_to_thread()?;
        // SAFETY: an operand borrows live memory, and the lengths are equal.
        unsafe {
            match (dst.0, src.0) {
                (Place::Host(to), Place::Host(from)) => to.copy_from_slice(from),
                (Place::Host(to), Place::Device(from)) => {
                    for piece in self.pins.pieces(to) {
                        result::memcpy_dtoh_sync(
                            &mut to[piece.clone()],
                            from.range(piece).address,
                        )?;
                    }
                }
                (Place::Device(to), Place::Host(from)) => {
                    for piece in self.pins.pieces(from) {
                        result::memcpy_htod_sync(to.range(piece.clone()).address, &from[piece])?;
                    }
                }
                (Place::Device(to), Place::Device(from)) => {
                    result::memcpy_dtod_sync(to.address, from.address, from.len)?;
                }
            }
        }
        Ok(())
    }

    /// Where a kernel finds an operand that needs no copy and starts on a multiple of `align`.
    fn in_place(&self, place: Place<&[u8]>, align: u64) -> Option<Span> {
        let span = match place {
            Place::Device(span) => span,
            Place::Host(bytes) => self.pins.find(bytes)?,
        };
        span.address.is_multiple_of(align).then_some(span)
    }

    /// Gives `launch` the addresses of both operands, or of copies of those that a kernel cannot
    /// reach or that are not aligned to `align`. Waits for the GPU if either is in host memory.
    pub(super) fn with_operands(
        &self,
        (dst, access): (Dst<'_>, Access),
        src: Src<'_>,
        align: u64,
        launch: impl FnOnce(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let on_host = matches!(dst.0, Place::Host(_)) || matches!(src.0, Place::Host(_));
        let reach = |operand: Src<'_>, read: bool| -> Result<(Span, Option<DeviceMemory>)> {
            if let Some(span) = self.in_place(operand.0, align) {
                return Ok((span, None));
            }
            let copy = self.alloc(operand.size())?;
            if read {
                self.copy(Dst(Place::Device(copy.span)), operand)?;
            }
            Ok((copy.span, Some(copy)))
        };
        let (from, _src_copy) = reach(src, true)?;
        let (to, dst_copy) = reach(dst.as_src(), access == Access::Update)?;
        let launched = launch(to.address, from.address);
        // Also after a failure: an earlier kernel of this call may still hold the borrowed bytes.
        if on_host {
            self.context.synchronize()?;
        }
        launched?;
        match dst_copy {
            Some(copy) => self.copy(dst, Src(Place::Device(copy.span))),
            None => Ok(()),
        }
    }

    /// Queues a kernel on a grid of `blocks` by `rows` blocks.
    ///
    /// # Safety
    /// The kernel takes this one argument, and all that it addresses is in live operands.
    pub(super) unsafe fn launch(
        &self,
        kernel: &CudaFunction,
        (blocks, rows): (usize, u32),
        argument: impl Argument,
    ) -> Result<()> {
        let config = LaunchConfig {
            grid_dim: (blocks.clamp(1, MAX_BLOCKS) as u32, rows, 1),
            block_dim: (THREADS as u32, 1, 1),
            shared_mem_bytes: 0,
        };
        let (stream, argument) = (self.context.default_stream(), ByValue(argument));
        // SAFETY: the caller's promise.
        unsafe { stream.launch_builder(kernel).arg(&argument).launch(config) }?;
        Ok(())
    }

    pub(crate) fn time(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let mut version = 0;
        // SAFETY: `version` outlives the call.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        if version < TIMING_DRIVER {
            return Err(Error::Unsupported(
                "timing a GPU needs a driver for CUDA 12.8".into(),
            ));
        }
        let stream = self.context.default_stream();
        let event = || {
            self.context
                .new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT))
        };
        let (start, end) = (event()?, event()?);
        start.record(&stream)?;
        work()?;
        end.record(&stream)?;
        Ok(Duration::from_secs_f32(
            start.elapsed_ms(&end)?.max(0.0) / 1e3,
        ))
    }
}

//! Runs the emulator's conformance cases on the driver. Where a real GPU passes them, the emulator's reading of PTX is
//! the hardware's.

use crate::{Hardware, Row, Verdict};
use cudarc::driver::sys;
use std::path::Path;
use std::sync::Arc;
use tg_gpu_check::Error;
use tg_gpu_emulator::conformance::{Failure, Gpu, check_on, has_planted_fault};
use tg_gpu_emulator::{Launch, TensorMap};
use tg_runtime::driver::{self, CudaModule, CudaStream, DeviceMemory, PrimaryContext};
use tg_runtime::{CudaError, ptx};

pub fn check(folder: &Path, hardware: &Hardware) -> Result<Row, Error> {
    let (mut text, gpu) = (std::fs::read_to_string(folder.join("kernel.ptx"))?, &hardware.gpus[0]);
    let (capability, exactly) = ptx::target(&text).ok_or("the kernel names no target")?;
    if has_planted_fault(folder)? {
        return Ok(Row::new(Verdict::Skipped, "wrong on purpose, which only the emulator reports"));
    }
    if gpu.capability < capability || exactly && gpu.capability != capability {
        return Ok(Row::new(Verdict::Skipped, format!("needs sm_{capability}")));
    }
    if hardware.emulated && text.contains("wmma.") {
        return Ok(Row::new(Verdict::Skipped, "wmma is not emulated"));
    }
    // The kernels name newer versions of PTX than most drivers know, but use no instruction that is newer than this.
    let enough = if text.contains("cp.async.bulk.tensor") { "8.6" } else { "8.0" };
    let is_too_new = |version| ptx::driver_for(version).is_some_and(|needed| needed > hardware.driver.version);
    if is_too_new(enough) {
        return Ok(Row::new(Verdict::Skipped, format!("needs a driver that knows PTX {enough}")));
    }
    let (version, mut remark) =
        (ptx::directive(&text, ".version").ok_or("the kernel names no version")?, String::new());
    if is_too_new(version) {
        text = text.replacen(&format!(".version {version}"), &format!(".version {enough}"), 1);
        remark = format!("as PTX {enough}");
    }
    let context = PrimaryContext::new(gpu.clone())?;
    let _entered = context.enter()?;
    let (module, queue) = (context.load(text.as_bytes())?, context.stream(false)?);
    check_on(folder, &mut Driven { context, module, queue, buffers: Vec::new() })?;
    Ok(Row::new(Verdict::Passed, remark))
}

struct Driven {
    context: Arc<PrimaryContext>,
    module: CudaModule,
    queue: CudaStream,
    buffers: Vec<DeviceMemory>,
}

impl Driven {
    /// Waits for work that has just been queued.
    fn finish(&self, queued: Result<(), CudaError>) -> Result<(), Failure> {
        queued.and_then(|()| self.queue.synchronize()).map_err(failure)
    }
}

fn failure(error: impl Into<Error>) -> Failure {
    Failure::Gpu(error.into())
}

impl Gpu for Driven {
    fn upload(&mut self, bytes: &[u8]) -> Result<u64, Failure> {
        let memory = self.context.allocate(bytes.len() as u64).map_err(failure)?;
        let memory = memory.ok_or_else(|| failure("the GPU has too little memory"))?;
        // SAFETY: the bytes are borrowed until the stream is done.
        self.finish(unsafe { self.queue.upload(bytes.as_ptr(), memory.handle, bytes.len() as u64) })?;
        Ok(self.buffers.push_mut(memory).handle)
    }

    fn encode(&mut self, map: &TensorMap) -> Result<Vec<u8>, Failure> {
        use sys::{CUtensorMapDataType as Type, CUtensorMapSwizzle as Swizzle};
        // A copy depends only on the size of its elements.
        let data_type = match map.element_bytes {
            1 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => Type::CU_TENSOR_MAP_DATA_TYPE_UINT32,
            _ => Type::CU_TENSOR_MAP_DATA_TYPE_UINT64,
        };
        let swizzle = match map.swizzle {
            None => Swizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            Some(32) => Swizzle::CU_TENSOR_MAP_SWIZZLE_32B,
            Some(64) => Swizzle::CU_TENSOR_MAP_SWIZZLE_64B,
            Some(_) => Swizzle::CU_TENSOR_MAP_SWIZZLE_128B,
        };
        // The emulator's own encoding checks the lengths of the arrays.
        map.encode()?;
        let box_extents: Vec<u32> = map.box_extents.iter().map(|&extent| extent as u32).collect();
        let (rank, mut encoded) = (map.extents.len(), sys::CUtensorMap { opaque: [0; 16] });
        // SAFETY: it writes one aligned map, and reads a stride for each dimension but the first, and one value for each
        // dimension from the other arrays.
        let status = unsafe {
            sys::cuTensorMapEncodeTiled(
                &raw mut encoded,
                data_type,
                rank as u32,
                std::ptr::without_provenance_mut(map.address as usize),
                map.extents.as_ptr(),
                map.strides.as_ptr(),
                box_extents.as_ptr(),
                vec![1; rank].as_ptr(),
                sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        driver::check("cuTensorMapEncodeTiled", status).map_err(failure)?;
        Ok(encoded.opaque.iter().flat_map(|word| word.to_ne_bytes()).collect())
    }

    fn launch(&mut self, entry: &str, launch: Launch, params: &[Vec<u8>]) -> Result<(), Failure> {
        let function = self.module.function(entry, launch.grid, launch.block, launch.dynamic_shared_bytes as u32);
        let mut addresses: Vec<usize> = params.iter().map(|param| param.as_ptr().expose_provenance()).collect();
        // SAFETY: the module is loaded, and a case lists a value for each parameter of its kernel.
        self.finish(function.and_then(|function| unsafe { self.queue.launch(&function, &mut addresses) }))
    }

    fn download(&mut self, address: u64, bytes: usize) -> Result<Vec<u8>, Failure> {
        let mut contents = vec![0; bytes];
        // SAFETY: the vector has that size, and is left alone until the stream is done.
        self.finish(unsafe { self.queue.download(address, contents.as_mut_ptr(), bytes as u64) })?;
        Ok(contents)
    }
}

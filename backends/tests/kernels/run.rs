//! Runs one kernel so that a stray access shows: between guard pages on the CPU, and in the emulator for a GPU.

use memmap2::MmapMut;
use tg_backends::CodegenTarget;
use tg_gpu_emulator::{Counts, GlobalMemory, Module, TensorMap};
use tg_ir::kernel::{KernelConfig, Nest, TmaDescriptor};
use tg_ir::plan::{CodeImage, Kernel, Launch, ProgramTarget};
use tg_ir::tensor::Tensor;
use tg_ir::types::{Scalar, TensorType};
use tg_ir::units::Bytes;
use tg_runtime::CpuCode;
use tg_topology::Processor;

pub const CPU: Processor = cpu(32, 32 << 10);
pub const GPU: Processor = gpu(80, 4);

pub const fn cpu(vector_bytes: u32, l1_bytes: u64) -> Processor {
    Processor::Cpu { threads: 3, vector_bytes, l1_bytes: Bytes(l1_bytes), l2_bytes: Bytes(l1_bytes * 16) }
}

pub const fn gpu(capability: u32, multiprocessors: u32) -> Processor {
    let shared_kib = match capability {
        80 => 163,
        90 | 100 => 227,
        75 => 64,
        _ => 96,
    };
    Processor::Cuda { capability, multiprocessors, shared_bytes: Bytes(shared_kib << 10), tf32: false }
}

pub fn kernel(nest: &Nest, processor: Processor) -> Kernel {
    Kernel::new("kernel".into(), nest.clone(), tg_passes::select::select(nest, &processor))
}

/// Code that runs here. LLVM splits vectors that are wider than this CPU's registers.
pub fn compile(kernel: &Kernel, processor: Processor) -> CodeImage {
    let target = match processor {
        Processor::Cuda { capability, .. } => CodegenTarget::of(kernel, ProgramTarget::Cuda { capability }).unwrap(),
        Processor::Cpu { vector_bytes, .. } => {
            CodegenTarget::Cpu(tg_backends::CpuTarget::of(nearest_native_vector_bytes(vector_bytes)))
        }
    };
    target.compile(&[kernel]).unwrap_or_else(|error| panic!("{error}\n{}\n{:?}", kernel.config, kernel.nest))
}

fn nearest_native_vector_bytes(vector_bytes: u32) -> u32 {
    if cfg!(target_arch = "aarch64") {
        return 16;
    }
    let widest = if has_avx512() { 64 } else { 32 };
    vector_bytes.clamp(32, widest)
}

fn has_avx512() -> bool {
    std::cfg_select! {
        target_arch = "x86_64" => { is_x86_feature_detected!("avx512bw") }
        _ => { false }
    }
}

/// Selects, compiles and runs a nest, and gives its buffers afterwards.
pub fn run(nest: &Nest, processor: Processor, buffers: &[Vec<Scalar>]) -> Vec<Vec<Scalar>> {
    let kernel = kernel(nest, processor);
    launch(&kernel, &compile(&kernel, processor), buffers).unwrap()
}

pub fn launch(
    kernel: &Kernel,
    image: &CodeImage,
    buffers: &[Vec<Scalar>],
) -> Result<Vec<Vec<Scalar>>, tg_gpu_emulator::Error> {
    launch_counting(kernel, image, buffers, None)
}

pub fn launch_counting(
    kernel: &Kernel,
    image: &CodeImage,
    buffers: &[Vec<Scalar>],
    counts: Option<&mut Counts>,
) -> Result<Vec<Vec<Scalar>>, tg_gpu_emulator::Error> {
    let mut tensors = Vec::new();
    for ((buffer, _), elements) in kernel.nest.arguments().zip(buffers) {
        tensors.push(Tensor::from_scalars(TensorType::new(buffer.dtype, [buffer.elements]), elements.iter().copied()));
    }
    match kernel.config {
        KernelConfig::Cpu { .. } => {
            on_cpu(kernel, image, &mut tensors.clone(), GuardSide::Start);
            on_cpu(kernel, image, &mut tensors, GuardSide::End);
        }
        KernelConfig::Cuda { .. } => on_gpu(kernel, image, &mut tensors, counts)?,
    }
    Ok(tensors.iter().map(|tensor| tensor.scalars().collect()).collect())
}

/// The end of a buffer that is next to an inaccessible page.
#[derive(Clone, Copy)]
enum GuardSide {
    Start,
    End,
}

/// Some bytes as near to an inaccessible page as their alignment lets them be, among canaries.
struct GuardedBuffer {
    pages: MmapMut,
    start: usize,
    length: usize,
}

impl GuardedBuffer {
    const PAGE: usize = 1 << 16;
    /// As a float it is NaN.
    const CANARY: u8 = 0xff;

    fn new(bytes: &[u8], alignment: usize, side: GuardSide) -> Self {
        let end = Self::PAGE + bytes.len().next_multiple_of(Self::PAGE);
        let mut pages = MmapMut::map_anon(end + Self::PAGE).unwrap();
        pages[Self::PAGE..end].fill(Self::CANARY);
        let start = match side {
            GuardSide::Start => Self::PAGE,
            GuardSide::End => (end - bytes.len()) / alignment * alignment,
        };
        pages[start..][..bytes.len()].copy_from_slice(bytes);
        for guard in [0, end] {
            // SAFETY: the pages belong to this mapping, and only a faulty kernel touches them again.
            assert_eq!(unsafe { libc::mprotect(pages.as_mut_ptr().add(guard).cast(), Self::PAGE, libc::PROT_NONE) }, 0);
        }
        Self { pages, start, length: bytes.len() }
    }

    fn bytes(&mut self) -> &mut [u8] {
        let mut around = self.pages[Self::PAGE..self.start].iter().rev().take(256);
        assert!(around.all(|&byte| byte == Self::CANARY), "the kernel wrote before a buffer");
        let mut around = self.pages[self.start + self.length..self.pages.len() - Self::PAGE].iter().take(256);
        assert!(around.all(|&byte| byte == Self::CANARY), "the kernel wrote past a buffer");
        &mut self.pages[self.start..][..self.length]
    }
}

fn on_cpu(kernel: &Kernel, image: &CodeImage, tensors: &mut [Tensor], side: GuardSide) {
    let Launch::Cpu { tasks, scratch_bytes } = kernel.launch else { panic!("not a CPU's launch") };
    let code = CpuCode::load(image).unwrap();
    let mut buffers = Vec::new();
    for (tensor, buffer) in tensors.iter().zip(&kernel.nest.buffers) {
        buffers.push(GuardedBuffer::new(&tensor.bytes, buffer.alignment as usize, side));
    }
    let pointers: Vec<*mut u8> = buffers.iter_mut().map(|buffer| buffer.bytes().as_mut_ptr()).collect();
    let mut scratch = GuardedBuffer::new(&vec![0; scratch_bytes.0 as usize], 256, side);
    for task in (0..tasks).rev() {
        scratch.bytes().fill(GuardedBuffer::CANARY);
        // SAFETY: the buffers and the scratch are as large and as aligned as the nest and the launch say.
        unsafe { code.kernel(&kernel.name).unwrap()(pointers.as_ptr(), scratch.bytes().as_mut_ptr(), task) };
    }
    scratch.bytes();
    for (tensor, buffer) in tensors.iter_mut().zip(&mut buffers) {
        tensor.bytes.copy_from_slice(buffer.bytes());
    }
}

fn on_gpu(
    kernel: &Kernel,
    image: &CodeImage,
    tensors: &mut [Tensor],
    counts: Option<&mut Counts>,
) -> Result<(), tg_gpu_emulator::Error> {
    let Launch::Cuda { grid, block, shared_bytes } = kernel.launch else { panic!("not a GPU's launch") };
    let CodeImage::Cuda { ptx, .. } = image else { panic!("not PTX") };
    let mut memory = GlobalMemory::new(0);
    let mut addresses = Vec::new();
    for (tensor, (buffer, _)) in tensors.iter().zip(kernel.nest.arguments()) {
        // Each buffer is no better aligned than it claims.
        let address = memory.allocate(buffer.alignment as usize + tensor.bytes.len()) + buffer.alignment;
        memory.write(address, &tensor.bytes)?;
        addresses.push(address);
    }
    let mut parameters: Vec<Vec<u8>> = addresses.iter().map(|address| address.to_le_bytes().to_vec()).collect();
    for addresses_of_copy in addresses.chunks(kernel.nest.buffers.len()) {
        for descriptor in &kernel.tma_descriptors {
            parameters.push(tensor_map(descriptor, addresses_of_copy[descriptor.buffer]).encode()?);
        }
    }
    let launch = tg_gpu_emulator::Launch::new(grid, block).with_dynamic_shared(shared_bytes as usize);
    Module::parse(ptx)?.kernel(&kernel.name)?.launch_counting(&launch, &parameters, &mut memory, counts)?;
    for (tensor, address) in tensors.iter_mut().zip(addresses) {
        tensor.bytes = memory.read(address, tensor.bytes.len())?.to_vec();
    }
    Ok(())
}

fn tensor_map(descriptor: &TmaDescriptor, buffer_address: u64) -> TensorMap {
    let dimensions = &descriptor.dimensions;
    TensorMap {
        address: buffer_address + descriptor.offset,
        element_bytes: 2,
        extents: dimensions.iter().map(|dimension| dimension.extent).collect(),
        strides: dimensions[1..].iter().map(|dimension| dimension.stride).collect(),
        box_extents: dimensions.iter().map(|dimension| dimension.box_size.into()).collect(),
        swizzle: Some(128),
    }
}

//! Typical nests get the schedules that are fast for them, and the GPU's get the instructions that are.

use crate::nest_builder::{self, TestNestBuilder, Transposes};
use crate::run::{self, CPU, gpu};
use tg_ir::kernel::{ExprKind, LoopRole, Nest};
use tg_ir::op::Reduction;
use tg_ir::plan::{CodeImage, Launch};
use tg_ir::types::DType;

/// The sum of each of 1024 rows of 512 elements.
fn sums(strides: [i64; 2]) -> Nest {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, 1024), (LoopRole::Reduced, 512)]);
    let term = builder.load(DType::F32, &strides);
    let total = builder.push(ExprKind::Reduce(Reduction::Sum, term), DType::F32);
    builder.store(total, &[1, 0]);
    builder.nest
}

fn copy(strides: [i64; 2]) -> Nest {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, 1024), (LoopRole::Parallel, 1024)]);
    let value = builder.load(DType::F32, &strides);
    builder.store(value, &[1024, 1]);
    builder.nest
}

fn matmul(extents: [u64; 3], transposes: Transposes) -> Nest {
    nest_builder::matmul(DType::F32, extents, transposes)
}

#[test]
fn vectors_follow_memory_and_large_nests_use_every_thread() {
    let cases = [
        (sums([512, 1]), "lanes along i1", "lanes along i1"),
        (sums([1, 1024]), "lanes along i0", "lanes along i0"),
        (copy([1, 1024]), "along i1, across i0, transposes e0", "along i1, across i0"),
        (matmul([128, 768, 768], Transposes::NEITHER), "packed matmul, tile 6x16", "tiled matmul, plain cores"),
        (matmul([1, 768, 768], Transposes::NEITHER), "streamed matmul", "4 lanes along i1"),
        (matmul([768, 1, 768], Transposes::NEITHER), "lanes along i2", "4 lanes along i2"),
        (matmul([1, 50257, 768], Transposes::B), "lanes along i2", "4 lanes along i2"),
    ];
    for (nest, on_cpu, on_gpu) in cases {
        for (processor, expected) in [(CPU, on_cpu), (gpu(80, 108), on_gpu)] {
            let kernel = run::kernel(&nest, processor);
            assert!(kernel.config.to_string().contains(expected), "{} lacks {expected}", kernel.config);
            assert!(!matches!(kernel.launch, Launch::Cpu { tasks: ..3, .. }), "{} idles a thread", kernel.config);
        }
    }
}

#[test]
fn aligned_gpu_kernels_use_only_the_widest_accesses_and_no_local_memory() {
    let tensor = nest_builder::matmul(DType::Bf16, [4096; 3], Transposes::NEITHER);
    for nest in [copy([2048, 1]), nest_builder::softmax(4096, 4096), matmul([4096; 3], Transposes::B), tensor] {
        let kernel = run::kernel(&nest, gpu(80, 108));
        let CodeImage::Cuda { ptx, .. } = run::compile(&kernel, gpu(80, 108)) else { panic!("not PTX") };
        let accesses: Vec<&str> =
            ptx.lines().filter(|line| line.contains("ld.global") || line.contains("st.global")).collect();
        assert!(accesses.len() >= 2 && accesses.iter().all(|line| line.contains(".v4.b32")), "{accesses:#?}");
        assert!(!ptx.contains(".local"), "{}", kernel.config);
    }
}

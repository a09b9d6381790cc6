//! Typical nests get the schedules that are fast for them, and the GPU's get the instructions that are.

use crate::draft::{self, Draft};
use crate::run::{self, CPU, gpu};
use tg_ir::kernel::{ExprKind, LoopRole, Nest};
use tg_ir::op::Reduction;
use tg_ir::plan::{CodeImage, Launch};
use tg_ir::types::DType;

/// The sum of each of 1024 lines of 512 elements.
fn sums(strides: [i64; 2]) -> Nest {
    let mut draft = Draft::new(&[(LoopRole::Parallel, 1024), (LoopRole::Reduced, 512)]);
    let term = draft.load(DType::F32, &strides);
    let total = draft.push(ExprKind::Reduce(Reduction::Sum, term), DType::F32);
    draft.store(total, &[1, 0]);
    draft.nest
}

fn copy(strides: [i64; 2]) -> Nest {
    let mut draft = Draft::new(&[(LoopRole::Parallel, 1024), (LoopRole::Parallel, 1024)]);
    let value = draft.load(DType::F32, &strides);
    draft.store(value, &[1024, 1]);
    draft.nest
}

fn matmul(extents: [u64; 3], transposed: bool) -> Nest {
    draft::matmul(DType::F32, extents, [false, transposed])
}

#[test]
fn vectors_follow_memory_and_large_nests_use_every_thread() {
    let cases = [
        (sums([512, 1]), "lanes along i1", "lanes along i1"),
        (sums([1, 1024]), "lanes along i0", "lanes along i0"),
        (copy([1, 1024]), "along i1, across i0, transposes e0", "along i1, across i0"),
        (matmul([128, 768, 768], false), "packed matmul, tile 6x16", "tiled matmul, plain cores"),
        (matmul([1, 768, 768], false), "streamed matmul", "4 lanes along i1"),
        (matmul([768, 1, 768], false), "lanes along i2", "4 lanes along i2"),
        (matmul([1, 50257, 768], true), "lanes along i2", "4 lanes along i2"),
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
    let tensor = draft::matmul(DType::Bf16, [4096; 3], [false; 2]);
    for nest in [copy([2048, 1]), draft::softmax(4096, 4096), matmul([4096; 3], true), tensor] {
        let kernel = run::kernel(&nest, gpu(80, 108));
        let CodeImage::Cuda { ptx, .. } = run::compile(&kernel, gpu(80, 108)) else { panic!("not PTX") };
        let accesses: Vec<&str> =
            ptx.lines().filter(|line| line.contains("ld.global") || line.contains("st.global")).collect();
        assert!(accesses.len() >= 2 && accesses.iter().all(|line| line.contains(".v4.b32")), "{accesses:#?}");
        assert!(!ptx.contains(".local"), "{}", kernel.config);
    }
}

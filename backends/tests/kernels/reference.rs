//! Every kind of nest, in every schedule, gives what the reference gives.

use crate::nest_builder::{self, TestNestBuilder, Transposes};
use crate::random;
use crate::run::{self, CPU, GPU, cpu, gpu};
use std::ops::Range;
use strum::VariantArray;
use tg_gpu_emulator::Check;
use tg_ir::kernel::{CpuSchedule, ExprKind, KernelConfig, LoopRole, Nest, NestKind};
use tg_ir::op::Reduction;
use tg_ir::plan::{CodeImage, Kernel};
use tg_ir::types::{DType, Scalar};
use tg_topology::Processor;

/// The seeds of each kind of nest. `TG_SEEDS=100..200` picks others, for a longer run.
pub fn seeds(count: u64) -> Range<u64> {
    let Ok(range) = std::env::var("TG_SEEDS") else { return 0..count };
    let (start, end) = range.split_once("..").expect("TG_SEEDS is a range such as 100..200");
    start.parse().unwrap()..end.parse().unwrap()
}

pub fn check_exactly(kernel: &Kernel, processor: Processor, buffers: &[Vec<Scalar>], label: &str) {
    let mut expected = buffers.to_vec();
    kernel.nest.evaluate(&mut expected);
    let describe = || format!("{label} on {processor:?}\n{}\n{:?}", kernel.config, kernel.nest);
    let got = run::launch(kernel, &run::compile(kernel, processor), buffers);
    let got = got.unwrap_or_else(|error| panic!("{error}\n{}", describe()));
    for (buffer, (got, expected)) in got.iter().zip(&expected).enumerate() {
        if let Some(at) = got.iter().zip(expected).position(|(got, expected)| !is_same_number(got, expected)) {
            panic!("element {at} of buffer {buffer} is {}, not {}\n{}", got[at], expected[at], describe());
        }
    }
}

fn is_same_number(a: &Scalar, b: &Scalar) -> bool {
    let both_nan = a.as_f64().is_nan() && b.as_f64().is_nan();
    a == b || both_nan || (a.as_f64() == b.as_f64() && a.as_i64() == b.as_i64())
}

/// Small caches and few multiprocessors bring out, on small nests, what large nests do on real ones.
fn check_random(kind: NestKind, count: u64) {
    for seed in seeds(count) {
        let nest = random::nest(kind, seed);
        let buffers = random::data(&nest, seed);
        let mut rng = fastrand::Rng::with_seed(!seed);
        let on_cpu = cpu(rng.choice([16, 32, 32, 64]).unwrap(), rng.choice([1 << 10, 4 << 10, 32 << 10]).unwrap());
        let on_gpu = gpu(rng.choice([70, 80, 90]).unwrap(), rng.choice([1, 1, 100]).unwrap());
        for processor in [on_cpu, on_gpu] {
            let mut kernel = run::kernel(&nest, processor);
            // Only large nests get several tasks or wide indices.
            match &mut kernel.config {
                KernelConfig::Cpu { schedule: CpuSchedule::PointwiseOrReduction { tiling: sweep, items }, .. }
                    if rng.bool() =>
                {
                    sweep.chunk = rng.u64(1..=sweep.chunk);
                    *items = rng.u64(1..=*items);
                }
                KernelConfig::Cuda { wide_indices, .. } => *wide_indices = rng.u8(..4) == 0,
                KernelConfig::Cpu { .. } => {}
            }
            kernel.launch = kernel.config.launch(&nest);
            check_exactly(&kernel, processor, &buffers, &format!("seed {seed}"));
        }
    }
}

#[test]
fn random_maps() {
    check_random(NestKind::Pointwise, 60);
}

#[test]
fn random_rows() {
    check_random(NestKind::Reduction, 60);
}

#[test]
fn random_matmuls() {
    check_random(NestKind::Matmul, 40);
}

#[test]
fn random_scatters() {
    check_random(NestKind::Scatter, 30);
}

#[test]
fn random_top_ks() {
    check_random(NestKind::TopK, 30);
}

#[test]
fn large_tiles_in_every_orientation() {
    for dtype in [DType::F32, DType::Bf16] {
        for (seed, transposes) in (0..).zip(Transposes::ALL) {
            let columns = if transposes == Transposes::BOTH { 67 } else { 72 };
            let nest = nest_builder::matmul(dtype, [136, columns, 40], transposes);
            for processor in [cpu(32, 1 << 10), cpu(64, 1 << 10), gpu(80, 1)] {
                check_exactly(&run::kernel(&nest, processor), processor, &random::data(&nest, seed), "a plain matmul");
            }
        }
    }
}

#[test]
fn several_blocks_of_a_transposed_first_operand() {
    for rows in [300, 301] {
        let nest = nest_builder::matmul(DType::F32, [rows, 320, 9], Transposes::A);
        check_exactly(&run::kernel(&nest, CPU), CPU, &random::data(&nest, 0), "a tall matmul");
    }
}

#[test]
fn every_other_element_up_to_the_end_of_a_buffer() {
    for dtype in [DType::F32, DType::Bf16, DType::I64] {
        let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, 64)]);
        let value = builder.load(dtype, &[2]);
        builder.store(value, &[1]);
        builder.nest.buffers[0].alignment = dtype.size();
        check_exactly(&run::kernel(&builder.nest, CPU), CPU, &random::data(&builder.nest, 0), "a strided copy");
    }
}

#[test]
fn transposes_of_every_type() {
    for (&dtype, extent) in DType::VARIANTS.iter().zip([64, 37, 70].into_iter().cycle()) {
        let mut builder = TestNestBuilder::new(&[
            (LoopRole::Parallel, extent),
            (LoopRole::Parallel, 2),
            (LoopRole::Parallel, extent + 32),
        ]);
        let value = builder.load(dtype, &[1, extent as i64, 2 * extent as i64 + 1]);
        builder.store(value, &[2 * extent as i64 + 65, extent as i64 + 32, 1]);
        for processor in [CPU, GPU] {
            check_exactly(
                &run::kernel(&builder.nest, processor),
                processor,
                &random::data(&builder.nest, 0),
                "a transpose",
            );
        }
    }
}

#[test]
fn top_k_ranks_nan_first_and_the_zeros_together() {
    let row = [0.0, f64::NEG_INFINITY, -0.0, f64::NAN, 1e-40, 0.0, f64::INFINITY, -f64::NAN, -1.0, -0.0];
    for dtype in [DType::F32, DType::F64] {
        let mut builder = TestNestBuilder::new(&[(LoopRole::Serial, 10), (LoopRole::Reduced, 10)]);
        let keys = builder.load(dtype, &[0, 1]);
        let ranked = builder.push(ExprKind::TopKIndex(keys), DType::I32);
        builder.store(ranked, &[1, 0]);
        let buffers = [row.map(|key| Scalar::Float(key).cast(dtype)).to_vec(), vec![Scalar::Int(0); 10]];
        for processor in [CPU, GPU] {
            check_exactly(&run::kernel(&builder.nest, processor), processor, &buffers, "special keys");
        }
    }
}

fn reduction(reduction: Reduction, count: u64, stride: i64) -> Nest {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Reduced, count)]);
    let term = builder.load(DType::F32, &[stride]);
    let total = builder.push(ExprKind::Reduce(reduction, term), DType::F32);
    builder.store(total, &[0]);
    builder.nest
}

#[test]
fn an_extreme_is_nan_wherever_the_nan_is() {
    for (kind, processor) in [(Reduction::Max, CPU), (Reduction::Min, CPU), (Reduction::Max, GPU)] {
        let kernel = run::kernel(&reduction(kind, 301, 1), processor);
        let image = run::compile(&kernel, processor);
        for at in [0, 17, 150, 300] {
            let mut buffers = random::data(&kernel.nest, 0);
            buffers[0][at] = Scalar::Float(f64::NAN);
            assert!(run::launch(&kernel, &image, &buffers).unwrap()[1][0].as_f64().is_nan(), "{kind} at {at}");
        }
    }
}

#[test]
fn a_long_sum_is_accurate() {
    for (count, processor) in [(1 << 26, CPU), (1 << 20, GPU)] {
        let term = f64::from(0.1f32);
        let got = run::run(&reduction(Reduction::Sum, count, 0), processor, &[vec![Scalar::Float(term)], vec![]]);
        assert_eq!(got[1][0].as_f64(), term * count as f64);
    }
}

#[test]
fn softmax_keeps_its_exponentials() {
    for (columns, processor) in [(777, CPU), (777, GPU), (2048, GPU)] {
        let nest = nest_builder::softmax(3, columns);
        let mut expected = random::data(&nest, 0);
        let kernel = run::kernel(&nest, processor);
        assert!(kernel.config.to_string().contains("keeps e3"), "{}", kernel.config);
        let got = run::run(&nest, processor, &expected);
        nest.evaluate(&mut expected);
        for (got, expected) in got[1].iter().zip(&expected[1]) {
            assert!((got.as_f64() / expected.as_f64() - 1.0).abs() < 1e-6, "{got} for {expected}");
        }
    }
}

#[test]
fn the_emulator_misses_no_barrier() {
    let matmuls =
        [DType::F32, DType::Bf16].map(|dtype| nest_builder::matmul(dtype, [64, 64, 127], Transposes::NEITHER));
    for nest in matmuls.into_iter().chain([nest_builder::softmax(2, 2048)]) {
        let kernel = run::kernel(&nest, gpu(80, 1));
        let buffers = random::data(&nest, 0);
        let CodeImage::Cuda { capability, ptx, cubin } = run::compile(&kernel, GPU) else { panic!("not PTX") };
        let barriers: Vec<_> = ptx.match_indices("bar.sync").collect();
        assert!(barriers.len() >= 2, "{ptx}");
        for (at, _) in barriers {
            let broken =
                CodeImage::Cuda { capability, ptx: format!("{}// {}", &ptx[..at], &ptx[at..]), cubin: cubin.clone() };
            let check = run::launch(&kernel, &broken, &buffers).err().and_then(|error| error.check());
            assert!(matches!(check, Some(Check::DataRace | Check::UnwrittenRead)), "{check:?} in {}", kernel.config);
        }
    }
}

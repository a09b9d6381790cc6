//! Every configuration of a matmul that a GPU can be given, and how well its accesses suit the hardware.

use crate::nest_builder::{self, TestNestBuilder, Transposes};
use crate::random;
use crate::reference::check_exactly;
use crate::run::{self, gpu};
use std::collections::BTreeSet;
use tg_gpu_emulator::{Check, Counts};
use tg_ir::kernel::{ExprKind, LoopRole, Nest};
use tg_ir::plan::{CodeImage, Kernel};
use tg_ir::types::DType;
use tg_passes::select::candidates;
use tg_topology::Processor;

fn with_tf32(mut processor: Processor) -> Processor {
    if let Processor::Cuda { tf32, .. } = &mut processor {
        *tf32 = true;
    }
    processor
}

fn kernels(nest: &Nest, processor: Processor) -> impl Iterator<Item = Kernel> {
    candidates(nest, &processor).into_iter().map(|config| Kernel::new("kernel".into(), nest.clone(), config))
}

/// Each orientation takes its own share of the candidates, unless `TG_SEEDS` asks for a long run.
fn check_candidates(dtype: DType, processor: Processor, expected: &str) {
    let step = if std::env::var_os("TG_SEEDS").is_some() { 1 } else { 3 };
    let mut seen = BTreeSet::new();
    for (orientation, transposes) in (0..).zip(Transposes::ALL) {
        // No size is whole tiles, and K goes round the ring of stages more than once.
        let m = if transposes.a { 136 } else { 131 };
        let n = if transposes.b { 67 } else { 72 };
        let k = 5 * 128 / dtype.size() + 8;
        let nest = nest_builder::matmul(dtype, [m, n, k], transposes);
        let buffers = random::data(&nest, orientation);
        let mut wanted = buffers.clone();
        nest.evaluate(&mut wanted);
        for kernel in kernels(&nest, processor).skip(orientation as usize % step).step_by(step) {
            let got = run::launch(&kernel, &run::compile(&kernel, processor), &buffers);
            let got = got.unwrap_or_else(|error| panic!("{error}\n{} with {transposes:?}", kernel.config));
            assert!(
                got[2].iter().zip(&wanted[2]).all(|(a, b)| a.as_f64() == b.as_f64()),
                "{} with {transposes:?}",
                kernel.config
            );
            seen.insert(kernel.config.to_string());
        }
    }
    assert!(seen.len() >= 10 && seen.iter().any(|config| config.contains(expected)), "{seen:#?}");
}

#[test]
fn every_tile_of_ampere() {
    check_candidates(DType::Bf16, gpu(80, 4), "tensor cores, tile 128x256x64");
}

#[test]
fn every_tile_in_tf32() {
    check_candidates(DType::F32, with_tf32(gpu(80, 4)), "in tf32, tile 128x256x32");
}

#[test]
fn every_tile_of_hopper() {
    check_candidates(DType::F16, gpu(90, 4), "grouped cores, tile 128x256x64");
}

#[test]
fn batches_copies_and_axes_of_several_loops() {
    let loops = [
        (LoopRole::Parallel, 2),
        (LoopRole::Parallel, 2),
        (LoopRole::Row, 70),
        (LoopRole::Column, 2),
        (LoopRole::Column, 128),
        (LoopRole::Reduced, 2),
        (LoopRole::Reduced, 64),
    ];
    let mut builder = TestNestBuilder::new(&loops);
    let a = builder.load(DType::Bf16, &[0, 8960, 64, 0, 0, 4480, 1]);
    let b = builder.load(DType::Bf16, &[32768, 0, 0, 16384, 1, 8192, 128]);
    let dot = builder.push(ExprKind::Dot(a, b), DType::F32);
    builder.store(dot, &[35840, 17920, 256, 128, 1, 0, 0]);
    let nest = Nest { copies: 2, ..builder.nest };
    for (capability, cores) in [(80, "tensor"), (90, "grouped"), (100, "tensor")] {
        let kernel = run::kernel(&nest, gpu(capability, 4));
        assert!(kernel.config.to_string().starts_with(&format!("pipelined matmul, {cores}")), "{}", kernel.config);
        check_exactly(&kernel, gpu(capability, 4), &random::data(&nest, 0), "a batch");
    }
}

#[test]
fn what_cannot_be_copied_is_evaluated() {
    let cases = [(DType::Bf16, 90, 67, "tensor"), (DType::F16, 75, 64, "plain"), (DType::F32, 80, 64, "plain")];
    for (dtype, capability, depth, cores) in cases {
        let nest = nest_builder::matmul(dtype, [70, 72, depth], Transposes::NEITHER);
        for kernel in kernels(&nest, gpu(capability, 4)) {
            assert!(kernel.config.to_string().starts_with(&format!("tiled matmul, {cores}")), "{}", kernel.config);
            check_exactly(&kernel, gpu(capability, 4), &random::data(&nest, 0), "an odd depth");
        }
    }
}

/// What a whole launch wastes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct MemoryWaste {
    bank_conflicts: u64,
    global_bytes: u64,
}

fn waste(kernel: &Kernel, processor: Processor) -> MemoryWaste {
    let image = run::compile(kernel, processor);
    let mut counts = Counts::new();
    run::launch_counting(kernel, &image, &random::data(&kernel.nest, 0), Some(&mut counts)).unwrap();
    // An mbarrier is one word, and a TMA load is not done by the lanes.
    counts.retain(|_, count| !count.mnemonic.starts_with("mbarrier") && !count.mnemonic.contains("bulk"));
    assert!(counts.len() > 1);
    MemoryWaste {
        bank_conflicts: counts.values().map(|count| count.bank_conflicts).sum(),
        global_bytes: counts.values().map(|count| count.wasted_bytes).sum(),
    }
}

#[test]
fn no_bank_conflicts_and_whole_sectors() {
    let matmuls = [(DType::Bf16, gpu(80, 1)), (DType::F32, with_tf32(gpu(80, 1))), (DType::Bf16, gpu(90, 1))];
    for (dtype, processor) in matmuls {
        for transposes in [Transposes::NEITHER, Transposes::BOTH] {
            // What the main loop wastes would grow with the depth.
            let [short, long] = [64, 128].map(|depth| {
                let nest = nest_builder::matmul(dtype, [128, 256, depth], transposes);
                waste(&run::kernel(&nest, processor), processor)
            });
            assert_eq!((long, long.global_bytes), (short, 0), "{dtype} on {processor:?} with {transposes:?}");
        }
    }
    let mut transpose = TestNestBuilder::new(&[(LoopRole::Parallel, 64), (LoopRole::Parallel, 96)]);
    let value = transpose.load(DType::F32, &[1, 64]);
    transpose.store(value, &[96, 1]);
    for nest in [transpose.nest, nest_builder::softmax(2, 4096)] {
        assert_eq!(waste(&run::kernel(&nest, gpu(80, 1)), gpu(80, 1)), MemoryWaste::default(), "{nest}");
    }
}

#[test]
fn the_counters_notice_a_stride_and_a_missing_swizzle() {
    let mut builder = TestNestBuilder::new(&[(LoopRole::Parallel, 32)]);
    let value = builder.load(DType::F32, &[8]);
    builder.store(value, &[1]);
    assert_eq!(
        waste(&run::kernel(&builder.nest, gpu(80, 1)), gpu(80, 1)),
        MemoryWaste { bank_conflicts: 0, global_bytes: 32 * 28 }
    );

    let ptx = ".version 8.0\n.target sm_80\n.address_size 64\n.visible .entry column() {
        .shared .align 16 .b8 tile[4096]; .reg .b32 %r<2>;
        mov.u32 %r0, %tid.x; mov.u32 %r1, tile; mad.lo.s32 %r1, %r0, 128, %r1;
        st.shared.b32 [%r1], %r0; ret; }";
    let module = tg_gpu_emulator::Module::parse(ptx).unwrap();
    let launch = tg_gpu_emulator::Launch::new([1; 3], [32, 1, 1]);
    let mut memory = tg_gpu_emulator::GlobalMemory::new(0);
    let mut counts = Counts::new();
    module.kernel("column").unwrap().launch_counting(&launch, &[], &mut memory, Some(&mut counts)).unwrap();
    assert_eq!(counts.values().map(|count| count.bank_conflicts).sum::<u64>(), 31);
}

#[test]
fn the_emulator_misses_no_wait_of_a_pipeline() {
    // One warpgroup alone would need fewer barriers.
    let nest = nest_builder::matmul(DType::Bf16, [128, 64, 512], Transposes::NEITHER);
    for (capability, wait) in
        [(80, "cp.async.wait_group"), (80, "bar.sync"), (90, "wgmma.wait_group"), (90, "bar.sync")]
    {
        let kernel = run::kernel(&nest, gpu(capability, 1));
        let CodeImage::Cuda { ptx, .. } = run::compile(&kernel, gpu(capability, 1)) else { panic!("not PTX") };
        assert!(ptx.matches(wait).count() >= 2, "{ptx}");
        for (at, _) in ptx.match_indices(wait) {
            let broken = CodeImage::Cuda { capability, ptx: format!("{}// {}", &ptx[..at], &ptx[at..]), cubin: None };
            let check = run::launch(&kernel, &broken, &random::data(&nest, 0)).err().and_then(|error| error.check());
            let is_noticed = matches!(check, Some(Check::DataRace | Check::UnwrittenRead | Check::AsyncNotWaited));
            assert!(is_noticed, "{check:?} without the {wait} at {at} in {}", kernel.config);
        }
    }
}

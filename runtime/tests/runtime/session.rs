use crate::plans::*;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use tg_ir::check::Interval;
use tg_ir::layout::{IndexSet, Placement};
use tg_ir::module::StorageKind;
use tg_ir::plan::Peer::Member;
use tg_ir::plan::ValueDomain;
use tg_runtime::*;

pub fn load(plan: Plan) -> Session {
    Session::load(plan, &tensors([]), &Options { check_replicas: true, ..Options::default() }).unwrap()
}

#[test]
fn a_gather_arrives_whole_and_is_counted() {
    // The larger pieces are copied in several chunks.
    for (devices, each) in [(1, 5), (2, 1), (2, 700_001), (3, 5), (7, 33), (24, 2)] {
        let mut session = load(gather(devices, each));
        let x = counting(&session.plan().entries[0].inputs[0].ty);
        for _ in 0..3 {
            assert_eq!(session.call("main", &tensors([("x", x.clone())])).unwrap(), [("y".into(), x.clone())]);
            assert_eq!(session.sent_bytes(), vec![Bytes(4 * each * (devices as u64 - 1)); devices]);
        }
    }
}

#[test]
fn any_layout_comes_back_as_it_went_in() {
    let cut = |sets: [IndexSet; 3]| Placement::Split { dim: 1, ranges: sets.into_iter().collect() };
    let halo = cut([0..5, 3..9, 7..12].map(|range| IndexSet::interval(12, range)));
    let heads = cut([0..1, 1..4, 0..0].map(|range| IndexSet::periodic(12, 4, [range])));
    let parts = [Placement::Replicated, split(0, 2, 3), split(1, 12, 3), split(2, 5, 3), halo, heads];
    let mut ports: Vec<Port> =
        (0..).zip(parts).map(|(n, part)| port(&format!("x{n}"), DType::F16, &[2, 12, 5], part)).collect();
    ports.push(port("scalar", DType::I64, &[], Placement::Replicated));
    ports.push(port("empty", DType::F32, &[3, 0], split(0, 3, 3)));
    ports.push(port("large", DType::Bf16, &[1500, 1201], split(1, 1201, 3)));
    let outputs = load(identity(3, &ports)).call("main", &Random::weights(7)).unwrap();
    assert!(outputs.iter().map(|(_, tensor)| tensor.clone()).eq(ports.iter().map(|port| random_tensor(port, 7))));
}

/// Device 0 lists its receive from device 1 first, but device 1 sends only after device 2's send has been taken.
#[test]
fn a_receiver_takes_whatever_is_ready() {
    let plan = by_hand(vec![
        vec![exchange(&[], &[(Member(1), at(512)), (Member(2), at(768))], 256)],
        vec![exchange(&[], &[(Member(2), at(512))], 256), exchange(&[(Member(0), at(512))], &[], 256)],
        vec![exchange(&[(Member(0), at(256))], &[], 256), exchange(&[(Member(1), at(512))], &[], 256)],
    ]);
    assert_eq!(rows_after_a_call(&mut load(plan)), [0, 7, 6, 3, 7, 5, 6, 7, 8]);
}

#[test]
fn params_are_loaded_and_state_lasts_from_call_to_call() {
    let x = port("x", DType::F32, &[4], split(0, 4, 2));
    let mut plan = identity(2, std::slice::from_ref(&x));
    plan.unused.push("spare".into());
    let state = store(&mut plan, StorageKind::State, Port { name: "last".into(), ..x.clone() });
    store(&mut plan, StorageKind::Param, port("w", DType::F32, &[3, 5], split(1, 5, 2)));
    instructions(&mut plan, 0).push(copy(256, state, 8));
    let w = |dtype| counting(&TensorType::new(dtype, [3, 5]));
    let weights = tensors([("w", w(DType::Bf16)), ("spare", w(DType::U8)), ("h.6.w", w(DType::U8))]);
    let mut session = Session::load(plan, &weights, &Options::default()).unwrap();
    let notes: Vec<String> = session.take_notes().iter().map(Note::to_string).collect();
    let undeclared = "warning: the weights hold tensors that the model does not declare: `h.6.w`";
    assert_eq!(notes, ["note: converted `w` from bf16 to f32", undeclared]);
    assert_eq!(session.stored("w").unwrap(), w(DType::F32));
    assert_eq!(session.stored("last").unwrap(), Tensor::zeros(x.ty.clone()));
    session.call("main", &tensors([("x", counting(&x.ty))])).unwrap();
    assert_eq!(session.stored("last").unwrap(), counting(&x.ty));
    assert!(session.stored("lost").unwrap_err().to_string().ends_with("the nearest name is `last`"));
}

#[test]
fn replicas_that_differ_are_named() {
    let mut plan = by_hand(vec![vec![], vec![], vec![copy(512, 257, 1)]]);
    let x = port("x", DType::I32, &[2, 64], Placement::Replicated);
    (plan.entries[0].inputs, plan.entries[0].outputs) = (vec![x.clone()], vec![x.clone()]);
    let error = load(plan).call("main", &tensors([("x", counting(&x.ty))])).unwrap_err();
    let expected = "element [0, 0] is 0 (0x00000000) on device 0 and 16384 (0x00004000) on device 2";
    assert_eq!(error.to_string(), format!("the replicas of `x` differ: {expected}"));
}

#[test]
fn wrong_tensors_are_named() {
    let ports =
        [port("ids", DType::I32, &[2], Placement::Replicated), port("mask", DType::Bool, &[2], Placement::Replicated)];
    let mut session = load(identity(1, &ports));
    let mut error = |ids: (&str, Tensor), mask: &str| {
        session.call("main", &tensors([ids, (mask, counting(&ports[1].ty))])).unwrap_err().to_string()
    };
    let ids = |dtype, values: &[i64]| {
        Tensor::from_scalars(TensorType::new(dtype, [values.len() as u64]), values.iter().copied().map(Scalar::Int))
    };
    let missing = "the inputs have no tensor `mask` (bool[2]); the nearest name is `masks`";
    assert_eq!(error(("ids", ids(DType::I32, &[1, 2])), "masks"), missing);
    assert!(error(("tokenizer.out.ids", ids(DType::I32, &[1, 2])), "mask").ends_with("is `tokenizer.out.ids`"));
    assert_eq!(error(("ids", ids(DType::F32, &[1, 2])), "mask"), "tensor `ids` is f32[2], and the model needs i32[2]");
    assert_eq!(
        error(("ids", ids(DType::I64, &[1, 1 << 31])), "mask"),
        "tensor `ids` holds 2147483648, which does not fit in i32"
    );
    let both = error(("ids", ids(DType::I32, &[1, 2, 3])), "masks");
    assert!(both.starts_with("2 tensors") && both.contains("is i32[3]") && both.ends_with(missing), "{both}");
    let short = Tensor { bytes: vec![0], ..ids(DType::I32, &[1, 2]) };
    assert!(error(("ids", short), "mask").contains("but has 1 bytes"));
}

#[test]
fn too_little_memory_is_an_error() {
    let mut plan = gather(2, 1);
    plan.programs[0].arena = Bytes(1 << 50);
    let error = Session::load(plan, &tensors([]), &Options::default()).err().unwrap();
    assert!(error.to_string().starts_with("the plan needs 2.00 PiB of memory, and only "), "{error}");
}

#[test]
fn random_tensors_depend_on_seed_and_name_and_stay_in_range() {
    let w = port("w", DType::F32, &[400, 100], Placement::Replicated);
    assert_eq!(random_tensor(&w, 1), random_tensor(&w, 1));
    assert_ne!(random_tensor(&w, 1), random_tensor(&w, 2));
    assert_ne!(random_tensor(&w, 1), random_tensor(&Port { name: "v".into(), ..w.clone() }, 1));
    for (source, variance) in [(Random::weights(1), 1.0 / 400.0), (Random::inputs(1), 1.0)] {
        let tensor = source.tensor(Role::Weights, &w).unwrap();
        let moment = |power| tensor.scalars().map(|x| x.as_f64().powi(power)).sum::<f64>() / 40_000.0;
        assert!(moment(1).powi(2) < 1e-3 * variance && (moment(2) / variance - 1.0).abs() < 0.03);
    }
    for (dtype, bound, greatest) in [(DType::I32, 50, 49), (DType::I8, 1000, 127), (DType::I64, 0, 0)] {
        let ids = random_tensor(
            &Port {
                domain: ValueDomain::Integers(Interval::new(0, bound - 1)),
                ..port("i", dtype, &[5000], Placement::Replicated)
            },
            0,
        );
        let values = || ids.scalars().map(Scalar::as_i64);
        assert_eq!((values().min(), values().max()), (Some(0), Some(greatest)));
    }
}

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The calling thread drives device 0, so it runs everything that the other threads do.
#[test]
fn a_prepared_call_allocates_nothing() {
    let mut session = Session::load(gather(3, 64), &tensors([]), &Options::default()).unwrap();
    let mut call = session.prepare("main", &Random::inputs(0)).unwrap();
    let before = ALLOCATIONS.get();
    for round in 0..200 {
        call.input_mut("x").unwrap().fill(round);
        session.run(&mut call).unwrap();
        assert!(call.outputs()[0].1.bytes.iter().all(|&byte| byte == round));
    }
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(matches!(load(gather(2, 64)).run(&mut call), Err(Error::ForeignCall)));
}

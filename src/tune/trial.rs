//! Runs kernels that all compute one nest, in a plan of their own and on random data.

use crate::Error;
use crate::verify::{Comparison, Expected, rounding, tolerance};
use std::time::Instant;
use tg_ir::check::Interval;
use tg_ir::graph::Origin;
use tg_ir::ids::{DeviceId, FileId, KernelId};
use tg_ir::interpret::largest;
use tg_ir::kernel::{KernelBuffer, LoopRole};
use tg_ir::layout::{Layout, Mesh};
use tg_ir::module::StorageKind;
use tg_ir::plan::{
    ALIGNMENT, ArenaAddress, Holders, Instruction, InstructionKind, Kernel, Plan, Port, Procedure, Program,
    ProgramTarget, Rank, Signature, StoredTensor, Stream, ValueDomain,
};
use tg_ir::types::TensorType;
use tg_ir::units::{Bytes, Seconds};
use tg_runtime::{Random, Session, Tensor};
use tg_topology::{Device, Processor};

/// A timed call launches a kernel this often, and the quickest of so many calls counts. The first two warm up.
const LAUNCHES: usize = 10;
const CALLS: usize = 5;

/// Twice the L2 cache of a B200, which is the largest.
const COLD_BYTES: u64 = 256 << 20;

/// Each kernel has two entries. One launches it once, after resetting what it stores to. The other launches it many times,
/// going round enough sets of buffers to leave the cache as cold as a model would.
fn plan(kernels: Vec<Kernel>, device: &Device) -> Plan {
    let Processor::Cuda { capability, .. } = device.processor else { unreachable!("only GPUs are tuned") };
    let (nest, mesh) = (&kernels[0].nest, Mesh { axes: vec![], devices: vec![DeviceId(0)] });
    let (arguments, size): (Vec<(KernelBuffer, bool)>, _) =
        (nest.arguments().collect(), |it: KernelBuffer| it.elements * it.dtype.size());
    let bytes: u64 = arguments.iter().map(|own| size(own.0)).sum();
    let sets = (COLD_BYTES.div_ceil(bytes.max(1)) as usize).min(LAUNCHES);
    let (mut storage, mut offsets, mut end) = (Vec::new(), Vec::new(), 0);
    let mut add = |buffer: KernelBuffer| {
        // Attention's integers are positions among its terms.
        let positions = ValueDomain::Integers(Interval::new(0, nest.extent(LoopRole::Reduced) as i64 - 1));
        let domain = nest.attention().map_or(ValueDomain::Any, |_| positions);
        let (name, ty) = (storage.len().to_string(), TensorType::new(buffer.dtype, [buffer.elements]));
        let port = Port { name, ty, layout: Layout::replicated(&mesh), holders: Holders::All, domain };
        storage.push(StoredTensor { kind: StorageKind::Param, port });
        offsets.push(end);
        end += size(buffer).next_multiple_of(ALIGNMENT);
        ArenaAddress::at(offsets[offsets.len() - 1])
    };
    let places: Vec<Vec<ArenaAddress>> = (0..sets).map(|_| arguments.iter().map(|own| add(own.0)).collect()).collect();
    let stored = arguments.iter().zip(&places[0]).filter(|(own, _)| own.1);
    let resets: Vec<InstructionKind> =
        stored.map(|(own, &to)| InstructionKind::Copy { from: add(own.0), to, bytes: Bytes(size(own.0)) }).collect();
    let procedure = |actions: Vec<InstructionKind>| {
        let instruction =
            |action| Instruction { stream: Stream::Compute, kind: action, origin: Origin { file: FileId(0), line: 0 } };
        Procedure { instructions: actions.into_iter().map(instruction).collect(), ..Procedure::default() }
    };
    let procedures: Vec<Procedure> = (0..kernels.len())
        .flat_map(|number| {
            let launch = |turn: usize| InstructionKind::Launch {
                kernel: KernelId::new(number),
                buffers: places[turn % sets].clone(),
            };
            [resets.iter().cloned().chain([launch(0)]).collect(), (0..LAUNCHES).map(launch).collect()].map(procedure)
        })
        .collect();
    let signature = |number: usize| Signature { name: number.to_string(), ..Signature::default() };
    Plan {
        topology: device.kind.clone(),
        basis: String::new(),
        files: vec!["tg tune".into()],
        mesh,
        storage,
        unused: vec![],
        entries: (0..procedures.len()).map(signature).collect(),
        collectives: vec![],
        ranks: vec![Rank { program: 0, table: vec![] }],
        programs: vec![Program {
            target: ProgramTarget::Cuda { capability },
            arena: Bytes(end),
            table: 0,
            storage: offsets,
            prepacked: Default::default(),
            procedures,
        }],
        kernels,
        code: vec![],
        sidecar: Default::default(),
        embedded: vec![],
        optional_inputs: vec![],
    }
}

/// The time of each kernel. It fails if one's results differ from the first's by more than rounding explains.
pub fn times(kernels: Vec<Kernel>, device: &Device) -> Result<Vec<Seconds>, Error> {
    let mut plan = plan(kernels.clone(), device);
    tg_backends::generate(&mut plan)?;
    let (mut session, nest) = (Session::load(plan, &Random::inputs(0), &Default::default())?, &kernels[0].nest);

    let allowed = nest
        .exprs
        .iter()
        .map(|expr| expr.dtype)
        .chain(kernels.iter().filter_map(rounding))
        .map(tolerance)
        .fold(0.0, f64::max);
    let mut first: Vec<Tensor> = Vec::new();
    for (number, kernel) in kernels.iter().enumerate() {
        session.call(&(2 * number).to_string(), &Random::inputs(0))?;
        let stored = nest.arguments().enumerate().filter(|(_, own)| own.1);
        let results: Vec<Tensor> = stored.map(|(at, _)| session.stored(&at.to_string())).collect::<Result<_, _>>()?;
        for (tensor, got) in first.iter().zip(&results).filter(|(tensor, got)| tensor.bytes != got.bytes) {
            let size = largest(&tensor.scalars().collect::<Vec<_>>());
            let expected = Expected {
                role: "result".into(),
                name: kernel.name.clone(),
                tensor: tensor.clone(),
                allowed: allowed * size,
            };
            if let comparison @ Comparison { wrong: Some(_), .. } = expected.compare(got) {
                let other = if kernel.library.is_some() { "cuBLAS".into() } else { kernel.config.to_string() };
                return Err(Error::Internal {
                    pass: "select",
                    fault: format!("{other} disagrees with {}: {comparison}", kernels[0].config),
                });
            }
        }
        if number == 0 {
            first = results;
        }
    }
    let time = |number: usize| {
        let mut call = session.prepare(&(2 * number + 1).to_string(), &Random::inputs(0))?;
        let mut least = f64::INFINITY;
        for _ in 0..CALLS {
            let start = Instant::now();
            session.run(&mut call)?;
            least = least.min(start.elapsed().as_secs_f64());
        }
        Ok(Seconds(least / LAUNCHES as f64))
    };
    (0..kernels.len()).map(time).collect()
}

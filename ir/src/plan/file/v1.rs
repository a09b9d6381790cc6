//! Version 1 of a plan's body, and its migration to version 2.
//!
//! Version 1 is postcard's encoding, which has no names: only the order of fields and variants says what a byte means. The
//! types here are that order, frozen. They use none of the live types, so **never change them**. They are read by position
//! and written by name, which gives a body of version 2.

use serde::{Deserialize, Serialize, Serializer};
use std::collections::BTreeMap;

/// The body of version 2 that means the same as a `body` of version 1.
pub fn migrate(body: &[u8]) -> Result<Vec<u8>, postcard::Error> {
    let mut plan: Plan = postcard::from_bytes(body)?;
    // Only an ONNX model brought weights of its own.
    let is_imported = plan.files.first().is_some_and(|model| model.to_ascii_lowercase().ends_with(".onnx"));
    let has_params = plan.storage.iter().any(|stored| matches!(stored.kind, StorageKind::Param));
    plan.sidecar = Sidecar::Unverified { is_required: is_imported && has_params };
    // It does not say which params were inputs with a default, so the inputs may give any.
    let params = plan.storage.iter().filter(|stored| is_imported && matches!(stored.kind, StorageKind::Param));
    plan.optional_inputs = params.map(|param| param.port.name.clone()).collect();
    Ok(rmp_serde::to_vec_named(&plan).expect("writing to memory cannot fail"))
}

#[derive(Default, Serialize)]
enum Sidecar {
    #[default]
    None,
    Unverified {
        is_required: bool,
    },
}

#[derive(Serialize)]
enum Domain {
    Any,
    Integers { least: i64, greatest: i64 },
}

/// Indices were in range if they were in `0..bound`.
fn as_domain<S: Serializer>(bound: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    let domain = match *bound {
        Some(bound) => Domain::Integers { least: 0, greatest: bound.saturating_sub(1) as i64 },
        None => Domain::Any,
    };
    domain.serialize(serializer)
}

macro_rules! frozen {
    ($($item:item)*) => { $(#[derive(Serialize, Deserialize)] $item)* };
}

// The plan and its tables.
frozen! {
    struct Plan {
        topology: String,
        basis: String,
        files: Vec<String>,
        mesh: Mesh,
        storage: Vec<Stored>,
        unused: Vec<String>,
        entries: Vec<Signature>,
        collectives: Vec<Collective>,
        members: Vec<Member>,
        programs: Vec<Program>,
        kernels: Vec<Kernel>,
        code: Vec<Code>,
        #[serde(skip_deserializing)]
        sidecar: Sidecar,
        #[serde(skip_deserializing)]
        optional_inputs: Vec<String>,
    }
    struct Mesh { axes: Vec<Axis>, devices: Vec<u32> }
    struct Axis { name: String, size: u64 }
    struct Stored { kind: StorageKind, port: Port }
    enum StorageKind { Param, State }
    struct Signature { name: String, inputs: Vec<Port>, outputs: Vec<Port>, predicted: f64 }
    struct Port {
        name: String,
        ty: TensorType,
        layout: Vec<Part>,
        holders: Holders,
        #[serde(rename(serialize = "domain"), serialize_with = "as_domain")]
        index_bound: Option<u64>,
    }
    struct TensorType { dtype: DType, shape: Vec<u64> }
    enum DType { F32, Bf16, F16, F64, I64, I32, I8, U8, Bool }
    enum Part { Replicated, Split { dim: u64, cut: Vec<IndexSet> }, Partial(Reduction) }
    struct IndexSet { size: u64, period: u64, runs: Vec<(u64, u64)> }
    enum Reduction { Sum, Max, Min }
    enum Holders { All, Stages(Vec<u64>) }
    struct Origin { file: u32, line: u32 }
    struct Collective {
        entry: u64,
        kind: CollectiveKind,
        axes: Vec<u32>,
        bytes: u64,
        origin: Origin,
        reason: String,
        algorithm: Algorithm,
        bucket: Option<u32>,
    }
    enum CollectiveKind { AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast, Reduce, Scatter, Gather, Permute }
    enum Algorithm { Direct, Ring, Tree, DoubleBinaryTree, Butterfly, Hierarchical, Library }
    struct Member { program: u64, table: Vec<i64> }
    struct Code { kernels: Vec<u32>, image: Image }
    enum Image {
        Cpu { architecture: String, features: Vec<String>, object: serde_bytes::ByteBuf },
        Cuda { capability: u32, ptx: String, cubin: Option<serde_bytes::ByteBuf> },
    }
}

// Programs and their instructions.
frozen! {
    struct Program {
        target: Target,
        arena: u64,
        table: u64,
        storage: Vec<u64>,
        panels: BTreeMap<u32, Panels>,
        procedures: Vec<Procedure>,
    }
    enum Target { Cpu { threads: u32, scratch: u64, scratch_bytes: u64 }, Cuda { capability: u32 } }
    struct Panels { width: u64, dimensions: Vec<Dimension> }
    struct Dimension { extent: u64, along: Along, step: u64 }
    enum Along { Batch, Columns, Depth }
    struct Procedure {
        inputs: Vec<u64>,
        outputs: Vec<u64>,
        instructions: Vec<Instruction>,
        routines: Vec<Vec<Instruction>>,
        purposes: Vec<String>,
    }
    struct Instruction { stream: Stream, action: Action, origin: Origin }
    enum Stream { Compute, Communication }
    enum Action {
        Launch { kernel: u32, buffers: Vec<Place> },
        Copy { from: Place, to: Place, bytes: u64 },
        Exchange(Exchange),
        Library(LibraryCall),
        Record(u32),
        Wait(u32),
        Call { routine: u32, bases: Vec<u64> },
    }
    struct Place { offset: u64, shift: Option<u32>, base: Option<u32> }
    struct Exchange { collective: u32, axes: Vec<u32>, sends: Vec<Transfer>, receives: Vec<Transfer> }
    struct Transfer { peer: Peer, place: Place, bytes: u64 }
    enum Peer { Member(u64), Ahead(u64) }
    struct LibraryCall {
        collective: u32,
        axes: Vec<u32>,
        operation: Operation,
        dtype: DType,
        elements: u64,
        from: Place,
        to: Place,
        adder: Option<u32>,
    }
    enum Operation { AllReduce, AllGather, ReduceScatter, AllToAll }
}

// Kernels and their nests.
frozen! {
    struct Kernel {
        name: String,
        nest: Nest,
        config: Config,
        launch: Launch,
        maps: Vec<TensorMap>,
        library: Option<Gemm>,
    }
    enum Launch { Cpu { tasks: u64, scratch_bytes: u64 }, Cuda { grid: [u32; 3], block: [u32; 3], shared_bytes: u32 } }
    struct TensorMap { buffer: u64, offset: u64, dimensions: Vec<MapDimension> }
    struct MapDimension { extent: u64, stride: u64, size: u32, along: Along, step: u64 }
    struct Gemm { extents: [u32; 4], matrices: [Matrix; 3], is_tf32: bool }
    struct Matrix { buffer: u64, dtype: DType, is_transposed: bool, offset: u64, pitch: u32, spacing: u64 }
    struct Nest { buffers: Vec<Buffer>, loops: Vec<Loop>, exprs: Vec<Expr>, stores: Vec<Store>, copies: u32 }
    struct Buffer { dtype: DType, elements: u64, alignment: u64, panel_width: Option<u64> }
    struct Loop { extent: u64, role: Role }
    enum Role { Parallel, Row, Column, Serial, Reduced, Inner }
    struct Affine { offset: i64, strides: Vec<i64> }
    struct Address { buffer: u64, at: Affine, lookup: Option<(u32, i64)>, mask: Option<u32> }
    struct Store { address: Address, value: u32, add: bool }
    struct Expr { kind: ExprKind, dtype: DType }
    enum ExprKind {
        Constant(Scalar),
        Index(Affine),
        Load(Address),
        Map(Elementwise, Vec<u32>),
        Reduce(Reduction, u32),
        Dot(u32, u32),
        Scan(u32),
        Ranked(u32),
        Score(u32, u32),
        Seen(u32, u32),
        Average { scores: u32, values: u32, is_guarded: bool },
        LogTotal(u32),
    }
    enum Scalar { Float(f64), Int(i64) }
    enum Elementwise {
        Broadcast, Cast, Neg, Abs, Exp, Log, Sqrt, Rsqrt, Tanh, Erf, Sin, Cos, Not, And, Or, Add, Sub, Mul, Div,
        FloorDiv, Mod, Pow, Max, Min, Eq, Ne, Lt, Le, Select, Index, Hash,
    }
}

// The configurations of kernels.
frozen! {
    enum Config { Cpu { vector_bytes: u32, schedule: CpuSchedule }, Cuda { wide_indices: bool, schedule: CudaSchedule } }
    enum CpuSchedule { Sweep { sweep: Sweep, items: u64 }, Packed(Packed), Streamed(Streamed), Blocked(Blocked) }
    enum CudaSchedule {
        Sweep { sweep: Sweep, threads: u32, team: u32 },
        Squares(Sweep),
        Tiled(Tiled),
        Pipelined(Pipelined),
        Flash(Flash),
    }
    struct Sweep {
        along: Vec<u64>,
        lanes: u32,
        chunk: u64,
        across: Option<u64>,
        transposed: Vec<u32>,
        kept: Vec<u32>,
        wide_sums: bool,
    }
    struct Packed {
        swapped: bool,
        lanes: u32,
        tile: [u64; 2],
        block: [u64; 3],
        sources: [Source; 2],
        segment: u64,
        blocks: u64,
    }
    enum Source { AlongDepth, AlongSide, InPlace, Widened }
    struct Streamed { swapped: bool, lanes: u32, columns: u64, depth: u64 }
    struct Blocked { lanes: u32, tile: [u64; 3], block: [u64; 2] }
    enum Cores { Plain, Tensor, Grouped }
    struct Tiled { swapped: bool, cores: Cores, tile: [u32; 3], warps: [u32; 2], along_depth: [bool; 2], lanes: [u32; 3] }
    struct Pipelined {
        swapped: bool,
        cores: Cores,
        element_bytes: u32,
        tile: [u32; 2],
        warps: [u32; 2],
        stages: u32,
        along_depth: [bool; 2],
        lanes: u32,
    }
    struct Flash { cores: Cores, warps: u32, bands: u32, terms: u32, columns: u32, stages: u32, lanes: [u32; 3] }
}

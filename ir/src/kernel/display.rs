//! The text of a nest, of its configuration and of its launch.

use super::hardware::F32_BYTES;
use super::{
    Address, Affine, CpuSchedule, CudaSchedule, ExprKind, KernelConfig, Launch, Nest, OperandPacking,
    PointwiseOrReduction,
};
use std::fmt;

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut terms = Vec::new();
        for (number, &stride) in self.strides.iter().enumerate() {
            match stride {
                0 => {}
                1 => terms.push(format!("i{number}")),
                _ => terms.push(format!("{stride}*i{number}")),
            }
        }
        if self.offset != 0 || terms.is_empty() {
            terms.push(self.offset.to_string());
        }
        f.write_str(&terms.join(" + ").replace("+ -", "- "))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "b{}[{}", self.buffer, self.at)?;
        if let Some((index, stride)) = self.lookup {
            write!(f, " + {stride}*{index}")?;
        }
        f.write_str("]")?;
        if let Some(mask) = self.mask {
            write!(f, " if {mask}")?;
        }
        Ok(())
    }
}

impl fmt::Display for ExprKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let operands = self.operands().iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
        match self {
            Self::Constant(value) => write!(f, "{value}"),
            Self::Index(at) => write!(f, "{at}"),
            Self::Load(address) => write!(f, "load {address}"),
            Self::Map(function, _) => write!(f, "{function} {operands}"),
            Self::Reduce(reduction, _) => write!(f, "reduce {reduction} {operands}"),
            Self::RaggedDot { .. } => write!(f, "ragged dot {operands}"),
            Self::Dot(..) => write!(f, "dot {operands}"),
            Self::Score(..) => write!(f, "score {operands}"),
            Self::IsVisible(..) => write!(f, "seen {operands}"),
            Self::SoftmaxAverage { is_guarded: true, .. } => write!(f, "average {operands}"),
            Self::SoftmaxAverage { is_guarded: false, .. } => write!(f, "unguarded average {operands}"),
            Self::LogSumExp(_) => write!(f, "log total {operands}"),
            Self::Scan(_) => write!(f, "scan {operands}"),
            Self::TopKIndex(_) => write!(f, "ranked {operands}"),
        }
    }
}

/// Each line is indented by as many spaces as the width asks for.
impl fmt::Display for Nest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = " ".repeat(f.width().unwrap_or(0));

        write!(f, "{indent}buffers ")?;
        for (number, buffer) in self.buffers.iter().enumerate() {
            let separator = if number == 0 { "" } else { ", " };
            write!(f, "{separator}b{number}: {}[{}]", buffer.dtype, buffer.elements)?;
            if let Some(width) = buffer.prepacked_width {
                write!(f, " in panels of {width}")?;
            }
        }
        if self.copies > 1 {
            write!(f, "; {} copies", self.copies)?;
        }
        writeln!(f)?;

        write!(f, "{indent}loops")?;
        for (number, level) in self.loops.iter().enumerate() {
            let separator = if number == 0 { "" } else { "," };
            write!(f, "{separator} i{number}: {} {}", level.extent, level.role)?;
        }
        writeln!(f)?;

        for (number, expr) in self.exprs.iter().enumerate() {
            writeln!(f, "{indent}e{number}: {} = {}", expr.dtype, expr.kind)?;
        }
        for store in &self.stores {
            let assignment = if store.add { "+=" } else { "=" };
            writeln!(f, "{indent}store {} {assignment} {}", store.address, store.value)?;
        }
        Ok(())
    }
}

impl fmt::Display for KernelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu { schedule, .. } => write_cpu_schedule(f, schedule),
            Self::Cuda { schedule, .. } => write_cuda_schedule(f, schedule),
        }
    }
}

fn write_cpu_schedule(f: &mut fmt::Formatter<'_>, schedule: &CpuSchedule) -> fmt::Result {
    match schedule {
        CpuSchedule::PointwiseOrReduction { tiling, items } => write!(f, "{tiling}, {items} items a task"),
        CpuSchedule::PackedGemm(gemm) => {
            let [mr, nr] = gemm.tile;
            let [m, n, k] = gemm.block;
            write!(f, "packed matmul, tile {mr}x{nr}, block {m}x{n}x{k}{}", swapped_suffix(gemm.swapped))?;
            for (operand, packing) in ["rows", "panels"].into_iter().zip(gemm.packing) {
                if packing == OperandPacking::InPlace {
                    write!(f, ", {operand} in place")?;
                }
            }
            Ok(())
        }
        CpuSchedule::Gemv(gemv) => {
            write!(f, "streamed matmul, {} columns a task{}", gemv.columns, swapped_suffix(gemv.swapped))
        }
        CpuSchedule::FlashAttention(flash) => {
            let [mr, nr, _] = flash.tile;
            let [m, n] = flash.block;
            write!(f, "blocked attention, tile {mr}x{nr}, block {m}x{n}")
        }
    }
}

fn write_cuda_schedule(f: &mut fmt::Formatter<'_>, schedule: &CudaSchedule) -> fmt::Result {
    match schedule {
        CudaSchedule::PointwiseOrReduction { tiling, threads, team } => {
            write!(f, "{tiling}, {threads} threads in teams of {team}")
        }
        CudaSchedule::TiledTranspose(tiling) => write!(f, "{tiling}"),
        CudaSchedule::TiledGemm(gemm) => {
            let [m, n, k] = gemm.tile;
            let [row_warps, column_warps] = gemm.warps;
            write!(f, "tiled matmul, {} cores, tile {m}x{n}x{k}", gemm.cores)?;
            write!(f, ", warps {row_warps}x{column_warps}{}", swapped_suffix(gemm.swapped))
        }
        CudaSchedule::MultistageGemm(gemm) => {
            let [m, n] = gemm.tile;
            let k = gemm.depth();
            let tf32 = if gemm.element_bytes == F32_BYTES { " in tf32" } else { "" };
            write!(f, "pipelined matmul, {} cores{tf32}, tile {m}x{n}x{k}", gemm.cores)?;
            write!(f, ", {} stages{}", gemm.stages, swapped_suffix(gemm.swapped))
        }
        CudaSchedule::FlashAttention(flash) => {
            write!(f, "flash attention, {} cores", flash.cores)?;
            write!(f, ", tile {}x{}x{}, {} warps", flash.rows(), flash.reduced, flash.columns, flash.warps)
        }
    }
}

fn swapped_suffix(swapped: bool) -> &'static str {
    if swapped { ", swapped" } else { "" }
}

impl fmt::Display for PointwiseOrReduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sweep")?;
        if !self.along.is_empty() {
            write!(f, ", {} lanes along", self.lanes)?;
        }
        for number in &self.along {
            write!(f, " i{number}")?;
        }
        if let Some(number) = self.across {
            write!(f, ", across i{number}")?;
        }
        for expr in &self.transposed {
            write!(f, ", transposes {expr}")?;
        }
        for expr in &self.kept {
            write!(f, ", keeps {expr}")?;
        }
        if self.wide_sums {
            f.write_str(", f64 sums")?;
        }
        Ok(())
    }
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu { tasks, scratch_bytes } => {
                write!(f, "tasks {tasks}, each with {} B of scratch", scratch_bytes.0)
            }
            Self::Cuda { grid, block: [threads, ..], shared_bytes } => {
                write!(f, "blocks {grid:?}, each with {threads} threads and {shared_bytes} B of shared memory")
            }
        }
    }
}

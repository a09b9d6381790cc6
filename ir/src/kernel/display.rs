//! The text of a nest and of its configuration.

use super::{
    Address, Affine, CpuFlashAttention, CpuSchedule, CudaSchedule, ExprKind, KernelConfig, MultistageGemm, Nest,
    OperandPacking, PackedGemm, PointwiseOrReduction, TiledGemm,
};
use std::fmt;

impl fmt::Display for Affine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let term = |(number, &stride): (usize, &i64)| match stride {
            0 => None,
            1 => Some(format!("i{number}")),
            _ => Some(format!("{stride}*i{number}")),
        };
        let mut terms: Vec<String> = self.strides.iter().enumerate().filter_map(term).collect();
        if self.offset != 0 || terms.is_empty() {
            terms.push(self.offset.to_string());
        }
        f.write_str(&terms.join(" + ").replace("+ -", "- "))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let lookup = self.lookup.map(|(index, stride)| format!(" + {stride}*{index}")).unwrap_or_default();
        let mask = self.mask.map(|mask| format!(" if {mask}")).unwrap_or_default();
        write!(f, "b{}[{}{lookup}]{mask}", self.buffer, self.at)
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
            Self::Dot(..) => write!(f, "dot {operands}"),
            Self::Score(..) => write!(f, "score {operands}"),
            Self::IsVisible(..) => write!(f, "seen {operands}"),
            Self::SoftmaxAverage { is_guarded, .. } => {
                write!(f, "{}average {operands}", if *is_guarded { "" } else { "unguarded " })
            }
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
        let buffers = self.buffers.iter().enumerate().map(|(number, buffer)| {
            let panels = buffer.prepacked_width.map(|width| format!(" in panels of {width}")).unwrap_or_default();
            format!("b{number}: {}[{}]{panels}", buffer.dtype, buffer.elements)
        });
        let copies = if self.copies > 1 { format!("; {} copies", self.copies) } else { String::new() };
        writeln!(f, "{indent}buffers {}{copies}", buffers.collect::<Vec<_>>().join(", "))?;
        let loops =
            self.loops.iter().enumerate().map(|(number, each)| format!(" i{number}: {} {}", each.extent, each.role));
        writeln!(f, "{indent}loops{}", loops.collect::<Vec<_>>().join(","))?;
        for (number, expr) in self.exprs.iter().enumerate() {
            writeln!(f, "{indent}e{number}: {} = {}", expr.dtype, expr.kind)?;
        }
        let assignment = |add| if add { "+=" } else { "=" };
        self.stores.iter().try_for_each(|store| {
            writeln!(f, "{indent}store {} {} {}", store.address, assignment(store.add), store.value)
        })
    }
}

impl fmt::Display for KernelConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let swap = |swapped| if swapped { ", swapped" } else { "" };
        match self {
            Self::Cpu { schedule: CpuSchedule::PointwiseOrReduction { sweep, items }, .. } => {
                write!(f, "{sweep}, {items} items a task")
            }
            Self::Cpu { schedule: CpuSchedule::PackedGemm(packed), .. } => {
                let PackedGemm { tile: [mr, nr], block: [m, n, k], .. } = packed;
                write!(f, "packed matmul, tile {mr}x{nr}, block {m}x{n}x{k}{}", swap(packed.swapped))?;
                let unpacked =
                    ["rows", "panels"].into_iter().zip(packed.sources).filter(|each| each.1 == OperandPacking::InPlace);
                unpacked.into_iter().try_for_each(|(what, _)| write!(f, ", {what} in place"))
            }
            Self::Cpu { schedule: CpuSchedule::Gemv(streamed), .. } => {
                write!(f, "streamed matmul, {} columns a task{}", streamed.columns, swap(streamed.swapped))
            }
            Self::Cpu {
                schedule: CpuSchedule::FlashAttention(CpuFlashAttention { tile: [mr, nr, _], block: [m, n], .. }),
                ..
            } => {
                write!(f, "blocked attention, tile {mr}x{nr}, block {m}x{n}")
            }
            Self::Cuda { schedule: CudaSchedule::FlashAttention(flash), .. } => {
                write!(
                    f,
                    "flash attention, {} cores, tile {}x{}x{}, {} warps",
                    flash.cores,
                    flash.rows(),
                    flash.terms,
                    flash.columns,
                    flash.warps
                )
            }
            Self::Cuda { schedule: CudaSchedule::PointwiseOrReduction { sweep, threads, team }, .. } => {
                write!(f, "{sweep}, {threads} threads in teams of {team}")
            }
            Self::Cuda { schedule: CudaSchedule::TiledTranspose(sweep), .. } => write!(f, "{sweep}"),
            Self::Cuda { schedule: CudaSchedule::MultistageGemm(own), .. } => {
                let (MultistageGemm { cores, tile: [m, n], stages, .. }, k) = (own, own.depth());
                let tf32 = if own.element_bytes == 4 { " in tf32" } else { "" };
                write!(
                    f,
                    "pipelined matmul, {cores} cores{tf32}, tile {m}x{n}x{k}, {stages} stages{}",
                    swap(own.swapped)
                )
            }
            Self::Cuda { schedule: CudaSchedule::TiledGemm(tiled), .. } => {
                let TiledGemm { cores, tile: [m, n, k], warps: [rows, columns], .. } = tiled;
                write!(
                    f,
                    "tiled matmul, {cores} cores, tile {m}x{n}x{k}, warps {rows}x{columns}{}",
                    swap(tiled.swapped)
                )
            }
        }
    }
}

impl fmt::Display for PointwiseOrReduction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sweep")?;
        if !self.along.is_empty() {
            write!(f, ", {} lanes along", self.lanes)?;
            self.along.iter().try_for_each(|number| write!(f, " i{number}"))?;
        }
        self.across.iter().try_for_each(|number| write!(f, ", across i{number}"))?;
        self.transposed.iter().try_for_each(|expr| write!(f, ", transposes {expr}"))?;
        self.kept.iter().try_for_each(|expr| write!(f, ", keeps {expr}"))?;
        f.write_str(if self.wide_sums { ", f64 sums" } else { "" })
    }
}

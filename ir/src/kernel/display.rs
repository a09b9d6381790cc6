//! The text of a nest.

use super::{Address, Affine, ExprKind, Nest};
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
            Self::Seen(..) => write!(f, "seen {operands}"),
            Self::Average { is_guarded, .. } => {
                write!(f, "{}average {operands}", if *is_guarded { "" } else { "unguarded " })
            }
            Self::LogTotal(_) => write!(f, "log total {operands}"),
            Self::Scan(_) => write!(f, "scan {operands}"),
            Self::Ranked(_) => write!(f, "ranked {operands}"),
        }
    }
}

/// Each line is indented by as many spaces as the width asks for.
impl fmt::Display for Nest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let indent = " ".repeat(f.width().unwrap_or(0));
        let buffers = self.buffers.iter().enumerate().map(|(number, buffer)| {
            let panels = buffer.panel_width.map(|width| format!(" in panels of {width}")).unwrap_or_default();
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

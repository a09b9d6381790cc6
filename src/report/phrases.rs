//! The wording that reports share: counts, lists, changes, strategies and layouts.

use tg_ir::layout::{Layout, Mesh, held_by};
use tg_ir::plan::{Plan, Port};
use tg_ir::spelling::stem;
use tg_ir::types::TensorType;
use tg_passes::search::{Baseline, SearchSummary, StopReason, Strategy};

/// The most characters of a list of shard ranges that a table shows.
const MAX_SHARD_RANGES_LENGTH: usize = 32;

/// Such as `1 device` or `8 devices`.
pub fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn percent(part: f64, whole: f64) -> String {
    format!("{:.0}%", if whole > 0.0 { 100.0 * part / whole } else { 0.0 })
}

/// Such as `+12%`, or `×3.1` for more than double.
pub fn relative_change(before: f64, after: f64) -> String {
    let ratio = after / before;
    if before == after {
        "same".into()
    } else if !ratio.is_finite() {
        "new".into()
    } else if ratio >= 2.0 {
        format!("×{ratio:.1}")
    } else {
        format!("{:+.1}%", 100.0 * (ratio - 1.0))
    }
}

/// The first `max` of `items`, and a count of the rest.
pub fn short_list<T: ToString>(items: impl IntoIterator<Item = T>, max: usize) -> String {
    let mut items = items.into_iter();
    let first: Vec<String> = items.by_ref().take(max).map(|item| item.to_string()).collect();
    match items.count() {
        0 => first.join(", "),
        more => format!("{} and {more} more", first.join(", ")),
    }
}

/// The numbers of the first `max` devices of a mesh, and a count of the rest.
pub fn device_list(mesh: &Mesh, max: usize) -> String {
    short_list(mesh.devices.iter().map(|device| device.0), max)
}

/// `name`, or for several tensors whose names differ only in their numbers, such as `blocks.*.up (12)`.
pub fn repeated_name(name: &str, count: usize) -> String {
    if count > 1 { format!("{} ({count})", stem(name)) } else { name.into() }
}

/// How the devices share the work.
pub fn strategy(strategy: &Strategy, mesh: &Mesh) -> String {
    let strategy = strategy.to_string();
    // A strategy that gives the degrees of parallelism already says what the mesh is.
    if strategy.starts_with("dp=") {
        return strategy;
    }
    let devices = if mesh.axes.is_empty() { "one device".into() } else { mesh.to_string() };
    format!("{devices} {strategy}").trim_end().into()
}

pub fn plan_kind(baseline: Option<Baseline>) -> &'static str {
    match baseline {
        None => "search",
        Some(Baseline::DataParallel) => "data parallel",
        Some(Baseline::TensorParallel) => "tensor parallel",
    }
}

/// Why the search stopped, as a sentence.
pub fn stop_reason(summary: &SearchSummary) -> String {
    let simulated = plural(summary.simulated, "plan");
    match summary.stop {
        StopReason::Bound => {
            format!("The search simulated {simulated}; no other config that it kept can beat this one.")
        }
        StopReason::Budget => format!("The search spent its budget on {simulated}; --effort raises it."),
    }
}

pub fn port_layout(plan: &Plan, port: &Port) -> String {
    tg_ir::text::layout(&port.layout, &port.ty.shape, &plan.mesh)
}

/// The shape of a shard, with the least and the greatest size where devices differ, as in `[3-4, 8]`.
pub fn local_shape(ty: &TensorType, layout: &Layout, mesh: &Mesh) -> String {
    let mut sizes = Vec::new();
    for (dim, &size) in ty.shape.iter().enumerate() {
        let splits = layout.splits(dim);
        let axes: Vec<_> = splits.iter().map(|&(axis, _)| axis).collect();
        let mut least = u64::MAX;
        let mut greatest = 0;
        for rank in mesh.group(0, &axes) {
            let length = held_by(mesh, rank, size, &splits).len();
            least = least.min(length);
            greatest = greatest.max(length);
        }
        sizes.push(if least == greatest { greatest.to_string() } else { format!("{least}-{greatest}") });
    }
    format!("[{}]", sizes.join(", "))
}

/// `text` with each long list of shard ranges, such as `{0..3, 3..6, 6..8}`, shortened to its beginning.
pub fn abridged(text: &str) -> String {
    let mut shortened = String::new();
    for segment in text.split_inclusive('}') {
        match segment.rsplit_once('{') {
            Some((before, ranges)) if ranges.len() > MAX_SHARD_RANGES_LENGTH && ranges.contains("..") => {
                let first_range = ranges.split([',', '+']).next().unwrap_or_default().trim();
                shortened += &format!("{before}{{{first_range}, …}}");
            }
            _ => shortened += segment,
        }
    }
    shortened
}

//! Draws a topology: for each kind of machine, its devices and NICs in a row, the PCIe tree above and NVLinks below.

use super::show::{link_counts, plural, title};
use tg_topology::{ComponentId, ComponentKind, Link, LinkKind, Machine, Topology};

const COLUMN: f64 = 92.0;
const ROW: f64 = 72.0;
const BOX: (f64, f64) = (80.0, 36.0);
const MARGIN: f64 = 24.0;
const LINE: f64 = 20.0;
const LEAST_WIDTH: f64 = 460.0;

/// Longer labels than this are cut, so that they stay in their boxes.
const MOST_CHARACTERS: usize = 12;

/// A picture of `topology`, as an SVG document.
pub fn to_svg(topology: &Topology) -> String {
    let mut canvas = Canvas { elements: Vec::new(), width: LEAST_WIDTH, y: MARGIN + LINE / 2.0 };
    canvas.text(MARGIN, canvas.y, r#"font-size="16" font-weight="bold""#, &title(topology));
    canvas.width = canvas.width.max(2.0 * MARGIN + 10.0 * title(topology).chars().count() as f64);
    for (machine, copies) in topology.designs() {
        canvas.y += 1.5 * LINE;
        canvas.text(MARGIN, canvas.y, r#"font-size="13""#, &format!("{} like this", plural(copies, "machine")));
        canvas.machine(machine);
    }
    let (width, height) = (canvas.width, canvas.y + MARGIN);
    let size = format!(r#"width="{width}" height="{height}""#);
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" {size} viewBox=\"0 0 {width} {height}\" font-family=\"sans-serif\" \
         font-size=\"12\">\n<rect {size} fill=\"white\"/>\n{}\n</svg>\n",
        canvas.elements.join("\n")
    )
}

fn is_nvlink(link: &Link) -> bool {
    matches!(link.kind, LinkKind::NvLink | LinkKind::NvSwitch)
}

/// The colours are Okabe and Ito's, which the colour-blind can tell apart. A wider line is a faster link.
fn stroke(link: &Link) -> String {
    let colour = match link.kind {
        LinkKind::NvLink | LinkKind::NvSwitch => "#009e73",
        LinkKind::Pcie => "#0072b2",
        LinkKind::Socket => "#d55e00",
        LinkKind::InfiniBand | LinkKind::Roce | LinkKind::Ethernet => "#cc79a7",
        LinkKind::SharedMemory => "#e69f00",
    };
    let width = (link.bandwidth.0 / 8e9).log2().clamp(1.0, 6.0);
    format!(r#"fill="none" stroke="{colour}" stroke-width="{width:.1}""#)
}

/// For each part but the network and the NVSwitches, its column and how many rows it stands above the devices.
pub(crate) fn places(machine: &Machine) -> Vec<Option<(f64, f64)>> {
    Tree::new(machine).places
}

/// Where the parts of a machine go: for each, its column and how many rows it stands above the devices.
struct Tree<'a> {
    machine: &'a Machine,
    places: Vec<Option<(f64, f64)>>,
    columns: f64,
}

impl<'a> Tree<'a> {
    fn new(machine: &'a Machine) -> Self {
        let mut tree = Self { machine, places: vec![None; machine.parts().len()], columns: 0.0 };
        let only = |part, test: fn(&Link) -> bool| machine.links_of(part).all(|(_, link)| test(link));
        // Trees grow from the highest parts first. NVSwitches go under the devices, and the network is not drawn.
        let priority = |(id, kind)| match kind {
            ComponentKind::Network => None,
            ComponentKind::Switch if only(id, is_nvlink) => None,
            ComponentKind::Switch if only(id, |link| link.kind == LinkKind::Socket) => {
                Some((0, usize::MAX - id.index(), id))
            }
            ComponentKind::HostBridge => Some((1, 0, id)),
            ComponentKind::Switch => Some((2, 0, id)),
            ComponentKind::Device(_) | ComponentKind::Nic => Some((3, 0, id)),
        };
        let mut roots: Vec<_> = machine.parts().map(|(id, part)| (id, part.kind)).filter_map(priority).collect();
        roots.sort();
        for (_, _, root) in roots {
            tree.place(root, 0);
        }
        tree
    }

    /// Places `part` over its descendants, unless it has a place already.
    fn place(&mut self, part: ComponentId, depth: usize) -> Option<(f64, f64)> {
        /// A longer chain of switches than this goes on as a tree of its own, which bounds the recursion.
        const DEEPEST: usize = 32;
        if self.places[part.index()].is_some() || depth > DEEPEST {
            return None;
        }
        self.places[part.index()] = Some((0.0, 0.0));
        let kind = |part| self.machine.part(part).kind;
        let is_child = |(far, link): &(ComponentId, &Link)| match kind(part) {
            ComponentKind::HostBridge => !is_nvlink(link) && kind(*far) != ComponentKind::HostBridge,
            ComponentKind::Switch => !is_nvlink(link),
            _ => false,
        };
        let mut children: Vec<ComponentId> = self.machine.links_of(part).filter(is_child).map(|(far, _)| far).collect();
        children.sort_by_key(|&child| (self.first_device(child, part), child));
        let below: Vec<_> = children.into_iter().filter_map(|child| self.place(child, depth + 1)).collect();
        let place = match (below.first(), below.last()) {
            (Some(left), Some(right)) => {
                ((left.0 + right.0) / 2.0, 1.0 + below.iter().map(|p| p.1).fold(0.0, f64::max))
            }
            _ => {
                self.columns += 1.0;
                (self.columns - 1.0, 0.0)
            }
        };
        Some(*self.places[part.index()].insert(place))
    }

    /// The lowest-numbered part at or just under `part`, by which siblings are put in the devices' order.
    fn first_device(&self, part: ComponentId, parent: ComponentId) -> ComponentId {
        let is_inner = matches!(self.machine.part(part).kind, ComponentKind::Switch | ComponentKind::HostBridge);
        let under = self.machine.links_of(part).map(|(far, _)| far).filter(|&far| is_inner && far != parent);
        under.fold(part, ComponentId::min)
    }
}

struct Canvas {
    elements: Vec<String>,
    width: f64,
    /// How far down it is filled.
    y: f64,
}

impl Canvas {
    fn text(&mut self, x: f64, y: f64, style: &str, text: &str) {
        let text =
            text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace(['\u{fffe}', '\u{ffff}'], "?");
        self.elements.push(format!(r#"<text x="{x}" y="{y}" {style}>{text}</text>"#));
    }

    fn path(&mut self, course: String, link: &Link) {
        self.elements.push(format!(r#"<path d="{course}" {}/>"#, stroke(link)));
    }

    /// A box around `(x, y)` with a line or two of text.
    fn boxed(&mut self, (x, y): (f64, f64), width: f64, fill: &str, lines: &[&str]) {
        let (left, top, height) = (x - width / 2.0, y - BOX.1 / 2.0, BOX.1);
        let shape = format!(r#"x="{left}" y="{top}" width="{width}" height="{height}" rx="5""#);
        self.elements.push(format!(r##"<rect {shape} fill="{fill}" stroke="#555"/>"##));
        for (number, line) in lines.iter().enumerate() {
            let mut label: String = line.chars().take(MOST_CHARACTERS).collect();
            if label.len() < line.len() {
                label.pop();
                label.push('…');
            }
            let style = if number == 0 { r#"text-anchor="middle""# } else { r#"text-anchor="middle" font-size="10""# };
            self.text(x, y + 11.0 + 14.0 * number as f64 - 7.0 * lines.len() as f64, style, &label);
        }
    }

    fn machine(&mut self, machine: &Machine) {
        let tree = Tree::new(machine);
        let rows = tree.places.iter().flatten().map(|place| place.1).fold(0.0, f64::max);
        let base = self.y + 1.5 * LINE + rows * ROW;
        let at = |part: ComponentId| {
            tree.places[part.index()].map(|(x, up)| (MARGIN + BOX.0 / 2.0 + x * COLUMN, base - up * ROW))
        };
        let span = (tree.columns - 1.0) * COLUMN + BOX.0;
        self.width = self.width.max(span + 2.0 * MARGIN);

        let foot = base + BOX.1 / 2.0;
        self.y = foot;
        for (a, b, link) in machine.links() {
            let (Some(a), Some(b)) = (at(a), at(b)) else { continue };
            if a.1 == base && b.1 == base {
                let depth = 10.0 + 0.2 * (a.0 - b.0).abs().min(12.0 * COLUMN);
                let low = foot + depth;
                self.path(format!("M{0} {foot}C{0} {low} {1} {low} {1} {foot}", a.0, b.0), link);
                self.y = self.y.max(foot + 0.75 * depth);
            } else {
                let edge = (b.1 - a.1).clamp(-1.0, 1.0) * BOX.1 / 2.0;
                self.path(format!("M{} {}L{} {}", a.0, a.1 + edge, b.0, b.1 - edge), link);
            }
        }
        for (id, part) in machine.parts().filter(|(id, part)| part.kind == ComponentKind::Switch && at(*id).is_none()) {
            self.y += ROW - BOX.1 / 2.0;
            for (link, (x, y)) in machine.links_of(id).filter_map(|(far, link)| Some((link, at(far)?))) {
                self.path(format!("M{x} {y}V{}", self.y), link);
            }
            self.boxed((MARGIN + span / 2.0, self.y), span, "#f2f2f2", &[&part.name]);
            self.y += BOX.1 / 2.0;
        }
        for (id, part) in machine.parts() {
            let (fill, detail) = match part.kind {
                ComponentKind::Device(slot) => ("#d9f0e6", Some(machine.devices()[slot].kind.clone())),
                ComponentKind::Nic => ("#f7e3ee", machine.port(id).map(|port| port.bandwidth.to_string())),
                _ => ("#f2f2f2", None),
            };
            let lines: Vec<&str> = std::iter::once(&part.name).chain(&detail).map(String::as_str).collect();
            at(id).into_iter().for_each(|centre| self.boxed(centre, BOX.0, fill, &lines));
        }
        self.legend(machine);
    }

    fn legend(&mut self, machine: &Machine) {
        self.y += LINE / 2.0;
        for (link, _) in link_counts(machine) {
            self.y += LINE;
            self.path(format!("M{MARGIN} {}h32", self.y - 4.0), link);
            let role = if link.kind.is_network() { ", from each NIC to the network" } else { "" };
            self.text(MARGIN + 42.0, self.y, "", &format!("{}, {} each way{role}", link.kind, link.bandwidth));
        }
    }
}

//! The machines whose links are busiest, with the load on each link.

use super::PageBuilder;
use crate::report::OrderedSet;
use crate::report::timeline::CallTimeline;
use crate::report::topology::TreeLayout;
use serde_json::{Value, json};
use tg_passes::simulate::Simulation;
use tg_topology::ComponentKind;

const MAX_MACHINES: usize = 4;

impl PageBuilder<'_> {
    pub(super) fn machines(&self, timeline: &CallTimeline<'_>) -> Value {
        let simulation = &timeline.simulation;
        let mut busiest_first: OrderedSet<usize> = simulation.links.iter().map(|load| load.channel.machine).collect();
        // A plan that uses no link still shows its machine.
        busiest_first.insert(self.planned.topology.locate(self.planned.outline().mesh.devices[0]).machine);
        let machines = busiest_first.into_iter().take(MAX_MACHINES).map(|machine| {
            json!({ "number": machine, "parts": self.components(machine), "links": self.links(machine, simulation) })
        });
        machines.collect()
    }

    fn components(&self, machine_index: usize) -> Vec<Value> {
        let topology = &self.planned.topology;
        let machine = topology.machine(machine_index);
        let layout = TreeLayout::new(machine);
        let mut components = Vec::new();
        for (id, component) in machine.components() {
            let rank = self.planned.outline().mesh.devices.iter().position(|&device| {
                let location = topology.locate(device);
                location.machine == machine_index && component.kind == ComponentKind::Device(location.slot)
            });
            components.push(json!({
                "name": component.name,
                "rank": rank,
                "isNetwork": component.kind == ComponentKind::Network,
                "place": layout.position(id).map(|position| [position.column, position.height]),
            }));
        }
        components
    }

    fn links(&self, machine_index: usize, simulation: &Simulation) -> Vec<Value> {
        let machine = self.planned.topology.machine(machine_index);
        let mut links = Vec::new();
        for (link_index, (a, b, link)) in machine.links().enumerate() {
            // Loads come busiest first, so this is the busier direction.
            let load = simulation
                .links
                .iter()
                .find(|load| load.channel.machine == machine_index && load.channel.hop.link_index() == link_index);
            let (from, to) = load.map_or((a, b), |load| machine.ends(load.channel.hop));
            links.push(json!({
                "from": from.index(),
                "to": to.index(),
                "kind": format!("{}, {}", link.kind, link.bandwidth),
                "bytes": load.map_or(0, |load| load.bytes.0),
                "busy": load.map_or(0.0, |load| load.busy.0),
            }));
        }
        links
    }
}

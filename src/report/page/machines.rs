//! The machines whose links are busiest, with the load on each link.

use super::Page;
use crate::report::alike;
use crate::report::course::Course;
use serde_json::{Value, json};
use tg_topology::{Component, ComponentId, ComponentKind};

const MOST_MACHINES: usize = 4;

impl Page<'_> {
    pub(super) fn machines(&self, course: &Course<'_>) -> Value {
        let (topology, devices, loads) =
            (&self.planned.topology, &self.planned.outline().mesh.devices, &course.simulation.links);
        let numbers = loads.iter().map(|load| load.channel.machine).chain([topology.locate(devices[0]).machine]);
        let machine = |number: usize| {
            let (machine, places) = (topology.machine(number), crate::topo::places(topology.machine(number)));
            let part = |(id, part): (ComponentId, &Component)| {
                let is_here = |device: &_| {
                    let at = topology.locate(*device);
                    at.machine == number && part.kind == ComponentKind::Device(at.slot)
                };
                let (rank, is_network) = (devices.iter().position(is_here), part.kind == ComponentKind::Network);
                json!({ "name": part.name, "rank": rank, "isNetwork": is_network, "place": places[id.index()] })
            };
            let link = |(edge, (a, b, link)): (usize, (ComponentId, ComponentId, &tg_topology::Link))| {
                // Loads come busiest first, so this is the busier direction.
                let load =
                    loads.iter().find(|load| (load.channel.machine, load.channel.hop.index() / 2) == (number, edge));
                let (from, to) = load.map_or((a, b), |load| machine.ends(load.channel.hop));
                json!({
                    "from": from.index(), "to": to.index(), "kind": format!("{}, {}", link.kind, link.bandwidth),
                    "bytes": load.map_or(0, |load| load.bytes.0), "busy": load.map_or(0.0, |load| load.busy.0),
                })
            };
            let links: Value = machine.links().enumerate().map(link).collect();
            json!({ "number": number, "parts": machine.parts().map(part).collect::<Value>(), "links": links })
        };
        alike(numbers, |number| *number).iter().take(MOST_MACHINES).map(|same| machine(same[0])).collect()
    }
}

//! The usual wiring of a server, for presets and for files that do not spell out every link.

use super::{Device, Link, LinkKind, Machine};

/// What joins a server's devices besides PCIe.
#[derive(Clone, Debug, PartialEq)]
pub enum Interconnect {
    /// Every device has this link to one switch.
    Switched(Link),
    /// These pairs of devices have a link of their own. With no pairs, PCIe carries everything.
    Direct(Vec<(usize, usize, Link)>),
}

/// A machine in which devices hang evenly from the sockets, through PCIe switches if they share them with NICs.
#[derive(Clone, Debug)]
pub struct Server {
    /// Each with the link of its slot, which for a CPU device is shared memory.
    pub devices: Vec<(Device, Link)>,
    pub interconnect: Interconnect,
    /// How many NICs there are, and the port of each.
    pub nics: Option<(usize, Link)>,
}

impl Server {
    /// More GPUs than this are spread over two sockets.
    const GPUS_PER_SOCKET: usize = 4;

    pub fn build(self) -> Machine {
        let mut machine = Machine::default();
        let count = self.devices.len();
        let slots: Vec<Link> = self.devices.iter().map(|(_, slot)| *slot).collect();
        let Some(&widest) = slots.iter().max_by(|a, b| a.bandwidth.0.total_cmp(&b.bandwidth.0)) else { return machine };
        let on_pcie = slots.iter().all(|slot| slot.kind == LinkKind::Pcie);
        let devices: Vec<_> = self.devices.into_iter().map(|(device, _)| machine.add_device(device)).collect();

        let socket_count = if on_pcie && count > Self::GPUS_PER_SOCKET { 2 } else { 1 };
        let sockets: Vec<_> = (0..socket_count).map(|i| machine.add_host_bridge(format!("host{i}"))).collect();
        if let [a, b] = sockets[..] {
            machine.connect(a, b, Link::between_sockets(&widest));
        }

        // With a NIC for every GPU or two, each pair of GPUs shares a PCIe switch with its NICs, as in a DGX.
        let nic_count = self.nics.map_or(0, |(nics, _)| nics.min(count));
        let mut parents: Vec<_> = (0..count).map(|i| sockets[i * socket_count / count]).collect();
        if on_pcie && count > 2 && 2 * nic_count >= count {
            for (i, pair) in parents.chunks_mut(2).enumerate() {
                let switch = machine.add_switch(format!("pcie{i}"));
                machine.connect(switch, pair[0], widest.at_host());
                pair.fill(switch);
            }
        }
        let plugged = |parent, slot: Link| if sockets.contains(&parent) { slot.at_host() } else { slot };
        for ((&device, &parent), &slot) in devices.iter().zip(&parents).zip(&slots) {
            machine.connect(device, parent, plugged(parent, slot));
        }
        if let Some((nics, port)) = self.nics {
            // A device sends through one NIC, so ports beyond one for each device are bonded.
            let port = Link { bandwidth: port.bandwidth * (nics as f64 / nic_count as f64), ..port };
            for i in 0..nic_count {
                let nic = machine.add_nic(format!("nic{i}"), Some(port));
                let parent = parents[i * count / nic_count];
                machine.connect(nic, parent, plugged(parent, widest));
            }
        }

        match self.interconnect {
            Interconnect::Switched(link) => {
                let switch = machine.add_switch("nvswitch");
                devices.iter().for_each(|&device| machine.connect(device, switch, link));
            }
            Interconnect::Direct(pairs) => {
                pairs.into_iter().for_each(|(a, b, link)| machine.connect(devices[a], devices[b], link));
            }
        }
        machine
    }
}

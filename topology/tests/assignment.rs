//! Meshes stay on NVLink where they can, however the GPUs are numbered.

use tg_ir::ids::DeviceId;
use tg_ir::units::Bytes;
use tg_topology::assignment::assign_devices;
use tg_topology::{GpuSpec, Interconnect, LinkKind, Server, Topology};

/// Eight GPUs with these NVLinks, under a hundred random numberings.
fn renumbered(wiring: Interconnect) -> impl Iterator<Item = Topology> {
    let Interconnect::Direct(pairs) = wiring else { panic!("switches make all numberings alike") };
    let gpu = GpuSpec::find("v100").unwrap();
    (0..100).map(move |seed| {
        let mut numbers: Vec<usize> = (0..8).collect();
        fastrand::Rng::with_seed(seed).shuffle(&mut numbers);
        let interconnect =
            Interconnect::Direct(pairs.iter().map(|&(a, b, link)| (numbers[a], numbers[b], link)).collect());
        let machine = Server { devices: vec![(gpu.device(), gpu.pcie()); 8], interconnect, nics: None }.build();
        Topology::new("shuffled", vec![(machine, 1)]).unwrap()
    })
}

fn placed(topology: &Topology, sizes: &[usize], traffic: &[u64]) -> Vec<DeviceId> {
    let traffic: Vec<_> = traffic.iter().copied().map(Bytes).collect();
    let order = assign_devices(topology, &topology.device_ids().collect::<Vec<_>>(), sizes, &traffic);
    assert_eq!(order.iter().collect::<std::collections::HashSet<_>>().len(), sizes.iter().product());
    order
}

/// The least GB/s between neighbours around the rings of one axis, and whether all those links are NVLinks.
fn rings(topology: &Topology, order: &[DeviceId], sizes: &[usize], axis: usize) -> (f64, bool) {
    let (size, stride) = (sizes[axis], sizes[axis + 1..].iter().product::<usize>());
    let next = |rank: usize| if rank / stride % size + 1 == size { rank - (size - 1) * stride } else { rank + stride };
    let paths = (0..order.len()).map(|rank| topology.path(order[rank], order[next(rank)]));
    paths.fold((f64::INFINITY, true), |(least, all), path| {
        (
            least.min(path.bandwidth.0 / 1e9),
            all && matches!(path.bottleneck, Some(LinkKind::NvLink | LinkKind::NvSwitch)),
        )
    })
}

#[test]
fn every_ring_of_a_cube_mesh_is_on_nvlink() {
    let meshes: [(&[usize], &[u64]); 10] = [
        (&[8], &[1]),
        (&[7], &[1]),
        (&[6], &[1]),
        (&[5], &[1]),
        (&[3], &[0]),
        (&[2, 4], &[1, 100]),
        (&[2, 4], &[100, 1]),
        (&[4, 2], &[0, 0]),
        (&[2, 3], &[1, 1]),
        (&[2, 2, 2], &[5, 9, 1]),
    ];
    for topology in renumbered(Interconnect::of_dgx(&GpuSpec::find("v100").unwrap(), 8)) {
        for (sizes, traffic) in meshes {
            let order = placed(&topology, sizes, traffic);
            for axis in 0..sizes.len() {
                assert!(
                    rings(&topology, &order, sizes, axis).1,
                    "axis {axis} of {sizes:?} with {traffic:?}: {order:?}"
                );
            }
        }
        for group in placed(&topology, &[2, 4], &[1, 100]).chunks(4) {
            let direct = |a, b| topology.route(a, b).count() <= 1;
            assert!(group.iter().all(|&a| group.iter().all(|&b| direct(a, b))), "{group:?} is not fully linked");
        }
        // The double links form a ring, and so a perfect matching too.
        assert_eq!(rings(&topology, &placed(&topology, &[2, 4], &[100, 1]), &[2, 4], 0).0, 50.0);
        assert_eq!(rings(&topology, &placed(&topology, &[2], &[1]), &[2], 0).0, 50.0);
        assert_eq!(rings(&topology, &placed(&topology, &[8], &[1]), &[8], 0).0, 50.0);
    }
}

#[test]
fn bridges_go_to_the_busiest_axis() {
    let bridge = GpuSpec::find("a100-pcie").unwrap().nvlink(LinkKind::NvLink, 12);
    for topology in renumbered(Interconnect::Direct((0..4).map(|pair| (2 * pair, 2 * pair + 1, bridge)).collect())) {
        let meshes: [(&[usize], &[u64], usize); 5] = [
            (&[4, 2], &[1, 9], 1),
            (&[2, 4], &[9, 1], 0),
            (&[2, 2, 2], &[1, 3, 2], 1),
            (&[2, 2], &[2, 1], 0),
            (&[2], &[1], 0),
        ];
        for (sizes, traffic, busiest) in meshes {
            assert!(
                rings(&topology, &placed(&topology, sizes, traffic), sizes, busiest).1,
                "{sizes:?} with {traffic:?}"
            );
        }
        let ring = placed(&topology, &[8], &[1]);
        let bridged =
            (0..8).filter(|&i| topology.path(ring[i], ring[(i + 1) % 8]).bottleneck == Some(LinkKind::NvLink));
        assert_eq!(bridged.count(), 4);
    }
}

#[test]
fn the_busiest_axis_stays_inside_machines() {
    let cluster = Topology::preset("dgx-h100:16384").unwrap();
    for (sizes, traffic, busiest) in
        [([8, 16, 128], [9, 1, 5], 0), ([128, 8, 16], [1, 9, 5], 1), ([256, 16, 4], [0, 0, 0], 2)]
    {
        assert_eq!(rings(&cluster, &placed(&cluster, &sizes, &traffic), &sizes, busiest), (450.0, true));
    }
}

#[test]
fn a_subset_takes_the_fullest_machine() {
    let cluster = Topology::preset("dgx-h100:24").unwrap();
    let offered = [0, 1, 9, 10, 11, 12, 20].map(DeviceId);
    assert_eq!(assign_devices(&cluster, &offered, &[3], &[Bytes(1)]), [9, 10, 11].map(DeviceId));
    assert_eq!(assign_devices(&cluster, &offered[2..], &[], &[]), [DeviceId(9)]);
}

#[test]
fn a_subset_takes_the_fastest_devices_before_the_best_connected() {
    let [slow, fast] = ["v100", "h100"].map(|name| GpuSpec::find(name).unwrap());
    let devices = [slow, slow, slow, fast].map(|gpu| (gpu.device(), gpu.pcie())).into();
    let interconnect = Interconnect::Direct(vec![(1, 2, slow.nvlink(LinkKind::NvLink, 6))]);
    let topology = Topology::new("mixed", vec![(Server { devices, interconnect, nics: None }.build(), 1)]).unwrap();
    assert!(placed(&topology, &[2], &[1]).contains(&DeviceId(3)));
    let mut three = placed(&topology, &[3], &[1]);
    three.sort();
    assert_eq!(three, [1, 2, 3].map(DeviceId));
}

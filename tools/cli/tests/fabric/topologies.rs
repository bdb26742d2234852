//! Fabrics in ibsim's form, which gives each link from both ends.

use std::collections::BTreeMap;

#[derive(Default)]
pub struct Topology {
    /// By id: the heading, and a line for each link.
    nodes: BTreeMap<String, Vec<u8>>,
}

impl Topology {
    fn node(&mut self, kind: &str, ports: u32, id: &str, description: &[u8], rest: &str) {
        let heading =
            [format!("{kind} {ports} \"{id}\" # \"").as_bytes(), description, b"\" ", rest.as_bytes(), b"\n"]
                .concat();
        self.nodes.insert(id.to_owned(), heading);
    }

    fn switch(&mut self, id: &str, ports: u32, port_0: &str) {
        self.node("Switch", ports, id, id.as_bytes(), &format!("{port_0} port 0 lid 0 lmc 0"));
    }

    pub fn host(&mut self, id: &str, description: &[u8], links: &[(&str, u32, &str)]) {
        self.node("Hca", links.len().max(1) as u32, id, description, "");
        for (port, &(switch, switch_port, speed)) in (1..).zip(links) {
            self.link((id, port), (switch, switch_port), speed);
        }
    }

    fn link(&mut self, a: (&str, u32), b: (&str, u32), speed: &str) {
        for ((id, port), (peer, peer_port)) in [(a, b), (b, a)] {
            let text = self.nodes.get_mut(id).unwrap();
            let own_lid = if text.starts_with(b"Hca") { "lid 0 lmc 0 " } else { "" };
            text.extend(
                format!("[{port}] \"{peer}\"[{peer_port}] # {own_lid}\"{peer}\" lid 0 {speed}\n").bytes(),
            );
        }
    }

    pub fn text(&self) -> Vec<u8> {
        self.nodes.values().flat_map(|node| node.iter().chain(b"\n")).copied().collect()
    }
}

pub const HOSTS: [&str; 5] = ["H1", "H2", "H3", "H4", "H5"];

/// H1 (40 Gb/s) and H2 (2.5) on S1; H3 (100), H4 (10) and H5 (30) on S2; 20 between their ports 7.
pub fn two_switches() -> Topology {
    let mut topology = Topology::default();
    topology.switch("S1", 8, "base");
    topology.switch("S2", 8, "enhanced");
    let links =
        [("S1", 1, "4xQDR"), ("S1", 2, "1xSDR"), ("S2", 1, "4xEDR"), ("S2", 2, "4xSDR"), ("S2", 3, "12xSDR")];
    for (host, link) in HOSTS.into_iter().zip(links) {
        topology.host(host, host.as_bytes(), &[link]);
    }
    topology.link(("S1", 7), ("S2", 7), "4xDDR");
    topology
}

/// Three levels of 20-port switches. A pod has 10 leaves of 10 hosts, and 10 switches above them.
pub fn fat_tree(pods: u32) -> Topology {
    let mut topology = Topology::default();
    let square = || (0..10).flat_map(|a| (0..10).map(move |b| (a, b)));
    square().for_each(|(a, b)| topology.switch(&format!("core{a}{b}"), 20, "base"));
    for pod in 0..pods {
        let [leaf, middle] = ["leaf", "middle"].map(|level| move |index| format!("{level}{pod}{index}"));
        (0..10)
            .flat_map(|index| [leaf(index), middle(index)])
            .for_each(|id| topology.switch(&id, 20, "base"));
        for (a, b) in square() {
            let host = format!("H{}", 100 * pod + 10 * a + b + 1);
            topology.host(&host, host.as_bytes(), &[(&leaf(a), b + 1, "4xEDR")]);
            topology.link((&leaf(a), 11 + b), (&middle(b), a + 1), "4xEDR");
            topology.link((&middle(a), 11 + b), (&format!("core{a}{b}"), pod + 1), "4xEDR");
        }
    }
    topology
}

//! The fabric file: hosts, cards, ports and faults.

mod card;
mod driver;
pub mod fault;
mod profile;

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

pub use card::*;
pub use driver::*;
use fault::Fault;
pub use profile::list_profiles;

pub const MAX_TEXT: usize = 1 << 20;
pub const MAX_PORTS: usize = 1024;
const MAX_PORTS_PER_CARD: usize = 8;
const MAX_MESSAGE_BYTES: u32 = 1 << 30;
const MAX_QUEUE_DEPTH: u32 = 1 << 22;

const INFINIBAND: &str = include_str!("../../fabrics/ib.toml");
const BUILT_IN: [(&str, &str); 4] = [
    ("ib", INFINIBAND),
    ("roce", include_str!("../../fabrics/roce.toml")),
    ("iwarp", include_str!("../../fabrics/iwarp.toml")),
    ("dual", include_str!("../../fabrics/dual.toml")),
];

/// What `poll` reports for an async descriptor that has an event.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub enum AsyncRevents {
    #[default]
    #[serde(rename = "POLLIN")]
    In,
    #[serde(rename = "POLLIN|POLLRDNORM")]
    InAndRdnorm,
    #[serde(rename = "POLLRDNORM")]
    Rdnorm,
}

/// What `rdma_resolve_addr` leads to when the source port cannot reach the destination IP address.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "lowercase")]
pub enum WrongRoute {
    /// An error event at once.
    #[default]
    Rejected,
    /// No answer until a timeout, as on a real network.
    Silent,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct Host {
    name: String,
    #[serde(default, rename = "card")]
    cards: Vec<Card>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Fabric {
    pub seed: u64,
    /// Bytes that one process may have registered, in whole pages.
    pub registration_limit: Option<u64>,
    pub async_revents: AsyncRevents,
    pub wrong_route: WrongRoute,
    cm_timeout_ms: Option<u32>,
    /// The cards of all hosts. Host 0 has no name, and owns those at the top of the file.
    #[serde(rename = "card")]
    pub cards: Vec<Card>,
    #[serde(rename = "host")]
    hosts: Vec<Host>,
    #[serde(rename = "fault")]
    pub faults: Vec<Fault>,
}

/// The text of a built-in fabric, or of a file.
pub fn read(name_or_path: &str) -> Result<String> {
    if let Some((_, text)) = BUILT_IN.iter().find(|(name, _)| *name == name_or_path) {
        return Ok((*text).to_owned());
    }
    if let Some(text) = profile::format_fabric(name_or_path) {
        return Ok(text);
    }
    let mut text = String::new();
    File::open(name_or_path)
        .and_then(|file| file.take(MAX_TEXT as u64 + 1).read_to_string(&mut text))
        .with_context(|| {
            let profiles = list_profiles().join(", ");
            format!(
                "it is not a readable file, nor one of ib, roce, iwarp and dual, nor a profile ({profiles})"
            )
        })?;
    ensure!(text.len() <= MAX_TEXT, "a fabric file may hold 1 MiB at most");
    Ok(text)
}

/// Lays `settings` (`key = value`) and `faults` (the insides of inline tables) over a fabric's text.
pub fn amend(text: &str, settings: &[String], faults: &[String]) -> Result<String> {
    // Parsed alone first, so that an error points at the user's own line.
    Fabric::parse(text)?;
    let mut table: toml::Table = text.parse()?;
    for setting in settings {
        table.extend(setting.parse::<toml::Table>().with_context(|| format!("in the setting {setting:?}"))?);
    }
    for fault in faults {
        let value = format!("{{ {fault} }}").parse().with_context(|| format!("in the fault {fault:?}"))?;
        let list = table.entry("fault").or_insert_with(|| toml::Value::Array(Vec::new()));
        list.as_array_mut().context("`fault` must be a list")?.push(value);
    }
    Ok(table.to_string())
}

impl Fabric {
    pub fn parse(text: &str) -> Result<Self> {
        let mut fabric: Self = toml::from_str(text)?;
        // Only now, so that an error points at the user's own line.
        let mut all_cards = fabric.cards.iter().chain(fabric.hosts.iter().flat_map(|host| &host.cards));
        if all_cards.any(|card| card.profile.is_some()) {
            let mut table = text.parse()?;
            profile::expand_cards(&mut table)?;
            fabric = table.try_into()?;
        }
        for (position, host) in fabric.hosts.iter_mut().enumerate() {
            fabric.cards.extend(host.cards.drain(..).map(|card| Card { host: position + 1, ..card }));
        }
        for card in &fabric.cards {
            check_card(card).with_context(|| format!("card {:?}", card.name))?;
        }
        ensure!(fabric.ports().count() <= MAX_PORTS, "a fabric may have {MAX_PORTS} ports at most");
        fabric.number_parts();
        fabric.check_unique()?;
        for (position, fault) in fabric.faults.iter().enumerate() {
            fault.check(&fabric).with_context(|| format!("fault {}", position + 1))?;
        }
        Ok(fabric)
    }

    /// How long rdmacm repeats an unanswered packet. The kernel takes a minute or more.
    pub fn cm_timeout(&self) -> Duration {
        Duration::from_millis(self.cm_timeout_ms.unwrap_or(4000).into())
    }

    /// The number of the host with this name; the empty name is host 0.
    pub fn host(&self, name: &str) -> Option<usize> {
        [""].into_iter().chain(self.hosts.iter().map(|host| &*host.name)).position(|known| known == name)
    }

    pub fn ports(&self) -> impl Iterator<Item = &Port> {
        self.cards.iter().flat_map(|card| &card.ports)
    }

    /// The port that has this address, and the address's partition.
    pub fn port_with(&self, address: IpAddr) -> Option<(&Port, u16)> {
        self.ports().find_map(|port| Some((port, port.networks().find(|(net, _)| net.addr() == address)?.1)))
    }

    fn number_parts(&mut self) {
        let mut ports = 0;
        for (index, card) in self.cards.iter_mut().enumerate() {
            card.index = index;
            card.ud &= !card.is_iwarp();
            card.atomics &= !card.is_iwarp();
            card.max_message_bytes = match card.limits.max_msg_sz {
                0 => MAX_MESSAGE_BYTES,
                reported => reported.min(MAX_MESSAGE_BYTES),
            };
            let guid = card.guid();
            for (port, number) in card.ports.iter_mut().zip(1..) {
                (port.index, port.card, port.number, port.transport) = (ports, index, number, card.transport);
                port.fill_gids(guid);
                ports += 1;
            }
        }
    }

    fn check_unique(&self) -> Result<()> {
        let mut hosts = HashSet::from([""]);
        for host in &self.hosts {
            ensure!(hosts.insert(&host.name), "each host needs a name of its own, unlike {:?}", host.name);
        }
        let mut cards = HashSet::new();
        for card in &self.cards {
            ensure!(cards.insert((card.host, &card.name)), "two cards of one host are named {}", card.name);
        }
        let mut addresses = HashSet::new();
        for (net, _) in self.ports().flat_map(Port::networks) {
            ensure!(addresses.insert(net.addr()), "the address {} is given twice", net.addr());
        }
        Ok(())
    }
}

fn check_card(card: &Card) -> Result<()> {
    let is_plain = card.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    ensure!(is_plain && (1..=32).contains(&card.name.len()), "`name` takes 1 to 32 letters, digits and _");
    ensure!((1..=MAX_PORTS_PER_CARD).contains(&card.ports.len()), "it needs 1 to 8 ports: see [[card.port]]");
    let limits = &card.limits;
    ensure!((1..=MAX_SGE as u32).contains(&limits.max_sge), "`max_sge` must be 1 to {MAX_SGE}");
    let depth = limits.max_qp_wr.max(limits.max_cqe).max(limits.max_srq_wr);
    ensure!(depth <= MAX_QUEUE_DEPTH, "no queue may be deeper than {MAX_QUEUE_DEPTH}");
    let driver = &card.driver;
    ensure!(
        driver.wqe_sizes.is_sorted_by_key(|size| size.inline),
        "`wqe_sizes` must be in ascending order of `inline`"
    );
    ensure!(!driver.rounds_inline || !driver.wqe_sizes.is_empty(), "`rounds_inline` needs `wqe_sizes`");
    ensure!(!driver.thread_domains || driver.parent_domains, "`thread_domains` needs `parent_domains`");
    for port in &card.ports {
        let is_mtu = port.mtu.is_power_of_two() && (256..=4096).contains(&port.mtu);
        ensure!(is_mtu, "`mtu` must be 256, 512, 1024, 2048 or 4096, not {}", port.mtu);
        let has_ib_keys =
            !port.partitions.is_empty() || port.pkey != DEFAULT_PKEY || port.subnet_prefix.is_some();
        ensure!(
            card.transport == Transport::Ib || !has_ib_keys,
            "only InfiniBand has `partitions`, `pkey` and `subnet_prefix`"
        );
        ensure!(
            port.subnet_prefix.is_none_or(|prefix| prefix.to_bits() as u64 == 0),
            "`subnet_prefix` has 64 bits, as in \"fe80::\" or \"fe80:0:0:1::\""
        );
        for (net, _) in port.networks() {
            ensure!(
                is_reserved_for_tests(net.addr()),
                "{net} could be a real machine's; take addresses from 198.18.0.0/15 or 2001:2::/48"
            );
        }
    }
    Ok(())
}

/// Whether the address is in a range set aside for benchmarks, which is never routed.
pub fn is_reserved_for_tests(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(v4) => matches!(v4.octets(), [198, 18 | 19, ..]),
        IpAddr::V6(v6) => matches!(v6.segments(), [0x2001, 2, 0, ..]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn refusal(text: &str) -> String {
        format!("{:#}", Fabric::parse(text).unwrap_err())
    }

    #[test]
    fn built_in_fabrics_survive_amending() {
        for (name, _) in BUILT_IN {
            let fault = r#"do = "fail", on = "ibv_reg_mr""#.to_owned();
            let text = amend(&read(name).unwrap(), &["seed = 7".into()], &[fault]).unwrap();
            let fabric = Fabric::parse(&text).unwrap();
            assert_eq!((fabric.seed, fabric.faults.len(), &*fabric.cards[0].name), (7, 1, "soft0"));
        }
    }

    #[test]
    fn a_card_overrides_its_profile_key_by_key() {
        let text = "[[host]]\nname = 'a'\n[[host.card]]\nprofile = 'e810-iwarp'\nlimits = { max_qp = 5 }\n\
                    driver = { cq = { entry_bytes = 8 } }\nport = [{}, { mtu = 2048 }]";
        let card = &Fabric::parse(text).unwrap().cards[0];
        assert_eq!((&*card.name, card.transport), ("irdma0", Transport::Iwarp));
        assert_eq!((card.limits.max_qp, card.limits.max_inline_data), (5, 101));
        assert_eq!((card.driver.cq.entry_bytes, card.driver.cq.extra_entries), (8, 1));
        assert_eq!([card.ports[0].mtu, card.ports[1].mtu], [1024, 2048]);
    }

    #[test]
    fn bad_files_are_refused_with_the_cause() {
        let card = "[[card]]\nname = 'a'\n[[card.port]]\n";
        for (text, cause) in [
            (format!("{card}mtu = 1500"), "`mtu` must be"),
            (format!("{card}subnet_prefix = 'fe80::1'"), "64 bits"),
            (format!("{card}sped = 1"), "line 4"),
            (format!("{card}addresses = ['10.0.0.1/8']"), "198.18.0.0/15"),
            (format!("{card}addresses = ['198.18.0.1/24', '198.18.0.1/16']"), "given twice"),
            (format!("{card}{card}"), "two cards"),
            ("[[card]]\nprofile = 'mlx6'".into(), "one of: mlx5, mlx4"),
            ("[[card]]\nprofile = 'mlx5'\ndriver = { rings = 1 }".into(), "line 3"),
            ("[[card]]\nname = 'a'\nport = [{}]\ndriver.rounds_inline = true".into(), "needs `wqe_sizes`"),
            ("[[card]]\nname = '../a'".into(), "letters, digits"),
            ("[[card]]\nname = 'a'".into(), "1 to 8 ports"),
            ("[[fault]]\ndo = 'fail'\non = 'ibv_reg'".into(), "ibv_reg_mr"),
            ("[[fault]]\ndo = 'lose'\non = 'ibv_reg_mr'".into(), "request reply"),
            (format!("{card}[[fault]]\ndo = 'port_down'\non = '*'\nport = 2"), "no such"),
        ] {
            assert!(refusal(&text).contains(cause), "{}", refusal(&text));
        }
    }
}

//! Finds the hosts that a user names, on the command line or in a file.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use btl_verbs::config::Quoted;

use crate::text;
use crate::topology::{Fabric, NodeId};

const LARGEST_FILE_MIB: u64 = 16;

/// A hosts file, as Open MPI and batch systems write them.
pub struct HostsFile {
    path: PathBuf,
    /// With their line numbers.
    names: Vec<(usize, String)>,
}

impl HostsFile {
    pub fn read(path: &Path) -> Result<Self> {
        let text = text::read(path, LARGEST_FILE_MIB)
            .with_context(|| format!("cannot read the hosts file {path:?}"))?;
        let names = names(&text);
        ensure!(!names.is_empty(), "the hosts file {path:?} names no host; put one on each line");
        Ok(Self { path: path.to_owned(), names })
    }
}

fn names(text: &str) -> Vec<(usize, String)> {
    let name = |line: &str| {
        // Open MPI allows blanks around the `=` of a setting such as `slots=4`.
        let line = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split('=')
            .map(str::trim)
            .collect::<Vec<_>>()
            .join("=");
        let mut words: Vec<_> = line.split_whitespace().collect();
        while words.len() > 1 && words.pop_if(|word| is_setting(word)).is_some() {}
        words.join(" ")
    };
    let text = text.replace("\r\n", "\n");
    (1..).zip(text.split(['\n', '\r']).map(name)).filter(|(_, name)| !name.is_empty()).collect()
}

fn is_setting(word: &str) -> bool {
    word.split_once('=').is_some_and(|(key, value)| is_one_name(key) && is_one_name(value))
}

/// What is not, such as a list, must never pass for its first name.
fn is_one_name(word: &str) -> bool {
    word.chars().all(|letter| letter.is_alphanumeric() || "-_.".contains(letter))
}

/// The ports of the hosts in `file`, or else of all hosts.
pub fn chosen(fabric: &Fabric, file: Option<&HostsFile>) -> Result<Vec<NodeId>> {
    let Some(HostsFile { path, names }) = file else { return Ok(fabric.hosts().collect()) };
    let directory = Directory::of(fabric);
    let mut hosts = BTreeSet::new();
    for (line, name) in names {
        hosts.extend(directory.find(name).with_context(|| format!("{path:?}, line {line}"))?);
    }
    Ok(hosts.into_iter().collect())
}

/// The one active port that `name` means.
pub fn one(fabric: &Fabric, name: &str) -> Result<NodeId> {
    match Directory::of(fabric).find(name.trim())?[..] {
        [host] if fabric.nodes[host].own().is_active => Ok(host),
        [host] => bail!("the subnet manager has not activated {}", fabric.place(fabric.own_end(host))),
        ref ports => {
            let choice = |&port: &NodeId| {
                format!("{} for {}", fabric.nodes[port].guid(), fabric.place(fabric.own_end(port)))
            };
            let choices: Vec<_> = ports.iter().take(8).map(choice).collect();
            bail!("{} has {} ports; name one by its GUID: {}", Quoted(name), ports.len(), choices.join(", "))
        }
    }
}

struct Directory<'a> {
    fabric: &'a Fabric,
    by_short_name: HashMap<String, Vec<NodeId>>,
    by_guid: HashMap<u64, NodeId>,
    by_lid: HashMap<u16, NodeId>,
}

/// By custom a description starts with the host's name, as in `node1 mlx5_0`.
fn host_name(description: &str) -> &str {
    description.split(' ').next().unwrap_or_default()
}

fn short_name(description: &str) -> String {
    host_name(description).split('.').next().unwrap_or_default().to_lowercase()
}

/// A domain counts only if both have one.
fn describes(description: &str, name: &str) -> bool {
    let host = host_name(description);
    match name.contains(' ') {
        true => description.split_whitespace().eq(name.split_whitespace()),
        false => {
            host.eq_ignore_ascii_case(name) || (is_one_name(name) && host.contains('.') != name.contains('.'))
        }
    }
}

impl<'a> Directory<'a> {
    fn of(fabric: &'a Fabric) -> Self {
        let mut directory =
            Self { fabric, by_short_name: HashMap::new(), by_guid: HashMap::new(), by_lid: HashMap::new() };
        for host in fabric.hosts() {
            let node = &fabric.nodes[host];
            directory.by_short_name.entry(short_name(&node.name)).or_default().push(host);
            directory.by_guid.insert(node.info.port_guid, host);
            directory.by_lid.extend(node.lids().filter(|&lid| lid != 0).map(|lid| (lid, host)));
        }
        directory
    }

    fn find(&self, name: &str) -> Result<Vec<NodeId>> {
        let found = match (name.strip_prefix("lid:"), text::number(name)) {
            (Some(lid), _) => {
                Vec::from_iter(text::number(lid).ok().and_then(|lid| self.by_lid.get(&lid).copied()))
            }
            (_, Ok(guid)) if name.contains(['x', 'X']) => Vec::from_iter(self.by_guid.get(&guid).copied()),
            _ => [name, bare(name)]
                .into_iter()
                .map(|name| self.named(name))
                .find(|found| !found.is_empty())
                .unwrap_or_default(),
        };
        if found.is_empty() { Err(self.unknown(name)) } else { Ok(found) }
    }

    fn named(&self, name: &str) -> Vec<NodeId> {
        let candidates = self.by_short_name.get(&short_name(name)).into_iter().flatten().copied();
        candidates.filter(|&host| describes(&self.fabric.nodes[host].name, name)).collect()
    }

    fn unknown(&self, name: &str) -> anyhow::Error {
        let cure = match self.fabric.gaps().first() {
            _ if name.contains(['[', ',']) => "name one host at a time, as `scontrol show hostnames` lists them".to_owned(),
            Some(gap) => format!("it may be the one that is missing: {gap}"),
            None => "give one node description or its first word, a port GUID with 0x, or lid:N (`ibhosts` lists the descriptions)".to_owned(),
        };
        anyhow!("no host on the fabric is called {}; {cure}", Quoted(name))
    }
}

/// Without the user and the count of `user@node1:4`.
fn bare(name: &str) -> &str {
    let name = name.split_once('@').filter(|(user, _)| is_one_name(user)).map_or(name, |(_, host)| host);
    name.rsplit_once(':').filter(|(_, count)| count.parse::<u32>().is_ok()).map_or(name, |(host, _)| host)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_and_comments_are_not_names() {
        let text = "# job 7\r\n a slots=4 max_slots=8\r\n\r\nb\tslots = 2 # two\rc  mlx5_0\nd e slots=1";
        let expected = [(2, "a"), (4, "b"), (5, "c mlx5_0"), (6, "d e")];
        assert_eq!(names(text), expected.map(|(line, name)| (line, name.to_owned())));
    }

    #[test]
    fn a_second_host_on_a_line_is_not_passed_over() {
        assert_eq!(names("a slots=1 b slots=1")[0].1, "a slots=1 b");
        assert_eq!(names("a slots=1,b")[0].1, "a slots=1,b");
        assert!(!describes("a mlx5_0", "a.site,b.site") && bare("a;me@b") != "b");
    }

    #[test]
    fn a_domain_counts_only_on_both_sides() {
        assert!(describes("n1 mlx5_0", "N1.site") && describes("n1.site mlx5_0", "n1"));
        assert!(!describes("n1.site mlx5_0", "n1.elsewhere") && !describes("n1 mlx5_0", "n1 mlx5_1"));
    }
}

//! `fabric mcast`: will a multicast group form, and who can take part?

mod members;
mod report;
pub mod selectors;

use std::fmt::Display;
use std::net::Ipv6Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use btl_verbs::config::{Ladder, Mtu, Rate, Selector};

use self::members::Member;
use self::report::{Answer, Creation, Departure, Plan};
use crate::capacity::Capacity;
use crate::hosts::{self, HostsFile};
use crate::mad::Client;
use crate::mad::sa::{self, Membership, NewGroup};
use crate::topology::{Fabric, LOCAL, NodeId};
use crate::{discover, output, text};

/// Plan or create a multicast group
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the rate and MTU that a group would get, who could not join, and its line for partitions.conf
    ///
    /// The exit status is 0 only if the group would form and every member could take part.
    Plan {
        #[command(flatten)]
        request: Request,
        #[command(flatten)]
        portless: Portless,
    },
    /// Ask the subnet administrator for the group, with the requester as its first member
    Create {
        #[command(flatten)]
        request: Request,
        /// Create it even if members would be left out
        #[arg(long)]
        force: bool,
    },
    /// Take the requester out of a group, which ends with its last member
    Leave(Who),
}

#[derive(clap::Args)]
pub struct Who {
    /// The group's address
    #[arg(long, default_value = "ff12:4d50::1", value_parser = mgid)]
    mgid: Ipv6Addr,
    /// The requesting host [default: the local port]
    #[arg(long, value_name = "HOST")]
    from: Option<String>,
}

#[derive(clap::Args)]
pub struct Request {
    #[command(flatten)]
    who: Who,
    /// In Gb/s: X, '<X', '<=X', '>X' or max [default: not given, which means the requester's own]
    #[arg(long, value_name = "SELECTOR", value_parser = selector::<Rate>)]
    rate: Option<Selector<Rate>>,
    /// In bytes, with the same selectors
    #[arg(long, value_name = "SELECTOR", value_parser = selector::<Mtu>)]
    mtu: Option<Selector<Mtu>>,
    /// The members, one on each line [default: all hosts]
    #[arg(long, value_name = "FILE")]
    hosts: Option<PathBuf>,
    /// The service level
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = text::service_level())]
    sl: u8,
    /// The partition
    #[arg(long, value_name = "KEY", default_value = "0xffff", value_parser = pkey)]
    pkey: u16,
    /// The group's Q_Key
    #[arg(long, value_name = "KEY", default_value = "0", value_parser = text::number::<u32>)]
    qkey: u32,
}

#[derive(clap::Args, Default)]
pub struct Portless {
    /// No port requests the group: the subnet manager makes it, from its partition file
    #[arg(long, conflicts_with = "from")]
    no_port: bool,
    /// What stands in for the port's rate [default: the lowest among the subnet's hosts]
    #[arg(long, value_name = "GBPS", requires = "no_port", value_parser = exact::<Rate>)]
    default_rate: Option<Rate>,
    /// What stands in for the port's MTU [default: the lowest among the subnet's hosts]
    #[arg(long, value_name = "BYTES", requires = "no_port", value_parser = exact::<Mtu>)]
    default_mtu: Option<Mtu>,
}

fn mgid(text: &str) -> Result<Ipv6Addr, &'static str> {
    text.parse().ok().filter(Ipv6Addr::is_multicast).ok_or("it must be a multicast GID, such as ff12:4d50::1")
}

fn pkey(text: &str) -> Result<u16, String> {
    text::number(text).and_then(|key: u16| {
        if key & 0x7fff == 0 { Err("no partition has the key 0".to_owned()) } else { Ok(key) }
    })
}

fn selector<T: Ladder>(text: &str) -> Result<Selector<T>, String>
where
    Selector<T>: FromStr<Err = String>,
{
    match text.trim().parse()? {
        Selector::Exactly(value) if T::steps().all(|step| step != value) => {
            Err("a group needs a real rate; max is the requester's own".to_owned())
        }
        selector => Ok(selector),
    }
}

fn exact<T: Ladder>(text: &str) -> Result<T, String>
where
    Selector<T>: FromStr<Err = String>,
{
    match selector(text)? {
        Selector::Exactly(value) => Ok(value),
        _ => Err("a default is a plain value, without a selector".to_owned()),
    }
}

pub(crate) fn run(client: &mut Client, command: Command, json: bool) -> Result<ExitCode> {
    match command {
        Command::Plan { request, portless } => {
            let subject = Subject::examine(client, &request, &portless)?;
            let mut plan = subject.plan(&request, subject.predict(&request));
            plan.partition_line = plan.group.map(|group| partition_line(&request, group));
            output::print(&plan, json)
        }
        Command::Create { request, force } => output::print(&create(client, &request, force)?, json),
        Command::Leave(who) => output::print(&leave(client, &who)?, json),
    }
}

impl Who {
    fn requester(&self, fabric: &Fabric) -> Result<NodeId> {
        ensure!(
            self.from.is_some() || !fabric.nodes[LOCAL].is_switch(),
            "the local node is a switch; name the requesting host with --from"
        );
        self.from.as_deref().map_or(Ok(LOCAL), |name| hosts::one(fabric, name))
    }
}

/// The fabric, as it bears on one request.
struct Subject {
    fabric: Fabric,
    /// The requester, or without one the first member.
    hub: NodeId,
    has_port: bool,
    basis: Capacity,
    /// The hub is the first.
    members: Vec<Member>,
}

impl Subject {
    fn examine(client: &mut Client, request: &Request, portless: &Portless) -> Result<Self> {
        let file = request.hosts.as_deref().map(HostsFile::read).transpose()?;
        let fabric = discover::managed_fabric(client)?;
        let mut ids = hosts::chosen(&fabric, file.as_ref())?;
        let is_active = |&host: &NodeId| fabric.nodes[host].own().is_active;
        let hub = match portless.no_port {
            true => ids.iter().copied().find(is_active).context("no member has an active port")?,
            false => request.who.requester(&fabric)?,
        };
        ids.retain(|&member| member != hub);
        ids.insert(0, hub);

        let mut basis = fabric.nodes[hub].own().capacity;
        if portless.no_port {
            let lowest = fabric
                .hosts()
                .filter(is_active)
                .fold(basis, |least, host| least.lesser(fabric.nodes[host].own().capacity));
            basis = Capacity {
                rate: portless.default_rate.unwrap_or(lowest.rate),
                mtu: portless.default_mtu.unwrap_or(lowest.mtu),
            };
        }
        let members = members::examine(client, &fabric, &ids, hub, request.sl, request.pkey)?;
        Ok(Self { hub, has_port: !portless.no_port, basis, members, fabric })
    }

    fn choose<T: Ladder + Display>(&self, selector: Option<Selector<T>>, basis: T) -> Result<T, String> {
        let chosen = if self.has_port {
            selectors::with_port(selector, basis)
        } else {
            selectors::without_port(selector, basis)
        };
        chosen.ok_or_else(|| {
            let limit = if self.has_port { format!(" on a port of {basis}") } else { String::new() };
            format!("nothing is {}{limit}", selector.unwrap_or(Selector::Largest))
        })
    }

    fn predict(&self, request: &Request) -> Result<Capacity, String> {
        if self.has_port && !self.members[0].in_partition {
            return Err(format!("the requester is not in the partition {:#06x}", request.pkey));
        }
        Ok(Capacity {
            rate: self.choose(request.rate, self.basis.rate)?,
            mtu: self.choose(request.mtu, self.basis.mtu)?,
        })
    }

    fn plan(&self, request: &Request, group: Result<Capacity, String>) -> Plan {
        let excluded = group
            .iter()
            .flat_map(|&group| self.members.iter().filter_map(move |member| member.exclusion(group)));
        Plan {
            mgid: request.who.mgid,
            requester: self.has_port.then(|| self.fabric.nodes[self.hub].label()),
            basis: self.basis,
            members: self.members.len(),
            excluded: excluded.collect(),
            fits_all: self
                .members
                .iter()
                .map(Member::capacity)
                .reduce(Capacity::lesser)
                .unwrap_or(self.basis),
            partition_line: None,
            // What cannot be read may be a member, unless the members were named.
            warnings: if request.hosts.is_none() { self.fabric.gaps() } else { Vec::new() },
            group: group.as_ref().ok().copied(),
            why_not: group.err(),
        }
    }
}

fn partition_line(request: &Request, Capacity { rate, mtu }: Capacity) -> String {
    let Request { who: Who { mgid, .. }, sl, qkey, .. } = request;
    format!(
        "mgid={mgid},rate={},mtu={},sl={sl},scope={},Q_Key={qkey:#x}",
        rate.code(),
        mtu.code(),
        sa::scope(*mgid)
    )
}

fn create(client: &mut Client, request: &Request, force: bool) -> Result<Creation> {
    let subject = Subject::examine(client, request, &Portless::default())?;
    let (administrator, mgid) = (subject.fabric.administrator(), request.who.mgid);
    ensure!(
        !administrator.has_group(client, mgid)?,
        "the group {mgid} exists already; choose another --mgid"
    );
    let plan = subject.plan(request, subject.predict(request));
    // A predicted refusal is sent all the same: the administrator has the last word.
    if !force && plan.group.is_some() && !output::Report::is_good(&plan) {
        return Ok(Creation { plan, answer: Answer::NotAsked });
    }
    let new = NewGroup {
        q_key: request.qkey,
        pkey: request.pkey,
        sl: request.sl,
        rate: selectors::term(request.rate, subject.basis.rate),
        mtu: selectors::term(request.mtu, subject.basis.mtu),
    };
    let member = Membership { mgid, port_gid: subject.fabric.nodes[subject.hub].gid() };
    Ok(match administrator.join(client, member, Some(new))? {
        Ok(group) => {
            Creation { plan: subject.plan(request, Ok(group.capacity)), answer: Answer::Created(group) }
        }
        Err(refusal) => Creation { plan, answer: Answer::Refused(refusal) },
    })
}

fn leave(client: &mut Client, who: &Who) -> Result<Departure> {
    let fabric = discover::managed_fabric(client)?;
    let node = &fabric.nodes[who.requester(&fabric)?];
    if let Err(refusal) =
        fabric.administrator().leave(client, Membership { mgid: who.mgid, port_gid: node.gid() })?
    {
        bail!(
            "{} cannot leave {}: {refusal}; it may be no member, or have joined by itself",
            node.label(),
            who.mgid
        );
    }
    Ok(Departure { mgid: who.mgid, member: node.label() })
}

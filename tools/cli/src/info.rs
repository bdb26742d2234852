//! `btl-verbs info`: what a job on this host would use, by the library's own discovery and resolution.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::io::{Write, stdout};
use std::process::ExitCode;

use anyhow::Result;
use btl_verbs::config::{DeviceValues, Lane, Quoted, Settings};
use btl_verbs::discovery::{self, LaneKind, Plan, PortFacts, discover};
use btl_verbs::wire::frame;
use btl_verbs::worker::Config;
use serde::Serialize;

use crate::open_mpi::{McaOptions, OpenMpi, Parameters};
use crate::selection::PML_PRIORITY;

/// Show the ports, queues and settings that a job on this host would use
#[derive(clap::Args)]
pub struct Arguments {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// The size of the job for which to estimate pinned memory
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u32).range(1..=1 << 24))]
    ranks: u32,
    #[command(flatten)]
    mca: McaOptions,
}

#[derive(Default, Serialize)]
struct Report {
    ports: Vec<Port>,
    queues: Option<Queues>,
    pinned_memory: Option<PinnedMemory>,
    settings: Vec<Setting>,
    device_values: Vec<DeviceValue>,
    notices: Vec<String>,
    /// Why a job would not use the transport.
    error: Option<String>,
}

#[derive(Serialize)]
struct Port {
    name: String,
    link: String,
    vendor_id: u32,
    vendor_part_id: u32,
    gigabits: Option<f64>,
    mtu: u32,
    numa_distance: Option<u32>,
    addresses: Vec<String>,
    unused: Option<String>,
    path: Option<Path>,
}

/// What connections on a port get. What is `None` is left to the route.
#[derive(Serialize)]
struct Path {
    mtu: u32,
    weight_megabits: u32,
    service_level: Option<u8>,
    static_rate_code: Option<u8>,
    tos: Option<u8>,
    shared_queues: bool,
}

#[derive(Serialize)]
struct Queues {
    receive_queues: String,
    source: String,
    in_full: Vec<String>,
    eager_limit: usize,
    max_send_size: usize,
}

/// For each rank. Send buffers and the program's own registered memory come on top.
#[derive(Serialize)]
struct PinnedMemory {
    ranks: u32,
    bytes_to_start: u64,
    most_receive_bytes: u64,
}

impl PinnedMemory {
    /// The worst case: every other rank floods this one, on every queue of every port.
    fn of(plan: &Plan, ranks: u32) -> Self {
        let mut most_receive_bytes = 0;
        for (index, device) in plan.devices.iter().enumerate() {
            let connections =
                plan.rails.iter().filter(|rail| rail.device == index).count() as u64 * u64::from(ranks - 1);
            for lane in &plan.lanes {
                let promised = connections * u64::from(lane.window.clamp(4, 255));
                let buffers = match lane.kind {
                    LaneKind::Shared { depth, initial, .. } if device.max_shared_depth != 0 => {
                        (promised + u64::from(lane.repost_batch)).clamp(initial.into(), depth.into())
                    }
                    _ => promised,
                };
                let frame = (lane.size as usize + frame::OVERHEAD).next_multiple_of(64);
                most_receive_bytes = buffers.saturating_mul(frame as u64).saturating_add(most_receive_bytes);
            }
        }
        Self {
            ranks,
            bytes_to_start: Config::new(plan, &Settings::default()).estimate_min_locked_bytes(),
            most_receive_bytes,
        }
    }
}

#[derive(Serialize)]
struct Setting {
    name: String,
    parameter: &'static str,
    value: String,
    source: String,
}

/// The value of a device-file key.
#[derive(Serialize)]
struct DeviceValue {
    device: String,
    key: &'static str,
    value: String,
    source: String,
}

impl DeviceValue {
    fn all_of(port: &PortFacts, settings: &Settings) -> impl Iterator<Item = Self> {
        let device = &port.device;
        let DeviceValues { mtu, tos, max_inline_data, .. } = settings.device_params.values(device.ids);
        let values = [
            mtu.map(|mtu| ("mtu", mtu.value.to_string(), mtu.place)),
            tos.map(|tos| ("tos", tos.value.to_string(), tos.place)),
            max_inline_data.and_then(|most| Some(("max_inline_data", most.value?.to_string(), most.place))),
        ];
        let in_force = values.into_iter().flatten().filter(|(key, ..)| settings.change(key).is_none());
        let tuning = port.resolve_tuning(settings).entries.into_iter();
        in_force
            .map(|(key, value, place)| (key, value, Some(place)))
            .chain(tuning.map(|entry| (entry.key, entry.value, entry.source)))
            .map(|(key, value, source)| Self {
                device: device.name.clone(),
                key,
                value,
                source: source.map_or("default".into(), |source| source.to_string()),
            })
    }
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    let mut report = Report::default();
    let host = OpenMpi::find().ok();
    report.notices.extend(host.iter().flat_map(OpenMpi::flaws).map(|flaw| flaw.to_string()));
    if let Err(error) = report.fill(&arguments.mca.parameters(host.as_ref()), arguments.ranks) {
        report.error = Some(error.to_string());
    }
    print(&report, arguments.json)?;
    Ok(if report.error.is_some() { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

pub fn print(report: &(impl Serialize + Display), json: bool) -> Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? + "\n" } else { report.to_string() };
    Ok(stdout().write_all(text.as_bytes())?)
}

impl Report {
    /// Keeps what was learnt before an error.
    fn fill(&mut self, parameters: &Parameters, ranks: u32) -> Result<()> {
        let settings = Settings::read_from(|_| None, parameters)?;
        self.notices.extend(settings.notices.iter().map(|notice| notice.text.clone()));
        self.settings.extend(settings.changes.iter().map(|change| Setting {
            name: change.name.clone(),
            parameter: change.parameter,
            value: change.given.text.clone(),
            source: change.given.source.clone(),
        }));
        self.settings.extend(parameters.get(PML_PRIORITY).map(|given| Setting {
            name: PML_PRIORITY.to_owned(),
            parameter: PML_PRIORITY,
            value: given.text.clone(),
            source: given.source.clone(),
        }));
        let discovered = discover(&settings)?;
        self.ports.extend(discovered.ports.iter().map(Port::from));
        let used = discovered.ports.iter().filter(|port| port.usage.is_ok());
        let devices: BTreeMap<_, _> = used.map(|port| (&port.facts.device.name, &port.facts)).collect();
        self.device_values.extend(devices.values().flat_map(|port| DeviceValue::all_of(port, &settings)));
        let plan = discovered.resolve(&settings)?;
        self.add_plan(&plan);
        self.pinned_memory = Some(PinnedMemory::of(&plan, ranks));
        Ok(())
    }

    fn add_plan(&mut self, plan: &Plan) {
        for (port, rail) in self.ports.iter_mut().filter(|port| port.unused.is_none()).zip(&plan.rails) {
            port.path = Some(Path {
                mtu: 128 << rail.mtu,
                weight_megabits: rail.megabits,
                service_level: rail.service_level,
                static_rate_code: rail.static_rate,
                tos: rail.type_of_service,
                shared_queues: plan.devices[rail.device].max_shared_depth != 0,
            });
        }
        self.queues = Some(Queues {
            receive_queues: plan.receive_queues.clone(),
            source: plan.receive_queues_source.clone(),
            in_full: plan.lanes.iter().map(Lane::to_string).collect(),
            eager_limit: plan.eager_limit,
            max_send_size: plan.max_send_size,
        });
        let reasons: Vec<_> = self.ports.iter().filter_map(|port| port.unused.as_ref()).collect();
        let notices = plan.notices.iter().map(|notice| notice.text.clone());
        self.notices.extend(notices.filter(|text| !reasons.iter().any(|reason| text.contains(*reason))));
    }
}

impl From<&discovery::Port> for Port {
    fn from(discovery::Port { facts, usage }: &discovery::Port) -> Self {
        Self {
            name: facts.name(),
            link: facts.link.to_string(),
            vendor_id: facts.device.ids.vendor,
            vendor_part_id: facts.device.ids.part,
            gigabits: facts.rate.gigabits(),
            mtu: facts.mtu.bytes(),
            numa_distance: facts.device.distance,
            addresses: usage.iter().flatten().map(|rail| rail.address.to_string()).collect(),
            unused: usage.as_ref().err().map(ToString::to_string),
            path: None,
        }
    }
}

impl Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        section(out, "Ports, best first", &self.ports)?;
        section(out, "Queues", self.queues.as_slice())?;
        section(out, "Pinned memory of each rank", self.pinned_memory.as_slice())?;
        section(out, "Settings", &self.settings)?;
        section(out, "Device-file keys", &self.device_values)?;
        section(out, "Notes", &self.notices)?;
        section(out, "A job would not use btl/verbs here", self.error.as_slice())
    }
}

fn section(out: &mut fmt::Formatter, title: &str, entries: &[impl Display]) -> fmt::Result {
    if !entries.is_empty() {
        writeln!(out, "{title}:")?;
    }
    entries.iter().try_for_each(|entry| writeln!(out, "  {}", entry.to_string().replace('\n', "\n  ")))
}

impl Display for Port {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, link, vendor_id, vendor_part_id, mtu, .. } = self;
        let rate = self.gigabits.map_or("unknown rate".into(), |gigabits| format!("{gigabits} Gb/s"));
        write!(
            out,
            "{name}  {link}, {rate}, MTU {mtu}, vendor_id {vendor_id:#06x}, vendor_part_id {vendor_part_id}"
        )?;
        match &self.unused {
            Some(reason) => write!(out, "\n  not used: {reason}")?,
            None => write!(out, "\n  addresses: {}", self.addresses.join(", "))?,
        }
        self.path.iter().try_for_each(|path| write!(out, "\n  connections: {path}"))
    }
}

impl Display for Path {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "MTU {}, weight {} Mb/s", self.mtu, self.weight_megabits)?;
        let chosen =
            [("service level", self.service_level), ("rate code", self.static_rate_code), ("tos", self.tos)];
        for (name, value) in chosen {
            value.map_or(Ok(()), |value| write!(out, ", {name} {value}"))?;
        }
        out.write_str(if self.shared_queues { "" } else { ", S queues run as P" })
    }
}

impl Display for Queues {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let in_full = self.in_full.join(":");
        writeln!(out, "receive_queues = {} ({})", self.receive_queues, self.source)?;
        if in_full != self.receive_queues {
            writeln!(out, "  in full: {in_full}")?;
        }
        write!(out, "eager_limit = {}, max_send_size = {}", self.eager_limit, self.max_send_size)
    }
}

impl Display for PinnedMemory {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let (start, most) = (Kibibytes(self.bytes_to_start), Kibibytes(self.most_receive_bytes));
        writeln!(out, "about {start} to start")?;
        writeln!(out, "with {} ranks, receive buffers grow to at most {most}", self.ranks)?;
        write!(out, "send buffers and registered data follow the traffic")
    }
}

/// Shows bytes in the unit of `ulimit -l`.
pub struct Kibibytes(pub u64);

impl Display for Kibibytes {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} KiB", self.0.div_ceil(1024))
    }
}

impl Display for DeviceValue {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}: {} = {} ({})", self.device, self.key, self.value, self.source)
    }
}

impl Display for Setting {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} = {} ({})", self.name, Quoted(&self.value), self.source)?;
        if self.name.trim_prefix("btl_verbs_") != self.parameter {
            write!(out, ", read as btl_verbs_{}", self.parameter)?;
        }
        Ok(())
    }
}

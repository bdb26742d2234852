//! The device files: what each kind of card asks for.

use std::{
    collections::BTreeSet,
    fmt,
    fs::File,
    io::{self, Read},
    ops::RangeInclusive,
    os::unix::fs::OpenOptionsExt,
    sync::Arc,
};

use super::{
    Error, Mtu, Notice, Quoted, ReceiveQueues, Selector,
    ini::{self, Line},
    message::Printable,
    parameters::inline_size,
    syntax::{Syntax, flag, integer, number, unquoted},
    tuning::{ResolvedTuning, TuningOverrides},
};

const BUILT_IN: &str = include_str!("../../mca-params/btl-verbs-device-params.ini");
const LARGEST_FILE: usize = 1 << 20;
/// The most warnings about one file: a file of another kind would draw one for each line.
const MOST_WARNINGS: usize = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct DeviceIds {
    pub vendor: u32,
    pub part: u32,
}

impl DeviceIds {
    /// The ids of the default section. A device that reports them has no section of its own.
    pub const DEFAULT: Self = Self { vendor: 0, part: 0 };
}

impl fmt::Display for DeviceIds {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "vendor_id {:#06x}, vendor_part_id {}", self.vendor, self.part)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Place {
    pub file: Arc<str>,
    pub line: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}:{}", Printable(&self.file), self.line)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Located<T> {
    pub value: T,
    pub place: Place,
}

impl<T: 'static> Located<T> {
    pub(super) fn parse(syntax: Syntax<T>, text: &str, place: &Place) -> Result<Self, String> {
        syntax.read(text).map(|value| Self { value, place: place.clone() })
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct DeviceValues {
    pub receive_queues: Option<Located<ReceiveQueues>>,
    pub mtu: Option<Located<Selector<Mtu>>>,
    /// The inner `None` asks for a trial.
    pub max_inline_data: Option<Located<Option<u32>>>,
    pub tos: Option<Located<u8>>,
    pub ignore_device: Option<Located<bool>>,
    tuning: TuningOverrides,
}

impl DeviceValues {
    fn or(self, other: &Self) -> Self {
        Self {
            receive_queues: self.receive_queues.or_else(|| other.receive_queues.clone()),
            mtu: self.mtu.or_else(|| other.mtu.clone()),
            max_inline_data: self.max_inline_data.or_else(|| other.max_inline_data.clone()),
            tos: self.tos.or_else(|| other.tos.clone()),
            ignore_device: self.ignore_device.or_else(|| other.ignore_device.clone()),
            tuning: self.tuning.or(&other.tuning),
        }
    }
}

#[derive(Debug, Clone)]
struct Section {
    place: Place,
    vendors: Vec<u32>,
    parts: Vec<RangeInclusive<u32>>,
    values: DeviceValues,
}

impl Section {
    /// `false` for an unknown key.
    fn set(&mut self, key: &str, text: &str, place: &Place) -> Result<bool, String> {
        let parse_id = |id: &str| u32::try_from(integer(id)?).ok();
        let parse_part = move |text: &str| match text.split_once('-').unwrap_or((text, text)) {
            _ if text == "*" => Some(0..=u32::MAX),
            (first, last) => {
                Some(parse_id(first.trim())?..=parse_id(last.trim())?).filter(|ids| !ids.is_empty())
            }
        };
        let values = &mut self.values;
        match key {
            "vendor_id" => self.vendors = Syntax::new("numbers of 32 bits", parse_id).list(',').read(text)?,
            "vendor_part_id" => {
                self.parts = Syntax::new("`*` or numbers of 32 bits, or ranges of them", parse_part)
                    .list(',')
                    .read(text)?
            }
            "receive_queues" => {
                values.receive_queues = Some(Located::parse(ReceiveQueues::syntax(), text, place)?)
            }
            // A file speaks of a kind of card, whatever its link, so its plain MTU is a ceiling.
            "mtu" => values.mtu = Some(Located::parse(Mtu::syntax(Selector::AtMost), text, place)?),
            "max_inline_data" => values.max_inline_data = Some(Located::parse(inline_size(), text, place)?),
            "tos" => values.tos = Some(Located::parse(number(0..=u8::MAX), text, place)?),
            "ignore_device" => values.ignore_device = Some(Located::parse(flag(), text, place)?),
            "use_eager_rdma" | "rdmacm_reject_causes_connect_error" => _ = flag().read(text)?,
            _ => return values.tuning.set_key(key, text, place),
        }
        Ok(true)
    }

    fn matches_ids(&self, ids: DeviceIds) -> bool {
        self.vendors.contains(&ids.vendor) && self.parts.iter().any(|parts| parts.contains(&ids.part))
    }
}

/// The sections of all files, in the order in which they were read.
#[derive(Debug, Clone, Default)]
pub struct DeviceParams {
    sections: Vec<Section>,
}

impl DeviceParams {
    /// Reads the built-in file and then `paths`.
    pub fn load(paths: &[String], notices: &mut Vec<Notice>) -> Result<Self, Error> {
        let mut params = Self::default();
        notices.extend(params.add("built-in btl-verbs-device-params.ini", BUILT_IN.as_bytes())?);
        for path in paths {
            match read_start(path) {
                Ok(bytes) => notices.extend(params.add(path, &bytes)?),
                Err(error) => notices.push(Notice::warning(format!(
                    "the device file {} is skipped: {error}. Check btl_verbs_device_param_files.",
                    Quoted(path)
                ))),
            }
        }
        Ok(params)
    }

    /// Adds one file, which overrides the earlier ones key by key, and returns the warnings about it.
    pub fn add(&mut self, name: &str, bytes: &[u8]) -> Result<Vec<Notice>, Error> {
        if bytes.len() > LARGEST_FILE {
            return Err(Error::FileTooLarge { path: name.into() });
        }
        let file = Arc::<str>::from(name);
        let (mut sections, mut warnings, mut unknown_keys) = (Vec::new(), Vec::new(), BTreeSet::new());
        // Comments may be in any encoding.
        for (line, content) in ini::lines(&String::from_utf8_lossy(bytes)) {
            let place = Place { file: file.clone(), line };
            let invalid = |text, problem| Error::Line { place: place.clone(), text, problem };
            match content {
                Line::Malformed { text, problem } => return Err(invalid(text, problem.into())),
                Line::Section => sections.push(Section {
                    place,
                    vendors: vec![],
                    parts: vec![],
                    values: Default::default(),
                }),
                Line::Entry { value, .. } if value.is_empty() => {}
                Line::Entry { key, value } => {
                    let known = sections
                        .last_mut()
                        .ok_or_else(|| "it must come after a [section] line".to_owned())
                        .and_then(|section| section.set(&key, unquoted(&value), &place))
                        .map_err(|problem| invalid(format!("{key} = {value}"), problem))?;
                    if !known && unknown_keys.insert(key.clone()) {
                        warnings
                            .push(format!("{place}: the key {} is unknown and is skipped.", Quoted(&key)));
                    }
                }
            }
        }
        for section in sections {
            if !section.vendors.is_empty() && !section.parts.is_empty() {
                self.sections.push(section);
            } else if section.values != DeviceValues::default() {
                let place = section.place;
                warnings
                    .push(format!("{place}: the section is skipped: it needs vendor_id and vendor_part_id."));
            }
        }
        Ok(warnings.into_iter().take(MOST_WARNINGS).map(Notice::warning).collect())
    }

    /// The values of the sections that match `ids`.
    pub fn own_values(&self, ids: DeviceIds) -> DeviceValues {
        self.sections
            .iter()
            .rev()
            .filter(|section| section.matches_ids(ids))
            .fold(Default::default(), |later, section| later.or(&section.values))
    }

    /// The device's own values, and for the rest those of the default section.
    pub fn values(&self, ids: DeviceIds) -> DeviceValues {
        let default = self.own_values(DeviceIds::DEFAULT);
        self.own_values(ids).or(&DeviceValues { ignore_device: None, ..default })
    }

    /// The device's quirks and tuning, with the default for each key that no section sets.
    pub fn resolve_tuning(&self, ids: DeviceIds, is_iwarp: bool) -> ResolvedTuning {
        self.values(ids).tuning.resolve(is_iwarp)
    }
}

/// Enough of the file to tell whether it is too large. A pipe with no writer must not hang the job.
fn read_start(path: &str) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::new();
    file.take(LARGEST_FILE as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

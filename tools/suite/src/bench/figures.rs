//! What the benchmark has measured, and its table.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Serialize;

use super::peers::{Role, SHARED_MEMORY_PEER, TCP_PEER};

/// A measure whose name has one of these prefixes is compared not with the rivals, but with ob1 over the same BTL.
const BASELINES: [(&str, &str); 2] = [("shared-memory ", SHARED_MEMORY_PEER), ("TCP ", TCP_PEER)];

/// For each peer, its samples of one size.
type Row = BTreeMap<&'static str, Vec<f64>>;

#[derive(Default, Serialize)]
pub struct Figures {
    pub place: String,
    /// The first is the one whose lead is computed.
    pub peers: Vec<(&'static str, Role)>,
    pub notes: Vec<&'static str>,
    pub measures: Vec<Measure>,
    /// For each peer, the parts of the benchmark that did not run, and why.
    pub failures: BTreeMap<&'static str, BTreeMap<String, String>>,
}

#[derive(Serialize)]
pub struct Measure {
    pub name: String,
    pub unit: String,
    /// By message size and peer, all samples in the order of their taking.
    pub sizes: BTreeMap<u64, Row>,
}

/// The median of some samples, and half the range of their middle half as a share of that.
#[derive(Clone, Copy)]
pub struct Summary {
    pub median: f64,
    spread: f64,
}

impl Summary {
    pub fn of(samples: &[f64]) -> Self {
        let (mut sorted, last) = (samples.to_vec(), samples.len() - 1);
        sorted.sort_by(f64::total_cmp);
        let (median, quarter) = ((sorted[last / 2] + sorted[last.div_ceil(2)]) / 2.0, samples.len() / 4);
        let half_range = (sorted[last - quarter] - sorted[quarter]) / 2.0;
        Self { median, spread: if half_range > 0.0 { half_range / median } else { 0.0 } }
    }

    fn cell(self, suffix: &str) -> String {
        format!("{}{suffix} ±{:.0}%", format_value(self.median), self.spread * 100.0)
    }
}

fn format_value(value: f64) -> String {
    match value {
        1e6.. => format!("{:.2} M", value / 1e6),
        100.0.. => format!("{value:.0}"),
        _ => format!("{value:.2}"),
    }
}

fn format_range(low: String, high: String) -> String {
    if low == high { low } else { format!("{low} to {high}") }
}

pub fn size_name(bytes: u64) -> String {
    let units = [(1 << 20, "MiB"), (1 << 10, "KiB")];
    let (unit, name) =
        units.into_iter().find(|&(unit, _)| bytes > 0 && bytes.is_multiple_of(unit)).unwrap_or((1, "B"));
    format!("{} {name}", bytes / unit)
}

/// Reads `MEASURE, SIZE B: VALUE UNIT`.
fn parse(line: &str) -> Option<(&str, u64, f64, &str)> {
    let (subject, result) = line.split_once(" B: ")?;
    let ((name, size), (value, unit)) = (subject.rsplit_once(", ")?, result.split_once(' ')?);
    Some((name, size.parse().ok()?, value.parse().ok()?, unit))
}

impl Figures {
    /// Takes the figures from a job's output.
    pub fn add(&mut self, peer: &'static str, output: &str) {
        for (name, size, value, unit) in output.lines().filter_map(parse) {
            let known = self.measures.iter().position(|measure| measure.name == name);
            let index = known.unwrap_or_else(|| {
                self.measures.push(Measure { name: name.into(), unit: unit.into(), sizes: BTreeMap::new() });
                self.measures.len() - 1
            });
            self.measures[index].sizes.entry(size).or_default().entry(peer).or_default().push(value);
        }
    }

    pub fn add_failure(&mut self, peer: &'static str, part: &str, error: &anyhow::Error) {
        let reason = format!("{error:#}").lines().next().unwrap_or_default().to_owned();
        self.failures.entry(peer).or_default().insert(part.to_owned(), reason);
    }

    pub fn has_failed(&self, peer: &str, part: &str) -> bool {
        self.failures.get(peer).is_some_and(|parts| parts.contains_key(part))
    }

    /// Drops the columns that would be empty, of peers that have no share in the parts that ran.
    pub fn remove_unused_peers(&mut self) {
        let rows = || self.measures.iter().flat_map(|measure| measure.sizes.values());
        self.peers.retain(|(peer, role)| role.is_ours() || rows().any(|row| row.contains_key(peer)));
    }

    /// The best rival, and how many times better ours is. Each sample is set against the one taken beside it.
    fn compute_lead(&self, measure: &Measure, row: &Row) -> Option<(&'static str, Summary)> {
        let (ours, power) = (row.get(self.peers[0].0)?, if measure.unit.ends_with("/s") { 1 } else { -1 });
        let compare_with = |peer: &'static str| {
            let ratios = ours.iter().zip(row.get(peer)?).map(|(ours, theirs)| (ours / theirs).powi(power));
            // An idle transport may run no instruction at all.
            Some((peer, Summary::of(&Vec::from_iter(ratios)))).filter(|(_, lead)| lead.median.is_finite())
        };
        if let Some((_, baseline)) = BASELINES.iter().find(|(prefix, _)| measure.name.starts_with(prefix)) {
            return compare_with(baseline);
        }
        let rivals = self.peers.iter().filter(|(_, role)| *role == Role::Rival);
        rivals.filter_map(|(peer, _)| compare_with(peer)).min_by(|a, b| a.1.median.total_cmp(&b.1.median))
    }

    /// A Markdown table with one row for each measure. Its values are those of the size with the lowest lead.
    pub fn format_summary(&self) -> String {
        let our_names: Vec<_> =
            self.peers.iter().filter(|(_, role)| role.is_ours()).map(|(name, _)| *name).collect();
        let mut text = format!(
            "| {} | sizes | lead | lowest at | {} | best peer |\n",
            self.place,
            our_names.join(" | ")
        );
        text += &format!("|---|{}---|\n", "--:|".repeat(our_names.len() + 3));
        let has_ours = |row: &Row| our_names.iter().any(|name| row.contains_key(name));
        let format_median = |row: &Row, peer: &str| {
            row.get(peer).map_or("-".into(), |samples| format_value(Summary::of(samples).median))
        };
        let format_ours =
            |row| Vec::from_iter(our_names.iter().map(|name| format_median(row, name))).join(" | ");
        for measure in &self.measures {
            let rows: Vec<_> = measure.sizes.iter().filter(|(_, row)| has_ours(row)).collect();
            let (Some(&first), Some(&last)) = (rows.first(), rows.last()) else { continue };
            let mut leads: Vec<_> = rows
                .iter()
                .filter_map(|&(size, row)| Some((*size, row, self.compute_lead(measure, row)?)))
                .collect();
            leads.sort_by(|(.., (_, a)), (.., (_, b))| a.median.total_cmp(&b.median));
            let cells = match leads.first().zip(leads.last()) {
                Some((&(size, row, (peer, lowest)), (.., (_, highest)))) => [
                    format_range(format!("{:.2}", lowest.median), format!("{:.2}", highest.median)) + "x",
                    size_name(size),
                    format_ours(row),
                    format!("{} ({peer})", format_median(row, peer)),
                ],
                None => ["-".into(), size_name(*first.0), format_ours(first.1), "-".into()],
            };
            let sizes = format_range(size_name(*first.0), size_name(*last.0));
            let _ =
                writeln!(text, "| {}, {} | {sizes} | {} |", measure.name, measure.unit, cells.join(" | "));
        }
        text + &self.format_footer()
    }

    fn format_footer(&self) -> String {
        let mut text: String = self.notes.iter().map(|note| format!("\n- {note}")).collect();
        for (peer, failures) in &self.failures {
            for (part, reason) in failures {
                let _ = write!(text, "\n- {peer} could not run {part}: {reason}");
            }
        }
        text
    }

    /// As Markdown.
    pub fn table(&self) -> String {
        let names: Vec<_> = self.peers.iter().map(|(name, _)| *name).collect();
        let mut text = format!("| {} | size | {} | lead |\n", self.place, names.join(" | "));
        text += &format!("|---|{}\n", "--:|".repeat(names.len() + 2));
        for measure @ Measure { name, unit, sizes } in &self.measures {
            for (size, row) in sizes {
                let cells: Vec<_> = names
                    .iter()
                    .map(|peer| row.get(peer).map_or("-".into(), |values| Summary::of(values).cell("")))
                    .collect();
                let lead = self.compute_lead(measure, row).map_or("-".into(), |(_, lead)| lead.cell("x"));
                let _ = writeln!(
                    text,
                    "| {name}, {unit} | {} | {} | {lead} |",
                    size_name(*size),
                    cells.join(" | ")
                );
            }
        }
        text + &self.format_footer()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lead_is_over_the_best_rival_whichever_way_is_better() {
        let peers = vec![("ours", Role::Ours), ("a", Role::Rival), ("b", Role::Rival), ("tcp", Role::Scale)];
        let mut figures = Figures { place: "here".into(), peers, ..Figures::default() };
        for (peer, rate, time) in [("ours", 900, 2), ("a", 300, 8), ("b", 100, 1), ("tcp", 5000, 1)] {
            figures.add(peer, &format!("noise\nrate, 8 B: {rate} messages/s\na, b, 1024 B: {time} us\n"));
        }
        let table = figures.table();
        assert!(
            table.contains("| rate, messages/s | 8 B | 900 ±0% | 300 ±0% | 100 ±0% | 5000 ±0% | 3.00x ±0% |")
        );
        assert!(
            table.contains("| a, b, us | 1 KiB | 2.00 ±0% | 8.00 ±0% | 1.00 ±0% | 1.00 ±0% | 0.50x ±0% |")
        );
    }

    #[test]
    fn summary_reports_the_lead_range_and_the_size_with_the_lowest_lead() {
        let peers = vec![
            ("ours", Role::Ours),
            ("a", Role::Rival),
            ("b", Role::Rival),
            (SHARED_MEMORY_PEER, Role::Scale),
        ];
        let mut figures = Figures { place: "here".into(), peers, ..Figures::default() };
        figures.add(
            "ours",
            "t, 8 B: 1 us\nt, 1024 B: 4 us\nshared-memory latency, 8 B: 5 us\nidle, 0 B: 0 calls",
        );
        figures.add("a", "t, 8 B: 3 us\nt, 1024 B: 8 us\nidle, 0 B: 9 calls");
        figures.add("b", "t, 8 B: 6 us\nt, 1024 B: 2 us");
        figures.add(SHARED_MEMORY_PEER, "t, 8 B: 1 us\nt, 4096 B: 1 us\nshared-memory latency, 8 B: 4 us");
        let expected_rows = [
            "| t, us | 8 B to 1 KiB | 0.50 to 3.00x | 1 KiB | 4.00 | 2.00 (b) |",
            "| shared-memory latency, us | 8 B | 0.80x | 8 B | 5.00 | 4.00 (shared memory) |",
            "| idle, calls | 0 B | - | 0 B | 0.00 | - |",
        ];
        assert_eq!(figures.format_summary().lines().skip(2).collect::<Vec<_>>(), expected_rows);
    }

    #[test]
    fn ours_under_ob1_has_a_column_and_is_no_rival() {
        let peers = vec![
            ("ours", Role::Ours),
            ("ob1", Role::OursUnderOb1),
            ("a", Role::Rival),
            (TCP_PEER, Role::Scale),
        ];
        let mut figures =
            Figures { place: "here".into(), peers, notes: vec!["A note."], ..Figures::default() };
        figures.add("ours", "t, 8 B: 2 us\nTCP t, 8 B: 10 us");
        figures.add("ob1", "t, 8 B: 1 us");
        figures.add("a", "t, 8 B: 6 us");
        figures.add(TCP_PEER, "TCP t, 8 B: 20 us");
        let expected_lines = [
            "| here | sizes | lead | lowest at | ours | ob1 | best peer |",
            "|---|--:|--:|--:|--:|--:|---|",
            "| t, us | 8 B | 3.00x | 8 B | 2.00 | 1.00 | 6.00 (a) |",
            "| TCP t, us | 8 B | 2.00x | 8 B | 10.00 | - | 20.00 (TCP) |",
            "",
            "- A note.",
        ];
        assert_eq!(figures.format_summary().lines().collect::<Vec<_>>(), expected_lines);
    }

    #[test]
    fn a_change_of_the_machine_s_speed_does_not_move_the_lead() {
        let peers = vec![("ours", Role::Ours), ("a", Role::Rival)];
        let mut figures = Figures { place: "here".into(), peers, ..Figures::default() };
        // It halves between the two third samples.
        for (peer, times) in [("ours", [1, 1, 1, 2, 2]), ("a", [3, 3, 6, 6, 6])] {
            times.iter().for_each(|time| figures.add(peer, &format!("t, 8 B: {time} us")));
        }
        assert!(figures.table().contains("| 1.00 ±50% | 6.00 ±25% | 3.00x ±0% |"), "{}", figures.table());
    }
}

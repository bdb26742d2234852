//! Reads a Callgrind profile that was written with `--compress-strings=no`.

use std::ops::AddAssign;

const TRIGGER: &str = "desc: Trigger: Client Request: ";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    /// Instructions inside the transport's own shared objects, without their callees elsewhere.
    pub transport: u64,
    /// All instructions except the test program's, the soft adapter's and those of the adapter's callees.
    pub whole_call: u64,
    /// `whole_call` without libc and without the `MPI_*` functions' own instructions.
    pub below_entry_points: u64,
    pub progress_call_count: u64,
}

impl AddAssign for Costs {
    fn add_assign(&mut self, other: Self) {
        self.transport += other.transport;
        self.whole_call += other.whole_call;
        self.below_entry_points += other.below_entry_points;
        self.progress_call_count += other.progress_call_count;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Layer {
    Program,
    Transport,
    Adapter,
    Libc,
    /// The dynamic linker, which looks up thread-local variables for every layer.
    Linker,
    Other,
}

impl Layer {
    fn is_mpi_library(self) -> bool {
        matches!(self, Self::Transport | Self::Other)
    }
}

fn is_entry_point(function: &str) -> bool {
    function.starts_with("MPI_") || function.starts_with("PMPI_")
}

fn classify_object(path: &str) -> Layer {
    let name = path.rsplit('/').next().unwrap_or(path);
    match name {
        "instructions" => Layer::Program,
        "libbtl_verbs_soft.so" => Layer::Adapter,
        "mca_btl_self.so" => Layer::Other,
        "mca_pml_verbs.so" => Layer::Transport,
        _ if name.starts_with("libc.so") => Layer::Libc,
        _ if name.starts_with("ld-linux") => Layer::Linker,
        _ if name.starts_with("mca_btl_") || name.starts_with("libuct") => Layer::Transport,
        _ => Layer::Other,
    }
}

/// The text that the program passed to `CALLGRIND_DUMP_STATS_AT`. The dump at exit has none.
pub fn find_trigger(profile: &str) -> Option<&str> {
    profile.lines().find_map(|line| line.strip_prefix(TRIGGER))
}

/// With several threads the `summary:` line is wrong. Without it, `callgrind_annotate` uses `totals:`.
pub fn remove_summary(profile: &str) -> String {
    profile.split_inclusive('\n').filter(|line| !line.starts_with("summary:")).collect()
}

/// Parses `POSITION COST`. With several threads, a cost can have wrapped below zero. That is no cost.
fn parse_cost(line: &str) -> Option<u64> {
    let is_cost = line.starts_with(|first: char| first.is_ascii_digit() || "+-*".contains(first));
    line.split(' ').nth(1).filter(|_| is_cost)?.parse::<i64>().ok().map(i64::unsigned_abs)
}

pub fn sum_costs(profile: &str) -> Costs {
    let (mut costs, mut adapter_cost) = (Costs::default(), 0);
    let (mut layer, mut callee_layer, mut callee) = (Layer::Other, None, "");
    let mut function = "";
    let mut lines = profile.lines();
    while let Some(line) = lines.next() {
        let is_below_entry_points = layer.is_mpi_library() && !is_entry_point(function);
        match line.split_once('=') {
            Some(("fn", name)) => function = name,
            Some(("ob", path)) => layer = classify_object(path),
            Some(("cob", path)) => callee_layer = Some(classify_object(path)),
            Some(("cfn", name)) => callee = name,
            Some(("calls", call)) => {
                let inclusive_cost = lines.next().and_then(parse_cost).unwrap_or(0);
                // `cob` applies to one call only.
                match callee_layer.take() {
                    Some(Layer::Adapter) if layer != Layer::Adapter => adapter_cost += inclusive_cost,
                    Some(Layer::Linker) if is_below_entry_points => {
                        costs.below_entry_points += inclusive_cost
                    }
                    _ => {}
                }
                if callee == "opal_progress" {
                    costs.progress_call_count +=
                        call.split(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0);
                }
            }
            Some(_) => {}
            None => {
                let cost = parse_cost(line).unwrap_or(0);
                costs.transport += if layer == Layer::Transport { cost } else { 0 };
                costs.below_entry_points += if is_below_entry_points { cost } else { 0 };
                costs.whole_call += if layer == Layer::Program { 0 } else { cost };
            }
        }
    }
    Costs { whole_call: costs.whole_call.saturating_sub(adapter_cost), ..costs }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PROFILE: &str = "desc: Trigger: Client Request: single 4
summary: 1577
ob=/c-tests/instructions
fn=main
1 4
cob=/lib/libopen-pal.so.40
cfn=opal_progress
calls=3 0
* 1573
ob=/lib/libmpi.so.40
fn=PMPI_Send
0 100
ob=/lib/ld-linux-x86-64.so.2
fn=__tls_get_addr
0 12
ob=/lib/libopen-pal.so.40
fn=opal_progress
0 20
cob=/lib/ld-linux-x86-64.so.2
cfn=__tls_get_addr
calls=1 0
* 12
ob=/lib/mca_btl_verbs.so
fn=send
10 5
+1 7
cob=/lib/libc.so.6
cfn=memcpy
calls=1 3
* 40
cob=/lib/libbtl_verbs_soft.so
cfn=post_send
calls=1 3
* 1500
cfn=helper
calls=1 3
* 1
fn=helper
-2 1
ob=/lib/libbtl_verbs_soft.so
fn=post_send
3 500
cob=/lib/libc.so.6
cfn=memcpy
calls=1 3
* 1000
ob=/lib/libc.so.6
fn=memcpy
3 1040
";

    #[test]
    fn excludes_the_program_the_adapter_and_its_callees() {
        let expected =
            Costs { transport: 13, whole_call: 185, below_entry_points: 45, progress_call_count: 3 };
        assert_eq!(sum_costs(PROFILE), expected);
    }

    #[test]
    fn finds_only_client_request_triggers() {
        assert_eq!(find_trigger(PROFILE), Some("single 4"));
        assert_eq!(find_trigger("desc: Trigger: Program termination\n"), None);
    }

    #[test]
    fn a_wrapped_cost_is_ignored() {
        assert_eq!([parse_cost("* 1573"), parse_cost("* 18446744073709551000")], [Some(1573), None]);
    }
}

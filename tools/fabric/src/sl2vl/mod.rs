//! `fabric sl2vl`: compares and programs the SL-to-VL tables.

mod plan;
mod program;
mod report;
#[cfg(test)]
mod tests;
mod undo;

use std::collections::HashMap;
use std::io::stdin;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, bail, ensure};
use btl_verbs::config::Quoted;

use self::program::Change;
use self::report::{Applied, Plan};
use self::undo::SavedNode;
use crate::lanes::SlMap;
use crate::mad::Client;
use crate::topology::Fabric;
use crate::{discover, output};

/// Compare or program the tables that map service levels to virtual lanes
#[derive(clap::Subcommand)]
pub enum Command {
    /// Show the wanted tables against the live ones, the MADs needed, and the lines for opensm.conf
    Plan(Wanted),
    /// Program the wanted tables, after asking and saving the old ones, and read them back
    Apply(Apply),
}

#[derive(clap::Args)]
pub struct Wanted {
    /// The lane of each of the 16 service levels; 15 drops it. It is masked to each port's lanes
    #[arg(long, value_name = "VL,VL,...", default_value = "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,7")]
    map: SlMap,
    /// Another map for hosts and routers
    #[arg(long, value_name = "VL,VL,...")]
    host_map: Option<SlMap>,
    /// Send no wildcards, even to switches that advertise them
    #[arg(long)]
    plain: bool,
}

#[derive(clap::Args)]
pub struct Apply {
    #[command(flatten)]
    wanted: Wanted,
    /// Restore the tables that an earlier `apply` saved in this file
    #[arg(long, value_name = "FILE", conflicts_with_all = ["map", "host_map"])]
    undo: Option<PathBuf>,
    /// Save the old tables in this file, which must not exist [default: sl2vl-undo-TIME.json]
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    /// Do not ask
    #[arg(long)]
    yes: bool,
}

impl Wanted {
    fn changes<'a>(&self, fabric: &'a Fabric) -> Result<Vec<Change<'a>>> {
        if let Some(gap) = fabric.gaps().first() {
            bail!("{gap}; its tables would be left out, so repair it or disable that port first");
        }
        let changes = fabric.nodes.iter().map(|node| {
            let map = self.host_map.filter(|_| !node.is_switch()).unwrap_or(self.map);
            Change::new(node, plan::wanted(node, map), !self.plain)
        });
        Ok(changes.collect())
    }

    fn opensm_conf(&self, wildcards: bool) -> Vec<String> {
        let (switches, hosts) = (self.map, self.host_map.unwrap_or(self.map));
        let maps = [("swe", switches), ("sw0", switches), ("ca", hosts), ("rtr", hosts)];
        let mut lines = vec!["qos TRUE".to_owned()];
        lines.extend(maps.map(|(kind, map)| format!("qos_{kind}_sl2vl {map}")));
        lines.extend(wildcards.then(|| "use_optimized_slvl TRUE".to_owned()));
        lines
    }
}

pub fn run(client: &mut Client, command: Command, json: bool) -> Result<ExitCode> {
    match command {
        Command::Plan(wanted) => output::print(&compare(client, &wanted)?, json),
        Command::Apply(arguments) => output::print(&apply(client, &arguments)?, json),
    }
}

fn compare(client: &mut Client, wanted: &Wanted) -> Result<Plan> {
    let fabric = discover::fabric(client)?;
    let mut changes = wanted.changes(&fabric)?;
    program::read_live(client, &mut changes)?;
    let mut plan = Plan::of(&changes);
    plan.opensm_conf = wanted.opensm_conf(changes.iter().any(|change| change.wildcards));
    Ok(plan)
}

fn apply(client: &mut Client, arguments: &Apply) -> Result<Applied> {
    let default_name = format!("sl2vl-undo-{}.json", UNIX_EPOCH.elapsed()?.as_millis());
    let save = arguments.save.as_deref().unwrap_or(Path::new(&default_name));
    undo::ensure_absent(save)?;
    let saved = arguments.undo.as_deref().map(undo::read).transpose()?;
    let fabric = discover::fabric(client)?;
    let (mut changes, mut problems) = match &saved {
        Some(saved) => restorations(&fabric, saved).context("the undo file does not fit this fabric")?,
        None => (arguments.wanted.changes(&fabric)?, Vec::new()),
    };
    match saved {
        Some(_) => problems.extend(program::keep_readable(client, &mut changes)?),
        None => program::read_live(client, &mut changes)?,
    }
    let plan = Plan::of(&changes);
    if plan.mads == 0 {
        return Ok(Applied { mads: 0, mends: 0, undo_file: None, read_back: plan, problems });
    }

    eprint!("{}", output::aligned(&plan)?);
    problems.iter().for_each(|problem| eprintln!("Warning: {problem}."));
    eprintln!(
        "Warning: a running subnet manager does not see this change, and may overwrite it at any sweep. \
         `sl2vl plan` prints the lines for opensm.conf that make it last."
    );
    if !arguments.yes {
        confirm()?;
        program::read_live(client, &mut changes)?;
        ensure!(
            Plan::of(&changes) == plan,
            "nothing was changed, because the live tables changed while the question was open; run it again"
        );
    }
    let (mut stale, current): (Vec<_>, Vec<_>) =
        changes.into_iter().partition(|change| change.differences() != 0);
    undo::write(save, program::old_tables(client, &mut stale)?)?;
    eprintln!("The old tables are in {save:?}.");
    let outcome = program::program(client, &mut stale)
        .with_context(|| format!("some tables may have changed; --undo {save:?} restores them"))?;
    problems.extend(outcome.problem.map(|problem| problem.to_string()));
    stale.extend(current);
    Ok(Applied {
        mads: plan.mads,
        mends: outcome.mends,
        undo_file: Some(save.to_owned()),
        read_back: Plan::of(&stale),
        problems,
    })
}

/// Also names the saved nodes that are gone. They do not keep the others from being restored.
fn restorations<'a>(fabric: &'a Fabric, saved: &[SavedNode]) -> Result<(Vec<Change<'a>>, Vec<String>)> {
    let nodes: HashMap<_, _> = fabric.nodes.iter().map(|node| (node.info.port_guid, node)).collect();
    let (mut changes, mut gone) = (Vec::new(), Vec::new());
    for saved in saved {
        let maps = saved.maps()?;
        let Some(node) = nodes.get(&saved.guid.0) else {
            gone.push(format!(
                "{} ({}) was not found on the fabric, and is not restored",
                Quoted(&saved.name),
                saved.guid
            ));
            continue;
        };
        if let Some(pair) = maps.keys().find(|&&pair| !plan::has_table(node, pair)) {
            bail!("{} has no table from port {} to port {}", node.label(), pair.input, pair.output);
        }
        // Saved tables may differ from input to input, which no wildcard can say.
        changes.push(Change::new(node, maps, false));
    }
    Ok((changes, gone))
}

fn confirm() -> Result<()> {
    eprint!("Change these tables, under whatever traffic is running? [y/N] ");
    let mut answer = String::new();
    stdin().read_line(&mut answer)?;
    ensure!(
        ["y", "yes"].contains(&answer.trim().to_lowercase().as_str()),
        "nothing was changed; answer y, or give --yes"
    );
    Ok(())
}

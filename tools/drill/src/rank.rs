//! One rank's life: it starts, meets the others, does its traffic and closes, once for each cycle.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, ensure};
use btl_verbs::config::Settings;
use btl_verbs::counters::Counters;
use btl_verbs::report::Printer;
use btl_verbs::wire::connection::Address;
use btl_verbs::worker::Worker;

use crate::footprint::Footprint;
use crate::launcher::{Aborted, Launcher};
use crate::traffic::Traffic;
use crate::{Job, stranger};

/// By then, all that is made on first use has been.
const WARM_CYCLES: u64 = 10;

/// Returns whether the work was completed.
pub fn run(job: &Job, rank: usize) -> Result<bool> {
    let (launcher, settings) = (Launcher::attach(), Settings::from_environment()?);
    let mut warm = None;
    for cycle in 0..job.cycles {
        if cycle == WARM_CYCLES {
            warm = Some(Footprint::now()?);
        }
        let counters = Arc::<Counters>::default();
        let outcome = live(job, rank, job.seed + cycle, &launcher, &settings, &counters);
        ensure!(counters.pinned_bytes.get() == 0, "memory is still registered");
        match outcome {
            Err(error) if error.is::<Aborted>() => return Ok(false),
            outcome => outcome.with_context(|| format!("rank {rank}, cycle {cycle}"))?,
        }
    }
    warm.as_ref().map_or(Ok(()), Footprint::require_no_growth)?;
    Ok(true)
}

fn live(
    job: &Job,
    rank: usize,
    seed: u64,
    launcher: &Launcher,
    settings: &Settings,
    counters: &Arc<Counters>,
) -> Result<()> {
    let worker =
        Worker::start(settings, counters.clone(), Arc::new(Printer { is_verbose: settings.verbose }))
            .map_err(|error| {
                eprintln!("btl_verbs: cannot run: {error}");
                launcher.abort()
            })?;
    let addresses = launcher.gather(&worker.address().to_vec())?;
    let first = Address::decode(&addresses[0]).ok().context("an address is unreadable")?;
    let address = first.ports.iter().flat_map(|port| &port.addresses).next();
    let (listener, secret) = (address.context("rank 0 does not listen")?.address, first.secret);
    let strangers = if rank + 1 == job.ranks { job.strangers } else { 0 };

    if job.strangers > 0 {
        let (before, pinned) = (Footprint::now()?, counters.pinned_bytes_peak.get());
        launcher.meet()?;
        stranger::be_rejected(listener, Some(secret), strangers)?;
        launcher.meet()?;
        if rank == 0 {
            before.require_no_growth()?;
            ensure!(counters.pinned_bytes_peak.get() == pinned, "memory was registered for strangers");
        }
        launcher.meet()?;
        if strangers > 0 {
            stranger::be_accepted(listener, secret)?;
        }
    }
    thread::scope(|scope| {
        let meanwhile = scope.spawn(|| stranger::be_rejected(listener, Some(secret), strangers));
        let mut traffic = Traffic::new(worker, launcher, rank, seed, &addresses)?;
        traffic.run()?;
        meanwhile.join().expect("a stranger does not panic")?;
        if job.strangers > 0 { launcher.meet() } else { Ok(()) }
    })
}

//! The simulated threads. One is preempted by running steps of the others inside a call that it makes to the platform.

use std::{mem, ops::Range};

use fastrand::Rng;

use super::{
    application,
    coverage::Reached,
    network,
    platform::SimPlatform,
    world::{MAX_PROCESSES, World, choose, get_platform, with_world},
};
use crate::tag::{self, Platform};

/// A schedule with more events than this is in a livelock.
const MAX_TIME: u64 = 200_000;
/// Of preemptions and of progress calls in completions.
const MAX_NESTING_DEPTH: u32 = 4;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Thread {
    /// Makes the application's calls, and polls.
    Main,
    /// A second thread of the application, which only polls.
    Poller,
    Event,
}

const THREADS: [Thread; 3] = [Thread::Main, Thread::Poller, Thread::Event];

/// The application of `process` has made no call during `period`, at whose end no other thread had work.
pub struct Absence {
    pub process: usize,
    pub period: Range<u64>,
}

pub struct Scheduler {
    /// With its process.
    pub current: (usize, Thread),
    /// At most one lock is held, since nothing is preempted under it.
    pub is_locked: bool,
    pub preemption_percent: u32,
    pub is_progress_requested: [bool; MAX_PROCESSES],
    /// Stands for the worker's timer, and for the credits that end a refusal.
    pub is_event_thread_due: [bool; MAX_PROCESSES],
    pub absences: Vec<Absence>,
    /// With the time at which it has left. Two absent applications could wait for each other.
    absent_process: Option<(usize, u64)>,
    /// By `Thread`: whether the processes have it.
    has_thread: [bool; 3],
    is_running: [[bool; 3]; MAX_PROCESSES],
    nesting_depth: u32,
}

impl Scheduler {
    pub fn draw(rng: &mut Rng) -> Self {
        Self {
            current: (0, Thread::Main),
            is_locked: false,
            preemption_percent: choose(rng, &[0, 5, 20, 50]),
            is_progress_requested: [false; _],
            is_event_thread_due: [false; _],
            absences: Vec::new(),
            absent_process: None,
            has_thread: [true, rng.u32(0..3) == 0, rng.u32(0..5) != 0],
            is_running: Default::default(),
            nesting_depth: 0,
        }
    }

    pub fn is_on_event_thread(&self) -> bool {
        self.current.1 == Thread::Event
    }

    /// Whether that thread of the current process is in a call, and the current thread has preempted it.
    pub fn has_preempted(&self, thread: Thread) -> bool {
        self.current.1 != thread && self.is_running[self.current.0][thread as usize]
    }

    fn is_absent(&self, process: usize) -> bool {
        self.absent_process.is_some_and(|(absent, _)| absent == process)
    }
}

impl World {
    /// The current application makes no further call until no other thread has work.
    pub fn begin_absence(&mut self) {
        if self.scheduler.has_thread[Thread::Event as usize] && self.scheduler.absent_process.is_none() {
            self.scheduler.absent_process = Some((self.scheduler.current.0, self.trace("leave", ())));
        }
    }

    /// Returns the thread that was current, or `None` if this one cannot run now.
    fn enter_thread(&mut self, process: usize, thread: Thread) -> Option<(usize, Thread)> {
        let Self { scheduler, coverage, .. } = self;
        let is_application = thread != Thread::Event;
        if !scheduler.has_thread[thread as usize]
            || (is_application && scheduler.is_absent(process))
            || mem::replace(&mut scheduler.is_running[process][thread as usize], true)
        {
            return None;
        }
        let previous = mem::replace(&mut scheduler.current, (process, thread));
        if scheduler.has_preempted(Thread::Main) {
            coverage.record_if(is_application, Reached::ConcurrentApplicationThreads);
            coverage.record_if(!is_application, Reached::EventThreadDuringApplication);
        }
        Some(previous)
    }
}

/// If the thread can run and has any work, it does some, which advances the time.
fn run_step(process: usize, thread: Thread) {
    let Some(previous) = with_world(|world| world.enter_thread(process, thread)) else { return };
    let platform = get_platform(process);
    match thread {
        Thread::Main if with_world(|world| world.draw_chance(60)) => {
            _ = application::run_action(&platform) || poll_once(&platform)
        }
        Thread::Main => _ = poll_once(&platform) || application::run_action(&platform),
        Thread::Poller => _ = poll_once(&platform),
        Thread::Event => run_event_thread(&platform),
    }
    with_world(|World { scheduler, .. }| {
        scheduler.is_event_thread_due[process] |= thread != Thread::Event && scheduler.is_absent(process);
        scheduler.is_running[process][thread as usize] = false;
        scheduler.current = previous;
    });
}

/// For the application. Returns whether it has had any work.
fn poll_once(platform: &SimPlatform) -> bool {
    let run_progress = || {
        let is_requested = with_world(|world| {
            let is_requested = mem::take(&mut world.scheduler.is_progress_requested[platform.process]);
            is_requested.then(|| world.trace("progress", ())).is_some()
        });
        is_requested.then(|| tag::progress(platform).expect("every fragment is well-formed")).is_some()
    };
    match with_world(|world| world.rng.bool()) {
        true => run_progress() || network::deliver_next(platform),
        false => network::deliver_next(platform) || run_progress(),
    }
}

fn run_event_thread(platform: &SimPlatform) {
    let is_due = with_world(|world| {
        let is_due = mem::take(&mut world.scheduler.is_event_thread_due[platform.process])
            || world.network.has_native_work(platform.process);
        is_due.then(|| world.trace("wake", ())).is_some()
    });
    if is_due {
        platform.lock().set_event_thread_active(true);
        // What is next may not have arrived yet, which leaves it to either thread.
        let deliver = || with_world(|world| world.draw_chance(70)) && network::deliver_next(platform);
        tag::progress_on_event_thread(platform, deliver);
        platform.lock().set_event_thread_active(false);
    }
}

/// Calls `run` with the chance that `get_percent` gives, unless the nesting is too deep.
fn run_nested(get_percent: impl FnOnce(&Scheduler) -> u32, run: impl FnOnce()) {
    let is_drawn = with_world(|world| {
        let is_drawn = world.scheduler.nesting_depth < MAX_NESTING_DEPTH
            && world.draw_chance(get_percent(&world.scheduler));
        world.scheduler.nesting_depth += u32::from(is_drawn);
        is_drawn
    });
    if is_drawn {
        run();
        with_world(|world| world.scheduler.nesting_depth -= 1);
    }
}

/// At random, lets other threads run. Those of the same process are the likelier ones, since only they can race.
pub fn preempt_thread() {
    run_nested(
        |scheduler| scheduler.preemption_percent >> scheduler.nesting_depth,
        || {
            for _ in 0..with_world(|world| choose(&mut world.rng, &[1, 1, 2, 4])) {
                let (process, thread) = with_world(|World { rng, scheduler, platforms, .. }| {
                    let processes = [scheduler.current.0, rng.usize(..platforms.len())];
                    (choose(rng, &processes), choose(rng, &THREADS))
                });
                run_step(process, thread);
            }
        },
    );
}

/// At random, as a request's callback may.
pub fn poll_in_completion(platform: &SimPlatform) {
    run_nested(
        |scheduler| scheduler.preemption_percent / 2,
        || {
            let has_worked = poll_once(platform);
            with_world(|world| world.coverage.record_if(has_worked, Reached::ProgressInCompletion));
        },
    );
}

/// Runs one step of a random thread that has work. Returns `false` if there is none.
pub fn run_next_step() -> bool {
    let (start_time, mut threads) = with_world(|world| {
        assert!(world.time < MAX_TIME, "the schedule is in a livelock");
        let mut threads: Vec<_> =
            (0..world.platforms.len()).flat_map(|process| THREADS.map(|thread| (process, thread))).collect();
        world.rng.shuffle(&mut threads);
        (world.time, threads.into_iter())
    });
    threads.any(|(process, thread)| {
        run_step(process, thread);
        with_world(|world| world.time) > start_time
    })
}

pub fn run_to_end() {
    loop {
        while run_next_step() {}
        let Some((process, start)) = with_world(|world| world.scheduler.absent_process.take()) else {
            return;
        };
        with_world(|world| {
            let period = start..world.trace("end the absence of", process);
            world.scheduler.absences.push(Absence { process, period });
        });
    }
}

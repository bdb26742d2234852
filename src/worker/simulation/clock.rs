//! The virtual clock, its task queue, and the simulated threads.
//!
//! A thread is preempted by running the others' tasks in a nested loop, inside a call that it makes to the simulation.

use std::time::{Duration, Instant};

use super::{
    scenario::MAX_WORKERS,
    world::{World, with_world},
};
use crate::runtime::TimerQueue;

/// With the index of its worker.
#[derive(Debug, Clone, Copy, Hash)]
pub enum Thread {
    Application(usize),
    Event(usize),
}

struct Task {
    /// `None` for the work of a device or the kernel.
    thread: Option<Thread>,
    run: Box<dyn FnOnce()>,
}

#[derive(Default)]
struct ThreadState {
    block_count: u32,
    deferred_tasks: Vec<Task>,
    stopped_until: Option<Instant>,
}

pub struct Clock {
    start: Instant,
    now: Instant,
    tasks: TimerQueue<Task>,
    threads: [[ThreadState; 2]; MAX_WORKERS],
    /// That of the innermost task.
    current_thread: Option<Thread>,
}

impl Clock {
    pub fn new() -> Self {
        let start = Instant::now();
        Self {
            start,
            now: start,
            tasks: TimerQueue::default(),
            threads: Default::default(),
            current_thread: None,
        }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn elapsed(&self) -> Duration {
        self.now - self.start
    }

    pub fn schedule_at(&mut self, time: Instant, run: impl FnOnce(&mut World) + 'static) {
        self.tasks.insert(time, Task { thread: None, run: Box::new(|| with_world(run)) });
    }

    pub fn schedule(&mut self, delay: Duration, run: impl FnOnce(&mut World) + 'static) {
        self.schedule_at(self.now + delay, run);
    }

    /// `run` is called with the world not borrowed, so it may call a worker.
    pub fn schedule_on(&mut self, thread: Thread, delay: Duration, run: impl FnOnce() + 'static) {
        self.tasks.insert(self.now + delay, Task { thread: Some(thread), run: Box::new(run) });
    }

    pub fn is_on_event_thread(&self) -> bool {
        matches!(self.current_thread, Some(Thread::Event(_)))
    }

    pub fn is_blocked(&mut self, thread: Thread) -> bool {
        self.get_state(thread).block_count > 0
    }

    /// Like SIGSTOP: the worker's devices and kernel keep running.
    pub fn stop_process(&mut self, worker: usize, duration: Duration) {
        self.threads[worker]
            .iter_mut()
            .for_each(|state| state.stopped_until = state.stopped_until.max(Some(self.now + duration)));
    }

    fn get_state(&mut self, thread: Thread) -> &mut ThreadState {
        match thread {
            Thread::Application(worker) => &mut self.threads[worker][0],
            Thread::Event(worker) => &mut self.threads[worker][1],
        }
    }

    fn pop_runnable(&mut self, deadline: Instant) -> Option<Task> {
        loop {
            let now = self.tasks.next_deadline().filter(|&time| time <= deadline)?;
            self.now = now;
            let task = self.tasks.pop_expired(now)?;
            match task.thread.map(|thread| self.get_state(thread)) {
                Some(&mut ThreadState { stopped_until: Some(time), .. }) if time > now => {
                    self.tasks.insert(time, task)
                }
                Some(state) if state.block_count > 0 => state.deferred_tasks.push(task),
                _ => return Some(task),
            }
        }
    }
}

/// Returns `false` if no task can run until `deadline`.
pub fn run_next_task(deadline: Instant) -> bool {
    let Some(Task { thread, run }) = with_world(|world| world.clock.pop_runnable(deadline)) else {
        return false;
    };
    let previous_thread = with_world(|world| std::mem::replace(&mut world.clock.current_thread, thread));
    match thread {
        Some(thread) => block_thread(thread, run),
        None => run(),
    }
    with_world(|world| world.clock.current_thread = previous_thread);
    true
}

/// No task of `thread` starts during `run`.
pub fn block_thread(thread: Thread, run: impl FnOnce()) {
    with_world(|world| world.clock.get_state(thread).block_count += 1);
    run();
    with_world(|World { clock, .. }| {
        let state = clock.get_state(thread);
        state.block_count -= 1;
        for task in std::mem::take(&mut state.deferred_tasks) {
            clock.tasks.insert(clock.now, task);
        }
    });
}

/// Runs the devices and every thread that is not blocked.
pub fn sleep(duration: Duration) {
    let deadline = with_world(|world| world.clock.now + duration);
    while run_next_task(deadline) {}
    with_world(|world| world.clock.now = world.clock.now.max(deadline));
}

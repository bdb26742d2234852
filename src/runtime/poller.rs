//! One thread that sleeps on many descriptors.

use std::{
    io::{Read, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::Duration,
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, PollTimeout, poll},
};

use super::{CheckedDescriptor, DESCRIPTOR_CHECK_INTERVAL};
use crate::verbs::{Error, Process, Result, set_nonblocking};

type Descriptor = Arc<dyn AsFd + Send + Sync>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Readiness {
    Readable,
    /// The descriptor has failed, and is no longer watched.
    Broken,
}

enum Command<Source> {
    Add(Source, Descriptor),
    Remove(Source),
    Stop,
}

/// Tells the thread what to watch. `Source` is the caller's name for a descriptor.
pub struct Remote<Source> {
    commands: mpsc::Sender<Command<Source>>,
    /// The two ends of a socket pair. Unlike an eventfd, it also wakes the thread when the application closes it.
    wake_sender: CheckedDescriptor<UnixStream>,
    wake_receiver: CheckedDescriptor<UnixStream>,
}

impl<Source> Remote<Source> {
    pub fn add(&self, source: Source, descriptor: Descriptor) {
        self.send(Command::Add(source, descriptor));
    }

    pub fn remove(&self, source: Source) {
        self.send(Command::Remove(source));
    }

    fn send(&self, command: Command<Source>) {
        if self.commands.send(command).is_ok() {
            // If the socket is full the thread wakes anyway, and if it is lost the thread's timeout does.
            let _ = self.wake_sender.get().map(|mut socket| socket.write(&[0]));
        }
    }
}

/// Dropping it stops and joins the thread.
pub struct Poller<Source> {
    pub remote: Arc<Remote<Source>>,
    thread: Option<JoinHandle<()>>,
}

impl<Source: Copy + PartialEq + Send + 'static> Poller<Source> {
    /// If the application closes any descriptor of the library, the thread calls `on_descriptor_loss` and ends.
    pub fn start(
        handle: impl FnMut(Source, Readiness, &Remote<Source>) + Send + 'static,
        on_descriptor_loss: impl FnOnce() + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = UnixStream::pair().map_err(|_| Error::last("socketpair"))?;
        let prepare = |socket: UnixStream| set_nonblocking(&socket).map(|()| CheckedDescriptor::new(socket));
        let (commands, inbox) = mpsc::channel();
        let remote =
            Arc::new(Remote { commands, wake_sender: prepare(sender)?, wake_receiver: prepare(receiver)? });
        let own_remote = remote.clone();
        let thread = super::spawn("btl-verbs", move || {
            if run(&own_remote, &inbox, handle).is_err() {
                on_descriptor_loss();
            }
        })?;
        Ok(Self { remote, thread: Some(thread) })
    }
}

impl<Source> Drop for Poller<Source> {
    fn drop(&mut self) {
        self.remote.send(Command::Stop);
        // A panic of the thread has been printed already.
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

/// Fails if a descriptor is lost.
fn run<Source: Copy + PartialEq>(
    remote: &Remote<Source>,
    inbox: &mpsc::Receiver<Command<Source>>,
    mut handle: impl FnMut(Source, Readiness, &Remote<Source>),
) -> Result<()> {
    let timeout = PollTimeout::try_from(DESCRIPTOR_CHECK_INTERVAL).unwrap_or(PollTimeout::MAX);
    let mut watched: Vec<(Source, Descriptor)> = Vec::new();
    loop {
        for command in inbox.try_iter() {
            match command {
                Command::Add(source, descriptor) => watched.push((source, descriptor)),
                Command::Remove(source) => watched.retain(|(other, _)| *other != source),
                Command::Stop => return Ok(()),
            }
        }
        let descriptors =
            watched.iter().map(|(_, descriptor)| descriptor.as_fd()).chain([remote.wake_receiver.as_fd()]);
        let mut polled: Vec<_> = descriptors.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        match poll(&mut polled, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            // The kernel is short of memory.
            Err(_) => std::thread::sleep(Duration::from_millis(10)),
        }
        // `poll` goes by number, so it may have reported on the application's files.
        Process::current().descriptors.check_all()?;
        let mut answers = polled.iter().map(|fd| fd.revents().unwrap_or(PollFlags::POLLERR));
        for ((source, _), answer) in watched.iter().zip(answers.by_ref()) {
            for readiness in meaning(answer) {
                if readiness == Readiness::Broken {
                    remote.remove(*source);
                }
                handle(*source, readiness, remote);
            }
        }
        if answers.any(|answer| !answer.is_empty()) {
            let _ = remote.wake_receiver.get()?.read(&mut [0; 64]);
        }
    }
}

/// `revents` is a mask, and may hold bits that were not asked for.
fn meaning(answer: PollFlags) -> impl Iterator<Item = Readiness> {
    let readable = answer.intersects(PollFlags::POLLIN | PollFlags::POLLRDNORM);
    let broken = answer.intersects(PollFlags::POLLERR | PollFlags::POLLHUP | PollFlags::POLLNVAL);
    readable.then_some(Readiness::Readable).into_iter().chain(broken.then_some(Readiness::Broken))
}

#[cfg(test)]
mod tests {
    use std::os::{fd::BorrowedFd, unix::thread::JoinHandleExt};

    use nix::sys::signal::{SigHandler, SigSet, Signal, signal};

    use super::{Readiness::*, *};

    fn start_poller<Source: Copy + PartialEq + Send + 'static>(
        handle: impl FnMut(Source, Readiness, &Remote<Source>) + Send + 'static,
    ) -> Poller<Source> {
        Poller::start(handle, || panic!("no test closes a tracked descriptor")).unwrap()
    }

    #[test]
    fn the_answer_is_a_mask() {
        let meaning = |bits| meaning(PollFlags::from_bits_retain(bits)).collect::<Vec<_>>();
        for bits in [libc::POLLIN, libc::POLLRDNORM, libc::POLLIN | libc::POLLRDNORM] {
            assert_eq!(meaning(bits), [Readable]);
            assert_eq!(meaning(bits | libc::POLLHUP), [Readable, Broken]);
        }
        for bits in [libc::POLLERR, libc::POLLHUP, libc::POLLNVAL] {
            assert_eq!(meaning(bits), [Broken]);
        }
        assert_eq!(meaning(0), []);
    }

    #[test]
    fn broken_and_removed_descriptors_are_left_alone() {
        let (report, reports) = mpsc::channel();
        let (reader, writer) = std::io::pipe().unwrap();
        let (near, mut far) = UnixStream::pair().unwrap();
        let near = Arc::new(near);
        let own_near = near.clone();
        let poller = start_poller(move |source, readiness, remote| {
            if source == "socket" {
                own_near.as_ref().read_exact(&mut [0]).unwrap();
                remote.remove(source);
            }
            report.send((source, readiness)).unwrap();
        });
        poller.remote.add("pipe", Arc::new(reader));
        poller.remote.add("socket", near);

        drop(writer);
        assert_eq!(reports.recv(), Ok(("pipe", Broken)));
        far.write_all(b"ab").unwrap();
        assert_eq!(reports.recv(), Ok(("socket", Readable)));
        drop(poller);
        assert_eq!(reports.iter().count(), 0);
    }

    struct NeverOpened;

    impl AsFd for NeverOpened {
        fn as_fd(&self) -> BorrowedFd<'_> {
            // SAFETY: no file can have this number, and only `poll` is given it.
            unsafe { BorrowedFd::borrow_raw(i32::MAX) }
        }
    }

    #[test]
    fn an_error_and_an_invalid_descriptor_are_reported_once() {
        let (report, reports) = mpsc::channel();
        let poller = start_poller(move |source, readiness, _| report.send((source, readiness)).unwrap());
        let (_, writer_without_reader) = std::io::pipe().unwrap();
        poller.remote.add("POLLERR", Arc::new(writer_without_reader));
        assert_eq!(reports.recv(), Ok(("POLLERR", Broken)));
        poller.remote.add("POLLNVAL", Arc::new(NeverOpened));
        assert_eq!(reports.recv(), Ok(("POLLNVAL", Broken)));
        drop(poller);
        assert_eq!(reports.iter().count(), 0);
    }

    #[test]
    fn an_interrupted_poll_goes_on() {
        extern "C" fn ignore(_: libc::c_int) {}
        // SAFETY: the handler does nothing, and no other test uses this signal.
        unsafe { signal(Signal::SIGUSR2, SigHandler::Handler(ignore)) }.unwrap();
        let (report, reports) = mpsc::channel();
        let alarm = crate::runtime::Alarm::new().unwrap();
        let own_alarm = alarm.clone();
        let poller = start_poller(move |(), readiness, _| {
            SigSet::from(Signal::SIGUSR2).thread_unblock().unwrap();
            report.send((readiness, own_alarm.acknowledge())).unwrap();
        });
        poller.remote.add((), alarm.clone());
        for _ in 0..20 {
            alarm.ring_in(Duration::from_millis(2));
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(poller.thread.as_ref().unwrap().as_pthread_t(), libc::SIGUSR2) };
            assert_eq!(reports.recv(), Ok((Readable, true)));
        }
    }
}

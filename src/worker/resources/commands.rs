//! What the data path leaves to the event thread, because it may block.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use crate::{
    cm::{ConnId, ConnectionError},
    memory::Buffer,
    wire::connection::ProcessId,
    worker::{
        operation::EndpointId,
        provider::{Provider, Timer},
    },
};

pub enum Command {
    /// The endpoint needs other connections, has work although its peer has closed, or may be unused.
    CheckEndpoint(EndpointId),
    /// The endpoint of this process has been removed.
    ForgetPeer(ProcessId),
    QpReady(ConnId),
    QpFailed(ConnId, ConnectionError),
    DeviceFailed(usize, ConnectionError),
    GrowPool {
        device: usize,
        class: usize,
    },
    GrowSrq(usize),
    GrowRing(ConnId, u32),
    /// It may be the last of its block, which is then deregistered.
    Free(Buffer),
}

pub struct CommandQueue<P> {
    commands: VecDeque<Command>,
    provider: Arc<P>,
}

impl<P: Provider> CommandQueue<P> {
    pub fn new(provider: Arc<P>) -> Self {
        Self { commands: VecDeque::new(), provider }
    }

    #[cold]
    pub fn push(&mut self, command: Command) {
        if self.commands.is_empty() {
            self.provider.set_timer(Timer::Commands, Some(Duration::ZERO));
        }
        self.commands.push_back(command);
    }

    pub fn pop(&mut self) -> Option<Command> {
        self.commands.pop_front()
    }
}

//! The calls that wait in the kernel on iWARP. None holds a lock meanwhile, so that events go on.

use std::thread::sleep;
use std::time::{Duration, Instant};

use btl_verbs_soft_core::fabric::Driver;
use btl_verbs_soft_core::shared::Counter;

use super::{Connections, Id, State};
use crate::adapter::Adapter;
use crate::objects::Handle;

const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Adapter {
    /// Returns false if `is_blocked` still holds after `cm_timeout_ms`.
    fn wait_while(&self, is_blocked: impl Fn(&Connections) -> bool) -> bool {
        let deadline = Instant::now() + self.view.fabric.cm_timeout();
        let is_blocked = || is_blocked(&self.connections.lock());
        self.count(Counter::BlockedCalls, is_blocked().into());
        while is_blocked() {
            if Instant::now() >= deadline {
                return false;
            }
            sleep(POLL_INTERVAL);
        }
        true
    }

    /// Waits until no open connection has the queue pair `number`.
    pub fn wait_until_detached(&self, number: u32) {
        let is_detached = self.wait_while(|connections| {
            let mut all = connections.by_serial.values();
            all.any(|c| c.ours.qp == number && (State::RequestSent..State::Closed).contains(&c.state))
        });
        if !is_detached {
            self.misuse(format_args!("ibv_destroy_qp hangs on a QP whose rdma_cm_id is still connected"));
        }
    }
}

impl Handle<Id> {
    /// The adapter, the id's serial and its driver, if the id is on an iWARP device.
    fn find_iwarp_driver(self) -> Option<(&'static Adapter, u64, &'static Driver)> {
        let (adapter, serial) = (Adapter::if_started()?, self.find()?.serial);
        let card = adapter.connections.lock().by_serial.get(&serial)?.card()?;
        card.is_iwarp().then_some((adapter, serial, &card.driver))
    }

    pub(super) fn block_for_port_mapper(self) {
        if let Some((adapter, _, driver)) = self.find_iwarp_driver()
            && driver.connect_blocks_ms > 0
        {
            adapter.count(Counter::BlockedCalls, 1);
            sleep(Duration::from_millis(driver.connect_blocks_ms.into()));
        }
    }

    /// Waits until the id's request has been answered, or the driver would have given up on it.
    pub(super) fn wait_for_connect(self) {
        if let Some((adapter, serial, driver)) = self.find_iwarp_driver()
            && driver.destroy_id_waits_for_connect
        {
            adapter
                .wait_while(|all| all.by_serial.get(&serial).is_some_and(|c| c.state == State::RequestSent));
        }
    }
}

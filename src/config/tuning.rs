//! The device-INI keys for driver quirks and tuning. Each is declared once, here.

use super::{
    Located, Place,
    queues::LARGEST_SIZE,
    syntax::{bytes, flag, number},
};

/// A line `key: type = default, syntax;` declares an INI key and the field that receives its value.
macro_rules! tuning_keys {
    ($($(#[$group_doc:meta])* $field:ident: $group:ident {
        $($(#[$doc:meta])* $key:ident: $type:ty = $default:expr, $syntax:expr;)*
    })*) => {
        $(
            $(#[$group_doc])*
            #[derive(Debug, Clone, Copy, PartialEq, Eq)]
            pub struct $group {
                $($(#[$doc])* pub $key: $type,)*
            }

            impl Default for $group {
                fn default() -> Self {
                    Self { $($key: $default,)* }
                }
            }
        )*

        /// The values of all keys for one device.
        #[derive(Debug, Clone, Default)]
        pub struct ResolvedTuning {
            $(pub $field: $group,)*
            /// The same values as text, in declaration order.
            pub entries: Vec<TuningEntry>,
        }

        /// The values that INI sections set.
        #[derive(Debug, Clone, Default, PartialEq)]
        pub(super) struct TuningOverrides {
            $($($key: Option<Located<$type>>,)*)*
        }

        impl TuningOverrides {
            /// Returns `false` for an unknown `key`.
            pub fn set_key(&mut self, key: &str, text: &str, place: &Place) -> Result<bool, String> {
                match key {
                    $($(stringify!($key) => self.$key = Some(Located::parse($syntax, text, place)?),)*)*
                    _ => return Ok(false),
                }
                Ok(true)
            }

            pub fn or(self, other: &Self) -> Self {
                Self { $($($key: self.$key.or_else(|| other.$key.clone()),)*)* }
            }

            fn apply_to(self, tuning: &mut ResolvedTuning) {
                $($(
                    let value = &mut tuning.$field.$key;
                    let source = self.$key.map(|located| {
                        *value = located.value;
                        located.place
                    });
                    tuning.entries.push(TuningEntry { key: stringify!($key), value: value.to_string(), source });
                )*)*
            }
        }
    };
}

tuning_keys! {
    /// The quirks and tuning of one device. The defaults suit an InfiniBand or RoCE HCA.
    device: DeviceTuning {
        /// Whether `rdma_connect`, and `rdma_destroy_id` after it, may block until the peer's host responds. On iWARP
        /// the default is `true`.
        connect_blocks: bool = false, flag();
        /// Whether arming a CQ for solicited completions works. On iWARP the default is `false`.
        solicited_events: bool = true, flag();
        /// Whether the driver accepts a request to arm a CQ for solicited completions. If not, it is armed for all.
        solicited_arming: bool = true, flag();
        /// Whether the driver obeys `IBV_SEND_INLINE`. If not, the inline size is 0 whatever `max_inline_data` says.
        inline_sends: bool = true, flag();
        /// Whether the rings of CQs, SRQs and queue pairs count against the memlock limit.
        pinned_rings: bool = false, flag();
        /// Whether the device's queue pairs share `max_res_rd_atom` responder resources.
        pooled_read_resources: bool = true, flag();
        /// Whether an SRQ raises limit events only if it was created with a limit.
        srq_limit_at_creation: bool = false, flag();
        /// The longest registration in bytes, for a driver that overstates `max_mr_size`.
        max_registration_size: usize = usize::MAX, bytes(1 << 20..=usize::MAX);
        /// Whether the buffers of transfers are registered with relaxed ordering. On iWARP the default is `false`.
        relaxed_ordering: bool = true, flag();
        /// Up to this length, a buffer whose registration cannot be cached is copied instead. The smallest value of all
        /// devices applies.
        max_uncached_copy_size: usize = 32 << 20, bytes(0..=usize::MAX);
        /// A longer send must be signaled: the driver may read its buffer after later work requests complete.
        max_unsignaled_send_size: u32 = u32::MAX, number(0..=u32::MAX);
        /// The number of consecutive empty polls after which a rank yields its CPU.
        idle_polls_before_yield: u32 = 512, number(1..=u32::MAX);
        /// The maximum number of messages that are coalesced into one work request.
        max_coalesced_messages: u32 = 32, number(1..=u32::MAX);
    }

    /// Adapts the built-in `receive_queues` and the size limits, which all devices of a process share.
    queues: QueueTuning {
        /// Whether to add the large-message receive queue if there is no memlock limit. All devices must agree.
        large_message_queue: bool = false, flag();
        /// Whether the default `eager_limit` is reached by fragmentation, or else lowered. All devices must agree.
        eager_fragmentation: bool = true, flag();
        /// A longer eager message is sent in fragments of up to this size. The largest value of all devices applies.
        /// With the frame's 8 bytes, the default fills whole packets at any MTU.
        max_unfragmented_size: usize = (16 << 10) - 8, bytes(1024..=LARGEST_SIZE);
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TuningEntry {
    pub key: &'static str,
    pub value: String,
    /// `None` if no INI section sets the key.
    pub source: Option<Place>,
}

impl TuningOverrides {
    pub fn resolve(self, is_iwarp: bool) -> ResolvedTuning {
        let mut tuning = ResolvedTuning::default();
        let device = &mut tuning.device;
        (device.connect_blocks, device.solicited_events, device.relaxed_ordering) =
            (is_iwarp, !is_iwarp, !is_iwarp);
        self.apply_to(&mut tuning);
        tuning
    }
}

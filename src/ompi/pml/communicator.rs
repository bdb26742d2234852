//! Reads Open MPI's communicators, whose layout differs between releases and with `configure`'s options.

use std::{ffi::c_int, sync::atomic::Ordering::Acquire};

use crate::{
    ompi::abi::{
        layout::{Proc, ProcessName},
        libmpi::Libmpi,
        pml_layout::*,
    },
    tag::{self, Identity},
    wire::tagged::{ChannelKey, Envelope},
};

const _: () = assert!(tag::ANY_SOURCE == MPI_ANY_SOURCE && tag::ANY_TAG == MPI_ANY_TAG);

const NULL_COMMUNICATOR_CONTEXT: c_int = 2;

pub struct CommunicatorLayout {
    context_offset: usize,
    remote_group_offset: usize,
    has_global_ids: bool,
}

/// The offset of the only place in `words` at which `first` is followed by `second`.
fn find_unique_pair<T: PartialEq>(words: &[T], pair: [T; 2]) -> Option<usize> {
    let mut offsets = words.array_windows().enumerate().filter(|(_, window)| **window == pair);
    offsets.next().filter(|_| offsets.next().is_none()).map(|(index, _)| index * size_of::<T>())
}

impl CommunicatorLayout {
    /// Finds the known values of `MPI_COMM_NULL`, which exists also in a job that has only sessions.
    ///
    /// # Safety
    /// Open MPI has initialized its communicators.
    pub unsafe fn probe(libmpi: &Libmpi, is_v5: bool) -> Option<Self> {
        const _: () = assert!(
            RANK_AFTER_CONTEXT == size_of::<c_int>() && REMOTE_GROUP_AFTER_LOCAL == size_of::<usize>()
        );
        // SAFETY: the caller's promise. It is static, so even its padding is initialized.
        let (integers, pointers) = unsafe {
            let (start, size) = (libmpi.null_communicator, (*libmpi.symbols.ompi_communicator_t_class).size);
            (
                std::slice::from_raw_parts(start.cast::<c_int>(), size / size_of::<c_int>()),
                std::slice::from_raw_parts(start.cast::<*mut Group>(), size / size_of::<usize>()),
            )
        };
        Some(Self {
            context_offset: find_unique_pair(integers, [NULL_COMMUNICATOR_CONTEXT, MPI_PROC_NULL])?,
            remote_group_offset: find_unique_pair(pointers, [libmpi.null_group; 2])?
                + REMOTE_GROUP_AFTER_LOCAL,
            has_global_ids: is_v5,
        })
    }

    /// # Safety
    /// `communicator` is alive, here and below.
    #[inline(always)]
    pub unsafe fn get_key(&self, communicator: *mut Communicator, rank: c_int) -> ChannelKey {
        // SAFETY: the caller's promise.
        ChannelKey::new(unsafe { communicator.byte_add(self.context_offset).cast::<u32>().read() }, rank)
    }

    /// # Safety
    /// As for `get_key`.
    #[inline(always)]
    pub unsafe fn get_pattern(&self, communicator: *mut Communicator, rank: c_int, tag: c_int) -> Envelope {
        // SAFETY: the caller's promise.
        Envelope { key: unsafe { self.get_key(communicator, rank) }, tag }
    }

    /// # Safety
    /// As for `get_key`.
    #[inline(always)]
    pub unsafe fn get_own_rank(&self, communicator: *mut Communicator) -> c_int {
        // SAFETY: the caller's promise.
        unsafe { communicator.byte_add(self.context_offset + RANK_AFTER_CONTEXT).cast::<c_int>().read() }
    }

    /// # Safety
    /// As for `get_key`.
    pub unsafe fn get_identity(&self, communicator: *mut Communicator) -> Identity {
        // SAFETY: the caller's promise.
        unsafe {
            let context = communicator.byte_add(self.context_offset).cast::<u32>();
            let is_local =
                self.has_global_ids && context.byte_add(FLAGS_AFTER_CONTEXT).read() & HAS_GLOBAL_INDEX == 0;
            Identity {
                context: context.read(),
                own_rank: self.get_own_rank(communicator),
                global_id: is_local
                    .then(|| context.byte_sub(GLOBAL_ID_BEFORE_CONTEXT).cast::<u128>().read_unaligned()),
            }
        }
    }

    /// Open MPI then refuses new operations on it. Returns `false` if the flags are not where they are expected.
    ///
    /// # Safety
    /// As for `get_key`, on 5.0 with fault tolerance built in.
    pub unsafe fn mark_revoked(
        &self,
        libmpi: &Libmpi,
        communicator: *mut Communicator,
        only_collectives: bool,
    ) -> bool {
        // SAFETY: the caller's promise, and the class gives the size.
        unsafe {
            let get_flag = |communicator: *mut Communicator, distance| {
                communicator.cast::<u8>().add((*libmpi.symbols.ompi_communicator_t_class).size - distance)
            };
            // In `MPI_COMM_NULL` both are clear, and follow `any_source_enabled`.
            if get_flag(libmpi.null_communicator, REVOKED_BEFORE_END + 1).cast::<[u8; 3]>().read()
                != [1, 0, 0]
            {
                return false;
            }
            *get_flag(communicator, COLLECTIVES_REVOKED_BEFORE_END) = 1;
            *get_flag(communicator, REVOKED_BEFORE_END) |= u8::from(!only_collectives);
            let flags = communicator.byte_add(self.context_offset + FLAGS_AFTER_CONTEXT).cast::<u32>().read();
            let local =
                communicator.byte_add(self.remote_group_offset + LOCAL_COMMUNICATOR_AFTER_REMOTE_GROUP);
            flags & IS_INTERCOMMUNICATOR == 0 || self.mark_revoked(libmpi, *local.cast(), only_collectives)
        }
    }

    /// The process of a rank in the remote group. Open MPI creates it now if this is its first use.
    ///
    /// # Safety
    /// As for `get_key`.
    pub unsafe fn find_process(
        &self,
        libmpi: &Libmpi,
        communicator: *mut Communicator,
        rank: c_int,
    ) -> Option<*mut Proc> {
        // SAFETY: the caller's promise. A build with sparse groups has been refused, so the group has its array.
        unsafe {
            let group = &*communicator.byte_add(self.remote_group_offset).cast::<*const Group>().read();
            let entry = (0..group.size)
                .contains(&rank)
                .then(|| (*group.processes.add(rank as usize)).load(Acquire))?;
            let process = match entry & 1 {
                0 => std::ptr::with_exposed_provenance_mut(entry),
                _ => (libmpi.symbols.ompi_proc_for_name)(decode_name(entry)),
            };
            (!process.is_null()).then_some(process)
        }
    }
}

/// From the top: the rank, the job's family, and 15 bits of its number in that family.
fn decode_name(entry: usize) -> ProcessName {
    ProcessName { job: entry as u32 & 0xffff_0000 | (entry as u32 & 0xffff) >> 1, rank: (entry >> 32) as u32 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_must_occur_exactly_once() {
        assert_eq!(find_unique_pair(&[2, 0, 2, -2, 7], [2, -2]), Some(8));
        assert_eq!(find_unique_pair(&[2, -2, 2, -2], [2, -2]), None);
        assert_eq!(find_unique_pair(&[2, 0, -2], [2, -2]), None);
    }

    #[test]
    fn a_name_is_decoded() {
        let ProcessName { job, rank } = decode_name(0x0001_0007_abcd_0005);
        assert_eq!((job, rank), (0xabcd_0002, 0x1_0007));
    }
}

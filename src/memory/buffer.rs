//! Registered blocks of the library's own, and the buffers that they are cut into.

use std::{
    ptr::{self, NonNull},
    sync::Arc,
};

use crate::verbs::sys;

pub const CACHE_LINE: usize = 64;

/// Memory that is registered on one device.
pub struct Block {
    address: u64,
    length: usize,
    lkey: u32,
    rkey: u32,
    _owner: Box<dyn Send + Sync>,
}

impl Block {
    /// # Safety
    /// `owner` keeps the `length` initialised bytes at `address` valid, and does not use them.
    pub unsafe fn new(
        address: u64,
        length: usize,
        [lkey, rkey]: [u32; 2],
        owner: Box<dyn Send + Sync>,
    ) -> Self {
        Self { address, length, lkey, rkey, _owner: owner }
    }

    pub fn rkey(&self) -> u32 {
        self.rkey
    }

    pub fn get_sge(&self, offset: usize, length: usize) -> sys::ibv_sge {
        assert!(offset + length <= self.length);
        sys::ibv_sge { addr: self.address + offset as u64, length: length as u32, lkey: self.lkey }
    }

    /// Cuts it into buffers of `size` bytes, each of which starts on a cache line.
    pub fn into_buffers(self, size: usize) -> Vec<Buffer> {
        let (stride, block) = (size.next_multiple_of(CACHE_LINE), Arc::new(self));
        (0..block.length / stride)
            .map(|index| Buffer::new(block.get_sge(index * stride, size), block.clone()))
            .collect()
    }
}

/// The only handle to its bytes. It keeps their block alive, so it may outlive its queue and its pool.
pub struct Buffer(NonNull<Descriptor>);

#[repr(C)]
struct Descriptor {
    /// Built once, so that to repost a buffer is to link it into a list.
    receive_wr: sys::ibv_recv_wr,
    sge: sys::ibv_sge,
    id: u64,
    _block: Arc<Block>,
}

// SAFETY: it owns its descriptor and its bytes.
unsafe impl Send for Buffer {}

impl Buffer {
    fn new(sge: sys::ibv_sge, _block: Arc<Block>) -> Self {
        let receive_wr =
            sys::ibv_recv_wr { wr_id: 0, next: ptr::null_mut(), sg_list: ptr::null_mut(), num_sge: 1 };
        let descriptor = NonNull::from(Box::leak(Box::new(Descriptor { receive_wr, sge, id: 0, _block })));
        // SAFETY: it has just been allocated, and never moves.
        unsafe { (*descriptor.as_ptr()).receive_wr.sg_list = &raw mut (*descriptor.as_ptr()).sge };
        Self(descriptor)
    }

    /// A copy in unregistered memory, with the id 0.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut words = vec![0u64; bytes.len().div_ceil(8)];
        // SAFETY: the words cover that length, and stay in place when the vector moves.
        let block = unsafe { Block::new(words.as_mut_ptr() as u64, bytes.len(), [0; 2], Box::new(words)) };
        let mut copy = Self::new(block.get_sge(0, bytes.len()), Arc::new(block));
        copy.bytes_mut().copy_from_slice(bytes);
        copy
    }

    #[inline]
    fn descriptor(&self) -> &Descriptor {
        // SAFETY: we own it.
        unsafe { self.0.as_ref() }
    }

    /// For its owner: the position of a receive buffer, or the size class of a send buffer.
    #[inline]
    pub fn id(&self) -> u64 {
        self.descriptor().id
    }

    pub fn set_id(&mut self, id: u64) {
        // SAFETY: we own it.
        unsafe { (*self.0.as_ptr()).id = id };
    }

    #[inline]
    pub fn capacity(&self) -> usize {
        self.descriptor().sge.length as usize
    }

    /// Whoever posts a buffer keeps it out of reach until the completion.
    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the block keeps them valid, and no other buffer overlaps them.
        unsafe { std::slice::from_raw_parts_mut(self.descriptor().sge.addr as *mut u8, self.capacity()) }
    }

    /// For its first `length` bytes.
    #[inline]
    pub fn get_sge(&self, length: usize) -> sys::ibv_sge {
        sys::ibv_sge { length: length as u32, ..self.descriptor().sge }
    }

    /// It is valid for as long as the buffer lives, and has one `sg_list` entry, for all its bytes.
    #[inline]
    pub fn receive_wr(&self) -> NonNull<sys::ibv_recv_wr> {
        self.0.cast()
    }

    /// # Safety
    /// `wr` is the `receive_wr` of a living buffer.
    #[inline]
    pub unsafe fn read_receive(wr: NonNull<sys::ibv_recv_wr>) -> (u64, sys::ibv_sge) {
        // SAFETY: the caller's promise.
        let descriptor = unsafe { wr.cast::<Descriptor>().as_ref() };
        (descriptor.id, descriptor.sge)
    }
}

impl Drop for Buffer {
    #[inline(never)]
    fn drop(&mut self) {
        // SAFETY: it came from a box, and is freed only here.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

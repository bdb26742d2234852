//! The application's buffers as streams of bytes: contiguous host memory directly, and the rest through a convertor.

use std::{cell::RefCell, ops::Range, sync::atomic::Ordering::Relaxed};

use super::Pml;
use crate::ompi::abi::{
    convertor::{self, copy_bytes},
    layout::{Convertor, DATATYPE_CONTIGUOUS, DATATYPE_NO_GAPS, Datatype},
    object,
};

/// Holds several of the longest predefined element.
const CARRY_CAPACITY: usize = 128;

/// A buffer as MPI describes it. Whoever makes one promises that it is valid for as long as it or its `Data` is used.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub base: *mut u8,
    pub count: usize,
    pub datatype: *mut Datatype,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Send,
    Receive,
}

impl Buffer {
    /// The address and the length of its bytes, if the datatype alone shows that it is contiguous host memory.
    #[inline(always)]
    pub fn get_plain_bytes(self, pml: &Pml) -> Option<(*mut u8, usize)> {
        (self.datatype().flags & pml.plain_flags.load(Relaxed) != 0).then(|| self.get_span())
    }

    #[inline(always)]
    fn datatype(&self) -> &Datatype {
        // SAFETY: the promise of whoever made it.
        unsafe { &*self.datatype }
    }

    #[inline(always)]
    fn get_span(self) -> (*mut u8, usize) {
        (self.base.wrapping_offset(self.datatype().true_lower_bound), self.count * self.datatype().size)
    }
}

pub struct Data {
    /// Not used if it has a packer.
    pub address: *mut u8,
    pub length: usize,
    packer: Option<Box<RefCell<Packer>>>,
}

impl Data {
    pub const EMPTY: Self = Self::from_bytes(std::ptr::null_mut(), 0);

    /// The caller keeps the bytes valid for as long as this is used.
    #[inline(always)]
    pub const fn from_bytes(address: *mut u8, length: usize) -> Self {
        Self { address, length, packer: None }
    }

    #[inline(always)]
    pub fn new(pml: &Pml, buffer: Buffer, direction: Direction) -> Self {
        match buffer.get_plain_bytes(pml) {
            Some((address, length)) => Self::from_bytes(address, length),
            None => Self::classify(pml, buffer, direction),
        }
    }

    #[inline(never)]
    fn classify(pml: &Pml, buffer: Buffer, direction: Direction) -> Self {
        let ((address, length), flags) = (buffer.get_span(), buffer.datatype().flags);
        let is_contiguous =
            flags & DATATYPE_NO_GAPS != 0 || (flags & DATATYPE_CONTIGUOUS != 0 && buffer.count == 1);
        // On 4.1 only a convertor knows where memory is.
        let is_host_memory = || {
            pml.plain_flags.load(Relaxed) != 0
                || (pml.host.is_v5() && !pml.host.is_accelerator_memory(address.cast()))
        };
        if length == 0 || (is_contiguous && is_host_memory()) {
            return Self::from_bytes(address, length);
        }
        let packer = Packer::new(pml, buffer, direction);
        // SAFETY: it is prepared, and has bytes.
        let is_plain = !pml.host.is_v5() && unsafe { convertor::contiguous(packer.convertor) }.is_some();
        Self { address, length, packer: (!is_plain).then(|| Box::new(RefCell::new(packer))) }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.packer.is_none()
    }

    /// Of plain data.
    pub fn get_range(&self, length: usize) -> Range<usize> {
        self.address.expose_provenance()..self.address.addr() + length
    }

    /// Unless it is plain, each call continues where the previous one has ended, or starts again at 0.
    #[inline(always)]
    pub fn read(&self, offset: usize, target: &mut [u8]) {
        assert!(offset + target.len() <= self.length);
        match &self.packer {
            // SAFETY: the bytes are within the buffer, which is valid.
            None => unsafe {
                copy_bytes(self.address.wrapping_add(offset), target.as_mut_ptr(), target.len())
            },
            Some(packer) => pack(packer, offset, target),
        }
    }

    /// Like `read`, for a message that has `header` before the data.
    #[inline(always)]
    pub fn read_after_header(&self, header: &[u8], offset: usize, target: &mut [u8]) {
        let header_rest = header.get(offset..).unwrap_or_default();
        let (header_target, data_target) = target.split_at_mut(header_rest.len().min(target.len()));
        // SAFETY: the rest of the header has at least that length.
        unsafe { copy_bytes(header_rest.as_ptr(), header_target.as_mut_ptr(), header_target.len()) };
        self.read(offset.saturating_sub(header.len()), data_target);
    }

    /// Fills `target` with `header`, and all the data.
    #[inline(always)]
    pub fn read_all(&self, header: &[u8], target: &mut [u8]) {
        let (header_target, data_target) = target.split_at_mut(header.len());
        header_target.copy_from_slice(header);
        self.read(0, data_target);
    }

    /// `header`, and all the data.
    pub fn to_vec(&self, header: &[u8]) -> Vec<u8> {
        let mut bytes = vec![0; header.len() + self.length];
        self.read_all(header, &mut bytes);
        bytes
    }

    /// Unless it is plain, each call continues where the previous one has ended.
    #[inline(always)]
    pub fn write(&mut self, offset: usize, source: &[u8]) {
        assert!(offset + source.len() <= self.length);
        match &mut self.packer {
            // SAFETY: the bytes are within the buffer, which is valid.
            None => unsafe { copy_bytes(source.as_ptr(), self.address.wrapping_add(offset), source.len()) },
            Some(packer) => packer.get_mut().unpack(offset, source),
        }
    }
}

#[inline(never)]
fn pack(packer: &RefCell<Packer>, offset: usize, target: &mut [u8]) {
    packer.borrow_mut().pack(offset, target);
}

/// A convertor, with a reference to its datatype. Only the application's threads use it, while the PML is enabled.
struct Packer {
    convertor: *mut Convertor,
    buffer: Buffer,
    position: usize,
    /// A convertor does not split an element, so this holds what it has packed beyond the position.
    carry: [u8; CARRY_CAPACITY],
    carried: Range<usize>,
}

impl Packer {
    fn new(pml: &Pml, buffer: Buffer, direction: Direction) -> Self {
        let symbols = &pml.libmpi.symbols;
        let prepare = match direction {
            Direction::Send => symbols.opal_convertor_prepare_for_send,
            Direction::Receive => symbols.opal_convertor_prepare_for_recv,
        };
        // SAFETY: the buffer is valid, and the datatype lives until `drop`.
        let convertor = unsafe {
            object::retain(buffer.datatype.cast(), pml.is_concurrent());
            let convertor = (symbols.opal_convertor_create)(*symbols.opal_local_arch, 0);
            prepare(convertor, buffer.datatype, buffer.count, buffer.base);
            convertor
        };
        Self { convertor, buffer, position: 0, carry: [0; _], carried: 0..0 }
    }

    fn pack(&mut self, offset: usize, mut target: &mut [u8]) {
        // SAFETY: it exists only while the PML is enabled.
        let pml = unsafe { Pml::get() };
        if offset == 0 && self.position > 0 {
            *self = Self::new(pml, self.buffer, Direction::Send);
        }
        assert_eq!(offset, self.position, "a buffer is packed in order");
        self.position += target.len();
        let convertor = self.convertor;
        let pack_into = |part: &mut [u8]| {
            // SAFETY: the convertor is prepared for sending.
            let length = unsafe { convertor::pack(pml.host, convertor, part.as_mut_ptr(), part.len()) };
            length.filter(|&length| length > 0).expect("Open MPI could not pack a message")
        };
        while !target.is_empty() {
            let length = if !self.carried.is_empty() {
                let length = self.carried.len().min(target.len());
                target[..length].copy_from_slice(&self.carry[self.carried.start..][..length]);
                self.carried.start += length;
                length
            } else if target.len() >= CARRY_CAPACITY {
                pack_into(target)
            } else {
                self.carried = 0..pack_into(&mut self.carry);
                0
            };
            target = &mut target[length..];
        }
    }

    #[inline(never)]
    fn unpack(&mut self, offset: usize, source: &[u8]) {
        assert_eq!(offset, self.position, "a buffer is unpacked in order");
        if source.is_empty() {
            return;
        }
        self.position += source.len();
        let mut part = libc::iovec { iov_base: source.as_ptr().cast_mut().cast(), iov_len: source.len() };
        // SAFETY: the convertor is prepared for receiving, and only reads `source`.
        let status = unsafe {
            (Pml::get().host.opal.opal_convertor_unpack)(self.convertor, &mut part, &mut 1, &mut source.len())
        };
        assert!(status >= 0, "Open MPI could not unpack a message");
    }
}

impl Drop for Packer {
    fn drop(&mut self) {
        // SAFETY: it holds the convertor's only reference, and one to the datatype.
        unsafe {
            object::destroy(self.convertor.cast());
            object::release(self.buffer.datatype.cast(), Pml::get().is_concurrent());
        }
    }
}

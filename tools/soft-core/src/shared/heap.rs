//! Shared memory for queues. Blocks start as zeroes, and cost only the pages that are touched.

use std::cell::UnsafeCell;

use super::{Lock, ProcessKey};

const HEAP_BYTES: usize = 8 << 30;
/// The largest page size in use, so that a block is always whole pages.
const SMALLEST_BLOCK: usize = 64 << 10;
const UNITS: usize = HEAP_BYTES / SMALLEST_BLOCK;

/// One more than the number of a block's first unit; 0 is no block.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Block(u32);

impl Block {
    fn unit(self) -> usize {
        self.0 as usize - 1
    }
}

#[repr(C)]
struct Record {
    /// 0 for a free block, and for units inside a block.
    owner: ProcessKey,
    /// The block has two to this power units.
    class: u32,
    next_free: Block,
}

#[repr(C)]
struct Books {
    used_units: usize,
    free: [Block; UNITS.ilog2() as usize + 1],
    records: [Record; UNITS],
}

#[repr(C)]
pub struct Heap {
    bytes: UnsafeCell<[u8; HEAP_BYTES]>,
    books: Lock<Books>,
}

// SAFETY: the bytes are reached only through raw pointers, by queues that order their own accesses.
unsafe impl Sync for Heap {}

impl Heap {
    pub(super) fn prepare(&self) {
        self.books.prepare();
    }

    pub(super) fn allocate(&self, owner: ProcessKey, bytes: usize) -> Option<Block> {
        let units = bytes.div_ceil(SMALLEST_BLOCK).next_power_of_two();
        let class = units.ilog2();
        let mut books = self.books.lock();
        let mut block = *books.free.get(class as usize)?;
        if block != Block::default() {
            books.free[class as usize] = books.records[block.unit()].next_free;
        } else if books.used_units + units <= UNITS {
            block = Block(books.used_units as u32 + 1);
            books.used_units += units;
        } else {
            return None;
        }
        books.records[block.unit()] = Record { owner, class, next_free: Block::default() };
        Some(block)
    }

    #[inline]
    pub(super) fn address(&self, block: Block) -> *mut u8 {
        self.bytes.get().cast::<u8>().wrapping_add(block.unit() * SMALLEST_BLOCK)
    }

    pub(super) fn free(&self, block: Block) {
        self.free_in(&mut self.books.lock(), block);
    }

    pub(super) fn free_all_of(&self, process: ProcessKey) {
        let mut books = self.books.lock();
        for unit in 0..books.used_units {
            if books.records[unit].owner == process {
                self.free_in(&mut books, Block(unit as u32 + 1));
            }
        }
    }

    fn free_in(&self, books: &mut Books, block: Block) {
        let class = books.records[block.unit()].class;
        // A raw call, since MPI libraries hook libc's `madvise` and may call verbs from the hook.
        // SAFETY: the block lies inside the heap, and its owner has given it up.
        unsafe {
            libc::syscall(libc::SYS_madvise, self.address(block), SMALLEST_BLOCK << class, libc::MADV_REMOVE)
        };
        books.records[block.unit()] = Record { owner: 0, class, next_free: books.free[class as usize] };
        books.free[class as usize] = block;
    }
}

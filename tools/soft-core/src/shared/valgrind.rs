//! Valgrind cannot see other processes write. Padding that this process left in shared memory would
//! stay undefined for it under their data, and be reported in whichever program runs on the adapter.

/// Marks bytes that have just been written as defined. Outside Valgrind it does nothing.
#[inline]
pub(super) fn mark_defined<T>(start: *const T, count: usize) {
    const MAKE_MEM_DEFINED: usize = 0x4d43_0002;
    let _request = [MAKE_MEM_DEFINED, start as usize, count * size_of::<T>(), 0, 0, 0];
    // SAFETY: this is Valgrind's client request. The rotations add up to two full turns.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") _request.as_ptr(), inout("rdx") 0usize => _, options(nostack),
        );
    }
}

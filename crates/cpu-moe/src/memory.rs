//! Memory that vector loads like, and a way for threads to fill different parts of it.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::sync::{Mutex, MutexGuard, PoisonError};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

use crate::Error;

/// Zeroed, page-aligned memory, in huge pages where the system has them. Pages cost nothing until they are touched.
pub(crate) struct Buffer<T> {
    map: Option<MmapMut>,
    element: PhantomData<T>,
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { map: None, element: PhantomData }
    }
}

impl<T: Pod> Buffer<T> {
    /// Makes room for at least `len` elements. Growing drops the contents.
    pub(crate) fn reserve(&mut self, len: usize) -> Result<(), Error> {
        self.reserve_in(len, true)
    }

    /// As `reserve`, in huge pages or in small ones.
    pub(crate) fn reserve_in(&mut self, len: usize, _huge: bool) -> Result<(), Error> {
        if len > self.len() {
            let bytes = len.saturating_mul(size_of::<T>());
            let map = MmapMut::map_anon(bytes).map_err(|cause| Error::Memory { bytes, cause })?;
            // Only a hint: small pages work too.
            #[cfg(target_os = "linux")]
            let _ = map.advise(if _huge { memmap2::Advice::HugePage } else { memmap2::Advice::NoHugePage });
            self.map = Some(map);
        }
        Ok(())
    }
}

/// Refuses what opening might wait on for ever, such as a pipe.
pub(crate) fn open_file(path: &std::path::Path) -> io::Result<File> {
    if path.metadata()?.is_file() { File::open(path) } else { Err(io::Error::other("it is not a regular file")) }
}

impl Buffer<u8> {
    /// `len` bytes of a file, from `offset` on. They stay the system's copy of the file until they are written to.
    pub(crate) fn map(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: a call into the system. Another program that rewrites the file in place would change the bytes under
        // us, which the callers' documentation forbids; this crate only ever replaces a file.
        let map = unsafe { MmapOptions::new().offset(offset).len(len).no_reserve_swap().map_copy(file) }?;
        Ok(Self { map: Some(map), element: PhantomData })
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.map.as_ref().map_or(&[], |map| bytemuck::cast_slice(map))
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        self.map.as_mut().map_or(&mut [], |map| bytemuck::cast_slice_mut(map))
    }
}

/// A mutable slice that the tasks of one stage share, each taking its own parts.
///
/// Tasks own strided blocks of a matrix, which `split_at_mut` could only hand out by allocating a list of rows.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part` promise that no two threads hold the same element, so this only sends `T`s.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), len: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other part that overlaps `range` may be in use while the result is.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "the caller promises exclusive access")]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the borrowed slice, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}

/// Cuts `range` into pieces of `size`; the last may be shorter.
#[inline(always)]
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Piece `index` of `0..len`, cut into pieces of `size`. It is empty past the end.
#[inline(always)]
pub(crate) fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    len.min(index * size)..len.min((index + 1) * size)
}

/// Share `index` of `0..len`, cut into `shares` that are as even as can be.
#[inline(always)]
pub(crate) fn share(index: usize, shares: usize, len: usize) -> Range<usize> {
    len * index / shares..len * (index + 1) / shares
}

/// Scratch memory carries nothing from one call to the next, so a panic cannot have spoilt it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

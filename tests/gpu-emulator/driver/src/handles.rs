//! What crosses the C boundary: opaque handles, and pointers through which results are returned.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::failure::{DriverResult, Failure, Rule};

/// A pointer to which a call writes a result.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

pub fn put<T>(out: Out<T>, value: T) -> DriverResult {
    out.ok_or_else(|| Rule::InvalidCall.broken("the pointer for a result is null"))?.write(value);
    Ok(())
}

/// Stands in for a pointer to a `T`. No number is used twice, so a stale or mistyped handle is always noticed.
#[repr(transparent)]
pub struct Handle<T>(pub usize, PhantomData<fn() -> T>);

impl<T> Handle<T> {
    pub const NULL: Handle<T> = Handle(0, PhantomData);
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T> PartialEq for Handle<T> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

impl<T> Eq for Handle<T> {}

impl<T> Hash for Handle<T> {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.hash(hasher);
    }
}

/// The live objects of one kind.
pub struct Table<T>(BTreeMap<usize, T>);

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table(BTreeMap::new())
    }
}

impl<T> Table<T> {
    pub fn insert(&mut self, object: T) -> Handle<T> {
        // Small numbers are taken: they name the default streams.
        static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
        let number = NEXT.fetch_add(16, Ordering::Relaxed);
        self.0.insert(number, object);
        Handle(number, PhantomData)
    }

    fn unknown(handle: Handle<T>) -> Failure {
        let kind = std::any::type_name::<T>().rsplit("::").next().unwrap_or_default();
        Rule::InvalidCall.broken(format_args!("{:#x} is not a live {kind}", handle.0))
    }

    pub fn get(&self, handle: Handle<T>) -> DriverResult<&T> {
        self.0.get(&handle.0).ok_or_else(|| Self::unknown(handle))
    }

    pub fn get_mut(&mut self, handle: Handle<T>) -> DriverResult<&mut T> {
        self.0.get_mut(&handle.0).ok_or_else(|| Self::unknown(handle))
    }

    pub fn remove(&mut self, handle: Handle<T>) -> DriverResult<T> {
        self.0.remove(&handle.0).ok_or_else(|| Self::unknown(handle))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Handle<T>, &T)> {
        self.0.iter().map(|(&number, object)| (Handle(number, PhantomData), object))
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&mut T) -> bool) {
        self.0.retain(|_, object| keep(object));
    }
}

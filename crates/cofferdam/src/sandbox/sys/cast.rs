//! Recognising a few types in generic code that cannot ask for `'static`, as serde's cannot.

use std::any::TypeId;
use std::mem::{ManuallyDrop, transmute_copy};

use bytemuck::Pod;

/// The slice that `items` refers to, if `I` is `&[T]` or `&Vec<T>`.
#[inline(always)]
pub(crate) fn as_slice<I, T: Pod>(items: &I) -> Option<&[T]> {
    // SAFETY: the types differ at most in the reference's lifetime, which outlasts this borrow of it.
    unsafe {
        match typeid::of::<I>() {
            id if id == TypeId::of::<&[T]>() => Some(transmute_copy::<I, &[T]>(items)),
            id if id == TypeId::of::<&Vec<T>>() => Some(transmute_copy::<I, &Vec<T>>(items)),
            _ => None,
        }
    }
}

/// The identity function, if `V` is `Vec<T>`.
#[inline(always)]
pub(crate) fn from_vec<T: Pod, V>() -> Option<impl FnOnce(Vec<T>) -> V> {
    // SAFETY: the types differ at most in lifetimes, and those of `T` are `'static`.
    let identity = |items| unsafe { transmute_copy::<Vec<T>, V>(&ManuallyDrop::new(items)) };
    (typeid::of::<V>() == TypeId::of::<Vec<T>>()).then_some(identity)
}

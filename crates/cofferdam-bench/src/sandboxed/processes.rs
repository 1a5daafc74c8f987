//! The baseline that isolates with processes. Without the feature it is only linted.

use serde::Serialize;
use serde::de::DeserializeOwned;
use testkit::library::Result;

/// A function, and one process that stays to run it.
pub struct Pooled<A, R> {
    #[cfg(feature = "macro")]
    pool: procspawn::Pool,
    function: fn(A) -> R,
}

/// Comes first in `main`, and in one of `procspawn`'s children does not return.
pub fn init() {
    #[cfg(feature = "macro")]
    {
        // SAFETY: every function that it is given is in this program, not in a shared library.
        unsafe { procspawn::assert_spawn_is_safe() };
        procspawn::init();
    }
}

pub fn spawn_empty() {
    #[cfg(feature = "macro")]
    procspawn::spawn((), |()| {}).join().expect("procspawn has failed");
}

pub fn in_pool<A, R>(function: fn(A) -> R) -> Result<Pooled<A, R>> {
    Ok(Pooled {
        #[cfg(feature = "macro")]
        pool: procspawn::Pool::new(1)?,
        function,
    })
}

impl<A, R> Pooled<A, R>
where
    A: Serialize + DeserializeOwned + Clone,
    R: Serialize + DeserializeOwned + Send + 'static,
{
    pub fn call(&self, argument: A) -> R {
        #[cfg(feature = "macro")]
        return self.pool.spawn(argument, self.function).join().expect("procspawn has failed");
        #[cfg(not(feature = "macro"))]
        (self.function)(argument)
    }

    pub fn with(self, argument: A) -> impl Fn() -> R {
        move || self.call(argument.clone())
    }
}

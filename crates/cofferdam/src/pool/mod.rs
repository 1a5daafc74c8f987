//! Bounded sets of domains, shared by threads and tasks.
//!
//! [`RawPool`], its [`Executor`] and its [jobs](JobHandle) are generic over an [`Owner`], which
//! makes and recycles the items. The public [`Pool`] is one owner, and each `#[sandbox]` group is
//! another.

mod executor;
mod job;
mod lease;
mod member;
mod raw;
mod sys;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, panic};

pub(crate) use self::executor::Executor;
pub(crate) use self::job::JobHandle;
pub use self::lease::Lease;
use self::member::Members;
pub(crate) use self::raw::{Owner, Permit, RawPool, receive};
use crate::{Domain, Error, ErrorKind, Result};

/// Lends out up to a fixed number of [`Domain`]s, to threads and to async tasks.
///
/// Domains are made when they are first needed, and one that refuses calls is replaced. Those who
/// wait are served in the order in which they came. Clones are handles to the same pool.
///
/// When a lease or a job ends, its domain goes back to the state that its maker returned: memory,
/// files, callbacks, checkpoint, settings and grants. Only the contents of a
/// [`Region`](crate::Region) that the maker granted stay as the user left them.
///
/// ```
/// use cofferdam::{Image, Pool, Ptr};
///
/// let zlib = Image::open("libz.so.1")?;
/// let crc32 = zlib.function::<fn(u64, Ptr<u8>, u32) -> u64>("crc32")?;
/// let pool = Pool::new(4, move || zlib.spawn())?;
///
/// let mut domain = pool.lease()?;
/// let text = domain.copy_in(b"hello")?;
/// assert_eq!(domain.call(&crc32, (0, text, 5))?, 0x3610_a686);
///
/// let checksum = async |data: Vec<u8>| {
///     let job = pool.run(move |domain| {
///         let text = domain.copy_in(&data)?;
///         domain.call(&crc32, (0, text, data.len() as u32))
///     });
///     job.await
/// };
/// # Ok::<(), cofferdam::Error>(())
/// ```
///
/// In a forked child the pool has its full capacity and a copy of each idle domain. Jobs from
/// before the fork are the parent's: in the child, their futures fail.
#[derive(Clone)]
pub struct Pool(Arc<Members>);

impl Pool {
    /// A pool of at most `capacity` domains, which `spawn` makes, on any thread.
    ///
    /// If `spawn` fails or panics, that goes to the user who needed the domain, and the next user
    /// tries again.
    ///
    /// The pool takes a checkpoint of whatever `spawn` has set up. If no checkpoint can hold that, as with
    /// an open socket, each user gets a new domain.
    pub fn new(
        capacity: usize,
        spawn: impl Fn() -> Result<Domain> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::of(capacity, Box::new(spawn), false)
    }

    /// A pool whose domains go from one user to the next as they are, settings and grants
    /// included. This suits caches, among users who may see each other's data.
    ///
    /// A domain is still rolled back if its user panics.
    pub fn keeping_state(
        capacity: usize,
        spawn: impl Fn() -> Result<Domain> + Send + Sync + 'static,
    ) -> Result<Self> {
        Self::of(capacity, Box::new(spawn), true)
    }

    fn of(
        capacity: usize,
        spawn: Box<dyn Fn() -> Result<Domain> + Send + Sync>,
        keeps_state: bool,
    ) -> Result<Self> {
        if capacity == 0 {
            let message =
                "a pool with no domains would wait for ever: give it a capacity of 1 or more";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let pool = RawPool::new(capacity, Executor::new("cofferdam-pool", Duration::MAX));
        Ok(Self(Arc::new(Members { pool, spawn, keeps_state })))
    }

    /// The most domains that the pool holds.
    pub fn capacity(&self) -> usize {
        self.0.pool.capacity()
    }

    /// Takes a domain, and blocks this thread while all are in use.
    ///
    /// Taking an idle domain needs no allocation and no system call. As with a lock, users who hold a
    /// lease and wait for a second can deadlock.
    pub fn lease(&self) -> Result<Lease> {
        self.0.pool.acquire(&self.0).map(Lease)
    }

    /// Takes a domain, or returns `None` if all are in use.
    pub fn try_lease(&self) -> Result<Option<Lease>> {
        Ok(self.0.pool.try_acquire(&self.0)?.map(Lease))
    }

    /// Runs `job` with a domain, on a thread of the pool's. It works on any executor.
    ///
    /// The job joins the queue when the future is first polled. Dropping the future cancels it: a
    /// job that has not started never does, and in one that has, the domain's calls fail with
    /// [`ErrorKind::Cancelled`]. If the job panics, the domain is rolled back and the panic goes on
    /// in the task that awaits it.
    ///
    /// The pool starts at most one thread for each domain. They end when the last handle, lease
    /// and job has gone.
    pub fn run<T, F>(&self, job: F) -> impl Future<Output = Result<T>> + Send + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&mut Domain) -> Result<T> + Send + 'static,
    {
        let members = self.0.clone();
        async move {
            let job = JobHandle::submit(members, |turn| job(&mut turn.begin()?.domain));
            job.await.unwrap_or_else(|payload| panic::resume_unwind(payload))
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (in_use, waiting) = self.0.pool.load();
        f.debug_struct("Pool")
            .field("capacity", &self.capacity())
            .field("in_use", &in_use)
            .field("waiting", &waiting)
            .finish()
    }
}

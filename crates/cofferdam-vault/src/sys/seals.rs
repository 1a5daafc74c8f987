//! Sealing addresses, and revoking the seals.
//!
//! Each sealed object has a ticket, which is an index into a table of generations. A seal covers
//! the generation, so incrementing it revokes every seal at once. The table is under the keyring's
//! protection key, or else is read-only, so no stray write can turn a generation back.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use cofferdam_os::fork::{Mutex, OnceLock};
use cofferdam_os::pkey::Key;
use rustix::io::Errno;
use rustix::mm::ProtFlags;
use rustix::param::page_size;

use super::area::{self, Area};
use super::keyring::Keyring;
use super::{VaultError, WRITABLE};

static TABLE: OnceLock<Table> = OnceLock::new();

/// How many tickets have ever been used, and those that are free again.
static TICKETS: Mutex<(u64, Vec<u64>)> = Mutex::new((0, Vec::new()));

struct Table {
    keyring: &'static Keyring,
    generations: Area,
}

/// The right to seal one object's address. Dropping it revokes the seals.
pub(crate) struct Ticket {
    table: &'static Table,
    pub number: u64,
}

impl Ticket {
    pub const MOST: u64 = 1 << 24;

    /// `None` if every ticket is in use.
    pub fn new() -> Result<Option<Self>, VaultError> {
        let (used, free) = &mut *TICKETS.lock();
        let table = match TABLE.get() {
            Some(table) => table,
            None => Table::new().map(|new| TABLE.get_or_init(|| new))?,
        };
        let fresh = || (*used < Self::MOST).then(|| std::mem::replace(used, *used + 1));
        Ok(free.pop().or_else(fresh).map(|number| Self { table, number }))
    }

    pub fn seal(&self, address: usize, context: u64) -> u64 {
        let table = self.table;
        table.keyring.with(|keys| keys.mac(table.message(address, context, self.number)))
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut tickets = TICKETS.lock();
        if self.table.advance(self.number).is_err() {
            eprintln!("cofferdam: a sealed pointer cannot be revoked: raise vm.max_map_count");
            std::process::abort();
        }
        tickets.1.push(self.number);
    }
}

#[inline]
pub(crate) fn is_genuine(address: usize, context: u64, ticket: u64, mac: u64) -> bool {
    let Some(table) = TABLE.get().filter(|_| ticket < Ticket::MOST) else { return false };
    table.keyring.with(|keys| keys.has_mac(table.message(address, context, ticket), mac))
}

impl Table {
    fn new() -> Result<Self, VaultError> {
        let keyring = Keyring::get(true)?;
        let generations = Area::new(Ticket::MOST as usize * size_of::<u64>(), ProtFlags::READ)?;
        if *keyring.key != Key::HOST {
            // SAFETY: the area is new.
            unsafe { generations.protect(WRITABLE, *keyring.key) }?;
        }
        Ok(Self { keyring, generations })
    }

    /// The words that a seal's MAC covers. The keyring must be open.
    #[inline(always)]
    fn message(&self, address: usize, context: u64, ticket: u64) -> [u64; 3] {
        // SAFETY: the entry is in the table. A relaxed load works on read-only memory.
        let entry = unsafe { &*self.entry(ticket) };
        let generation = entry.load(std::sync::atomic::Ordering::Relaxed);
        [address as u64, context, generation.wrapping_mul(Ticket::MOST) | ticket]
    }

    /// Revokes a ticket's seals. The caller holds the lock on [`TICKETS`].
    fn advance(&self, ticket: u64) -> Result<(), Errno> {
        let (entry, key) = (self.entry(ticket), *self.keyring.key);
        let start = entry.addr() - entry.addr() % page_size();
        let page = start..start + page_size();
        // SAFETY: the entry is in the table, and its page is writable meanwhile and never
        // unreadable. No scope uses the keyring's key.
        unsafe {
            if key != Key::HOST {
                key.with_access(|| (*entry).fetch_add(1, SeqCst));
                return Ok(());
            }
            area::protect(page.clone(), WRITABLE, key)?;
            (*entry).fetch_add(1, SeqCst);
            area::protect(page, ProtFlags::READ, key)
        }
    }

    #[inline(always)]
    fn entry(&self, ticket: u64) -> *const AtomicU64 {
        let index = (ticket % Ticket::MOST) as usize;
        self.generations.pointer().cast::<AtomicU64>().wrapping_add(index)
    }
}

//! The descriptor table. It is a plain value: a clone shares no position or flag with its source.

use std::collections::BTreeMap;

use rustix::fs::OFlags;
use rustix::io::Errno;

use super::description::Description;

/// Tells open files apart. A table never reuses an id.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct DescriptionId(u64);

#[derive(Clone, Copy)]
pub struct FdEntry {
    pub id: DescriptionId,
    pub close_on_exec: bool,
}

#[derive(Clone)]
struct Counted {
    references: usize,
    description: Description,
}

/// The descriptors of a process other than the current one. The table keeps their files open.
pub struct Numbers(Vec<Option<FdEntry>>);

/// The current process's descriptors, and the open files of all processes.
#[derive(Clone, Default)]
pub struct FdTable {
    entries: Vec<Option<FdEntry>>,
    descriptions: BTreeMap<DescriptionId, Counted>,
    latest: DescriptionId,
}

impl FdTable {
    pub fn entry(&self, fd: i32) -> Result<FdEntry, Errno> {
        self.entries.get(fd as usize).copied().flatten().ok_or(Errno::BADF)
    }

    pub fn entry_mut(&mut self, fd: i32) -> Result<&mut FdEntry, Errno> {
        self.entries.get_mut(fd as usize).and_then(Option::as_mut).ok_or(Errno::BADF)
    }

    pub fn get(&self, fd: i32) -> Result<&Description, Errno> {
        let counted = self.descriptions.get(&self.entry(fd)?.id);
        counted.map(|counted| &counted.description).ok_or(Errno::BADF)
    }

    pub fn get_mut(&mut self, fd: i32) -> Result<&mut Description, Errno> {
        let counted = self.descriptions.get_mut(&self.entry(fd)?.id);
        counted.map(|counted| &mut counted.description).ok_or(Errno::BADF)
    }

    /// Like `get`, for the many calls that an `O_PATH` descriptor does not allow.
    pub fn usable(&self, fd: i32) -> Result<&Description, Errno> {
        Some(self.get(fd)?).filter(|open| !open.flags.contains(OFlags::PATH)).ok_or(Errno::BADF)
    }

    /// A number above that of every open descriptor.
    pub fn end(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (i32, &Description)> {
        (0..self.end() as i32).filter_map(|fd| Some((fd, self.get(fd).ok()?)))
    }

    /// Every process's open files.
    pub fn descriptions(&self) -> impl Iterator<Item = (DescriptionId, &Description)> {
        self.descriptions.iter().map(|(&id, counted)| (id, &counted.description))
    }

    pub fn open_files(&self) -> usize {
        self.descriptions.len()
    }

    pub fn copy_numbers(&mut self) -> Numbers {
        for entry in self.entries.iter().flatten() {
            self.descriptions.entry(entry.id).and_modify(|counted| counted.references += 1);
        }
        Numbers(self.entries.clone())
    }

    pub fn exchange_numbers(&mut self, other: &mut Numbers) {
        std::mem::swap(&mut self.entries, &mut other.0);
    }

    pub fn descriptions_mut(&mut self) -> impl Iterator<Item = &mut Description> {
        self.descriptions.values_mut().map(|counted| &mut counted.description)
    }

    pub fn description_mut(&mut self, id: DescriptionId) -> Option<&mut Description> {
        self.descriptions.get_mut(&id).map(|counted| &mut counted.description)
    }

    pub fn is_open(&self, id: DescriptionId) -> bool {
        self.descriptions.contains_key(&id)
    }

    pub fn lowest_free(&self, from: usize) -> usize {
        let taken = self.entries.iter().skip(from).take_while(|entry| entry.is_some());
        from + taken.count()
    }

    /// Puts a newly opened file at a free number.
    pub fn install(&mut self, number: usize, description: Description, close_on_exec: bool) {
        self.latest.0 += 1;
        self.descriptions.insert(self.latest, Counted { references: 0, description });
        self.alias(number, FdEntry { id: self.latest, close_on_exec });
    }

    /// Puts a file at a free number again. It may have been closed since, or still be open.
    pub fn reinstall(&mut self, number: usize, id: DescriptionId, description: Description) {
        self.descriptions.entry(id).or_insert(Counted { references: 0, description });
        self.alias(number, FdEntry { id, close_on_exec: true });
    }

    pub fn shrink(&mut self) {
        self.entries
            .truncate(self.entries.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    }

    /// Puts a file that is already open at a free number.
    pub fn alias(&mut self, number: usize, entry: FdEntry) {
        if let Some(counted) = self.descriptions.get_mut(&entry.id) {
            counted.references += 1;
            self.entries.resize(self.entries.len().max(number + 1), None);
            self.entries[number] = Some(entry);
        }
    }

    pub fn remove(&mut self, fd: i32) -> Option<Description> {
        let id = self.entries.get_mut(fd as usize)?.take()?.id;
        let counted = self.descriptions.get_mut(&id)?;
        counted.references -= 1;
        if counted.references > 0 {
            return Some(counted.description.clone());
        }
        self.descriptions.remove(&id).map(|counted| counted.description)
    }
}

//! The files that describe the guest's process, in the formats of proc(5).

use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgid, getgroups, getuid};

use super::cpu::{self, read_hosts};
use crate::memory::{Backing, GuestMemory, Mapping, PAGE, Rights};
use crate::monitor::files::paths::beneath::{kernels_name, relative};
use crate::monitor::files::request::Request;
use crate::monitor::threads::Thread;
use crate::monitor::time::usage::ticks;

#[derive(Clone, Copy)]
pub enum ProcessFile {
    Arguments,
    AuxiliaryVector,
    Environment,
    Limits,
    Maps,
    MountInfo,
    Mounts,
    Name,
    Stat,
    Statm,
    Status,
}

impl ProcessFile {
    pub const ALL: [(&str, Self); 11] = [
        ("auxv", Self::AuxiliaryVector),
        ("cmdline", Self::Arguments),
        ("comm", Self::Name),
        ("environ", Self::Environment),
        ("limits", Self::Limits),
        ("maps", Self::Maps),
        ("mountinfo", Self::MountInfo),
        ("mounts", Self::Mounts),
        ("stat", Self::Stat),
        ("statm", Self::Statm),
        ("status", Self::Status),
    ];
}

/// Each resource's name and unit, in the order of their numbers.
const RESOURCES: [(&str, &str); 16] = [
    ("cpu time", "seconds"),
    ("file size", "bytes"),
    ("data size", "bytes"),
    ("stack size", "bytes"),
    ("core file size", "bytes"),
    ("resident set", "bytes"),
    ("processes", "processes"),
    ("open files", "files"),
    ("locked memory", "bytes"),
    ("address space", "bytes"),
    ("file locks", "locks"),
    ("pending signals", "signals"),
    ("msgqueue size", "bytes"),
    ("nice priority", ""),
    ("realtime priority", ""),
    ("realtime timeout", "us"),
];

const STAT_FIELDS: usize = 52;

/// Where `/proc/self/maps` starts its names.
const NAME_COLUMN: usize = 73;

impl<M: GuestMemory> Request<'_, M> {
    pub(super) fn describe_process(
        &mut self,
        which: ProcessFile,
        id: u32,
    ) -> Result<Vec<u8>, Errno> {
        let (thread, layout) =
            (self.group.thread_called(id).ok_or(Errno::SRCH)?.clone(), &self.group.layout);
        let copy = |range: &Range<u64>| {
            let mut bytes = vec![0; (range.end - range.start) as usize];
            self.memory.read(range.start, &mut bytes).map(|()| bytes).map_err(|_| Errno::IO)
        };
        Ok(match which {
            ProcessFile::Arguments => copy(&layout.arguments)?,
            ProcessFile::AuxiliaryVector => copy(&layout.auxiliary_vector)?,
            ProcessFile::Environment => copy(&layout.environment)?,
            ProcessFile::Limits => self.limits().into(),
            ProcessFile::Maps => self.shown().flat_map(|mapping| self.maps_line(mapping)).collect(),
            ProcessFile::MountInfo => super::mounts::describe(self.files, true)?,
            ProcessFile::Mounts => super::mounts::describe(self.files, false)?,
            ProcessFile::Name => [thread.name.text(), b"\n"].concat(),
            ProcessFile::Stat => self.stat_line(id, &thread),
            ProcessFile::Statm => {
                let [size, data, resident] = self.sizes().map(|bytes| bytes / PAGE);
                format!("{size} {resident} 0 0 0 {data} 0\n").into()
            }
            ProcessFile::Status => self.status_lines(id, &thread),
        })
    }

    /// The mappings to show. The stack's reserve is left out, since Linux has no mapping there.
    fn shown(&self) -> impl Iterator<Item = &Mapping> {
        let reserve = self.group.layout.stack_reserve..self.group.layout.stack.start;
        self.memory
            .mappings()
            .iter()
            .filter(move |it| !(it.rights.is_empty() && reserve.contains(&(it.range.end - 1))))
    }

    /// The bytes that are mapped, writable, and resident.
    fn sizes(&self) -> [u64; 3] {
        let usage = self.group.usage.measured();
        let hosts = self.hosts_field("statm", |text| text.split(' ').nth(1));
        let resident =
            hosts.map_or(usage.peak_memory, |pages| pages * PAGE + usage.in_other_process);
        [self.shown().map(Mapping::len).sum(), self.shown().map(Mapping::charge).sum(), resident]
    }

    fn hosts_field(&self, file: &str, pick: fn(&str) -> Option<&str>) -> Option<u64> {
        let text = read_hosts(&self.files.grants.host_root, &Path::new("/proc/self").join(file));
        pick(&text.ok()?)?.parse().ok()
    }

    fn maps_line(&self, mapping: &Mapping) -> Vec<u8> {
        let (layout, grants, range) = (&self.group.layout, &self.files.grants, &mapping.range);
        let path = match &mapping.backing {
            Backing::Sealed(file) => {
                Some(file.path.to_path_buf()).filter(|path| path.is_absolute())
            }
            Backing::File(file) | Backing::SharedFile { file, .. } => {
                let is_known = |path: &_| {
                    grants.granted(path).is_some() || grants.distribution().has_end_of(path)
                };
                kernels_name(&grants.host_root, file).ok().filter(|path| is_known(path.as_path()))
            }
            Backing::Zeros | Backing::Region(_) => None,
        };
        let stat = |path: &Path| {
            rustix::fs::statat(&grants.host_root, &*relative(path), rustix::fs::AtFlags::empty())
                .ok()
        };
        let (device, inode) =
            path.as_deref().and_then(stat).map_or((0, 0), |it| (it.st_dev, it.st_ino));
        let name = match &path {
            Some(path) => path.as_os_str().as_bytes(),
            None if layout.stack.contains(&range.start) => b"[stack]",
            None if range.contains(&layout.heap.start) => b"[heap]",
            None => b"",
        };
        let rights = [(Rights::READ, 'r'), (Rights::WRITE, 'w'), (Rights::EXEC, 'x')];
        let rights = String::from_iter(
            rights.map(|(it, sign)| if mapping.rights.contains(it) { sign } else { '-' }),
        );
        let start = format!(
            "{:08x}-{:08x} {rights}{} {:08x} {:02x}:{:02x} {inode} ",
            range.start,
            range.end,
            if mapping.looks_shared() { 's' } else { 'p' },
            if path.is_some() { mapping.offset } else { 0 },
            rustix::fs::major(device),
            rustix::fs::minor(device),
        );
        let width = if name.is_empty() { 0 } else { NAME_COLUMN };
        let name = name.split(|&byte| byte == b'\n').collect::<Vec<_>>().join(&b"\\012"[..]);
        [format!("{start:width$}").as_bytes(), &name, b"\n"].concat()
    }

    fn limits(&self) -> String {
        let line = |name: &str, [soft, hard]: [&str; 2], unit| {
            format!("{name:25} {soft:20} {hard:20} {unit:10}\n")
        };
        let mut text = line("Limit", ["Soft Limit", "Hard Limit"], "Units");
        for ((name, unit), limits) in RESOURCES.into_iter().zip(self.group.limits.all()) {
            let [soft, hard] = limits.map(|it| {
                if it == libc::RLIM_INFINITY { "unlimited".into() } else { it.to_string() }
            });
            text += &line(&format!("Max {name}"), [&soft, &hard], unit);
        }
        text
    }

    fn stat_line(&mut self, id: u32, thread: &Thread) -> Vec<u8> {
        let is_whole = id == self.group.id();
        let ([size, _, resident], layout) = (self.sizes(), &self.group.layout);
        let [group, session] = self.group.kin.group_and_session().map(u64::from);
        let niceness = rustix::process::getpriority_process(None).unwrap_or(0);
        let started = self.hosts_field("stat", |text| text.rsplit(") ").next()?.split(' ').nth(19));
        // The fields by their numbers in proc(5). The rest are zero.
        let mut fields = [0; STAT_FIELDS + 1];
        for (number, value) in [
            (4, self.group.kin.parent().into()),
            (5, group),
            (6, session),
            (
                14,
                ticks(if is_whole {
                    self.group.usage.measured().cpu_time
                } else {
                    thread.cpu_time()
                }),
            ),
            (18, (20 + niceness) as u64),
            (19, niceness as u64),
            (20, self.group.threads.len() as u64),
            (22, started.unwrap_or(0)),
            (23, size),
            (24, resident / PAGE),
            (28, layout.auxiliary_vector.start),
            (47, layout.heap.start),
            (48, layout.arguments.start),
            (49, layout.arguments.end),
            (50, layout.environment.start),
            (51, layout.environment.end),
        ] {
            fields[number] = value as i64;
        }
        let rest = fields[4..].iter().map(i64::to_string).collect::<Vec<_>>().join(" ");
        [format!("{id} (").as_bytes(), thread.name.text(), format!(") R {rest}\n").as_bytes()]
            .concat()
    }

    fn status_lines(&mut self, id: u32, thread: &Thread) -> Vec<u8> {
        let (own, [size, data, resident]) = (self.group.id(), self.sizes());
        let (process, stack) = (&self.group, &self.group.layout.stack);
        let ids =
            |real: u32, effective: u32| format!("{real}\t{effective}\t{effective}\t{effective}");
        let (kilobytes, signals) =
            (|bytes: u64| format!("{:8} kB", bytes >> 10), |set: u64| format!("{set:016x}"));
        let groups =
            getgroups().unwrap_or_default().into_iter().map(|it| format!("{} ", it.as_raw()));
        let locked = self.shown().filter(|it| it.traits.is_locked).map(Mapping::len).sum();
        let ([pending, shared], [ignored, caught]) =
            (process.waiting_for(thread), process.signals.dispositions());
        let lines = [
            ("Name", thread.name.text().escape_ascii().to_string()),
            ("Umask", format!("{:04o}", self.files.umask())),
            ("State", "R (running)".into()),
            ("Tgid", own.to_string()),
            ("Pid", id.to_string()),
            ("PPid", process.kin.parent().to_string()),
            ("TracerPid", "0".into()),
            ("Uid", ids(getuid().as_raw(), geteuid().as_raw())),
            ("Gid", ids(getgid().as_raw(), getegid().as_raw())),
            ("FDSize", self.table().end().next_multiple_of(64).to_string()),
            ("Groups", groups.collect()),
            ("VmSize", kilobytes(size)),
            ("VmLck", kilobytes(locked)),
            ("VmHWM", kilobytes(process.usage.measured().peak_memory.max(resident))),
            ("VmRSS", kilobytes(resident)),
            ("VmData", kilobytes(data.saturating_sub(stack.end - stack.start))),
            ("VmStk", kilobytes(stack.end - stack.start)),
            ("Threads", process.threads.len().to_string()),
            ("SigPnd", signals(pending)),
            ("ShdPnd", signals(shared)),
            ("SigBlk", signals(thread.signals.blocked())),
            ("SigIgn", signals(ignored)),
            ("SigCgt", signals(caught)),
            ("NoNewPrivs", "1".into()),
            ("Cpus_allowed", cpu::as_mask(self.group.affinity_of(thread), self.group.cpus)),
            ("Cpus_allowed_list", cpu::as_list(self.group.affinity_of(thread))),
        ];
        lines
            .into_iter()
            .flat_map(|(key, value)| format!("{key}:\t{value}\n").into_bytes())
            .collect()
    }
}

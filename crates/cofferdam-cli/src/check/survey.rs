//! What a library's file shows of the things that it may do.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use object::Object;
use object::read::elf::ElfFile64;

type Elf<'a> = ElfFile64<'a, object::LittleEndian>;

/// Something that a policy may refuse, and the C library's functions that ask for it.
pub struct Need {
    pub what: &'static str,
    pub advice: &'static str,
    functions: &'static str,
}

const NO_GRANT: &str = "no grant allows it";

const NEEDS: [Need; 7] = [
    Need {
        what: "open files",
        advice: "grant them with --read or --write",
        functions: "open openat fopen freopen creat opendir scandir glob mkdir unlink rename remove",
    },
    Need {
        what: "make temporary files",
        advice: "give it a scratch directory",
        functions: "tmpfile mkstemp mkostemp mkstemps mkdtemp",
    },
    Need {
        what: "load more code",
        advice: "grant it with --read",
        functions: "dlopen dlmopen iconv_open",
    },
    Need {
        what: "read variables",
        advice: "pass them with --env",
        functions: "getenv secure_getenv",
    },
    Need {
        what: "use the network",
        advice: "only --dangerously-allow-all allows it",
        functions: "socket connect bind getaddrinfo gethostbyname",
    },
    Need {
        what: "start processes",
        advice: "allow it with --max-processes",
        functions: "fork vfork system popen daemon posix_spawn posix_spawnp execl execlp execv \
                    execve execvp",
    },
    Need {
        what: "lock or share memory",
        advice: NO_GRANT,
        functions: "mlock mlockall memfd_create shm_open shmget",
    },
];

#[derive(Default)]
pub struct Survey {
    /// Each thing that the library may ask for, with the functions that it imports to do so.
    pub needs: Vec<(&'static Need, BTreeSet<String>)>,
    /// The instructions that the translate engine refuses, and where they are.
    pub instructions: BTreeMap<String, Vec<u64>>,
}

impl Survey {
    pub fn of(path: &Path) -> Result<Self, String> {
        let unreadable = |cause: &dyn std::fmt::Display| format!("cannot read {path:?}: {cause}");
        let bytes = std::fs::read(path).map_err(|cause| unreadable(&cause))?;
        let file = Elf::parse(&bytes).map_err(|cause| unreadable(&cause))?;
        Ok(Self { needs: needs(&file), instructions: instructions(&file) })
    }
}

fn needs(file: &Elf) -> Vec<(&'static Need, BTreeSet<String>)> {
    let imports = file.imports().unwrap_or_default();
    let imports: BTreeSet<_> = imports.iter().flat_map(|it| str::from_utf8(it.name())).collect();
    // As in `fopen64`, and the fortified `__open_2`.
    let plain = |name: &str| name.trim_start_matches('_').trim_end_matches("_2").replace("64", "");
    let used = |need: &Need| -> BTreeSet<_> {
        let is_listed = |name: &String| need.functions.split(' ').any(|each| each == name);
        imports.iter().map(|name| plain(name)).filter(is_listed).collect()
    };
    NEEDS.iter().map(|need| (need, used(need))).filter(|(_, used)| !used.is_empty()).collect()
}

/// The scan looks only inside the functions that the unwinding tables list, since data may lie
/// between.
#[cfg(target_arch = "x86_64")]
fn instructions(file: &Elf) -> BTreeMap<String, Vec<u64>> {
    use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
    use object::{ObjectSection, ObjectSegment};

    let mut found = BTreeMap::<_, Vec<_>>::new();
    let Some(section) = file.section_by_name(".eh_frame") else { return found };
    let bases = BaseAddresses::default().set_eh_frame(section.address());
    let table = EhFrame::new(section.data().unwrap_or_default(), gimli::LittleEndian);
    let (mut entries, mut functions) = (table.entries(&bases), BTreeMap::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(entry) = entry {
            let function = entry.parse(EhFrame::cie_from_offset);
            functions.extend(function.map(|it| (it.initial_address(), it.len())));
        }
    }
    let mut end = 0;
    for (start, length) in functions {
        // Entries that overlap could otherwise make the work endless.
        let mut segments = file.segments().filter(|_| start >= end);
        let Some(bytes) = segments.find_map(|it| it.data_range(start, length).ok()?) else {
            continue;
        };
        for (offset, name) in (cofferdam_translate::Code { start: 0, bytes }).refused() {
            found.entry(name).or_default().push(start.wrapping_add(offset.into()));
        }
        end = start.saturating_add(length);
    }
    found
}

#[cfg(not(target_arch = "x86_64"))]
fn instructions(_: &Elf) -> BTreeMap<String, Vec<u64>> {
    BTreeMap::new()
}

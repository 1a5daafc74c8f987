//! The table of options.

use crate::Kind;

/// One option: a row of [`TABLE`].
#[derive(Debug)]
pub struct Spec {
    /// The option's identity in code.
    pub key: Key,
    /// The option's name: its key in policy files, and its name in Python and in `#[sandbox]`.
    pub name: &'static str,
    /// The type of its values.
    pub kind: Kind,
    /// Its value in a new policy, as text. `None` means off, empty or unlimited.
    pub default: Option<&'static str>,
    /// One line about it, in which "it" is the guest.
    pub help: &'static str,
    /// What a domain within another may have.
    pub nesting: Nesting,
    /// The method of `Policy` that sets it.
    pub method: Option<&'static str>,
    /// True if C sets it with `cofferdam_policy_` and the method's name.
    pub in_c: bool,
    /// True if policy files have it.
    pub in_files: bool,
    /// True if it is a keyword argument of Python's `CDLL`.
    pub in_python: bool,
    /// True if `#[sandbox]` takes it.
    pub in_attribute: bool,
    /// Its flag on the command line, without the dashes.
    pub flag: Option<&'static str>,
}

/// What an option may be in an *inner* domain: one that a guest makes, is given, or calls without
/// having listed it. The guest's own domain is the *outer* one.
///
/// Each text says what the outer guest lacks, when the rule is broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nesting {
    /// The inner domain may have this flag only if the outer one has it.
    Grant(&'static str),
    /// The inner limit may be no higher. In a policy that a guest writes, it is lowered to fit.
    Limit(&'static str),
    /// The inner limit may be anything, since the outer one holds during a nested call too. In a
    /// policy that a guest writes, it is lowered all the same.
    SharedLimit,
    /// The option gives a guest nothing. A policy that a guest writes inherits it.
    Precaution,
    /// The nesting check has code for this option, and refuses every policy if it has none.
    Custom,
}

/// Defines [`Key`] and [`TABLE`]. A row has the key, name, kind, default, nesting rule, interfaces
/// and help. `rust` and `shell` take a spelling, where that is not the name.
macro_rules! table {
    ($(
        $key:ident $name:literal: $kind:ident $(= $default:literal)?, $nesting:expr,
        [$($interface:ident $(= $spelling:literal)?),*], $help:literal;
    )*) => {
        /// An option. Its [`Spec`] says the rest.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Key {
            $(#[doc = $help] $key,)*
        }

        /// Every option.
        pub const TABLE: &[Spec] = &[$({
            use Nesting::*;
            let mut spec = Spec {
                key: Key::$key,
                name: $name,
                kind: Kind::$kind,
                default: None,
                help: $help,
                nesting: $nesting,
                method: None,
                in_c: false,
                in_files: false,
                in_python: false,
                in_attribute: false,
                flag: None,
            };
            $(spec.default = Some($default);)?
            $(table!(@ spec $interface $($spelling)? $name);)*
            spec
        }),*];
    };
    (@ $spec:ident rust $spelling:literal $($name:literal)?) => { $spec.method = Some($spelling) };
    (@ $spec:ident shell $spelling:literal $($name:literal)?) => { $spec.flag = Some($spelling) };
    (@ $spec:ident c $name:literal) => { $spec.in_c = true };
    (@ $spec:ident file $name:literal) => { $spec.in_files = true };
    (@ $spec:ident python $name:literal) => { $spec.in_python = true };
    (@ $spec:ident attribute $name:literal) => { $spec.in_attribute = true };
}

table! {
    Engine "engine": Engine = "auto", Custom,
        [rust, c, file, python, attribute, shell],
        "How it is confined";
    Read "read": Paths, Custom,
        [rust, c, file, python, attribute, shell],
        "Let it read a file, or a directory and all below it";
    Write "write": Paths, Custom,
        [rust, c, file, python, attribute, shell],
        "Let it also create, change and remove files there";
    Hide "hide": Paths, Custom,
        [rust, c, file, python, attribute, shell],
        "Have a path read as missing, with no error. The most specific path wins";
    Presets "presets": Presets, Custom,
        [rust = "preset", c, file, python, attribute, shell = "preset"],
        "Let it read a usual set of files";
    Descriptor "descriptor": Object, Custom,
        [rust, c],
        "Give it an open file";
    DiscardOutput "discard_output": Flag, Custom,
        [rust, c, file, python],
        "Keep its standard output and error from the host's";
    ScratchDirectory "scratch_directory": Flag, Grant("it has no scratch directory"),
        [rust, c, file, shell = "scratch"],
        "Give it an empty /tmp of its own, which is removed afterwards";
    AllowAll "dangerously_allow_all_files_and_network": Flag, Grant("it may not use the network"),
        [rust, c, file, shell = "dangerously-allow-all"],
        "Let it use every file and the network: this contains crashes, not attackers";
    Env "env": Variables, Custom,
        [rust, c, file, python, shell],
        "Set a variable, or pass on the value that it has here";
    PassEnv "pass_env": VariableNames, Custom,
        [file],
        "Pass on the value that a variable has in the host";
    Timeout "timeout": Time, SharedLimit,
        [rust, c, file, python, attribute, shell],
        "End it after this much wall time, such as 2s or 500ms";
    Memory "memory": Size, SharedLimit,
        [rust, c, file, python, attribute, shell],
        "Limit its writable memory to this much, such as 256M";
    Stack "stack": Size = "8 MiB", SharedLimit,
        [rust, c, file, attribute],
        "Give it a stack of this size";
    MaxMappings "max_mappings": Count = "4096", Limit("it may have fewer mappings"),
        [rust, c, file],
        "Limit the number of its mappings";
    MaxDescriptors "max_descriptors": Count = "256", Limit("it may have fewer descriptors"),
        [rust, c, file],
        "Limit the number of its open descriptors";
    MaxThreads "max_threads": Count = "256", Limit("it may have fewer threads"),
        [rust, c, file],
        "Limit the number of its threads, the first included";
    MaxProcesses "max_processes": Count, Custom,
        [rust, c, file, python, attribute, shell = "max-processes"],
        "Limit the number of its processes, the first included: 128 for a program, 1 for a library";
    Cpus "cpus": Count, Custom,
        [rust, c, file, python, attribute, shell],
        "Run up to this many of its threads at once: all CPUs for a program, 1 for a library";
    FaultBudget "fault_budget": Budget, Custom,
        [rust, c, file],
        "Reload it, or refuse calls, once it has crashed too often";
    Private "private": Flag, Custom,
        [rust, c, file],
        "Close its memory to the host too";
    AllowSwap "allow_swap": Flag, Custom,
        [rust, c, file],
        "Let its memory be swapped out, though it is private";
    CheckReturnAddresses "check_return_addresses": Flag, Precaution,
        [rust, c, file, python],
        "Under the translate engine, end it if it returns to a changed address";
    ExecuteOnlyCode "execute_only_code": Flag, Precaution,
        [rust, c, file],
        "Let it run the code of its files, and not read it";
    StrictInspection "strict_inspection": Flag, Precaution,
        [rust, c, file],
        "Under the keys engine, refuse to run it if its code could change its own rights";
    ReadHostMemory "dangerously_allow_reading_host_memory": Flag,
        Grant("it may not read the host's memory"),
        [rust, c, file],
        "Under the keys engine, let it read all of the host's ordinary memory";
    CoreDirectory "core_directory": Directory, Custom,
        [rust, c, file, python, attribute, shell = "core-directory"],
        "Write a core file of it to this directory when it crashes or hangs";
    RecordedBy "recorded_by": Object, Custom,
        [rust],
        "Note which of its grants it uses";
}

impl Key {
    /// The option's row in [`TABLE`].
    pub fn spec(self) -> &'static Spec {
        &TABLE[self as usize]
    }
}

impl Spec {
    /// The option with this [`name`](Self::name).
    pub fn named(name: &str) -> Option<&'static Self> {
        TABLE.iter().find(|spec| spec.name == name)
    }
}

//! Why code may not run.

use std::fmt;

/// A broken rule, and where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    /// The offset in the cache of the instruction, entry or patch.
    pub offset: u32,
    /// The rule.
    pub rule: Rule,
}

/// The [rules](crate#the-rules) that verified code obeys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "`Display` describes each")]
pub enum Rule {
    Known,
    Memory,
    Cell,
    StackPointer,
    PrivateStack,
    Balance,
    Flags,
    String,
    BitOffset,
    Components,
    X87,
    Indirect,
    Target,
    End,
    Patch,
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = match self.rule {
            Rule::Known => "an instruction that is not on the verifier's list",
            Rule::Memory => "a memory operand that is not confined to the slot",
            Rule::Cell => "an access to a cell that is the host's",
            Rule::StackPointer => "a use of the real stack pointer",
            Rule::PrivateStack => "an access to the private stack outside its free part",
            Rule::Balance => "a push or pop that is not one of a pair",
            Rule::Flags => "a popf that could set system flags",
            Rule::String => "a string instruction whose pointers may be outside the slot",
            Rule::BitOffset => "a bit offset that may reach past its operand",
            Rule::Components => "an xsave or xrstor that may touch the host's components",
            Rule::X87 => "an x87 or MMX instruction before the state is claimed",
            Rule::Indirect => "an indirect branch to an unchecked address",
            Rule::Target => "a way into the middle of an instruction or a guarded sequence",
            Rule::End => "code that runs off its end",
            Rule::Patch => "a patch to something other than an aligned branch displacement",
        };
        write!(f, "{what}, at offset {:#x}", self.offset)
    }
}

impl std::error::Error for Refusal {}

//! The allow-list. Anything that it does not name becomes a trap.

use iced_x86::{CpuidFeature, Instruction, Mnemonic, OpKind, Register};

pub(crate) fn is_allowed(instruction: &Instruction) -> bool {
    let features = instruction.cpuid_features();
    (is_general(instruction.mnemonic()) || features.iter().copied().all(is_computation))
        && instruction.segment_prefix() != Register::GS
        && (0..instruction.op_count()).all(|operand| is_plain(instruction, operand))
}

/// Hints, which a translation leaves out. Without shadow stacks, `rdssp` is one too.
pub(crate) fn is_hint(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Nop | Reservednop
            | Endbr32
            | Endbr64
            | Rdsspd
            | Rdsspq
            | Cldemote
            | Prefetchit0
            | Prefetchit1
    )
}

/// True if the instruction uses the x87 state, which MMX shares.
pub(crate) fn uses_x87(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    let by_feature = |feature| matches!(feature, &(FPU | FPU287 | FPU387 | MMX | FXSR));
    instruction.cpuid_features().iter().any(by_feature)
        || instruction.mnemonic() == Mnemonic::Wait
        || is_xsave(instruction)
        || (0..instruction.op_count()).any(|operand| instruction.op_register(operand).is_mm())
}

pub(crate) fn uses_mxcsr(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(instruction.mnemonic(), Ldmxcsr | Stmxcsr | Vldmxcsr | Vstmxcsr)
}

pub(crate) fn is_xsave(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    matches!(
        instruction.mnemonic(),
        Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64
    )
}

/// No segment, control or debug register, no far branch, and no 32-bit string pointer.
fn is_plain(instruction: &Instruction, operand: u32) -> bool {
    use OpKind::*;
    match instruction.op_kind(operand) {
        Register => {
            let register = instruction.op_register(operand);
            register.is_gpr()
                || register.is_vector_register()
                || register.is_k()
                || register.is_st()
                || register.is_mm()
        }
        MemorySegRSI | MemorySegRDI => !instruction.has_segment_prefix(),
        Memory | MemoryESRDI | NearBranch64 => true,
        Immediate8 | Immediate8_2nd | Immediate16 | Immediate32 | Immediate64 => true,
        Immediate8to16 | Immediate8to32 | Immediate8to64 | Immediate32to64 => true,
        _ => false,
    }
}

/// Instructions named one by one, because their feature holds others that are not safe.
#[rustfmt::skip]
fn is_general(mnemonic: Mnemonic) -> bool {
    use Mnemonic::*;
    matches!(
        mnemonic,
        Adc | Add | And | Cmp | Dec | Div | Idiv | Imul | Inc | Mul | Neg | Not | Or | Sbb | Sub
        | Test | Xor | Rcl | Rcr | Rol | Ror | Sal | Sar | Shl | Shld | Shr | Shrd
        | Bsf | Bsr | Bswap | Bt | Btc | Btr | Bts
        | Cbw | Cdq | Cdqe | Cqo | Cwd | Cwde | Lea | Mov | Movsx | Movsxd | Movzx
        | Cmpxchg | Xadd | Xchg | Xlatb
        | Seta | Setae | Setb | Setbe | Sete | Setg | Setge | Setl | Setle | Setne | Setno | Setnp
        | Setns | Seto | Setp | Sets
        | Clc | Cld | Cmc | Lahf | Sahf | Stc | Std | Wait
        | Cmpsb | Cmpsw | Cmpsd | Cmpsq | Lodsb | Lodsw | Lodsd | Lodsq | Movsb | Movsw | Movsd
        | Movsq | Scasb | Scasw | Scasd | Scasq | Stosb | Stosw | Stosd | Stosq
        | Enter | Leave | Pop | Popfq | Push | Pushfq
        | Ja | Jae | Jb | Jbe | Je | Jg | Jge | Jl | Jle | Jne | Jno | Jnp | Jns | Jo | Jp | Js
        | Jecxz | Jrcxz | Loop | Loope | Loopne | Jmp | Call | Ret
        | Xsave | Xsave64 | Xsavec | Xsavec64 | Xsaveopt | Xsaveopt64 | Xrstor | Xrstor64
    )
}

/// Extensions whose every instruction only computes, on the operands that it names.
#[rustfmt::skip]
fn is_computation(feature: CpuidFeature) -> bool {
    use CpuidFeature::*;
    matches!(
        feature,
        FPU | FPU287 | FPU387 | MMX | FXSR | CMOV | CX8 | CMPXCHG16B | MOVBE | PAUSE | SERIALIZE
        | ADX | BMI1 | BMI2 | LZCNT | POPCNT | TBM
        | CLFSH | CLFLUSHOPT | CLWB | PREFETCHW | TSC | RDTSCP | RDPID | RDRAND | RDSEED
        | SSE | SSE2 | SSE3 | SSSE3 | SSE4_1 | SSE4_2 | SSE4A
        | AVX | AVX2 | F16C | FMA | FMA4 | XOP
        | AVX_IFMA | AVX_NE_CONVERT | AVX_VNNI | AVX_VNNI_INT8 | AVX_VNNI_INT16
        | AES | GFNI | PCLMULQDQ | SHA | SHA512 | SM3 | SM4 | VAES | VPCLMULQDQ
        | AVX512F | AVX512BW | AVX512CD | AVX512DQ | AVX512VL | AVX512_BF16 | AVX512_BITALG
        | AVX512_FP16 | AVX512_IFMA | AVX512_VBMI | AVX512_VBMI2 | AVX512_VNNI
        | AVX512_VP2INTERSECT | AVX512_VPOPCNTDQ
    )
}

// What is certain about an address, even in a program that has a bug.
//
// LLVM's own analyses assume that no index is out of bounds and that no signed sum overflows,
// which is just what an attacker breaks. These rest on the widths of values alone.
#include <llvm/IR/ConstantRange.h>
#include <llvm/IR/GetElementPtrTypeIterator.h>

#include "pass.h"

namespace cofferdam {
namespace {

constexpr unsigned MaxRangeDepth = 6;

ConstantRange rangeOf(const Value *value, unsigned depth = 0) {
    if (auto *constant = dyn_cast<ConstantInt>(value))
        return constant->getValue();
    unsigned width = value->getType()->getIntegerBitWidth();
    auto *instruction = dyn_cast<Instruction>(value);
    if (!instruction || depth == MaxRangeDepth)
        return ConstantRange::getFull(width);
    auto operand = [&](unsigned index) { return rangeOf(instruction->getOperand(index), depth + 1); };
    switch (instruction->getOpcode()) {
    case Instruction::ZExt:
        return operand(0).zeroExtend(width);
    case Instruction::SExt:
        return operand(0).signExtend(width);
    case Instruction::Select:
        return operand(1).unionWith(operand(2));
    case Instruction::Shl:
    case Instruction::LShr:
    case Instruction::AShr:
        if (!isa<ConstantInt>(instruction->getOperand(1)))
            return ConstantRange::getFull(width);
        [[fallthrough]];
    case Instruction::Add:
    case Instruction::Sub:
    case Instruction::Mul:
    case Instruction::And:
        return operand(0).binaryOp(cast<BinaryOperator>(instruction)->getOpcode(), operand(1));
    default:
        return ConstantRange::getFull(width);
    }
}

/// The most that the step can move a pointer, in either direction.
uint64_t strideOf(const GEPOperator &step, const DataLayout &layout) {
    uint64_t stride = 0;
    for (auto index = gep_type_begin(step); index != gep_type_end(step); ++index) {
        if (StructType *type = index.getStructTypeOrNull()) {
            stride = SaturatingAdd(stride, layout.getStructLayout(type)->getSizeInBytes());
            continue;
        }
        ConstantRange range = rangeOf(index.getOperand()).sextOrTrunc(64);
        uint64_t most = std::max(range.getSignedMin().abs().getZExtValue(), range.getSignedMax().abs().getZExtValue());
        stride = SaturatingMultiplyAdd<uint64_t>(most, layout.getTypeAllocSize(index.getIndexedType()), stride);
    }
    return stride;
}

/// True if all uses are accesses at constant offsets within `size`. SafeStack keeps such a
/// variable on the safe stack.
bool staysInBounds(Value *pointer, int64_t offset, uint64_t size, const DataLayout &layout) {
    return all_of(pointer->uses(), [&](Use &use) {
        auto *user = cast<Instruction>(use.getUser());
        APInt step(64, 0);
        auto *element = dyn_cast<GetElementPtrInst>(user);
        if (isa<BitCastInst>(user) || (element && element->accumulateConstantOffset(layout, step)))
            return staysInBounds(user, offset + step.getSExtValue(), size, layout);
        if (isa<CallBase>(user) && !isa<MemIntrinsic>(user))
            return user->isLifetimeStartOrEnd();
        return !isa<AtomicRMWInst, AtomicCmpXchgInst>(user) && any_of(accessesOf(*user), [&](const Access &access) {
            auto *length = dyn_cast_or_null<ConstantInt>(access.length);
            return access.pointer == &use && length && offset >= 0 &&
                   SaturatingAdd<uint64_t>(offset, length->getZExtValue()) <= size;
        });
    });
}

} // namespace

Value *baseOf(Value *pointer, const DataLayout &layout) {
    for (uint64_t distance = 0;;) {
        if (auto *step = dyn_cast<GEPOperator>(pointer)) {
            distance = SaturatingAdd(distance, strideOf(*step, layout));
            if (distance > Reach)
                return pointer;
        } else if (!isa<BitCastOperator>(pointer)) {
            return pointer;
        }
        pointer = cast<User>(pointer)->getOperand(0);
    }
}

bool isFixedBase(Value *base, const DataLayout &layout, bool onSafeStack) {
    // A thread-local variable's address is computed from writable memory.
    if (auto *global = dyn_cast<GlobalValue>(base))
        return !global->isThreadLocal();
    uint64_t size = 0;
    if (auto *local = dyn_cast<AllocaInst>(base); local && local->isStaticAlloca())
        size = *local->getAllocationSizeInBits(layout) / 8;
    else if (auto *argument = dyn_cast<Argument>(base); argument && argument->hasByValAttr())
        size = layout.getTypeStoreSize(argument->getParamByValType());
    else
        return isa<ConstantPointerNull>(base);
    // So is the address of a variable on the unsafe stack. Checking one makes its address escape,
    // so SafeStack never leaves a checked variable on the safe stack.
    return !onSafeStack || staysInBounds(base, 0, size, layout);
}

} // namespace cofferdam

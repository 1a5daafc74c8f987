// The code of a check.
//
// Ordinary addresses are above the zone, so one comparison passes them, off the path of the
// access. Forcing an address's bits would delay each load, and break a program with low addresses.
//
// It is assembly, so it splits no block, and its bound is never in a register that a callee could
// save. It enters the runtime as if by a call from its own place, which an unwinder can follow.
#include "pass.h"

namespace cofferdam {
namespace {

/// If the first value is in the zone, steps over the red zone, runs `prepare` and enters the runtime.
void emitTest(IRBuilder<> &builder, const Twine &prepare, const Twine &entry, StringRef constraints,
              ArrayRef<Value *> values) {
    SmallVector<Value *> operands = {readOnlyWord(builder, ZONE_END), readOnlyWord(builder, ZONE)};
    // A pointer in another address space may be narrower.
    for (Value *value : values)
        operands.push_back(value->getType()->isPointerTy() && value->getType()->getPointerAddressSpace()
                               ? builder.CreatePtrToInt(value, builder.getInt64Ty())
                               : value);
    SmallVector<Type *> types;
    for (Value *operand : operands)
        types.push_back(operand->getType());
    std::string text = ("cmpq $0, $2; jb 1f; 2: .subsection 1; 1: cmpq $1, $2; jb 2b; leaq -128(%rsp), %rsp;" +
                        prepare + "; leaq 2b(%rip), %rax; pushq %rax; jmpq *__cofferdam_" + entry + "@GOTPCREL(%rip); .previous")
                           .str();
    auto *type = FunctionType::get(builder.getVoidTy(), types, false);
    CallInst *call = builder.CreateCall(InlineAsm::get(type, text, ("*m,*m," + constraints + ",~{flags}").str(), true), operands);
    call->setDoesNotThrow();
    for (unsigned index : {0, 1})
        call->addParamAttr(index, Attribute::get(builder.getContext(), Attribute::ElementType, builder.getInt64Ty()));
}

} // namespace

void emitCheck(Instruction *before, Value *base, bool writes) {
    IRBuilder<> builder(before);
    emitTest(builder, "movq $2, %rdi", writes ? "stop_write" : "stop_read", "r", base);
}

void emitStackCheck(Instruction *before, Value *base, int64_t offset, Value *size, bool writes) {
    IRBuilder<> builder(before);
    // foreign_frames.c reads this frame.
    emitTest(builder, "pushq $5; pushq $4; pushq $2; addq $3, (%rsp); pushq %rax", "check_stack",
             "r,n,er,n", {base, builder.getInt64(offset), size, builder.getInt64(writes)});
}

Value *firstInZone(IRBuilder<> &builder, Value *address, Value *size) {
    Value *offset = builder.CreateSub(address, builder.getInt64(ZONE));
    Value *runsIn = builder.CreateICmpULT(builder.CreateNeg(offset), size);
    Value *startsIn = builder.CreateICmpULT(offset, builder.getInt64(ZONE_END - ZONE));
    Value *first = builder.CreateSelect(builder.CreateAnd(runsIn, builder.CreateNot(startsIn)), builder.getInt64(ZONE), address);
    return builder.CreateSelect(builder.CreateIsNull(size), builder.getInt64(ZONE_END), first);
}

Value *isBelowZoneEnd(IRBuilder<> &builder, Value *address) {
    Constant *end = readOnlyWord(builder, ZONE_END);
    return builder.CreateICmpULT(address, builder.CreateLoad(builder.getInt64Ty(), end, true));
}

} // namespace cofferdam

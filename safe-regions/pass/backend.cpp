// Code is generated after the checks and switches are placed, on the assumption that the program
// has no bug. This takes away the freedoms by which an access could then escape them.
#include <llvm/Analysis/ValueTracking.h>

#include "pass.h"

namespace cofferdam {
namespace {

template <typename Test> bool mayBeInGlobal(const Value *pointer, Test test) {
    SmallVector<const Value *> objects;
    getUnderlyingObjects(pointer, objects, nullptr, 0);
    return any_of(objects, [&](const Value *object) {
        auto *global = dyn_cast<GlobalValue>(object);
        auto *variable = dyn_cast_or_null<GlobalVariable>(global ? global->getAliaseeObject() : nullptr);
        return variable && test(*variable);
    });
}

/// A thread-local address may be checked as the sum of a writable word, and then used through %fs.
/// A read of a constant may be moved to where the regions are open.
void pinAddress(const Access &access, technique technique) {
    const DataLayout &layout = access.instruction()->getModule()->getDataLayout();
    Value *pointer = *access.pointer, *base = baseOf(pointer, layout);
    if (!pointer->getType()->isPointerTy() || isa<GlobalValue>(base))
        return;
    if (mayBeInGlobal(base, [&](auto &it) { return isSwitching(technique) ? it.isConstant() : it.isThreadLocal(); })) {
        IRBuilder<> builder(access.instruction());
        access.pointer->set(opaque(builder, pointer));
    }
}

/// A jump table has no bound if the default cannot be reached.
void boundTable(SwitchInst &choice) {
    Instruction *first = choice.getDefaultDest()->getFirstNonPHIOrDbg();
    if (isa<UnreachableInst>(first) && choice.getCondition()->getType()->getIntegerBitWidth() > 32)
        IRBuilder<>(first).CreateIntrinsic(Intrinsic::trap, {}, {});
}

} // namespace

CallInst *opaque(IRBuilder<> &builder, Value *pointer, Type *result) {
    auto *type = FunctionType::get(result ? result : pointer->getType(), pointer->getType(), false);
    CallInst *call = builder.CreateCall(InlineAsm::get(type, "", "=r,0", false), pointer);
    call->addFnAttr(Attribute::WillReturn);
    call->setDoesNotAccessMemory();
    call->setDoesNotThrow();
    return call;
}

void restrainBackend(Function &function, technique technique) {
    if (isSwitching(technique) && none_of(instructions(function), [](Instruction &it) { return isMarked(it); }))
        return;
    for (Instruction *instruction : instructionsOf(function)) {
        // A narrow index that is assumed not to overflow may be computed in 64 bits.
        if (isa<OverflowingBinaryOperator>(instruction) && instruction->getType()->getScalarSizeInBits() < 64)
            instruction->dropPoisonGeneratingFlags();
        if (isSwitching(technique))
            instruction->setMetadata(LLVMContext::MD_invariant_load, nullptr);
        if (auto *choice = dyn_cast<SwitchInst>(instruction))
            boundTable(*choice);
        for (const Access &access : accessesOf(*instruction))
            if (!isMarked(access))
                pinAddress(access, technique);
    }
}

void copyArgumentsByValue(Function &function) {
    const DataLayout &layout = function.getParent()->getDataLayout();
    for (Argument &argument : function.args()) {
        if (!argument.hasByValAttr() || isFixedBase(&argument, layout, true))
            continue;
        IRBuilder<> builder(&function.front().front());
        Type *type = argument.getParamByValType();
        AllocaInst *copy = builder.CreateAlloca(type);
        copy->setAlignment(std::max(copy->getAlign(), argument.getParamAlign().valueOrOne()));
        argument.replaceAllUsesWith(copy);
        builder.CreateMemCpy(copy, copy->getAlign(), &argument, argument.getParamAlign(), layout.getTypeStoreSize(type));
    }
}

} // namespace cofferdam

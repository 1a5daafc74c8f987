// A shadow stack, built on marks as any other defence would be.
//
// A return address's copy lies in the mirror, at a place that depends only on where the original
// is. So there is no pointer to protect, and threads, signals, longjmp, exceptions and coroutines
// need no bookkeeping.
#include "pass.h"

namespace cofferdam {
namespace {

/// A word near the return address, and its copy.
struct Shadowed {
    Value *original, *copy;
};

/// As assembly, the sum is made afresh at each use, and is never saved where an attacker could change it.
Shadowed shadowed(IRBuilder<> &builder, int index) {
    Type *word = builder.getInt64Ty(), *pointer = word->getPointerTo();
    Value *slot = builder.CreateIntrinsic(Intrinsic::addressofreturnaddress, pointer, {});
    Value *original = builder.CreateGEP(word, slot, builder.getInt64(index));
    auto *type = FunctionType::get(pointer, {pointer, pointer, pointer}, false);
    CallInst *copy = builder.CreateCall(
        InlineAsm::get(type, "leaq $1, $0; andq $2, $0; addq $3, $0", "=&r,*m,*m,*m,~{flags}", true),
        {original, readOnlyWord(builder, MIRROR_PERIOD - 8), readOnlyWord(builder, MIRROR_BASE)});
    for (unsigned operand : {0, 1, 2})
        copy->addParamAttr(operand, Attribute::get(builder.getContext(), Attribute::ElementType, word));
    return {original, copy};
}

} // namespace

void addShadowStack(Function &function) {
    SmallVector<Instruction *> exits;
    for (BasicBlock &block : function)
        if (auto *exit = dyn_cast<ReturnInst>(block.getTerminator()))
            exits.push_back(exitOf(*exit));
    if (exits.empty())
        return;
    // Inlined at link time, it would copy its caller's return address again, changed or not.
    function.removeFnAttr(Attribute::AlwaysInline);
    function.addFnAttr(Attribute::NoInline);

    // A forged frame pointer would make the caller check the wrong word, so it is shadowed too.
    SmallVector<int> indexes = {0};
    if (function.getFnAttribute("frame-pointer").getValueAsString() == "all")
        indexes.push_back(-1);

    for (int index : indexes) {
        IRBuilder<> builder(&function.front().front());
        Type *word = builder.getInt64Ty();
        Shadowed atEntry = shadowed(builder, index);
        mark(*builder.CreateStore(builder.CreateLoad(word, atEntry.original, true), atEntry.copy, true));

        for (Instruction *exit : exits) {
            builder.SetInsertPoint(exit);
            Shadowed atExit = shadowed(builder, index);
            LoadInst *expected = builder.CreateLoad(word, atExit.copy, true);
            mark(*expected);
            Value *found = builder.CreateLoad(word, atExit.original, true);
            enterUnlikely(builder, builder.CreateICmpNE(expected, found), false);
            callRuntime(builder, "stop_return", {})->setDoesNotReturn();
        }
    }
}

} // namespace cofferdam

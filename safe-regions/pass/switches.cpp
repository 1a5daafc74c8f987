// Switching: the regions are closed, except during marked accesses.
#include <llvm/Transforms/Utils/Local.h>

#include "pass.h"

namespace cofferdam {
namespace {

bool isPoint(const Instruction &instruction, Point point) {
    auto *call = dyn_cast<CallBase>(&instruction);
    switch (point) {
    case Point::Calls:
        return isRealCall(instruction) || isa<ReturnInst>(instruction);
    case Point::Indirect:
        return isa<IndirectBrInst>(instruction) || (call && call->isIndirectCall());
    case Point::SystemCalls:
        return call && makesSystemCall(*call);
    case Point::Allocator:
        return call && callsAllocator(*call);
    }
    llvm_unreachable("no such point");
}

/// Other keys keep their rights, so vaults and domains are not disturbed.
void switchKey(Instruction *before, bool opens) {
    IRBuilder<> builder(before);
    std::string change = opens ? "andl $$" + utostr(~PKRU_BITS) : "orl $$" + utostr(PKRU_CLOSED);
    builder.CreateCall(InlineAsm::get(FunctionType::get(builder.getVoidTy(), false),
                                      "xorl %ecx, %ecx; rdpkru; " + change + ", %eax; wrpkru",
                                      "~{eax},~{ecx},~{edx},~{flags},~{memory}", true));
}

/// True if the instruction could not reach a region that was left open for it.
bool isHarmless(Instruction &instruction) {
    if (instruction.isTerminator() || isRealCall(instruction) || isa<AllocaInst>(instruction))
        return false;
    if (!isa<LoadInst, StoreInst>(instruction))
        return !instruction.mayReadOrWriteMemory();
    const DataLayout &layout = instruction.getModule()->getDataLayout();
    return isFixedBase(baseOf(getLoadStorePointerOperand(&instruction), layout), layout, false);
}

/// Marked accesses with nothing harmful between them share one pair of switches.
void switchKeys(ArrayRef<Instruction *> marked) {
    for (size_t index = 0; index < marked.size();) {
        switchKey(marked[index], true);
        Instruction *last, *next;
        do {
            last = marked[index++];
            next = last->getNextNode();
            while (index < marked.size() && next != marked[index] && isHarmless(*next))
                next = next->getNextNode();
        } while (index < marked.size() && next == marked[index]);
        switchKey(last->getNextNode(), false);
    }
}

/// Opens what the instruction touches, or every region if that is not one known range.
void openAround(Instruction &instruction) {
    IRBuilder<> builder(&instruction);
    Value *start = builder.getInt64(HEAP), *size = builder.getInt64(HEAP_SIZE);
    Accesses accesses = accessesOf(instruction);
    erase_if(accesses, [](const Access &access) { return !isMarked(access); });
    // A lane that is off may be outside any region.
    bool isExact = !isa<CallBase>(instruction) || isa<MemIntrinsic>(instruction);
    if (isExact && accesses.size() == 1 && accesses[0].length) {
        start = *accesses[0].pointer;
        size = accesses[0].length;
    }
    callRuntime(builder, "open", {start, size});
    builder.SetInsertPoint(instruction.getNextNode());
    callRuntime(builder, "close", {start, size});
}

/// Redirects a plain load or store to a copy on the stack, so the region stays encrypted.
void accessThroughCopy(Instruction &instruction) {
    Access access = accessesOf(instruction)[0];
    Value *address = *access.pointer;
    Type *type = getLoadStoreType(&instruction);
    IRBuilder<> builder(&instruction.getFunction()->front().front());
    AllocaInst *copy = builder.CreateAlloca(type);
    copy->setAlignment(std::max(copy->getAlign(), getLoadStoreAlignment(&instruction)));
    access.pointer->set(copy);

    builder.SetInsertPoint(&instruction);
    if (access.reads)
        callRuntime(builder, "cipher_move", {copy, address, access.length});
    builder.SetInsertPoint(instruction.getNextNode());
    if (access.writes)
        callRuntime(builder, "cipher_move", {address, copy, access.length});
    builder.CreateStore(Constant::getNullValue(type), copy, true);
}

void switchCipher(Instruction &instruction) {
    if (auto *copy = dyn_cast<MemTransferInst>(&instruction)) {
        IRBuilder<> builder(copy);
        callRuntime(builder, "cipher_move", {copy->getRawDest(), copy->getRawSource(), copy->getLength()});
        copy->eraseFromParent();
    } else if (isa<LoadInst, StoreInst>(instruction) && !instruction.isAtomic()) {
        accessThroughCopy(instruction);
    } else {
        openAround(instruction);
    }
}

} // namespace

void addSwitchPoints(Function &function, ArrayRef<Point> points) {
    for (Instruction *instruction : instructionsOf(function)) {
        if (none_of(points, [&](Point point) { return isPoint(*instruction, point); }))
            continue;
        auto *exit = dyn_cast<ReturnInst>(instruction);
        IRBuilder<> builder(exit ? exitOf(*exit) : instruction);
        Type *word = builder.getInt64Ty();
        mark(*builder.CreateLoad(word, builder.CreateIntToPtr(builder.getInt64(PROBE), word->getPointerTo()), true));
    }
}

void addSwitches(Function &function, technique technique) {
    SmallVector<Instruction *> marked;
    for (Instruction *instruction : instructionsOf(function)) {
        if (!isMarked(*instruction))
            continue;
        // No memory or string function throws.
        if (auto *invoke = dyn_cast<InvokeInst>(instruction))
            instruction = changeToCall(invoke);
        auto *call = dyn_cast<CallInst>(instruction);
        if (instruction->isTerminator() || (call && call->isMustTailCall()))
            return reportError(*function.getParent(), "safe regions cannot be closed after a marked jump in '" +
                                                          function.getName() + "': move it to an unmarked function");
        marked.push_back(instruction);
    }
    if (technique == KEYS)
        return switchKeys(marked);
    for (Instruction *instruction : marked)
        technique == CIPHER ? switchCipher(*instruction) : openAround(*instruction);
}

} // namespace cofferdam

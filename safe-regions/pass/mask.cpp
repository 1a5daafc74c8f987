// Masking: no unmarked access can have an address in the zone.
//
// Ordinary addresses are above the zone, so one comparison passes them, off the path of the
// access. Forcing an address's bits would delay each load, and break a program with low addresses.
#include <llvm/ADT/BitVector.h>
#include <llvm/ADT/PostOrderIterator.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/Support/Regex.h>

#include "pass.h"

namespace cofferdam {
namespace {

/// x86's address spaces for gs, fs and ss.
constexpr unsigned FirstSegment = 256, LastSegment = 258;

struct Check {
    Access access;
    Value *base;
    /// Whether passing it shows that the base is outside the zone, and the other way round.
    bool dependsOnBaseAlone;
    bool isNeeded = true;
};

bool isShort(const Access &access) {
    auto *constant = dyn_cast_or_null<ConstantInt>(access.length);
    return !access.length || (constant && constant->getZExtValue() <= GIB);
}

/// Errs towards yes: it looks for an address in brackets, an instruction with an implicit one, or
/// an admission that memory is touched through a register.
bool mayHideAccess(const CallBase &call) {
    static const Regex suspect("[([]|\\.byte|(^|[^a-z])((movs|cmps|stos|lods|scas|ins|outs)[bwlq]?|xlatb?|"
                               "v?maskmov[a-z]*|movdir64b|clzero|callq?|syscall|int)([^a-z0-9]|$)",
                               Regex::IgnoreCase);
    auto *assembly = cast<InlineAsm>(call.getCalledOperand());
    StringRef text = StringRef(assembly->getAsmString()).trim();
    bool clobbersMemory = StringRef(assembly->getConstraintString()).contains("~{memory}");
    bool takesPointer = any_of(call.args(), [&](const Use &operand) {
        return operand->getType()->isPointerTy() && !call.paramHasAttr(operand.getOperandNo(), Attribute::ElementType);
    });
    return !text.empty() && (suspect.match(text) || (clobbersMemory && takesPointer));
}

class Masker {
public:
    Masker(Function &function, technique technique, bool onSafeStack)
        : function(function), layout(function.getParent()->getDataLayout()), chosen(technique),
          onSafeStack(onSafeStack) {}

    void run() {
        gatherStaticAllocas();
        SmallVector<AllocaInst *> dynamicAllocas;
        for (BasicBlock *block : ReversePostOrderTraversal<Function *>(&function)) {
            blocks.push_back(block);
            for (Instruction &instruction : *block) {
                plan(instruction);
                if (auto *local = dyn_cast<AllocaInst>(&instruction); local && !local->isStaticAlloca())
                    dynamicAllocas.push_back(local);
            }
        }
        dropDominatedChecks();
        // Backwards, so that splitting a block moves each instruction once.
        for (auto &[instruction, list] : reverse(checks))
            for (const Check &check : list)
                if (check.isNeeded)
                    emit(check);
        if (!onSafeStack && !isSwitching(chosen))
            for_each(dynamicAllocas, [&](AllocaInst *local) { checkStackGrowth(*local); });
    }

private:
    /// A variable is static only in the first block, which a check may split.
    void gatherStaticAllocas() {
        BasicBlock &entry = function.front();
        Instruction *firstOther = &*find_if(entry, [](Instruction &it) { return !isa<AllocaInst>(it); });
        for (Instruction &instruction : make_early_inc_range(make_range(firstOther->getIterator(), entry.end())))
            if (auto *local = dyn_cast<AllocaInst>(&instruction); local && local->isStaticAlloca())
                local->moveBefore(firstOther);
    }

    void warn(const Instruction &instruction, const Twine &what) {
        function.getContext().diagnose(DiagnosticInfoInlineAsm(
            instruction,
            "cofferdam: " + what + ", or mark '" + function.getName() + "' with COFFERDAM_SAFE_ACCESS", DS_Warning));
    }

    void plan(Instruction &instruction) {
        bool hasMark = isMarked(instruction);
        if (isSwitching(chosen) && !hasMark)
            return;
        auto *call = dyn_cast<CallBase>(&instruction);
        if (call && call->isInlineAsm() && !call->hasMetadata(MarkName) && mayHideAccess(*call))
            warn(instruction, "this assembly may reach safe regions: give its addresses as \"m\" operands");
        // SafeStack redirects this to the unsafe stack.
        if (onSafeStack && call && call->getIntrinsicID() == Intrinsic::stackrestore)
            return;

        for (const Access &access : accessesOf(instruction)) {
            bool isWanted = (access.reads && chosen != MASK_WRITES) || (access.writes && chosen != MASK_READS);
            if (!isWanted || (hasMark && isMarked(access)))
                continue;
            Value *pointer = *access.pointer;
            if (unsigned space = pointer->getType()->getPointerAddressSpace();
                space >= FirstSegment && space <= LastSegment) {
                if (!isa<Constant>(pointer))
                    warn(instruction, "an address in a segment may reach safe regions: use an ordinary pointer");
                continue;
            }
            if (hasLanes(instruction)) {
                checks[&instruction].push_back({access, nullptr, false});
                continue;
            }
            Value *base = baseOf(pointer, layout);
            if (isShort(access) && isFixed(base))
                continue;
            // On a safe stack, the runtime lets some addresses in the zone pass.
            checks[&instruction].push_back({access, base, isShort(access) && !onSafeStack});
        }
    }

    bool isFixed(Value *base) {
        auto [entry, isNew] = fixedBases.try_emplace(base);
        if (isNew)
            entry->second = isFixedBase(base, layout, onSafeStack);
        return entry->second;
    }

    /// Drops a check if its base has passed one on every path to it, with no call since. A callee
    /// may save the base's register where an attacker can write.
    void dropDominatedChecks() {
        DenseMap<Value *, unsigned> numbers;
        for (auto &[instruction, list] : checks)
            for (const Check &check : list)
                if (check.dependsOnBaseAlone)
                    numbers.try_emplace(check.base, numbers.size());

        DenseMap<BasicBlock *, BitVector> passedAtEnd;
        for (bool hasChanged = !numbers.empty(); std::exchange(hasChanged, false);) {
            for (BasicBlock *block : blocks) {
                BitVector passed(numbers.size(), !block->isEntryBlock());
                for (BasicBlock *predecessor : predecessors(block))
                    if (auto known = passedAtEnd.find(predecessor); known != passedAtEnd.end())
                        passed &= known->second;
                for (Instruction &instruction : *block) {
                    if (auto list = checks.find(&instruction); list != checks.end())
                        for (Check &check : list->second)
                            if (check.dependsOnBaseAlone) {
                                check.isNeeded = !passed[numbers[check.base]];
                                passed.set(numbers[check.base]);
                            }
                    if (isRealCall(instruction))
                        passed.reset();
                }
                BitVector &before = passedAtEnd[block];
                hasChanged |= before != passed;
                before = std::move(passed);
            }
        }
    }

    void emit(const Check &check) {
        const Access &access = check.access;
        IRBuilder<> builder(access.instruction());
        Type *word = builder.getInt64Ty();
        bool writes = access.writes && chosen != MASK_READS;
        if (!check.base) {
            for (Value *address : laneAddresses(builder, access))
                emitAddressCheck(access.instruction(), address, access.length, writes);
            return;
        }
        Value *base = builder.CreatePtrToInt(check.base, word);
        if (check.dependsOnBaseAlone)
            return emitAddressCheck(access.instruction(), base, builder.getInt64(1), writes);

        Value *size = access.length ? builder.CreateZExtOrTrunc(access.length, word) : builder.getInt64(1);
        if (access.unit != 1)
            size = builder.CreateMul(size, builder.getInt64(access.unit));
        // A long copy may start from its far end, and so skip the guard.
        Value *isSuspect = isLow(builder, base);
        if (!isShort(access))
            isSuspect = builder.CreateOr(isSuspect, builder.CreateICmpUGT(size, builder.getInt64(GIB)));
        enterUnlikely(builder, isSuspect, true);
        stopIfInZone(builder, builder.CreatePtrToInt(*access.pointer, word), size, writes);
    }

    /// An array of a chosen length could move the stack pointer into the zone.
    void checkStackGrowth(AllocaInst &local) {
        IRBuilder<> builder(&local);
        Type *word = builder.getInt64Ty();
        Value *top = builder.CreatePtrToInt(builder.CreateIntrinsic(Intrinsic::stacksave, {}, {}), word);
        Value *size = builder.CreateMul(builder.CreateZExtOrTrunc(local.getArraySize(), word),
                                        builder.getInt64(layout.getTypeAllocSize(local.getAllocatedType())));
        emitAddressCheck(&local, builder.CreateSub(top, size), builder.getInt64(1), true);
    }

    void emitAddressCheck(Instruction *before, Value *address, Value *size, bool writes) {
        IRBuilder<> builder(before);
        enterUnlikely(builder, isLow(builder, address), true);
        stopIfInZone(builder, address, size, writes);
    }

    /// x86 can compare with 64 bits in read-only memory, but not with an immediate of that size.
    Value *isLow(IRBuilder<> &builder, Value *address) {
        Module &module = *function.getParent();
        Type *word = builder.getInt64Ty();
        Constant *end = module.getOrInsertGlobal("cofferdam.zone_end", word, [&] {
            return new GlobalVariable(module, word, true, GlobalValue::PrivateLinkage, builder.getInt64(ZONE_END),
                                      "cofferdam.zone_end");
        });
        return builder.CreateICmpULT(address, builder.CreateLoad(word, end));
    }

    /// Runs only for an address below ZONE_END, unless the size is large.
    void stopIfInZone(IRBuilder<> &builder, Value *address, Value *size, bool writes) {
        Value *offset = builder.CreateSub(address, builder.getInt64(ZONE));
        Value *overlaps = builder.CreateICmpULT(offset, builder.getInt64(ZONE_END - ZONE));
        if (size != builder.getInt64(1)) {
            overlaps = builder.CreateOr(overlaps, builder.CreateICmpULT(builder.CreateNeg(offset), size));
            overlaps = builder.CreateAnd(overlaps, builder.CreateIsNotNull(size));
        }
        enterUnlikely(builder, overlaps, onSafeStack);
        if (onSafeStack) {
            CallInst *call = callRuntime(builder, "check_stack", {address, size, builder.getInt1(writes)});
            call->setCallingConv(CallingConv::PreserveMost);
            call->getCalledFunction()->setCallingConv(CallingConv::PreserveMost);
        } else {
            callRuntime(builder, writes ? "stop_write" : "stop_read", address)->setDoesNotReturn();
        }
    }

    Function &function;
    const DataLayout &layout;
    technique chosen;
    bool onSafeStack;
    /// The reachable blocks, each after its dominators.
    SmallVector<BasicBlock *> blocks;
    MapVector<Instruction *, SmallVector<Check, 1>> checks;
    DenseMap<Value *, bool> fixedBases;
};

} // namespace

void maskAccesses(Function &function, technique technique, bool onSafeStack) {
    Masker(function, technique, onSafeStack).run();
}

} // namespace cofferdam

// Masking: which checks keep every unmarked access out of the zone, and where they go.
#include <llvm/ADT/BitVector.h>
#include <llvm/ADT/PostOrderIterator.h>
#include <llvm/Analysis/LoopInfo.h>
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/IR/DiagnosticInfo.h>
#include <llvm/IR/Dominators.h>
#include <llvm/Support/Regex.h>
#include <llvm/Transforms/Utils/LoopUtils.h>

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

/// On a safe stack, the runtime lets some addresses in the zone pass, so it must be told exact bytes.
/// One check serves the accesses of a block that are at constant offsets from a pointer.
struct Span {
    Instruction *first;
    Value *pointer;
    int64_t start, end;
    bool writes;
};

bool isShort(const Access &access) {
    auto *constant = dyn_cast_or_null<ConstantInt>(access.length);
    return !access.length || (constant && constant->getZExtValue() <= GIB);
}

/// Errs towards yes: it looks for an address in brackets, an instruction with an implicit one, or
/// an admission that memory is touched through a register.
bool mayHideAccess(const CallBase &call) {
    static const Regex suspect("[([]|:a}|\\.byte|(^|[^a-z])((movs|cmps|stos|lods|scas|ins|outs)[bwlq]?|xlatb?|"
                               "bt[crs]?q?|v?maskmov[a-z]*|movdir64b|clzero|callq?|syscall|int)([^a-z0-9]|$)",
                               Regex::IgnoreCase);
    auto *assembly = cast<InlineAsm>(call.getCalledOperand());
    StringRef text = StringRef(assembly->getAsmString()).trim();
    bool clobbersMemory = StringRef(assembly->getConstraintString()).contains("~{memory}");
    bool takesPointer = any_of(call.args(), [&](const Use &operand) {
        return operand->getType()->isPointerTy() && !call.paramHasAttr(operand.getOperandNo(), Attribute::ElementType);
    });
    return !text.empty() && (suspect.match(text) || (clobbersMemory && takesPointer));
}

/// A check between a load and a store of the same place would keep them from being one instruction.
Instruction *placeOfCheck(const Access &access) {
    Instruction *place = access.instruction();
    Instruction *earlier = place->getPrevNonDebugInstruction();
    for (unsigned left = 8; left && earlier && !earlier->mayHaveSideEffects() && !isRealCall(*earlier); left--) {
        if (auto *load = dyn_cast<LoadInst>(earlier); load && load->getPointerOperand() == *access.pointer)
            return load;
        earlier = earlier->getPrevNonDebugInstruction();
    }
    return place;
}

class Masker {
public:
    Masker(Function &function, technique technique, bool onSafeStack)
        : function(function), layout(function.getParent()->getDataLayout()), chosen(technique),
          onSafeStack(onSafeStack) {}

    void run() {
        gatherStaticAllocas();
        // The runtime finds this function's own variables by its frame.
        if (onSafeStack && !function.hasFnAttribute(Attribute::SafeStack))
            function.addFnAttr(Attribute::NoRedZone);
        DominatorTree tree(function);
        LoopInfo loops(tree);
        for (Loop *loop : loops.getLoopsInPreorder())
            if (!isSwitching(chosen) && !onSafeStack && !makesCalls(*loop) &&
                (loop->getLoopPreheader() || InsertPreheaderForLoop(loop, &tree, &loops, nullptr, false)))
                quietLoops.insert(loop);
        SmallVector<AllocaInst *> dynamicAllocas;
        for (BasicBlock *block : ReversePostOrderTraversal<Function *>(&function)) {
            blocks.push_back(block);
            for (Instruction &instruction : *block) {
                plan(instruction);
                if (isRealCall(instruction) || instruction.isTerminator())
                    firstOpenSpan = spans.size();
                if (auto *local = dyn_cast<AllocaInst>(&instruction); local && !local->isStaticAlloca())
                    dynamicAllocas.push_back(local);
            }
        }
        hoistChecks(tree, loops);
        dropDominatedChecks();
        for (const Span &span : spans)
            emitStackCheck(span.first, span.pointer, span.start,
                           ConstantInt::get(Type::getInt64Ty(function.getContext()), span.end - span.start), span.writes);
        // Backwards, so that splitting a block moves each instruction once.
        for (auto &[instruction, list] : reverse(checks))
            for (const Check &check : list)
                if (check.isNeeded)
                    emit(instruction, check);
        if (!onSafeStack)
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
        if (call && isa<IntrinsicInst>(call) && call->getCalledFunction()->getName().startswith("llvm.x86.tile") &&
            !hasMark && !accessesOf(instruction).empty())
            warn(instruction, "a tile's stride may reach safe regions: use vectors");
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
            // A checked variable moves to the unsafe stack, so it is never rightly in the zone.
            bool mayPass = onSafeStack && !(isa<AllocaInst>(base) && function.hasFnAttribute(Attribute::SafeStack));
            if (!mayPass || !addToSpan(access))
                checks[&instruction].push_back({access, base, isShort(access) && !mayPass});
        }
    }

    bool countsAsWrite(const Access &access) const { return access.writes && chosen != MASK_READS; }

    bool addToSpan(const Access &access) {
        auto *length = dyn_cast_or_null<ConstantInt>(access.length);
        if (!length || length->isZero() || length->getZExtValue() > PAGE)
            return false;
        int64_t start = 0;
        Value *pointer = GetPointerBaseWithConstantOffset(*access.pointer, start, layout);
        if (start < -PAGE || start > PAGE)
            pointer = *access.pointer, start = 0;
        Span added = {placeOfCheck(access), pointer, start, start + length->getSExtValue() * access.unit, countsAsWrite(access)};
        for (Span &span : drop_begin(spans, firstOpenSpan))
            if (span.pointer == pointer && span.writes == added.writes) {
                span.start = std::min(span.start, added.start);
                span.end = std::max(span.end, added.end);
                return true;
            }
        spans.push_back(added);
        return true;
    }

    static bool makesCalls(const Loop &loop) {
        return any_of(loop.blocks(), [](BasicBlock *block) { return any_of(*block, isRealCall); });
    }

    /// Repeats a check before a loop that is certain to make it, so that the one inside is dropped.
    void hoistChecks(const DominatorTree &tree, const LoopInfo &loops) {
        SmallVector<std::pair<Instruction *, Check>> hoisted;
        for (auto &[instruction, list] : checks)
            for (const Check &check : list) {
                BasicBlock *place = instruction->getParent();
                for (Loop *loop = loops.getLoopFor(place);
                     check.dependsOnBaseAlone && quietLoops.contains(loop) && loop->isLoopInvariant(check.base);
                     loop = loop->getParentLoop()) {
                    SmallVector<BasicBlock *> exits;
                    loop->getExitingBlocks(exits);
                    if (exits.empty() || !all_of(exits, [&](BasicBlock *exit) { return tree.dominates(place, exit); }))
                        break;
                    place = loop->getLoopPreheader();
                }
                if (place != instruction->getParent())
                    hoisted.push_back({place->getTerminator(), check});
            }
        for (auto &[instruction, check] : hoisted)
            checks[instruction].push_back(check);
    }

    bool isFixed(Value *base) {
        auto [entry, isNew] = fixedBases.try_emplace(base);
        if (isNew)
            entry->second = isFixedBase(base, layout, onSafeStack);
        return entry->second;
    }

    /// Drops a check if its base has passed one on every path to it, with no call since. A callee
    /// may save the base's register where an attacker can write, unless that is a safe stack.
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
                    if (isRealCall(instruction) && !onSafeStack)
                        passed.reset();
                }
                BitVector &before = passedAtEnd[block];
                hasChanged |= before != passed;
                before = std::move(passed);
            }
        }
    }

    void emit(Instruction *before, const Check &check) {
        const Access &access = check.access;
        bool writes = countsAsWrite(access);
        if (check.dependsOnBaseAlone)
            return emitCheck(before == access.instruction() ? placeOfCheck(access) : before, check.base, writes);

        IRBuilder<> builder(before);
        Type *word = builder.getInt64Ty();
        auto inBytes = [&](Value *units) {
            Value *wide = builder.CreateZExtOrTrunc(units, word);
            return access.unit == 1 ? wide : builder.CreateMul(wide, builder.getInt64(access.unit));
        };
        auto checkBytes = [&](Value *address, Value *size) {
            Instruction *place = &*builder.GetInsertPoint();
            onSafeStack ? emitStackCheck(place, address, 0, size, writes) : emitCheck(place, address, writes);
        };
        if (!check.base) {
            for (Value *address : laneAddresses(builder, access))
                checkBytes(address, access.length);
        } else if (!access.length) {
            // No guard lies between two frames, so a write that has no bound fits in none.
            checkBytes(*access.pointer, !writes ? builder.getInt64(1) : access.limit ? inBytes(access.limit) : builder.getInt64(-1));
        } else {
            // A long copy may start from its far end, and so skip the guard.
            Value *address = builder.CreatePtrToInt(*access.pointer, word), *size = inBytes(access.length);
            Value *isLong = builder.CreateICmpUGT(size, builder.getInt64(GIB));
            enterUnlikely(builder, builder.CreateOr(isBelowZoneEnd(builder, address), isLong), true);
            checkBytes(firstInZone(builder, opaque(builder, address), size), size);
        }
    }

    /// An array of a chosen length could move the stack pointer into the zone.
    void checkStackGrowth(AllocaInst &local) {
        IRBuilder<> builder(&local);
        Type *word = builder.getInt64Ty();
        Value *top = builder.CreatePtrToInt(builder.CreateIntrinsic(Intrinsic::stacksave, {}, {}), word);
        Value *size = builder.CreateMul(builder.CreateZExtOrTrunc(local.getArraySize(), word),
                                        builder.getInt64(layout.getTypeAllocSize(local.getAllocatedType())));
        emitCheck(&local, builder.CreateSub(top, size), true);
    }

    Function &function;
    const DataLayout &layout;
    technique chosen;
    bool onSafeStack;
    /// The reachable blocks, each after its dominators.
    SmallVector<BasicBlock *> blocks;
    MapVector<Instruction *, SmallVector<Check, 1>> checks;
    DenseMap<Value *, bool> fixedBases;
    /// Those with no calls, and with a block before them for checks.
    SmallPtrSet<Loop *, 8> quietLoops;
    SmallVector<Span> spans;
    size_t firstOpenSpan = 0;
};

} // namespace

void maskAccesses(Function &function, technique technique, bool onSafeStack) {
    Masker(function, technique, onSafeStack).run();
}

} // namespace cofferdam

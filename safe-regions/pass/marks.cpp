// Which accesses may reach safe regions.
//
// Inlining mixes marked code with unmarked code, and optimisation drops metadata. So a mark is
// carried by the address: it passes through an empty assembly statement, the marker, which no
// optimisation sees through. The result is in an address space of its own wherever the access
// allows, so it is never merged with an unmarked one. x86 treats that space as the ordinary one.
#include <llvm/Analysis/ValueTracking.h>
#include <llvm/Transforms/Utils/Cloning.h>
#include <llvm/Transforms/Utils/Local.h>
#include <llvm/Transforms/Utils/PromoteMemToReg.h>

#include "pass.h"

namespace cofferdam {
namespace {

constexpr unsigned MarkedSpace = 77;
constexpr StringLiteral MarkerAttribute = "cofferdam-marker";
constexpr unsigned MaxInlineDepth = 16;

/// The annotated functions, variables and addresses of fields.
using Annotated = SmallPtrSet<const Value *, 16>;

bool isOurs(const Value *annotation) {
    StringRef text;
    return getConstantStringInfo(annotation, text) && text == MarkName;
}

/// Removes our entries from the module's list, where they would keep dead code alive.
Annotated takeGlobalAnnotations(Module &module) {
    Annotated annotated;
    GlobalVariable *list = module.getGlobalVariable("llvm.global.annotations");
    if (!list)
        return annotated;
    SmallVector<Constant *> others;
    for (Value *operand : list->getInitializer()->operands()) {
        auto *entry = cast<Constant>(operand);
        if (isOurs(entry->getOperand(1)))
            annotated.insert(entry->getOperand(0)->stripPointerCasts());
        else
            others.push_back(entry);
    }
    if (!others.empty()) {
        auto *type = ArrayType::get(others[0]->getType(), others.size());
        auto *rest = new GlobalVariable(module, type, false, list->getLinkage(), ConstantArray::get(type, others));
        rest->setSection(list->getSection());
        rest->takeName(list);
    }
    list->eraseFromParent();
    return annotated;
}

bool isAnnotation(const Value *value, Intrinsic::ID kind) {
    auto *call = dyn_cast<IntrinsicInst>(value);
    return call && call->getIntrinsicID() == kind && isOurs(call->getArgOperand(1));
}

bool isAnnotation(const Value *value) {
    return isAnnotation(value, Intrinsic::var_annotation) || isAnnotation(value, Intrinsic::ptr_annotation);
}

bool mentionsAnnotated(Function &function, const Annotated &annotated) {
    auto isVariable = [&](Value *operand) {
        return operand->getType()->isPointerTy() && !isa<Function>(operand) &&
               annotated.contains(getUnderlyingObject(operand));
    };
    return any_of(instructions(function), [&](Instruction &instruction) {
        return isAnnotation(&instruction) || any_of(instruction.operands(), isVariable);
    });
}

/// Vector intrinsics, std::atomic and fortified string functions are `always_inline` functions.
/// Their accesses count as their caller's.
void inlineForcedCalls(Function &function) {
    for (unsigned depth = 0; depth < MaxInlineDepth; depth++) {
        bool hasChanged = false;
        for (Instruction *instruction : instructionsOf(function)) {
            auto *call = dyn_cast<CallBase>(instruction);
            Function *callee = call ? call->getCalledFunction() : nullptr;
            if (!callee || callee == &function || callee->isDeclaration() ||
                !callee->hasFnAttribute(Attribute::AlwaysInline))
                continue;
            InlineFunctionInfo info;
            hasChanged |= InlineFunction(*call, info).isSuccess();
        }
        if (!hasChanged)
            return;
    }
}

/// True if the pointer comes from an annotated one on every path. `seen` ends cycles.
bool comesFromAnnotated(const Value *pointer, const Annotated &annotated, SmallPtrSetImpl<const Value *> &seen) {
    SmallVector<const Value *> sources;
    getUnderlyingObjects(pointer, sources, nullptr, 0);
    return all_of(sources, [&](const Value *source) {
        if (isa<ConstantPointerNull>(source))
            return !seen.empty() || sources.size() > 1;
        if (isSafeGlobal(source))
            return annotated.contains(source);
        auto *load = dyn_cast<LoadInst>(source);
        if (!load)
            return false;
        const Value *variable = load->getPointerOperand()->stripPointerCasts();
        if (annotated.contains(variable))
            return true;
        // A local variable that holds nothing but copies.
        auto *local = dyn_cast<AllocaInst>(variable);
        if (!local || !isAllocaPromotable(local))
            return false;
        return !seen.insert(local).second || all_of(local->users(), [&](const User *user) {
            auto *store = dyn_cast<StoreInst>(user);
            return !store || comesFromAnnotated(store->getValueOperand(), annotated, seen);
        });
    });
}

bool isOrdinaryVariable(const Value *object) {
    return isa<AllocaInst>(object) || (isa<GlobalValue>(object) && !isSafeGlobal(object));
}

Value *throughMarker(IRBuilder<> &builder, Value *pointer, unsigned space) {
    auto *result = PointerType::getWithSamePointeeType(cast<PointerType>(pointer->getType()), space);
    CallInst *marker = opaque(builder, pointer, result);
    marker->addFnAttr(Attribute::get(builder.getContext(), MarkerAttribute));
    return marker;
}

/// Optimisation knows that strcpy returns its argument, and would pass the mark on to the result.
void hideResult(CallInst &call) {
    if (!call.getType()->isPointerTy() || call.use_empty())
        return;
    if (call.isMustTailCall())
        return reportError(*call.getModule(), "'" + call.getFunction()->getName() +
                                                  "' would return a marked pointer: remove musttail");
    IRBuilder<> builder(call.getNextNode());
    CallInst *result = opaque(builder, &call);
    call.replaceUsesWithIf(result, [&](Use &use) { return use.getUser() != result; });
}

/// Chooses the overload that takes the pointers that the call now has.
void redeclare(MemIntrinsic &call) {
    SmallVector<Type *> types = {call.getRawDest()->getType()};
    if (auto *copy = dyn_cast<MemTransferInst>(&call))
        types.push_back(copy->getRawSource()->getType());
    types.push_back(call.getLength()->getType());
    call.setCalledFunction(Intrinsic::getDeclaration(call.getModule(), call.getIntrinsicID(), types));
}

/// The regions must not be open for a whole call, so an argument is copied out before it.
void copyArgument(CallBase &call, Use &argument) {
    unsigned index = argument.getOperandNo();
    Type *type = call.getParamByValType(index);
    IRBuilder<> builder(&call.getFunction()->front().front());
    AllocaInst *copy = builder.CreateAlloca(type);
    copy->setAlignment(std::max(copy->getAlign(), call.getParamAlign(index).valueOrOne()));
    builder.SetInsertPoint(&call);
    builder.CreateMemCpy(copy, copy->getAlign(), throughMarker(builder, argument, MarkedSpace), None,
                         call.getModule()->getDataLayout().getTypeAllocSize(type));
    argument.set(copy);
}

void markAddress(const Access &access) {
    Instruction *instruction = access.instruction();
    Use &pointer = *access.pointer;
    auto *call = dyn_cast<CallBase>(instruction);
    if (call && call->isByValArgument(pointer.getOperandNo()))
        return copyArgument(*call, pointer);
    if (pointer->getType()->getPointerAddressSpace() == MarkedSpace)
        return;
    if (pointer->getType()->isVectorTy() || pointer->getType()->getPointerAddressSpace() != 0)
        return mark(*instruction);

    IRBuilder<> builder(instruction);
    auto *memory = dyn_cast<MemIntrinsic>(instruction);
    pointer.set(throughMarker(builder, pointer, !call || memory ? MarkedSpace : 0));
    if (memory) {
        redeclare(*memory);
    } else if (call) {
        call->addFnAttr(Attribute::NoMerge);
        if (isRealCall(*call))
            call->addFnAttr(Attribute::NoBuiltin);
        if (auto *plain = dyn_cast<CallInst>(call))
            hideResult(*plain);
    }
}

void fixMarksIn(Function &function, Annotated annotated) {
    bool isWhollyMarked = annotated.contains(&function);
    bool hasAnnotations = isWhollyMarked || mentionsAnnotated(function, annotated);
    if (hasAnnotations)
        inlineForcedCalls(function);
    // C++ computes a global's first value here, where there is nothing to annotate.
    bool initialises = function.getName().startswith("__cxx_global_var_init");

    // No memory or string function throws, and code must be able to follow a marked one.
    for (Instruction *instruction : instructionsOf(function))
        if (auto *invoke = dyn_cast<InvokeInst>(instruction); invoke && !libraryAccessesOf(*invoke).empty())
            changeToCall(invoke);

    SmallVector<Instruction *> annotations;
    for (Instruction &instruction : instructions(function)) {
        if (!isAnnotation(&instruction))
            continue;
        annotations.push_back(&instruction);
        bool isField = !instruction.getType()->isVoidTy();
        annotated.insert(isField ? &instruction : instruction.getOperand(0)->stripPointerCasts());
    }

    SmallVector<Access> chosen;
    for (Instruction &instruction : instructions(function)) {
        bool hasMetadata = instruction.hasMetadata(MarkName);
        if (auto *call = dyn_cast<CallBase>(&instruction); call && call->isInlineAsm()) {
            if (isWhollyMarked)
                mark(instruction);
        } else {
            instruction.setMetadata(MarkName, nullptr);
        }
        for (const Access &access : accessesOf(instruction)) {
            const Value *object = getUnderlyingObject(*access.pointer, 0);
            SmallPtrSet<const Value *, 8> seen;
            if (hasMetadata || (isWhollyMarked && !isOrdinaryVariable(object)) ||
                (initialises && isSafeGlobal(object)) ||
                (hasAnnotations && comesFromAnnotated(*access.pointer, annotated, seen)))
                chosen.push_back(access);
        }
    }
    for_each(chosen, markAddress);

    for (Instruction *annotation : annotations) {
        if (!annotation->use_empty())
            annotation->replaceAllUsesWith(annotation->getOperand(0));
        annotation->eraseFromParent();
    }
}

} // namespace

void fixMarks(Module &module) {
    Annotated annotated = takeGlobalAnnotations(module);
    // A marked function must have its markers before it is inlined into another.
    for (bool isForced : {true, false})
        for (Function &function : module)
            if (isForced == (annotated.contains(&function) && function.hasFnAttribute(Attribute::AlwaysInline)))
                fixMarksIn(function, annotated);
}

void mark(Instruction &instruction) { instruction.setMetadata(MarkName, MDNode::get(instruction.getContext(), {})); }

bool isMarked(const Access &access) {
    Value *pointer = *access.pointer;
    if (access.instruction()->hasMetadata(MarkName) || pointer->getType()->getPointerAddressSpace() == MarkedSpace)
        return true;
    SmallVector<const Value *> sources;
    getUnderlyingObjects(pointer, sources);
    return !sources.empty() && all_of(sources, [](const Value *source) {
        auto *call = dyn_cast<CallInst>(source);
        return call && call->hasFnAttr(MarkerAttribute);
    });
}

bool isMarked(Instruction &instruction) {
    if (auto *call = dyn_cast<CallBase>(&instruction); call && call->isInlineAsm() && call->hasMetadata(MarkName))
        return true;
    return any_of(accessesOf(instruction), [](const Access &access) { return isMarked(access); });
}

} // namespace cofferdam

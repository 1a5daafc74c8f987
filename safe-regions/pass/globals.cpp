// Safe globals. A linker cannot put a variable in the zone, so each becomes a region that is
// allocated at start-up. Code finds it through a slot: a page of its own, which is then read-only.
#include "pass.h"

namespace cofferdam {
namespace {

/// Each safe global's slot.
using Slots = MapVector<const Constant *, GlobalVariable *>;

bool refersTo(const Constant *constant, const Slots &slots) {
    if (isa<GlobalValue>(constant) || isa<BlockAddress>(constant))
        return slots.count(constant);
    return any_of(constant->operands(), [&](Value *operand) { return refersTo(cast<Constant>(operand), slots); });
}

/// Computes a constant with instructions, loading each safe global's address from its slot.
Value *materialise(Constant *constant, Instruction *before, const Slots &slots) {
    if (!refersTo(constant, slots))
        return constant;
    IRBuilder<> builder(before);
    if (GlobalVariable *slot = slots.lookup(constant))
        return builder.CreateLoad(constant->getType(), builder.CreateBitCast(slot, constant->getType()->getPointerTo()));
    if (auto *expression = dyn_cast<ConstantExpr>(constant)) {
        Instruction *instruction = expression->getAsInstruction(before);
        for (Use &operand : instruction->operands())
            operand.set(materialise(cast<Constant>(operand), instruction, slots));
        return instruction;
    }
    Value *whole = UndefValue::get(constant->getType());
    for (Use &operand : constant->operands()) {
        Value *part = materialise(cast<Constant>(operand), before, slots);
        whole = whole->getType()->isVectorTy() ? builder.CreateInsertElement(whole, part, operand.getOperandNo())
                                               : builder.CreateInsertValue(whole, part, operand.getOperandNo());
    }
    return whole;
}

/// Returns an initialiser without the addresses of safe globals, and emits the stores that add them.
Constant *deferAddresses(Constant *value, Constant *place, bool isSafe, IRBuilder<> &builder, const Slots &slots) {
    if (!refersTo(value, slots))
        return value;
    if (!value->getType()->isAggregateType()) {
        StoreInst *store = builder.CreateAlignedStore(value, place, Align(1));
        if (isSafe)
            mark(*store);
        return Constant::getNullValue(value->getType());
    }
    SmallVector<Constant *> parts;
    for (Use &operand : value->operands()) {
        Value *field = builder.CreateConstGEP2_32(value->getType(), place, 0, operand.getOperandNo());
        parts.push_back(deferAddresses(cast<Constant>(operand), cast<Constant>(field), isSafe, builder, slots));
    }
    if (auto *type = dyn_cast<StructType>(value->getType()))
        return ConstantStruct::get(type, parts);
    return ConstantArray::get(cast<ArrayType>(value->getType()), parts);
}

void linkInitialisers(Module &module, const Slots &slots) {
    SmallVector<GlobalVariable *> dependents;
    for (GlobalVariable &global : module.globals())
        if (global.hasInitializer() && !global.getName().startswith("llvm.") && refersTo(global.getInitializer(), slots))
            dependents.push_back(&global);
    if (dependents.empty())
        return;
    IRBuilder<> builder(atStart(module, Step::Link));
    for (GlobalVariable *global : dependents) {
        if (global->isThreadLocal())
            reportError(module, "thread-local '" + global->getName() +
                                    "' starts with the address of a safe global: assign that in each thread");
        global->setInitializer(deferAddresses(global->getInitializer(), global, isSafeGlobal(global), builder, slots));
        global->setConstant(false);
    }
}

/// The slot takes over the global's linkage. So a file whose declaration lacks the annotation
/// fails to link, and cannot use an unprotected copy.
GlobalVariable *addSlot(GlobalVariable &global) {
    Module &module = *global.getParent();
    auto *page = ArrayType::get(Type::getInt8Ty(module.getContext()), PAGE);
    auto *slot = new GlobalVariable(module, page, false, global.getLinkage(),
                                    global.isDeclaration() ? nullptr : Constant::getNullValue(page),
                                    global.getName() + ".cofferdam_safe");
    slot->setAlignment(Align(PAGE));
    slot->setVisibility(global.getVisibility());
    slot->setDSOLocal(global.isDSOLocal());
    if (global.hasComdat())
        slot->setComdat(module.getOrInsertComdat(slot->getName()));
    return slot;
}

/// What is left of the global is its first value, which the runtime copies and wipes.
void place(GlobalVariable &global, GlobalVariable &slot, IRBuilder<> &builder) {
    const DataLayout &layout = global.getParent()->getDataLayout();
    uint64_t size = std::max<uint64_t>(layout.getTypeAllocSize(global.getValueType()),
                                       layout.getPreferredAlign(&global).value());
    // Only LLVM's own lists still name it. C++ ties an inline variable's constructor to it there.
    global.replaceAllUsesWith(ConstantExpr::getBitCast(&slot, global.getType()));
    if (const Comdat *group = global.getComdat())
        for (GlobalObject &member : global.getParent()->global_objects())
            if (member.getComdat() == group)
                member.setComdat(slot.getComdat());
    global.setLinkage(GlobalValue::PrivateLinkage);
    global.setComdat(nullptr);
    global.setSection("");
    uint64_t initialised = global.getInitializer()->isNullValue() ? 0 : layout.getTypeAllocSize(global.getValueType());
    Value *first = initialised ? static_cast<Value *>(&global) : builder.getInt64(0);
    callRuntime(builder, "place_global", {&slot, builder.getInt64(size), first, builder.getInt64(initialised)});
}

} // namespace

bool isSafeGlobal(const Value *value) {
    auto *global = dyn_cast<GlobalVariable>(value);
    return global && global->getSection() == "cofferdam_safe";
}

void relocateGlobals(Module &module) {
    SmallVector<GlobalVariable *> globals;
    for (GlobalVariable &global : module.globals()) {
        if (!isSafeGlobal(&global))
            continue;
        if (global.isThreadLocal())
            return reportError(module, "safe global '" + global.getName() +
                                           "' is thread-local: call cofferdam_safe_alloc in each thread");
        if (global.isConstant())
            return reportError(module, "safe global '" + global.getName() +
                                           "' is const, so the compiler may copy its value into code: remove const");
        globals.push_back(&global);
    }
    if (globals.empty())
        return;
    Slots slots;
    for (GlobalVariable *global : globals)
        slots[global] = addSlot(*global);
    for (GlobalAlias &alias : module.aliases())
        if (refersTo(alias.getAliasee(), slots))
            return reportError(module, "'" + alias.getName() + "' is an alias of a safe global: use the global's name");

    linkInitialisers(module, slots);
    for (Function &function : module)
        for (Instruction *instruction : instructionsOf(function))
            for (Use &operand : instruction->operands()) {
                auto *constant = dyn_cast<Constant>(operand);
                if (!constant || !refersTo(constant, slots))
                    continue;
                if (auto *phi = dyn_cast<PHINode>(instruction)) {
                    BasicBlock *from = phi->getIncomingBlock(operand);
                    phi->setIncomingValueForBlock(from, materialise(constant, from->getTerminator(), slots));
                } else {
                    operand.set(materialise(constant, instruction, slots));
                }
            }

    IRBuilder<> builder(atStart(module, Step::Place));
    for (GlobalVariable *global : globals)
        if (!global->isDeclarationForLinker())
            place(*global, *slots[global], builder);
}

} // namespace cofferdam

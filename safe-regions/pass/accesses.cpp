// Every way in which an instruction can touch memory.
#include "pass.h"

namespace cofferdam {
namespace {

/// A gather's or a scatter's operands. LLVM's own have a vector of pointers, and x86's a base.
struct Lanes {
    unsigned pointer, mask;
    Optional<unsigned> index;
    bool writes;
};

constexpr unsigned ScaleOperand = 4;

Optional<Lanes> lanesOf(const Instruction &instruction) {
    auto *call = dyn_cast<IntrinsicInst>(&instruction);
    if (!call)
        return None;
    if (call->getIntrinsicID() == Intrinsic::masked_gather)
        return Lanes{0, 2, None, false};
    if (call->getIntrinsicID() == Intrinsic::masked_scatter)
        return Lanes{1, 3, None, true};
    StringRef name = call->getCalledFunction()->getName();
    bool isPrefetch = name.contains("gatherpf") || name.contains("scatterpf");
    if (!name.startswith("llvm.x86.") || isPrefetch)
        return None;
    if (name.contains("gather"))
        return Lanes{1, 3, 2, false};
    if (name.contains("scatter"))
        return Lanes{0, 1, 2, true};
    return None;
}

/// x86 gives a mask as bits of an integer, or as the signs of a vector.
Value *asBooleans(IRBuilder<> &builder, Value *mask) {
    auto *type = dyn_cast<VectorType>(mask->getType());
    if (!type)
        return builder.CreateBitCast(
            mask, FixedVectorType::get(builder.getInt1Ty(), mask->getType()->getIntegerBitWidth()));
    type = VectorType::getInteger(type);
    return builder.CreateICmpSLT(builder.CreateBitCast(mask, type), Constant::getNullValue(type));
}

Constant *sizeOf(Type *type, const Instruction &user) {
    return ConstantInt::get(Type::getInt64Ty(user.getContext()),
                            user.getModule()->getDataLayout().getTypeStoreSize(type));
}

Accesses intrinsicAccessesOf(IntrinsicInst &call) {
    Use *operands = call.arg_begin();
    if (auto *copy = dyn_cast<AnyMemTransferInst>(&call))
        return {{operands, false, true, copy->getLength()}, {operands + 1, true, false, copy->getLength()}};
    if (auto *fill = dyn_cast<AnyMemSetInst>(&call))
        return {{operands, false, true, fill->getLength()}};
    if (Optional<Lanes> lanes = lanesOf(call)) {
        Type *data = lanes->writes ? call.getArgOperand(lanes->index ? 3 : 0)->getType() : call.getType();
        return {{operands + lanes->pointer, !lanes->writes, lanes->writes, sizeOf(data->getScalarType(), call)}};
    }
    Constant *listSize = ConstantInt::get(Type::getInt64Ty(call.getContext()), 24);
    switch (call.getIntrinsicID()) {
    case Intrinsic::masked_store:
    case Intrinsic::masked_compressstore:
        return {{operands + 1, false, true, sizeOf(operands[0]->getType(), call)}};
    case Intrinsic::vacopy:
        return {{operands, false, true, listSize}, {operands + 1, true, false, listSize}};
    case Intrinsic::vastart:
        return {{operands, false, true, listSize}};
    case Intrinsic::stackrestore:
        return {{operands, true, true}};
    case Intrinsic::prefetch:
    case Intrinsic::vaend:
        return {};
    default:
        break;
    }
    if (call.doesNotAccessMemory() || call.isAssumeLikeIntrinsic() || call.onlyAccessesInaccessibleMemory())
        return {};
    // An intrinsic that is not known here may use each of its pointers in any way that it admits.
    // x86's masked stores do not say that they only write.
    StringRef name = call.getCalledFunction()->getName();
    bool onlyWrites = call.onlyWritesMemory() || name.contains("maskstore") || name.contains("maskmov");
    Accesses accesses;
    for (Use &operand : call.args())
        if (operand->getType()->isPointerTy())
            accesses.push_back({&operand, !onlyWrites, !call.onlyReadsMemory()});
    return accesses;
}

/// The operands that the constraints say are in memory.
Accesses assemblyAccessesOf(CallBase &call) {
    auto *assembly = cast<InlineAsm>(call.getCalledOperand());
    if (assembly->getAsmString().empty())
        return {};
    Accesses accesses;
    Use *operand = call.arg_begin();
    for (const InlineAsm::ConstraintInfo &constraint : assembly->ParseConstraints()) {
        if (!constraint.hasArg())
            continue;
        bool writes = constraint.Type == InlineAsm::isOutput;
        if (constraint.isIndirect) {
            Type *type = call.getAttributes().getParamElementType(operand->getOperandNo());
            Constant *size = type && type->isSized() ? sizeOf(type, call) : nullptr;
            accesses.push_back({operand, !writes, writes, nullptr, 1, size && !size->isZeroValue() ? size : nullptr});
        }
        operand++;
    }
    return accesses;
}

Accesses callAccessesOf(CallBase &call) {
    if (auto *intrinsic = dyn_cast<IntrinsicInst>(&call))
        return intrinsicAccessesOf(*intrinsic);
    if (call.isInlineAsm())
        return assemblyAccessesOf(call);
    Accesses accesses = libraryAccessesOf(call);
    for (Use &operand : call.args())
        if (unsigned index = operand.getOperandNo(); call.isByValArgument(index))
            accesses.push_back({&operand, true, false, sizeOf(call.getParamByValType(index), call)});
    return accesses;
}

} // namespace

Accesses accessesOf(Instruction &instruction) {
    Use *operands = instruction.op_begin();
    switch (instruction.getOpcode()) {
    case Instruction::Load:
        return {{operands, true, false, sizeOf(instruction.getType(), instruction)}};
    case Instruction::Store:
        return {{operands + 1, false, true, sizeOf(operands[0]->getType(), instruction)}};
    case Instruction::AtomicRMW:
    case Instruction::AtomicCmpXchg:
        return {{operands, true, true, sizeOf(operands[1]->getType(), instruction)}};
    case Instruction::VAArg:
        return {{operands, true, true}};
    default:
        auto *call = dyn_cast<CallBase>(&instruction);
        return call ? callAccessesOf(*call) : Accesses();
    }
}

bool hasLanes(const Instruction &instruction) { return lanesOf(instruction).hasValue(); }

SmallVector<Value *> laneAddresses(IRBuilder<> &builder, const Access &access) {
    Instruction &call = *access.instruction();
    Lanes lanes = *lanesOf(call);
    Type *word = builder.getInt64Ty();
    Value *mask = asBooleans(builder, call.getOperand(lanes.mask));
    Value *varying = call.getOperand(lanes.index.getValueOr(lanes.pointer));
    auto width = [](Value *vector) { return cast<FixedVectorType>(vector->getType())->getNumElements(); };

    SmallVector<Value *> addresses;
    for (unsigned lane = 0; lane < std::min(width(mask), width(varying)); lane++) {
        Value *element = builder.CreateExtractElement(varying, lane);
        Value *address = builder.CreatePtrToInt(lanes.index ? access.pointer->get() : element, word);
        if (lanes.index) {
            Value *scale = builder.CreateZExt(call.getOperand(ScaleOperand), word);
            address = builder.CreateAdd(address, builder.CreateMul(builder.CreateSExt(element, word), scale));
        }
        addresses.push_back(
            builder.CreateSelect(builder.CreateExtractElement(mask, lane), address, builder.getInt64(ZONE_END)));
    }
    return addresses;
}

bool isRealCall(const Instruction &instruction) {
    auto *call = dyn_cast<CallBase>(&instruction);
    return call && !call->isInlineAsm() && !isa<IntrinsicInst>(call);
}

} // namespace cofferdam

// Emitting calls to the runtime, and the code that starts it.
#include <llvm/IR/MDBuilder.h>
#include <llvm/Transforms/Utils/BasicBlockUtils.h>
#include <llvm/Transforms/Utils/ModuleUtils.h>

#include "pass.h"

namespace cofferdam {
namespace {

constexpr StringLiteral StartAttribute = "cofferdam-start";

StringRef sectionOf(Step step) { return step == Step::Place ? "cofferdam_place" : "cofferdam_link"; }

Function *addStartFunction(Module &module, GlobalValue::LinkageTypes linkage, StringRef name) {
    LLVMContext &context = module.getContext();
    auto *function = Function::Create(FunctionType::get(Type::getVoidTy(context), false), linkage, name, module);
    function->addFnAttr(StartAttribute);
    ReturnInst::Create(context, BasicBlock::Create(context, "", function));
    return function;
}

} // namespace

Instruction *atStart(Module &module, Step step) {
    Function *function = addStartFunction(module, GlobalValue::InternalLinkage, "cofferdam.start");
    appendToGlobalCtors(module, function, static_cast<int>(step));
    auto *entry = new GlobalVariable(module, function->getType(), false, GlobalValue::PrivateLinkage,
                                     function, "cofferdam.entry");
    entry->setSection(sectionOf(step));
    appendToUsed(module, entry);

    // In an executable, it is called both through its entry and as a constructor.
    IRBuilder<> builder(&function->front().front());
    auto *done = new GlobalVariable(module, builder.getInt1Ty(), false, GlobalValue::PrivateLinkage,
                                    builder.getFalse(), "cofferdam.done");
    enterUnlikely(builder, builder.CreateNot(builder.CreateLoad(builder.getInt1Ty(), done)), true);
    return builder.CreateStore(builder.getTrue(), done);
}

// A library's constructor can call into the executable, as libstdc++'s calls a replaced malloc.
void startEarly(Module &module) {
    Function *main = module.getFunction("main");
    if (!main || main->isDeclaration())
        return;
    Function *function = addStartFunction(module, GlobalValue::WeakAnyLinkage, "__cofferdam_start_program");
    IRBuilder<> builder(&function->front().front());
    auto bound = [&](const Twine &name) {
        auto *symbol = new GlobalVariable(module, builder.getInt8Ty(), true,
                                          GlobalValue::ExternalWeakLinkage, nullptr, name);
        symbol->setVisibility(GlobalValue::HiddenVisibility);
        return symbol;
    };
    for (Step step : {Step::Place, Step::Link})
        callRuntime(builder, "run_each",
                    {bound("__start_" + sectionOf(step)), bound("__stop_" + sectionOf(step))});
}

bool runsAtStart(const Function &function) {
    auto isResolved = [&](const GlobalIFunc &symbol) { return symbol.getResolverFunction() == &function; };
    return function.hasFnAttribute(StartAttribute) || any_of(function.getParent()->ifuncs(), isResolved);
}

CallInst *callRuntime(IRBuilder<> &builder, StringRef name, ArrayRef<Value *> arguments) {
    Type *word = builder.getInt64Ty();
    SmallVector<Value *> words;
    for (Value *argument : arguments)
        words.push_back(argument->getType()->isPointerTy() ? builder.CreatePtrToInt(argument, word)
                                                           : builder.CreateZExt(argument, word));
    auto *type = FunctionType::get(builder.getVoidTy(), SmallVector<Type *>(words.size(), word), false);
    // Unlike a lazy PLT slot, an eager binding is read-only, and clobbers no register.
    auto attributes = AttributeList::get(builder.getContext(), AttributeList::FunctionIndex,
                                         {Attribute::NonLazyBind, Attribute::NoUnwind});
    Module *module = builder.GetInsertBlock()->getModule();
    return builder.CreateCall(module->getOrInsertFunction(("__cofferdam_" + name).str(), type, attributes), words);
}

Constant *readOnlyWord(IRBuilder<> &builder, uint64_t value) {
    Module &module = *builder.GetInsertBlock()->getModule();
    std::string name = "cofferdam." + utohexstr(value);
    return module.getOrInsertGlobal(name, builder.getInt64Ty(), [&] {
        return new GlobalVariable(module, builder.getInt64Ty(), true, GlobalValue::PrivateLinkage,
                                  builder.getInt64(value), name);
    });
}

void enterUnlikely(IRBuilder<> &builder, Value *condition, bool comesBack) {
    MDNode *weights = MDBuilder(builder.getContext()).createBranchWeights(1, 1 << 20);
    builder.SetInsertPoint(SplitBlockAndInsertIfThen(condition, &*builder.GetInsertPoint(), !comesBack, weights));
}

void reportError(Module &module, const Twine &message) { module.getContext().emitError("cofferdam: " + message); }

} // namespace cofferdam

// The plug-in's options, and the order of its work.
//
// Marks are fixed before optimisation, while each access is still in the function that was
// annotated. Checks and switches are added after it, so they cover all that it makes.
#include <llvm/Passes/PassBuilder.h>
#include <llvm/Passes/PassPlugin.h>
#include <llvm/Transforms/IPO/PassManagerBuilder.h>

#include "pass.h"

namespace cofferdam {
namespace {

cl::opt<technique> Technique(
    "cofferdam-technique", cl::desc("How safe regions are protected"), cl::init(MASK_BOTH),
    cl::ZeroOrMore,
    cl::values(clEnumValN(MASK_BOTH, "mask", "Check unmarked reads and writes"),
               clEnumValN(MASK_BOTH, "mask-both", "The same"),
               clEnumValN(MASK_WRITES, "mask-writes", "Check unmarked writes"),
               clEnumValN(MASK_READS, "mask-reads", "Check unmarked reads"),
               clEnumValN(KEYS, "keys", "Switch a protection key at marked accesses"),
               clEnumValN(PAGES, "pages", "Switch page rights at marked accesses"),
               clEnumValN(CIPHER, "cipher", "Decrypt and encrypt at marked accesses")));

cl::list<Point> SwitchPoints(
    "cofferdam-switch-at", cl::desc("Where else to switch"), cl::CommaSeparated,
    cl::values(clEnumValN(Point::Calls, "calls", "Every call and return"),
               clEnumValN(Point::Indirect, "indirect", "Indirect calls and computed gotos"),
               clEnumValN(Point::SystemCalls, "syscalls", "System calls"),
               clEnumValN(Point::Allocator, "allocator", "Calls of the allocator")));

cl::opt<bool> ShadowStack("cofferdam-shadow-stack", cl::ZeroOrMore,
                          cl::desc("Check each return address against a protected copy"));

bool usesSafeStack(const Module &module) {
    return any_of(module, [](auto &function) { return function.hasFnAttribute(Attribute::SafeStack); });
}

// The old pass manager ignores plug-ins, and would build a program with no protection.
RegisterStandardPasses RefuseOldManager(PassManagerBuilder::EP_EarlyAsPossible, [](auto &, auto &) {
    report_fatal_error("cofferdam: safe regions need the new pass manager: remove -flegacy-pass-manager", false);
});

/// Why the options cannot work, or null.
const char *objection(const Module &module) {
    Triple target(module.getTargetTriple());
    bool stopsWrites = Technique != MASK_READS;
    if (target.getArch() != Triple::x86_64 || !target.isOSLinux() || target.isX32())
        return "safe regions need x86-64 Linux";
    if (!SwitchPoints.empty() && !isSwitching(Technique))
        return "masking has no switches to place: add -mllvm -cofferdam-technique=keys, pages or cipher";
    if (ShadowStack && !stopsWrites)
        return "mask-reads would leave the shadow stack writable: use -cofferdam-technique=mask-writes";
    if (usesSafeStack(module) && (!stopsWrites || isSwitching(Technique)))
        return "a safe stack is always open, so it needs -cofferdam-technique=mask-writes or mask";
    if (any_of(module, [](auto &it) { return it.hasFnAttribute(Attribute::SafeStack) && it.hasStackProtectorFnAttr(); }))
        return "SafeStack would write canaries through a pointer that is not protected: add -fno-stack-protector";
    return nullptr;
}

/// True the first time. Bitcode can pass through clang again, and must not be instrumented twice.
bool claim(Module &module, StringRef name) {
    bool isFirst = !module.getNamedMetadata(name);
    module.getOrInsertNamedMetadata(name);
    return isFirst;
}

void prepare(Module &module) {
    if (const char *message = objection(module))
        return reportError(module, message);
    if (!claim(module, "cofferdam.prepared"))
        return;
    unsigned uses = ShadowStack ? USES_SHADOW_STACK : 0;
    if (any_of(module, [](Function &function) { return !function.isDeclaration(); }))
        uses |= usesSafeStack(module) ? USES_SAFE_STACK : USES_ORDINARY_STACK;

    fixMarks(module);
    IRBuilder<> builder(atStart(module, Step::Place));
    callRuntime(builder, "start", {builder.getInt64(Technique), builder.getInt64(uses)});
    relocateGlobals(module);
    startEarly(module);
}

/// Lets the runtime tell this function's frames from those of code that was not recompiled.
void tagSafeFrame(Function &function) {
    // Two words keep the function aligned.
    uint64_t words[] = {0, SAFE_FRAME_TAG};
    function.setPrefixData(ConstantDataArray::get(function.getContext(), words));
}

void instrument(Module &module) {
    if (objection(module) || !claim(module, "cofferdam.instrumented"))
        return;
    bool onSafeStack = usesSafeStack(module);
    if (!isSwitching(Technique))
        wrapLibraryFunctions(module);
    for (Function &function : module) {
        if (function.isDeclaration())
            continue;
        if (function.hasFnAttribute(Attribute::SafeStack))
            copyArgumentsByValue(function);
        restrainBackend(function, Technique);
        maskAccesses(function, Technique, onSafeStack);
        if (function.hasFnAttribute(Attribute::Naked))
            continue;
        if (function.hasFnAttribute(Attribute::SafeStack))
            tagSafeFrame(function);
        if (!runsAtStart(function)) {
            addSwitchPoints(function, SwitchPoints);
            if (ShadowStack)
                addShadowStack(function);
        }
        if (isSwitching(Technique))
            addSwitches(function, Technique);
    }
    if (!isSwitching(Technique) && !module.getModuleInlineAsm().empty())
        module.getContext().diagnose(DiagnosticInfoInlineAsm(
            "cofferdam: assembly at file scope is not masked, and can reach safe regions", DS_Warning));
}

template <void (*Work)(Module &)> struct Stage : PassInfoMixin<Stage<Work>> {
    PreservedAnalyses run(Module &module, ModuleAnalysisManager &) {
        Work(module);
        return PreservedAnalyses::none();
    }

    static bool isRequired() { return true; }

    static void add(ModulePassManager &passes, OptimizationLevel) { passes.addPass(Stage()); }
};

} // namespace
} // namespace cofferdam

extern "C" [[gnu::visibility("default")]] llvm::PassPluginLibraryInfo llvmGetPassPluginInfo() {
    using namespace cofferdam;
    return {LLVM_PLUGIN_API_VERSION, "cofferdam-safe-regions", LLVM_VERSION_STRING, [](PassBuilder &builder) {
                builder.registerPipelineStartEPCallback(Stage<prepare>::add);
                builder.registerOptimizerLastEPCallback(Stage<instrument>::add);
            }};
}

// What the pass knows about functions that are not recompiled.
#include <llvm/ADT/StringSet.h>

#include "pass.h"

namespace cofferdam {
namespace {

// A letter for each leading argument: a pointer that is read (r), written (w) or both (b), or
// the pointers' length in bytes (n) or in wide characters (N). A function that stops at a
// terminator has no length here, since it would meet a guard before any region. It may have a limit
// on what it writes (l, L), or write just one pointer (p).
constexpr std::pair<StringLiteral, StringLiteral> Signatures[] = {
    {"wrn", "memcpy memmove mempcpy strncpy stpncpy"},
    {"wrN", "wmemcpy wmemmove wmempcpy wcsncpy wcpncpy"},
    {"rwn", "bcopy swab"},
    {"w-n", "memset"},
    {"w-N", "wmemset"},
    {"wn", "bzero explicit_bzero"},
    {"bn", "memfrob"},
    {"rrn", "memcmp bcmp memcmpeq"},
    {"rrN", "wmemcmp"},
    {"r-n", "memrchr"},
    {"r-r", "memmem"},
    {"wr", "strcpy stpcpy wcscpy wcpcpy sprintf vsprintf"},
    {"wrl", "strlcpy strxfrm strxfrm_l wcstombs"},
    {"wrL", "wcslcpy wcsxfrm mbstowcs"},
    {"wr-l", "memccpy"},
    {"wlr", "snprintf vsnprintf strftime"},
    {"wLr", "swprintf vswprintf"},
    {"w--r", "__sprintf_chk __vsprintf_chk"},
    {"wl--r", "__snprintf_chk __vsnprintf_chk"},
    {"wL--r", "__swprintf_chk __vswprintf_chk"},
    {"br", "strcat strncat strlcat strtok strsep wcscat wcsncat wcslcat"},
    {"brb", "strtok_r wcstok"},
    {"b", "strfry"},
    {"-wl", "strerror_r xpg_strerror_r"},
    {"rr", "strcmp strncmp strcasecmp strncasecmp strcasecmp_l strncasecmp_l strcoll strcoll_l strverscmp "
           "strstr strcasestr strspn strcspn strpbrk wcscmp wcsncmp wcscasecmp wcsncasecmp wcscoll wcsstr "
           "wcsspn wcscspn wcspbrk"},
    {"r", "memchr rawmemchr strlen strnlen strchr strrchr strchrnul index rindex strdup strndup wmemchr "
          "wcslen wcsnlen wcschr wcsrchr wcschrnul wcsdup atoi atol atoll atof"},
    {"rp", "strtol strtoul strtoll strtoull strtoimax strtoumax strtof strtod strtold"},
};

// The compiler calls libatomic for an object that is large or misaligned.
constexpr std::pair<StringLiteral, StringLiteral> AtomicSignatures[] = {
    {"load", "nrw"}, {"store", "nwr"}, {"exchange", "nbrw"}, {"compare_exchange", "nbbr"},
};
constexpr std::pair<StringLiteral, StringLiteral> SizedAtomicSignatures[] = {
    {"load_", "r"}, {"store_", "w"}, {"compare_exchange_", "bb"}, {"exchange_", "b"}, {"fetch_", "b"},
};

/// Without the decoration of glibc's fortified and large-file variants.
StringRef plainName(StringRef name) {
    if (name.consume_front("__") && !name.consume_back("_chk"))
        name.consume_back("_2");
    name.consume_front("isoc23_");
    return name;
}

StringRef signatureOf(const Function &function) {
    static const StringMap<StringRef> signatures = [] {
        StringMap<StringRef> map;
        for (auto [signature, names] : Signatures)
            for (StringRef name : split(names, ' '))
                map[name] = signature;
        return map;
    }();
    if (!function.isDeclarationForLinker())
        return "";
    StringRef name = function.getName();
    if (name.consume_front("__atomic_")) {
        for (auto [operation, signature] : AtomicSignatures)
            if (name == operation)
                return signature;
        for (auto [operation, signature] : SizedAtomicSignatures)
            if (name.startswith(operation))
                return signature;
        return name.contains("_fetch_") ? "b" : "";
    }
    return signatures.lookup(signatures.count(name) ? name : plainName(name));
}

const Function *calleeOf(const CallBase &call) {
    return dyn_cast<Function>(call.getCalledOperand()->stripPointerCasts());
}

bool isCallee(const Use &use) {
    if (auto *cast = dyn_cast<ConstantExpr>(use.getUser()); cast && cast->isCast())
        return all_of(cast->uses(), isCallee);
    auto *call = dyn_cast<CallBase>(use.getUser());
    return call && call->isCallee(&use);
}

} // namespace

Accesses libraryAccessesOf(CallBase &call) {
    const Function *callee = calleeOf(call);
    StringRef signature = callee ? signatureOf(*callee).take_front(call.arg_size()) : "";
    auto integer = [&](char letter) -> Value * {
        size_t index = signature.find_insensitive(letter);
        bool isGiven = index != StringRef::npos && call.getArgOperand(index)->getType()->isIntegerTy();
        return isGiven ? call.getArgOperand(index) : nullptr;
    };
    unsigned unit = signature.find_first_of("NL") != StringRef::npos ? sizeof(wchar_t) : 1;
    Value *pointerSize = ConstantInt::get(Type::getInt64Ty(call.getContext()), sizeof(void *));

    Accesses accesses;
    for (auto [letter, operand] : zip(signature, call.args()))
        if (StringRef("rwbp").contains(letter) && operand->getType()->isPointerTy())
            accesses.push_back({&operand, letter == 'r' || letter == 'b', letter != 'r',
                                letter == 'p' ? pointerSize : integer('n'), unit, integer('l')});
    return accesses;
}

void wrapLibraryFunctions(Module &module) {
    for (Function &function : make_early_inc_range(module)) {
        // A weak function's address tells whether it exists.
        bool canWrap = !function.isVarArg() && !function.hasExternalWeakLinkage();
        if (!canWrap || signatureOf(function).empty() || all_of(function.uses(), isCallee))
            continue;
        // Modules share the wrapper, so that their pointers to it are equal.
        auto *wrapper = Function::Create(function.getFunctionType(), GlobalValue::LinkOnceODRLinkage,
                                         "cofferdam.checked." + function.getName(), module);
        wrapper->setComdat(module.getOrInsertComdat(wrapper->getName()));
        wrapper->setHasUWTable();
        function.replaceUsesWithIf(wrapper, [](Use &use) { return !isCallee(use); });

        IRBuilder<> builder(BasicBlock::Create(module.getContext(), "", wrapper));
        CallInst *call = builder.CreateCall(&function, SmallVector<Value *>(make_pointer_range(wrapper->args())));
        builder.CreateRet(call->getType()->isVoidTy() ? nullptr : call);
    }
}

bool callsAllocator(const CallBase &call) {
    static const StringSet<> names = {"malloc",   "calloc", "realloc", "reallocarray",  "free",
                                      "memalign", "valloc", "pvalloc", "aligned_alloc", "posix_memalign"};
    // Every form of new, new[], delete and delete[], but for placement.
    static const StringSet<> operators = {"_Znw", "_Zna", "_Zdl", "_Zda"};
    const Function *callee = calleeOf(call);
    StringRef name = callee ? callee->getName() : "";
    bool isPlacement = name.endswith("mPv") || name.endswith("PvS_");
    return names.contains(name) || (operators.contains(name.take_front(4)) && !isPlacement);
}

bool makesSystemCall(const CallBase &call) {
    // The kernel's names, and then the wrappers that the C library calls something else.
    static const StringSet<> names = {
#include "system_calls.inc"
        "syscall", "_exit",   "execl",     "execle",  "execlp",  "execv",       "execvp",
        "fstatat", "eventfd", "ftruncate", "pread",   "pwrite",  "posix_spawn", "pselect",
        "raise",   "recv",    "send",      "sbrk",    "signal",  "sigaction",   "sigprocmask",
        "sleep",   "usleep",  "wait",      "waitpid", "prlimit", "sigsuspend",  "pthread_sigmask",
    };
    if (auto *assembly = dyn_cast<InlineAsm>(call.getCalledOperand()))
        return StringRef(assembly->getAsmString()).contains("syscall");
    const Function *callee = calleeOf(call);
    if (!callee || !callee->isDeclarationForLinker())
        return false;
    StringRef name = plainName(callee->getName());
    return names.contains(name) || (name.consume_back("64") && names.contains(name));
}

} // namespace cofferdam

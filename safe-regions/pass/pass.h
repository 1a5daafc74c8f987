// The parts of the plug-in. plugin.cpp runs them.
#pragma once

#include <llvm/IR/IRBuilder.h>
#include <llvm/IR/InlineAsm.h>
#include <llvm/IR/InstIterator.h>
#include <llvm/IR/IntrinsicInst.h>
#include <llvm/IR/Module.h>

#include "abi.h"

namespace cofferdam {

using namespace llvm;

/// The name of both the annotation and the metadata that mark an access.
constexpr StringLiteral MarkName = "cofferdam.safe";

// ---- accesses.cpp, libc.cpp

/// One operand through which an instruction reads or writes memory.
struct Access {
    Use *pointer;
    bool reads;
    bool writes;
    /// In units. Null if the access is small, or moves upwards byte by byte as through a string.
    Value *length = nullptr;
    unsigned unit = 1;
    /// With no length, the most units that it can write, if that is known.
    Value *limit = nullptr;

    Instruction *instruction() const { return cast<Instruction>(pointer->getUser()); }
};
using Accesses = SmallVector<Access, 2>;

Accesses accessesOf(Instruction &instruction);
/// True for a gather or a scatter, whose lanes each have an address.
bool hasLanes(const Instruction &instruction);
/// The address of each lane as an integer, or ZONE_END where the lane is off.
SmallVector<Value *> laneAddresses(IRBuilder<> &builder, const Access &access);
/// True for a call that runs another function, as intrinsics and assembly do not.
bool isRealCall(const Instruction &instruction);

/// Empty unless the call is to one of the C library's memory and string functions.
Accesses libraryAccessesOf(CallBase &call);
/// Routes pointers to those functions through wrappers, which can be instrumented.
void wrapLibraryFunctions(Module &module);
bool callsAllocator(const CallBase &call);
bool makesSystemCall(const CallBase &call);

// ---- marks.cpp

/// Turns annotations and metadata into marks that optimisation keeps.
void fixMarks(Module &module);
void mark(Instruction &instruction);
bool isMarked(const Access &access);
bool isMarked(Instruction &instruction);

// ---- globals.cpp

bool isSafeGlobal(const Value *value);
/// Moves each safe global into a region.
void relocateGlobals(Module &module);

// ---- runtime.cpp

/// Every module's Place step runs before any module's Link step.
enum class Step { Place, Link };

/// Adds a function that runs once at start-up, and returns the place for its code.
Instruction *atStart(Module &module, Step step);
/// In the module with `main`, lets the runtime run the executable's steps before any constructor.
void startEarly(Module &module);
/// True if the function may run before the runtime has started.
bool runsAtStart(const Function &function);
/// Calls __cofferdam_NAME. Each argument is passed as a 64-bit integer.
CallInst *callRuntime(IRBuilder<> &builder, StringRef name, ArrayRef<Value *> arguments);
/// The address of a constant. An x86 instruction can take 64 bits from memory, but not as an immediate.
Constant *readOnlyWord(IRBuilder<> &builder, uint64_t value);
/// Emits a branch on a condition that seldom holds, and moves the builder into it.
void enterUnlikely(IRBuilder<> &builder, Value *condition, bool comesBack);
void reportError(Module &module, const Twine &message);

// ---- addresses.cpp

/// How far from a checked address an access may be, and still land in a guard at worst.
constexpr uint64_t Reach = GUARD_SIZE / 2;

/// The earliest pointer that this one is certain to be within Reach of.
Value *baseOf(Value *pointer, const DataLayout &layout);
/// True if no attacker can influence the base, and it is not that of a safe region.
bool isFixedBase(Value *base, const DataLayout &layout, bool onSafeStack);

// ---- backend.cpp

/// The same pointer, from empty assembly that no optimisation sees through.
CallInst *opaque(IRBuilder<> &builder, Value *pointer, Type *result = nullptr);
/// Keeps code generation from moving an access away from its check, or between two switches.
void restrainBackend(Function &function, technique technique);
/// Makes the copies that SafeStack would make later, with no check, on the unsafe stack.
void copyArgumentsByValue(Function &function);

// ---- checks.cpp

/// Stops the process if the base is in the zone.
void emitCheck(Instruction *before, Value *base, bool writes);
/// The same, unless the runtime allows an access to those bytes of a safe stack.
void emitStackCheck(Instruction *before, Value *base, int64_t offset, Value *size, bool writes);
/// The range's first address in the zone, or else an address outside it.
Value *firstInZone(IRBuilder<> &builder, Value *address, Value *size);
Value *isBelowZoneEnd(IRBuilder<> &builder, Value *address);

// ---- mask.cpp, switches.cpp, shadow_stack.cpp

/// Keeps unmarked accesses out of the zone. Under a switching technique that leaves only the
/// unmarked operands of marked instructions, which run while the regions are open.
void maskAccesses(Function &function, technique technique, bool onSafeStack);

enum class Point { Calls, Indirect, SystemCalls, Allocator };

/// Adds a marked access at each such point.
void addSwitchPoints(Function &function, ArrayRef<Point> points);
/// Opens the regions for each marked access.
void addSwitches(Function &function, technique technique);

void addShadowStack(Function &function);

inline bool isSwitching(technique technique) { return technique >= KEYS; }

inline SmallVector<Instruction *> instructionsOf(Function &function) {
    return SmallVector<Instruction *>(make_pointer_range(instructions(function)));
}

/// Where code must go to run before a return. Nothing may follow a `musttail` call.
inline Instruction *exitOf(ReturnInst &exit) {
    Instruction *call = exit.getParent()->getTerminatingMustTailCall();
    return call ? call : &exit;
}

} // namespace cofferdam

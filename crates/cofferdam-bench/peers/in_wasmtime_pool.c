// Runs each call in a new instance, from Wasmtime's pooling allocator and a copy-on-write image.
// The wheel that has the library has no headers, so what is used of its C interface is declared here.
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct { size_t size; void *data; } vector;
typedef struct { uint8_t kind; int64_t number; } value;
enum { I64 = 1 };

void *wasm_config_new(void);
void *wasm_engine_new_with_config(void *config);
void *wasm_store_new(void *engine);
void wasm_store_delete(void *store);
void *wasm_module_new(void *store, const vector *bytes);
void *wasm_instance_new(void *store, void *module, const vector *imports, void **trap);
void wasm_instance_delete(void *instance);
void wasm_instance_exports(void *instance, vector *exports);
void wasm_extern_vec_delete(vector *exports);
void *wasm_extern_as_func(void *export);
void *wasm_func_call(void *function, const vector *arguments, vector *results);
void wasmtime_config_memory_init_cow_set(void *config, bool is_on);
void *wasmtime_pooling_allocation_config_new(void);
void wasmtime_pooling_allocation_config_total_memories_set(void *pool, uint32_t count);
void wasmtime_pooling_allocation_config_linear_memory_keep_resident_set(void *pool, size_t bytes);
void wasmtime_pooling_allocation_strategy_set(void *config, void *pool);

static void *engine, *module;

// Wasmtime resets the first `resident` bytes by writing them, and gives the rest to the kernel.
uint64_t load(void *bytes, size_t size, size_t resident) {
    void *config = wasm_config_new(), *pool = wasmtime_pooling_allocation_config_new();
    wasmtime_config_memory_init_cow_set(config, true);
    wasmtime_pooling_allocation_config_total_memories_set(pool, 4);
    wasmtime_pooling_allocation_config_linear_memory_keep_resident_set(pool, resident);
    wasmtime_pooling_allocation_strategy_set(config, pool);
    engine = wasm_engine_new_with_config(config);
    module = wasm_module_new(wasm_store_new(engine), &(vector){size, bytes});
    return module != NULL;
}

// The module exports its memory, and then one function.
uint64_t run(uint64_t argument) {
    void *store = wasm_store_new(engine);
    void *instance = wasm_instance_new(store, module, &(vector){0, NULL}, NULL);
    if (!instance) abort();
    vector exports;
    wasm_instance_exports(instance, &exports);
    value in = {I64, (int64_t)argument}, out;
    void *function = wasm_extern_as_func(((void **)exports.data)[1]);
    if (wasm_func_call(function, &(vector){1, &in}, &(vector){1, &out})) abort();
    wasm_extern_vec_delete(&exports);
    wasm_instance_delete(instance);
    wasm_store_delete(store);
    return (uint64_t)out.number;
}

#include <cofferdam_safe_regions.h>

COFFERDAM_SAFE_GLOBAL int shared[4] = {10, 20, 30, 40};

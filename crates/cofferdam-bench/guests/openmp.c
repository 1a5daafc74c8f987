// Heat spreading over a plate, in OpenMP: many short parallel loops, with a barrier after each.
#include <stdint.h>
#include <string.h>

#define SIDE 768

static float plates[2][SIDE][SIDE];

uint64_t spread_heat(uint64_t steps) {
    memset(plates, 0, sizeof plates);
    for (int column = 0; column < SIDE; column++) plates[0][0][column] = plates[1][0][column] = 1000;
    for (int row = 1; row < SIDE; row++)
        for (int column = 0; column < SIDE; column++) plates[0][row][column] = (row * 31 + column) % 97;
    for (uint64_t step = 0; step < steps; step++) {
        float(*old)[SIDE] = plates[step % 2], (*new)[SIDE] = plates[1 - step % 2];
#pragma omp parallel for num_threads(2)
        for (int row = 1; row < SIDE - 1; row++)
            for (int column = 1; column < SIDE - 1; column++)
                new[row][column] = (old[row - 1][column] + old[row + 1][column] + old[row][column - 1] +
                                    old[row][column + 1]) / 4;
    }
    uint64_t sum = 0;
    for (int row = 0; row < SIDE; row++) sum += (uint64_t)plates[steps % 2][row][row];
    return sum;
}

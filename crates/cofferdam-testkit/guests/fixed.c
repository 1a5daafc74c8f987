// A program that says that it has started, and then waits for the end of its input.
#include <unistd.h>

int main(void) {
    char byte = 0;
    return write(1, &byte, 1) == 1 && read(0, &byte, 1) == 0 ? 7 : 1;
}

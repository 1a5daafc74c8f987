// A library that leaves the flushing of its file to a destructor.
#include <fstream>

static std::ofstream journal;

extern "C" int note_in(const char *path) {
    journal.open(path);
    return (journal << "noted").good();
}

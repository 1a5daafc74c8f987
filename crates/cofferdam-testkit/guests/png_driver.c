// libpng's low-level API, which reports errors with longjmp.
#include <png.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_SIDE = 256, MAX_ROW = MAX_SIDE * 8 };

struct cursor {
    unsigned char *at, *end;
};

static _Thread_local char complaint[200];

const char *last_complaint(void) { return complaint; }

static void on_error(png_structp png, const char *message) {
    snprintf(complaint, sizeof complaint, "%s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, const char *message) { (void)png, (void)message; }

static void on_flush(png_structp png) { (void)png; }

static unsigned char *advance(png_structp png, size_t length) {
    struct cursor *cursor = png_get_io_ptr(png);
    if (length > (size_t)(cursor->end - cursor->at)) png_error(png, "the file ends early");
    return (cursor->at += length) - length;
}

static void on_read(png_structp png, unsigned char *data, size_t length) {
    memcpy(data, advance(png, length), length);
}

static void on_write(png_structp png, unsigned char *data, size_t length) {
    memcpy(advance(png, length), data, length);
}

// Reads the rows, as they are stored or else as 8-bit RGBA, into `pixels`, which has room for
// MAX_SIDE rows of MAX_ROW. Returns their length, or -1 once libpng has jumped back here.
long decode(unsigned char *file, size_t length, unsigned char *pixels, int as_rgba) {
    struct cursor cursor = {file, file + length};
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, NULL, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    volatile long result = -1;
    if (!setjmp(png_jmpbuf(png))) {
        png_set_read_fn(png, &cursor, on_read);
        png_set_user_limits(png, MAX_SIDE, MAX_SIDE);
        png_read_info(png, info);
        if (as_rgba) {
            png_set_expand(png);
            png_set_scale_16(png);
            png_set_gray_to_rgb(png);
            png_set_add_alpha(png, 0xff, PNG_FILLER_AFTER);
            png_set_gamma(png, 1.8, 0.45455);
        }
        png_set_interlace_handling(png);
        png_read_update_info(png, info);
        size_t height = png_get_image_height(png, info), row = png_get_rowbytes(png, info);
        unsigned char *rows[MAX_SIDE];
        for (size_t y = 0; y < height; y++) rows[y] = memset(pixels + y * row, 0, row);
        png_read_image(png, rows);
        png_read_end(png, info);
        result = height * row;
    }
    png_destroy_read_struct(&png, &info, NULL);
    return result;
}

// Writes a square image from rows that lie end to end. Returns the file's length, or -1.
long encode(const unsigned char *pixels, int side, int type, int depth, int interlace,
            unsigned char *file, size_t room) {
    struct cursor cursor = {file, file + room};
    png_structp png = png_create_write_struct(PNG_LIBPNG_VER_STRING, NULL, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    volatile long result = -1;
    if (!setjmp(png_jmpbuf(png))) {
        png_set_write_fn(png, &cursor, on_write, on_flush);
        png_set_IHDR(png, info, side, side, depth, type, interlace, 0, 0);
        if (type == PNG_COLOR_TYPE_PALETTE) {
            png_color palette[256];
            for (int i = 0; i < 256; i++) palette[i] = (png_color){i, i * 7, 255 - i};
            png_set_PLTE(png, info, palette, 1 << depth);
        }
        png_write_info(png, info);
        size_t row = png_get_rowbytes(png, info);
        for (int passes = png_set_interlace_handling(png); passes > 0; passes--)
            for (int y = 0; y < side; y++) png_write_row(png, pixels + y * row);
        png_write_end(png, info);
        result = cursor.at - file;
    }
    png_destroy_write_struct(&png, &info);
    return result;
}

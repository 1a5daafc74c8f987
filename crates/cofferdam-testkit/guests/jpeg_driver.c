// Decodes with libjpeg's own API, which calls back for errors and must not be returned to.
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

static void on_error(j_common_ptr jpeg) { longjmp(*(jmp_buf *)jpeg->client_data, 1); }

static void on_message(j_common_ptr jpeg) { (void)jpeg; }

// Returns the length of the pixels, or minus the code of libjpeg's error.
long decode(const unsigned char *file, size_t length, unsigned char *pixels, size_t room,
            int method) {
    jmp_buf failed;
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors), .client_data = &failed};
    errors.error_exit = on_error;
    errors.output_message = on_message;
    volatile long written = 0;
    if (setjmp(failed)) {
        written = -errors.msg_code;
    } else {
        jpeg_create_decompress(&jpeg);
        jpeg_mem_src(&jpeg, file, length);
        jpeg_read_header(&jpeg, TRUE);
        jpeg.dct_method = method;
        jpeg_start_decompress(&jpeg);
        size_t row = (size_t)jpeg.output_width * jpeg.output_components;
        while (jpeg.output_scanline < jpeg.output_height && written + row <= room)
            written += row * jpeg_read_scanlines(&jpeg, &(JSAMPROW){pixels + written}, 1);
    }
    jpeg_destroy_decompress(&jpeg);
    return written;
}

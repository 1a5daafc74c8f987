/* Built without the plug-in. */
long with_variable(void callback(long *variable, void **return_address)) {
    long variable = 0;
    callback(&variable, (void **)__builtin_frame_address(0) + 1);
    return *(volatile long *)&variable;
}

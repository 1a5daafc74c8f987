#ifndef WIPING_H
#define WIPING_H

struct sshbuf;

/* Wipes what has been read from a buffer, and keeps the rest. */
void wipe_consumed(struct sshbuf *buffer);

#endif

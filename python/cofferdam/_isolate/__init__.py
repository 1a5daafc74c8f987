"""`isolate` and `Executor`: Python functions in a second CPython, inside a domain.

    function, executor   what users hold
    settings             their options
    pool                 a function's instances, and the course of each call
    instance             one domain: its set-up, its checkpoint, and each exchange with it
    interpreter          starting CPython, and what it may read of the installation
    sources              which of the project's own modules a guest may import
    request              pickling for the guest, which trusts the host
    reply                decoding for the host, which trusts nothing
    untrusted            checks for single fields of it
    standard, named,     the objects that a reply may hold
      exceptions
    relay                a guest's imports, output, warnings and log records
    frames               where a guest's Python code was when it failed
    wire                 the format that both sides share
    guest                the code that runs in the domain

Guests import this file too, so it imports nothing.
"""

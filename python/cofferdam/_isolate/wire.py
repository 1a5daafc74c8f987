"""The format of all that a guest sends. It holds only data: no name of code, and no reference.

A value is a tag, and then:

    NONE, FALSE, TRUE            nothing
    INT, FLOAT                   eight bytes
    BIG_INT, TEXT                a length, and that many bytes
    BYTES, BYTEARRAY             the same
    FAR_BYTES, FAR_BYTEARRAY     a length, and the address of the bytes in the guest
    LIST, TUPLE, SET, FROZENSET  a run
    DICT                         a run of keys, and a run of values
    STANDARD                     a run: a key of the table in `standard`, and its fields
    NAMED                        a run: an index of the caller's types, a value and attributes
    EXCEPTION                    a run: the fields that `exceptions` takes

A run is a kind, a count, and then that many values (MIXED), or as many eight-byte numbers (INTS,
FLOATS), or one TEXT in which NULs part the strings (TEXTS).
"""

from struct import Struct

NONE, FALSE, TRUE, INT, FLOAT, BIG_INT, TEXT, BYTES, BYTEARRAY, FAR_BYTES, FAR_BYTEARRAY = range(11)
LIST, TUPLE, SET, FROZENSET, DICT, STANDARD, NAMED, EXCEPTION = range(11, 19)
MIXED, INTS, FLOATS, TEXTS = range(4)

# A request is a pickled tuple, which starts with one of these.
CALL, SET_UP, IMPORT = range(3)

# A reply is one of these, a value, and perhaps the call's imports: a list of modules, and a hash of
# how the environment and the path have changed.
RETURNED, RAISED, ENDED, UNSUPPORTED, TOO_LARGE = range(5)

# During a call, a guest may ask a question: a tuple that starts with one of these.
FIND, WRITE, WARN, LOG = range(4)

# In the path to a function, the step past `isolate`, which the host may have applied after import.
PAST_ISOLATE = "<isolate>"

# The answer to WARN, if the host's filters make the warning an error.
RAISE = b"raise"

# What the mailbox holds if the request is the last of the large buffers.
IN_BUFFER = b"\0"
MAILBOX_BYTES = 64 << 10

# Buffers of this size cross apart from the message, in one copy.
FAR = 32 << 10

MAX_DEPTH = 200
MAX_INT_BYTES = 256 << 10
MAX_QUESTION_BYTES = 4 << 20

# A named type may derive from one of these.
BASES = (tuple, list, dict, set, frozenset, str, bytes, int, float, object)

# The attributes that built-in exceptions keep outside their `__dict__`.
EXCEPTION_MEMBERS = (
    *("errno", "strerror", "filename", "filename2", "name", "path", "value"),
    *("msg", "lineno", "offset", "text", "end_lineno", "end_offset"),
)

TAGGED_INT, TAGGED_FLOAT = Struct("=Bq"), Struct("=Bd")
NUMBER, REAL, PLACE = Struct("=q"), Struct("=d"), Struct("=QQ")


def key_of(cls: type) -> str:
    """A standard type's name, less the private modules in which versions differ."""
    return f"{str(cls.__module__).partition('.')[0]}.{cls.__qualname__}"


def name_of(cls: type) -> str:
    module = cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"

//! A second CPython in a domain, driven through its own C API.
//!
//! The guest's half is `cofferdam._isolate.guest`. Its start-up script finds these in `sys`:
//!
//! ```text
//!   _cofferdam_mailbox   memory for a small request, and then the address and length of the reply
//!   _cofferdam_inbox     a list, to which the host appends a request's large buffers
//!   _cofferdam_ask       a function from bytes to bytes, which the host answers
//! ```
//!
//! It leaves `_cofferdam_serve` there, which each request calls. Every address that comes from the
//! guest is only ever handed back to it, or read through the domain's checks.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use cofferdam::{Domain, Error, ErrorKind, Function, Ptr, Result, c_struct};
use cofferdam_options::Interface;
use pyo3::ffi::{METH_O, PyBUF_WRITE, PyVarObject};

pub const MAILBOX_BYTES: usize = 64 << 10;

/// More than any version's `PyConfig`, whose fields only CPython itself touches here.
const CONFIG_BYTES: usize = 4096;

/// The most that the guest may pass to `_cofferdam_ask`.
const MAX_QUESTION_BYTES: usize = 4 << 20;

/// In a `bytes`, the length ends the header, and the data follows that and the hash.
const LENGTH_AT: u64 = size_of::<PyVarObject>() as u64 - 8;
const DATA_AT: u64 = LENGTH_AT + 16;

/// The guest's address of a Python object.
pub type Object = u64;

pub type AnyError = Box<dyn std::error::Error + Send + Sync>;

/// Answers what the guest passes to `_cofferdam_ask`.
pub type Answer = fn(&mut Domain, &[u8]) -> Result<Vec<u8>, AnyError>;

c_struct! {
    /// `PyStatus`.
    struct Status { kind: i32, function: Ptr<u8>, message: Ptr<u8>, exit_code: i32 }
}

/// What the host keeps of a started interpreter. It holds for all later checkpoints and clones.
#[derive(Clone, Copy)]
pub struct Interpreter {
    /// The `PyThreadState` of the thread that serves requests.
    pub thread: u64,
    mailbox: Ptr<u8>,
    inbox: Object,
    serve: Object,
    bytes: Buffers,
    bytearray: Buffers,
    append: Function<fn(Object, Object) -> i32>,
    release: Function<fn(Object)>,
    call: Function<fn(Object) -> Object>,
}

/// The functions that make a `bytes` or a `bytearray`, and find its data.
#[derive(Clone, Copy)]
struct Buffers {
    new: Function<fn(u64, usize) -> Object>,
    data: Function<fn(Object) -> Ptr<u8>>,
}

impl Buffers {
    fn find(domain: &mut Domain, class: &str) -> Result<Self> {
        let new = domain.function(&format!("{class}_FromStringAndSize"))?;
        Ok(Self { new, data: domain.function(&format!("{class}_AsString"))? })
    }

    fn make(self, domain: &mut Domain, length: usize) -> Result<(Object, Ptr<u8>)> {
        let object = made(domain.call(&self.new, (0, length))?)?;
        Ok((object, domain.call(&self.data, (object,))?))
    }
}

impl Interpreter {
    /// Initialises CPython as the command line `args` would, and runs `script` in it.
    pub fn start(
        domain: &mut Domain,
        args: &[OsString],
        script: &str,
        answer: Answer,
    ) -> Result<Self> {
        initialise(domain, args)?;
        let (bytes, bytearray) =
            (Buffers::find(domain, "PyBytes")?, Buffers::find(domain, "PyByteArray")?);

        let mailbox = domain.alloc::<u8>(MAILBOX_BYTES)?;
        let view =
            domain.function::<fn(Ptr<u8>, usize, i32) -> Object>("PyMemoryView_FromMemory")?;
        let view = domain.call(&view, (mailbox, MAILBOX_BYTES, PyBUF_WRITE))?;
        let list = domain.function::<fn(usize) -> Object>("PyList_New")?;
        let inbox = domain.call(&list, (0,))?;
        let ask = function_for_asking(domain, bytes, answer)?;

        let set = domain.function::<fn(Ptr<u8>, Object) -> i32>("PySys_SetObject")?;
        for (name, object) in [("mailbox", view), ("inbox", inbox), ("ask", ask)] {
            let name = domain.copy_in_c_string(format!("_cofferdam_{name}"))?;
            domain.call(&set, (name, made(object)?))?;
        }
        let run = domain.function::<fn(Ptr<u8>, u64) -> i32>("PyRun_SimpleStringFlags")?;
        let script = domain.copy_in_c_string(script)?;
        domain.call(&run, (script, 0))?;

        let get = domain.function::<fn(Ptr<u8>) -> Object>("PySys_GetObject")?;
        let name = domain.copy_in_c_string("_cofferdam_serve")?;
        let serve = domain.call(&get, (name,))?;
        if serve == 0 {
            return Err(cannot_start(domain, "its standard error says why"));
        }
        let thread = domain.function::<fn() -> u64>("PyThreadState_Get")?;
        Ok(Self {
            thread: domain.call(&thread, ())?,
            mailbox,
            inbox,
            serve,
            bytes,
            bytearray,
            append: domain.function("PyList_Append")?,
            release: domain.function("Py_DecRef")?,
            call: domain.function("PyObject_CallNoArgs")?,
        })
    }

    /// Appends a `bytes` or a `bytearray` to the inbox, and returns where to write its data.
    pub fn reserve(&self, domain: &mut Domain, length: usize, writable: bool) -> Result<Ptr<u8>> {
        let class = if writable { self.bytearray } else { self.bytes };
        let (object, data) = class.make(domain, length)?;
        if domain.call(&self.append, (self.inbox, object))? != 0 {
            return Err(no_room());
        }
        domain.call(&self.release, (object,)).and(Ok(data))
    }

    /// Has the guest serve a request that fits the mailbox. Returns where it says its reply is.
    pub fn serve(&self, domain: &mut Domain, request: &[u8]) -> Result<[u64; 2]> {
        domain.write_slice(self.mailbox, request)?;
        made(domain.call(&self.call, (self.serve,))?)?;
        domain.read(self.mailbox.cast())
    }
}

fn initialise(domain: &mut Domain, args: &[OsString]) -> Result<()> {
    let args = args.iter().map(|arg| domain.copy_in_c_string(arg.as_bytes()));
    let args = args.collect::<Result<Vec<_>>>()?;
    let (argv, config) = (domain.copy_in(&args)?, domain.alloc::<u8>(CONFIG_BYTES)?);

    let clear = domain.function::<fn(Ptr<u8>)>("PyConfig_InitPythonConfig")?;
    let set_args =
        domain.function::<fn(Ptr<u8>, usize, Ptr<Ptr<u8>>) -> Status>("PyConfig_SetBytesArgv")?;
    let initialise = domain.function::<fn(Ptr<u8>) -> Status>("Py_InitializeFromConfig")?;
    domain.call(&clear, (config,))?;
    let mut status = domain.call(&set_args, (config, args.len(), argv))?;
    if status.kind == 0 {
        status = domain.call(&initialise, (config,))?;
    }
    if status.kind == 0 {
        return Ok(());
    }
    let why = domain.read_c_string(status.message).unwrap_or_default();
    Err(cannot_start(domain, &why.to_string_lossy()))
}

/// Makes `_cofferdam_ask`: a built-in function whose code is a callback.
fn function_for_asking(domain: &mut Domain, bytes: Buffers, answer: Answer) -> Result<Object> {
    let code = domain.callback::<fn(Object, Object) -> Object>(move |domain, (_, question)| {
        let at = |offset| Ptr::<u8>::at(question.wrapping_add(offset));
        let length = domain.read(at(LENGTH_AT).cast::<usize>())?;
        if length > MAX_QUESTION_BYTES {
            return Err("the guest has sent a message of over 4 MiB".into());
        }
        let question = domain.copy_out(at(DATA_AT), length)?;
        let answer = answer(domain, &question)?;
        let (object, data) = bytes.make(domain, answer.len())?;
        domain.write_slice(data, &answer)?;
        Ok(object)
    })?;
    // A `PyMethodDef`.
    let name = domain.copy_in_c_string("ask")?;
    let definition = [name.address(), code.as_ptr().address(), METH_O as u64, 0];
    let definition = domain.copy_in(&definition)?;
    let new = domain.function::<fn(Ptr<u64>, Object, Object) -> Object>("PyCFunction_NewEx")?;
    domain.call(&new, (definition, 0, 0))
}

/// The functions that are used here fail only for want of memory.
fn made(object: Object) -> Result<Object> {
    if object == 0 { Err(no_room()) } else { Ok(object) }
}

fn no_room() -> Error {
    let fix = Interface::current().option("memory");
    Error::new(ErrorKind::OutOfMemory, format!("the guest has no room for the call: raise {fix}"))
}

fn cannot_start(domain: &Domain, why: &str) -> Error {
    if domain.refusals().contains(&cofferdam::Refusal::Limit("memory")) {
        return no_room();
    }
    Error::new(ErrorKind::BadFile, format!("Python cannot start in a domain: {why}"))
}

//! `async` functions, on an executor that knows nothing of them.

use std::future::poll_fn;
use std::io::Read;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use cofferdam::ErrorKind::BadWrite;
pub use cofferdam::sandbox::__private::block_on;
use cofferdam::sandbox::configure;
use cofferdam::{Result, guest, sandbox};
use testkit::fails;

use crate::{crash, start};

fn begin<F: Future + Send>(future: Pin<&mut F>) {
    assert!(future.poll(&mut Context::from_waker(Waker::noop())).is_pending());
}

/// Gives a sandbox's guest a pipe as its standard output, and returns the other end.
fn listen_to(name: &str) -> std::io::PipeReader {
    let (reader, writer) = std::io::pipe().unwrap();
    configure(name, move |policy| policy.descriptor(1, writer.try_clone().unwrap())).unwrap();
    reader
}

#[test]
fn an_async_body_can_wait_and_call_others() {
    #[sandbox]
    async fn length(text: &str) -> Result<usize> {
        if text.is_empty() { crash() } else { Ok(text.len()) }
    }
    #[sandbox]
    async fn measure(text: &str, lengths: &mut Vec<usize>) -> Result<bool> {
        let mut has_yielded = false;
        poll_fn(|context| {
            context.waker().wake_by_ref();
            if std::mem::replace(&mut has_yielded, true) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
        lengths.push(length(text).await?);
        Ok(guest::is_guest())
    }
    start();
    let mut lengths = vec![1];
    assert!(block_on(measure(&"x".repeat(5000), &mut lengths)).unwrap());
    assert_eq!(lengths, [1, 5000]);
    fails(block_on(length("")), BadWrite, "length");
}

#[test]
fn dropping_a_future_ends_a_transient_call_that_never_blocked_its_executor() {
    #[sandbox(instances = 1)]
    async fn endless(hangs: bool) -> Result<u32> {
        println!();
        while std::hint::black_box(hangs) {
            std::hint::spin_loop();
        }
        Ok(1)
    }
    start();
    let mut output = listen_to("endless");
    {
        let (mut running, mut queued) = (pin!(endless(true)), pin!(endless(true)));
        begin(running.as_mut());
        begin(queued.as_mut());
        output.read_exact(&mut [0]).unwrap();
    }
    assert_eq!(block_on(endless(false)).unwrap(), 1);
}

#[test]
fn dropping_a_future_does_not_cost_a_persistent_domain_its_state() {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    #[sandbox(domain = "slow")]
    async fn slowly() {
        println!();
        std::thread::sleep(Duration::from_millis(50));
        CALLS.fetch_add(1, Relaxed);
    }
    #[sandbox(domain = "slow")]
    fn calls() -> u32 {
        CALLS.load(Relaxed)
    }
    start();
    let mut output = listen_to("slow");
    {
        let mut running = pin!(slowly());
        let _ = running.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        output.read_exact(&mut [0]).unwrap();
    }
    assert_eq!(calls(), 1);
}

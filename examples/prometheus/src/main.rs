//! Serves Cofferdam's counters to Prometheus, at http://127.0.0.1:9184/metrics.
//!
//! With `--once`, it prints them instead.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;

use cofferdam::{Image, Ptr};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let prometheus = PrometheusBuilder::new().install_recorder()?;

    let zlib = Image::open("libz.so.1")?;
    let crc32 = zlib.function::<fn(u64, Ptr<u8>, u32) -> u64>("crc32")?;
    let mut domain = zlib.spawn()?;
    let text = domain.copy_in(b"hello")?;
    domain.call(&crc32, (0, text, 5))?;
    domain.call(&crc32, (0, Ptr::at(8), 5)).unwrap_err();

    if std::env::args().any(|argument| argument == "--once") {
        print!("{}", scrape(&prometheus));
        return Ok(());
    }
    for client in TcpListener::bind("127.0.0.1:9184")?.incoming() {
        if let Err(error) = client.and_then(|client| answer(&client, &prometheus)) {
            eprintln!("cannot answer a scrape: {error}");
        }
    }
    Ok(())
}

fn scrape(prometheus: &PrometheusHandle) -> String {
    cofferdam::record_metrics();
    prometheus.render()
}

/// A real service does this in a route of its own web framework.
fn answer(mut client: &TcpStream, prometheus: &PrometheusHandle) -> std::io::Result<()> {
    client.set_read_timeout(Some(Duration::from_secs(5)))?;
    BufReader::new(client).lines().map_while(Result::ok).find(String::is_empty);
    let heading = "HTTP/1.0 200 OK\r\nContent-Type: text/plain; version=0.0.4";
    write!(client, "{heading}\r\n\r\n{}", scrape(prometheus))
}

//! What a parked domain costs, and what happens when there is no more room.

use cofferdam::{Domain, ErrorKind};
use testkit::child;

use crate::domains::{MANY, crowd, image};

const PAGE: i64 = 4096;

fn status_bytes(fields: &[&str]) -> i64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let lines = status.lines().filter_map(|line| line.strip_suffix(" kB")?.split_once(':'));
    let chosen = lines.filter(|(name, _)| fields.contains(name));
    chosen.map(|(_, kib)| kib.trim().parse::<i64>().unwrap() << 10).sum()
}

#[test]
fn a_parked_domain_costs_its_dirty_pages_and_at_most_one_more() {
    child::passes(|| {
        let image = image();
        let remember = image.function::<fn(i64)>("remember").unwrap();
        let call = |domain: &mut Domain, number| domain.call(&remember, (number,)).unwrap();
        let in_use = || status_bytes(&["RssAnon", "RssShmem", "VmPTE"]);

        // Once there are no more slots to be had, each new domain parks another.
        let mut crowds = vec![crowd(&image, MANY, call)];
        for _ in 0..8 {
            let before = child::mappings().lines().count();
            crowds.push(crowd(&image, MANY, call));
            if child::mappings().lines().count() < before + 100 {
                break;
            }
        }

        // A call dirties the page of the global, and one of the stack.
        for (dirty_pages, prepare) in [(2, &call as &dyn Fn(&mut Domain, i64)), (0, &|_, _| ())] {
            let before = in_use();
            crowds.push(crowd(&image, 2 * MANY, prepare));
            let each = (in_use() - before) / (2 * MANY);
            assert!(each <= (dirty_pages + 1) * PAGE, "{each} bytes, with {dirty_pages} pages");
        }
    });
}

#[test]
fn past_a_limit_comes_an_error_and_the_others_go_on() {
    child::passes(|| {
        let image = image();
        let remember = image.function::<fn(i64)>("remember").unwrap();
        let recall = image.function::<fn() -> i64>("recall").unwrap();
        child::set_limit(libc::RLIMIT_AS, status_bytes(&["VmSize"]) as u64 + (100 << 30));

        let mut domains = Vec::new();
        let error = (0..MANY).find_map(|number| {
            let spawned = image.spawn().map(|domain| domains.push(domain));
            spawned.and_then(|()| domains[number as usize].call(&remember, (number,))).err()
        });
        let error = error.unwrap();
        assert!(error.kind() == ErrorKind::System && error.to_string().contains("ulimit -v"));
        assert!(domains.len() > 5);
        for (number, domain) in (0..).zip(&mut domains) {
            assert_eq!(domain.call(&recall, ()).unwrap(), number);
        }
        domains.pop();
        assert_eq!(image.spawn().unwrap().call(&recall, ()).unwrap(), 0);
    });
}

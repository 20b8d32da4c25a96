//! Stands between two of the test's own services, to see and alter what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;

use parking_lot::Mutex;

pub struct Relay {
    pub name: String,
    seen: Arc<Mutex<Vec<u8>>>,
}

impl Relay {
    /// Passes connections on to `target`. With `is_newer`, plans seem to come from another version.
    pub fn to(target: &str, is_newer: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (name, target) = (
            listener.local_addr().unwrap().to_string(),
            target.to_owned(),
        );
        let seen = Arc::<Mutex<Vec<u8>>>::default();
        let all = seen.clone();
        std::thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Ok(far) = TcpStream::connect(&target) else {
                    return;
                };
                for (from, to) in [(&near, &far), (&far, &near)] {
                    let (from, to, all) = (
                        from.try_clone().unwrap(),
                        to.try_clone().unwrap(),
                        all.clone(),
                    );
                    std::thread::spawn(move || pass(from, to, is_newer, &all));
                }
            }
        });
        Self { name, seen }
    }

    pub fn seen(&self) -> String {
        String::from_utf8_lossy(&self.seen.lock()).into_owned()
    }
}

fn pass(mut from: TcpStream, mut to: TcpStream, is_newer: bool, seen: &Mutex<Vec<u8>>) {
    let version = concat!("accrete ", env!("CARGO_PKG_VERSION"), " with").as_bytes();
    let mut buffer = vec![0; 1 << 20];
    while let Ok(count @ 1..) = from.read(&mut buffer) {
        let bytes = &mut buffer[..count];
        while is_newer && let Some(at) = bytes.windows(version.len()).position(|it| it == version) {
            bytes[at + "accrete ".len()] = b'9';
        }
        seen.lock().extend_from_slice(bytes);
        if to.write_all(bytes).is_err() {
            break;
        }
    }
    _ = to.shutdown(Shutdown::Both);
}
